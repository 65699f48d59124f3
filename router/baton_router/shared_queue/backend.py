"""A request's way through the shared queue, and around it while Redis is down."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress

from msgspec import structs
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.api.backend import Backend, WrappedBackend
from baton.api.errors import invalid
from baton.protocol.job import Admitted, Failed, Job, Output
from baton.utils.arrival import Arrival
from baton.utils.errors import WEIGHTS_REPLACED, ModelReplacedError, RequestError
from baton.utils.fair_queue import TenantUsage
from baton_router.dispatch.dispatcher import SHUT_DOWN, Dispatcher
from baton_router.dispatch.request import MAX_OPEN_REQUESTS, TOO_MANY
from baton_router.shared_queue.consumer import QueueConsumer
from baton_router.shared_queue.readers import Reader, Readers
from baton_router.shared_queue.redis_queue import MAX_QUEUED, Entry, RedisDownError, RedisQueue, Replaced
from baton_router.shared_queue.resume import HEADER, KEY_HEADER, START_OVER, ResumeToken

MAX_QUEUED_MEDIA_BYTES = 256 << 10  # of a job. A record outlasts its answer, so photographs would soon fill Redis.

_REFUSALS = {
    "duplicate": Failed("conflict", f"A request with this {KEY_HEADER} is known. For its answer, add {HEADER}: 0."),
    "other": Failed("conflict", f"This {KEY_HEADER} belongs to a request with another path or body."),
    "unknown": Failed.of(invalid(HEADER, f"no answer is kept under this {KEY_HEADER} and API key. {START_OVER}")),
    "full": Failed("overloaded", f"The pool's queue already has {MAX_QUEUED} requests."),
}


class SharedQueue(Collector):
    def __init__(self, ledger: RedisQueue, dispatcher: Dispatcher, workers: Backend) -> None:
        self.workers = workers
        self._ledger, self._dispatcher = ledger, dispatcher
        self._readers = Readers(ledger, self._overdue)
        self._puller = QueueConsumer(ledger, dispatcher, workers, self._readers.by_key)
        self._bypassed = 0
        self._open = TenantUsage()  # of this router's jobs that are in the queue, or being answered

    async def run(self) -> None:
        await asyncio.gather(self._puller.pull(), self._puller.write(), self._readers.run())

    def waiting(self) -> list[Job]:
        """Those of this router's clients that no dispatcher is known to have."""
        running = self._puller.running
        return [reader.job for reader in self._readers if not reader.position and reader.key not in running]

    def drain(self) -> None:
        self._puller.only = self._readers.by_key

    async def stop(self) -> None:
        """Another router goes on with its work at once."""
        self._puller.only = ()
        self._puller.drop_all()
        for reader in self._readers:
            reader.put(SHUT_DOWN)
        with suppress(RedisDownError):
            await self._readers.flush()
            await self._ledger.resign()

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("baton_shared_queue_up", "Whether Redis can be used", self._ledger.up)
        yield GaugeMetricFamily("baton_shared_queue_waiting", "Jobs of this router's clients", len(self.waiting()))
        yield CounterMetricFamily("baton_shared_queue_taken", "Jobs taken from the queue", self._puller.taken)
        yield CounterMetricFamily("baton_shared_queue_taken_over", "Those that had begun", self._puller.taken_over)
        yield CounterMetricFamily("baton_shared_queue_bypassed", "Jobs served without Redis", self._bypassed)

    async def generate(self, ticket: ResumeToken, job: Job, arrival: Arrival) -> AsyncGenerator[Output, None]:
        ticket.check(job.id)
        if not self._open.allows(job.owner, job.prompt_weight, MAX_OPEN_REQUESTS):
            raise TOO_MANY.error()
        reader = Reader(ticket.keys(job.id)[0], job, arrival)
        if self._ledger.up and sum(len(each.content) for each in job.media) <= MAX_QUEUED_MEDIA_BYTES:
            async with aclosing(self._through_redis(ticket, reader)) as events:
                async for event in events:
                    yield event
        if job.finished:
            return
        if ticket.events < ticket.skipped:  # what is computed now might not join up with what the client has
            raise RequestError("unavailable", "The answer is kept in Redis, which cannot be used now.")
        ticket.kept, admitted = False, reader.position > 0
        self._bypassed += 1
        if admitted:
            arrival = Arrival(time.monotonic())
        # The copy shares the choices' tokens. A worker may still have the job under its own id.
        copy = structs.replace(job, id=f"{job.id}.{reader.name}")
        async with aclosing(self.workers.generate(copy, arrival)) as events:
            async for event in events:
                if not (admitted and isinstance(event, Admitted)):
                    yield event

    async def _through_redis(self, ticket: ResumeToken, reader: Reader) -> AsyncGenerator[Output, None]:
        """It returns early if Redis fails."""
        job, wanted, bypasses = reader.job, ticket.again, False
        self._open.add(owner := job.owner, job.prompt_weight)
        try:
            await self._submit(ticket, reader)
            with self._readers.following(reader):
                while not job.finished:
                    if not reader.unread:
                        if reader.cut_off:
                            raise RedisDownError
                        await reader.news.wait()
                    elif isinstance(entry := reader.unread.popleft(), Failed):
                        raise entry.error()
                    elif isinstance(entry, Replaced):
                        raise ModelReplacedError("unavailable", entry.message)
                    else:
                        if not isinstance(entry, Admitted):
                            job.record(entry)
                        yield entry
        except RedisDownError:
            bypasses = ticket.events >= ticket.skipped
        except RequestError:
            wanted = ticket.skipped > 0
            raise
        finally:
            self._open.add(owner, -job.prompt_weight)
            # A request that got no token frees its id, so that a client's usual retry is no duplicate.
            keeps = not bypasses and (wanted or job.begun or job.finished)
            self._readers.tell(reader, "leave" if keeps else "forget")

    async def _submit(self, ticket: ResumeToken, reader: Reader) -> None:
        job = reader.job
        job.label = reader.context.label  # for whichever router takes it
        if ticket.again and len(keys := ticket.keys(job.id)) > 1:
            reader.key = next(iter([key for key in keys if await self._ledger.job(key)]), reader.key)
        facts = {"key": reader.key, "reader": reader.name, "ticket": ticket.name, "again": ticket.again}
        facts |= {"digest": ticket.asked.hexdigest(), "rest": ticket.skipped > 0}
        facts["rank"] = not ticket.jobs and str(self._open.of_tenant(job.tenant))
        ticket.jobs += 1
        outcome, first, reader.stored = await self._ledger.submit(job, **facts)
        if refusal := _REFUSALS.get(outcome):
            raise refusal.error()
        # The seed, the weights or the template may differ.
        for name in structs.asdict(first).keys() - {"id", "tenant", "choices", "ended"}:
            setattr(job, name, getattr(first, name))
        self._puller.look.ring()

    def _overdue(self, reader: Reader, now: float) -> Entry | None:
        if reader.position < reader.stored:
            return None
        dispatcher, job = self._dispatcher, reader.job
        served = dispatcher.registry.has_weights(job)
        if not reader.position and not served and dispatcher.ready():
            return Replaced(WEIGHTS_REPLACED)
        if reader.position and served:
            return None
        return dispatcher.overdue(job, reader.heard if reader.position else now - reader.arrival.waited(now), now)


class QueuedBackend(WrappedBackend):
    """The back end of one HTTP request."""

    def __init__(self, queue: SharedQueue, ticket: ResumeToken) -> None:
        super().__init__(queue.workers)
        self._queue, self._ticket = queue, ticket

    def generate(self, job: Job, arrival: Arrival) -> AsyncGenerator[Output, None]:
        return self._queue.generate(self._ticket, job, arrival)
