"""Serves requests through the shared queue, or directly from the workers while Redis is down."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from functools import partial

from msgspec import structs
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp

from baton.api.backend import Backend, WrappedBackend
from baton.api.errors import invalid
from baton.protocol.job import Admitted, Failed, Job, Output
from baton.store.redis import RedisServer
from baton.utils.errors import WEIGHTS_REPLACED, ModelReplacedError, RequestError
from baton.utils.fair_queue import TenantUsage
from baton.utils.queue_time import QueueTimeTracker
from baton_router.dispatch.admission import MAX_OPEN_REQUESTS, QUEUE_FULL
from baton_router.dispatch.dispatcher import SHUT_DOWN, Dispatcher
from baton_router.shared_queue.consumer import QueueConsumer
from baton_router.shared_queue.readers import OutputReader, OutputReaders
from baton_router.shared_queue.redis_queue import MAX_QUEUED, RedisDownError, RedisQueue, StoredEvent, WeightsReplaced
from baton_router.shared_queue.resume import ID_HEADER, KEY_HEADER, START_OVER, ResumeToken, with_resume_tokens

MAX_QUEUED_MEDIA_BYTES = 256 << 10  # A job with more bypasses the queue, since images would soon fill Redis.

_SUBMIT_ERRORS = {
    "duplicate": Failed("conflict", f"A request with this {KEY_HEADER} is known. For its answer, add {ID_HEADER}: 0."),
    "other": Failed("conflict", f"This {KEY_HEADER} belongs to a request with another path or body."),
    "unknown": Failed.of(invalid(ID_HEADER, f"no answer is kept under this {KEY_HEADER} and API key. {START_OVER}")),
    "full": Failed("overloaded", f"The pool's queue already has {MAX_QUEUED} requests."),
}


class SharedQueue(Collector):
    def __init__(self, server: RedisServer, pool: str, dispatcher: Dispatcher, workers: Backend) -> None:
        self.workers, redis = workers, RedisQueue(server, pool)
        self._redis, self._dispatcher = redis, dispatcher
        self._readers = OutputReaders(redis, self._check_timeout)
        self._consumer = QueueConsumer(redis, dispatcher, workers, self._readers.by_key)
        self._bypassed = 0
        self._open = TenantUsage()  # this router's jobs that are queued or being answered

    def middleware(self, app: ASGIApp) -> ASGIApp:
        return with_resume_tokens(app, lambda token: WrappedBackend(self.workers, partial(self.generate, token)))

    async def run(self) -> None:
        await asyncio.gather(self._consumer.poll_forever(), self._consumer.write_forever(), self._readers.run())

    def waiting(self) -> list[Job]:
        """The jobs of this router's clients that no router is known to have taken."""
        running = self._consumer.running
        return [each.job for key, each in self._readers.by_key.items() if not each.position and key not in running]

    def drain(self) -> None:
        self._consumer.only_keys = self._readers.by_key

    async def stop(self) -> None:
        """Release the lease, so that another router takes over this one's jobs at once."""
        self._consumer.only_keys = ()
        self._consumer.drop_all()
        for reader in self._readers.by_key.values():
            reader.put(SHUT_DOWN)
        with suppress(RedisDownError):
            await self._readers.flush()
            await self._redis.release_lease()

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("baton_shared_queue_up", "Whether Redis is reachable", self._redis.up)
        yield GaugeMetricFamily("baton_shared_queue_waiting", "Own clients' jobs in the queue", len(self.waiting()))
        yield CounterMetricFamily("baton_shared_queue_taken", "Jobs taken from the queue", self._consumer.taken)
        yield CounterMetricFamily("baton_shared_queue_taken_over", "Jobs taken mid-answer", self._consumer.taken_over)
        yield CounterMetricFamily("baton_shared_queue_bypassed", "Jobs served without Redis", self._bypassed)

    async def generate(self, token: ResumeToken, job: Job, arrival: QueueTimeTracker) -> AsyncGenerator[Output, None]:
        token.check(job.id)
        if not self._open.allows(job.owner, job.prompt_weight, MAX_OPEN_REQUESTS):
            raise QUEUE_FULL.error()
        reader = OutputReader(token.keys(job.id)[0], job, arrival)
        if self._redis.up and sum(len(each.content) for each in job.media) <= MAX_QUEUED_MEDIA_BYTES:
            async with aclosing(self._through_redis(token, reader)) as events:
                async for event in events:
                    yield event
        if job.finished:
            return
        if token.events < token.skipped:  # A new answer might differ from the part that the client has.
            raise RequestError("unavailable", "The answer is kept in Redis, which cannot be used now.")
        token.stored, admitted = False, reader.position > 0
        self._bypassed += 1
        if admitted:
            arrival = QueueTimeTracker(time.monotonic())
        # The copy shares the choices' tokens. A worker may still have the job under its own id.
        copy = structs.replace(job, id=f"{job.id}.{reader.name}")
        async with aclosing(self.workers.generate(copy, arrival)) as events:
            async for event in events:
                if not (admitted and isinstance(event, Admitted)):
                    yield event

    async def _through_redis(self, token: ResumeToken, reader: OutputReader) -> AsyncGenerator[Output, None]:
        """Returns early, with the job unfinished, if Redis fails."""
        job, wanted, bypasses = reader.job, token.is_retry, False
        self._open.add(owner := job.owner, job.prompt_weight)
        try:
            await self._submit(token, reader)
            with self._readers.subscribe(reader):
                while not job.finished:
                    if not reader.unread:
                        if reader.detached:
                            raise RedisDownError
                        await reader.wakeup.sleep()
                    elif isinstance(event := reader.unread.popleft(), Failed):
                        raise event.error()
                    elif isinstance(event, WeightsReplaced):
                        raise ModelReplacedError("unavailable", event.message)
                    else:
                        if not isinstance(event, Admitted):
                            job.record(event)
                        yield event
        except RedisDownError:
            bypasses = token.events >= token.skipped
        except RequestError:
            wanted = token.skipped > 0
            raise
        finally:
            self._open.add(owner, -job.prompt_weight)
            # A request that got no token frees its key, so that the client's retry is not refused as a duplicate.
            keeps = not bypasses and (wanted or job.begun or job.finished)
            self._readers.send_update(reader, "leave" if keeps else "forget")

    async def _submit(self, token: ResumeToken, reader: OutputReader) -> None:
        job = reader.job
        job.label = reader.context.label  # for whichever router takes it
        if token.is_retry and len(keys := token.keys(job.id)) > 1:
            reader.key = next(iter([key for key in keys if await self._redis.job(key)]), reader.key)
        arguments = {"key": reader.key, "reader": reader.name, "ticket": token.name, "is_retry": token.is_retry}
        arguments |= {"digest": token.digest.hexdigest(), "resumes": token.skipped > 0}
        arguments["rank"] = not token.jobs and str(self._open.of_tenant(job.tenant))
        token.jobs += 1
        outcome, first, reader.stored = await self._redis.submit(job, **arguments)
        if failure := _SUBMIT_ERRORS.get(outcome):
            raise failure.error()
        # A retry continues the job as first queued, whose seed, weights or template may differ.
        for name in structs.asdict(first).keys() - {"id", "tenant", "choices", "ended"}:
            setattr(job, name, getattr(first, name))
        self._consumer.wake_poll.set()

    def _check_timeout(self, reader: OutputReader, now: float) -> StoredEvent | None:
        if reader.position < reader.stored:
            return None
        dispatcher, job = self._dispatcher, reader.job
        served = dispatcher.registry.has_model(job)
        if not reader.position and not served and dispatcher.registry.ready():
            return WeightsReplaced(WEIGHTS_REPLACED)
        if reader.position and served:
            return None
        since = reader.last_event_at if reader.position else now - reader.arrival.waited(now)
        return dispatcher.timeout.check(job, since, now)
