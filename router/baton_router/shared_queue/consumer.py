"""Takes jobs from the shared queue when this router's workers can start them, and writes their answers to Redis."""

import asyncio
import secrets
import time
from collections.abc import Container, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from msgspec import json, structs

from baton.api.backend import Backend
from baton.protocol.job import Admitted, Failed, Job, PromptLogprobs, RequestLabel, Tokens
from baton.telemetry.request_context import REQUEST_CONTEXT, RequestContext
from baton.utils.errors import ModelReplacedError, RequestError
from baton.utils.fair_queue import TenantUsage
from baton.utils.queue_time import QueueTimeTracker
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.dispatch.request import BlockHashes
from baton_router.shared_queue.readers import OutputReader
from baton_router.shared_queue.redis_queue import (
    AppendBatch,
    QueueEntry,
    RedisDownError,
    RedisQueue,
    StoredEvent,
    WeightsReplaced,
)
from baton_router.wakeup import Wakeup

IDLE_SECONDS, BUSY_SECONDS = 0.5, 0.05  # the poll interval when the queue is empty, and when it is not
_CHECK_SECONDS = 1.0  # how often a job with no new events checks that it is still wanted
# Appended to an answer that a stop string ended, for a later reader that does not stop at the same place.
_CUT_SHORT = json.encode(Failed("conflict", "The answer was cut short when it was first asked for.")).decode()


@dataclass(eq=False)
class _RunningJob:
    entry: QueueEntry
    job: Job
    position: int  # the number of its events in Redis
    cut_short: bool  # A reader has ended a choice.
    task: asyncio.Task[None] = field(init=False)
    unsent: list[str] = field(default_factory=list)  # bounded by the time-out of a Redis call
    done: bool = False


class QueueConsumer:
    def __init__(
        self, redis: RedisQueue, dispatcher: Dispatcher, workers: Backend, readers: Mapping[str, OutputReader]
    ) -> None:
        """`readers` are this router's own clients, by key."""
        self.only_keys: Container[str] | None = None  # the keys that a draining router still takes
        self.taken = self.taken_over = 0
        self.wake_poll = Wakeup()
        self._redis, self._dispatcher, self._workers = redis, dispatcher, workers
        self._readers = readers
        self._runs: set[_RunningJob] = set()
        self._usage = TenantUsage()  # their sequences
        self._wake_write = Wakeup()
        self._jobs: dict[str, tuple[Job, BlockHashes]] = {}  # those of the last poll, by entry id
        redis.on_failure.append(self.drop_all)

    @property
    def running(self) -> set[str]:
        return {run.entry.key for run in self._runs}

    async def poll_forever(self) -> None:
        while True:
            head: list[QueueEntry] = []
            with suppress(RedisDownError):
                head = await self._redis.poll()
                await self._take_jobs(head)
            await self.wake_poll.sleep(BUSY_SECONDS if head else IDLE_SECONDS)

    async def write_forever(self) -> None:
        checked = 0.0
        while True:
            await self._wake_write.sleep(_CHECK_SECONDS if self._runs else None)
            if check_all := time.monotonic() > checked + _CHECK_SECONDS:
                checked = time.monotonic()
            if runs := [run for run in self._runs if run.unsent or run.done or check_all]:
                with suppress(RedisDownError):
                    await self._send(runs)

    def drop_all(self) -> None:
        """Their entries go back to the queue when this router's lease ends."""
        for run in list(self._runs):
            self._drop(run)

    async def _take_jobs(self, head: list[QueueEntry]) -> None:
        """No job overtakes one that waits for capacity, since a long prompt could then starve.

        The exception is a job whose owner has less than its fair share. A worker preempts others for it.
        """
        left, full, selector = await self._read_jobs(head), set(), self._dispatcher.selector

        def rank(entry: QueueEntry) -> tuple[object, ...]:
            job = self._jobs[entry.id][0]
            of_tenant, of_request = self._usage.of(job.owner)
            return not entry.begun, of_tenant, job.priority, of_request, entry.position

        while left:
            left.sort(key=rank, reverse=True)  # again after each job that is taken, since that changes the usage
            while left:
                job, hashes = self._jobs[(entry := left.pop()).id]
                if not self._dispatcher.registry.can_serve(job):
                    continue
                fits = job.fingerprint not in full and selector.can_start_at_once(job, hashes, time.monotonic())
                if entry.begun or fits or self._usage.has_larger_owner(job.owner, len(job.choices)):
                    await self._take(entry, job)
                    self.wake_poll.set()
                    break
                full.add(job.fingerprint)

    async def _read_jobs(self, head: list[QueueEntry]) -> list[QueueEntry]:
        """Fetch the entries' jobs, and return the entries that this router may take."""
        seen, self._jobs = self._jobs, {}
        for entry in head:
            if self.only_keys is None or entry.key in self.only_keys:
                if known := seen.get(entry.id):
                    self._jobs[entry.id] = known
                elif job := await self._redis.job(entry.key):
                    self._jobs[entry.id] = job, {}
        return [entry for entry in head if entry.id in self._jobs]

    async def _take(self, entry: QueueEntry, job: Job) -> None:
        if not (taken := await self._redis.take(entry)):
            return
        ended, answer = taken
        for event in answer:
            if isinstance(event, (Tokens, PromptLogprobs)):
                job.record(event)
        for choice in ended:
            job.end(choice)
        self.taken += 1
        self.taken_over += bool(answer)
        # The job gets a new id, since a worker may still have it from a frozen router.
        run = _RunningJob(entry, structs.replace(job, id=f"{job.id}.{secrets.token_hex(3)}"), len(answer), bool(ended))
        run.task = asyncio.create_task(self._serve(run))
        self._runs.add(run)
        self._usage.add(run.job.owner, len(job.choices))
        await asyncio.sleep(0)  # so that the dispatcher counts it before the next job is considered

    async def _serve(self, run: _RunningJob) -> None:
        def add(event: StoredEvent) -> None:
            run.unsent.append(json.encode(event).decode())
            self._wake_write.set()

        admitted, reader = run.position > 0, self._readers.get(run.entry.key)
        REQUEST_CONTEXT.set(reader.context if reader else RequestContext(run.job.label or RequestLabel("")))
        try:
            async with aclosing(self._workers.generate(run.job, QueueTimeTracker(time.monotonic()))) as events:
                async for event in events:
                    if not (admitted and isinstance(event, Admitted)):
                        add(event)
        except RequestError as error:
            add(WeightsReplaced(error.message) if isinstance(error, ModelReplacedError) else Failed.of(error))
        self._finish(run)

    def _finish(self, run: _RunningJob) -> None:
        run.unsent += [_CUT_SHORT] * (run.cut_short and run.job.finished)
        run.done = True
        self._wake_write.set()

    async def _send(self, runs: list[_RunningJob]) -> None:
        batches = [AppendBatch(run.entry.key, run.entry.id, run.position, run.unsent, run.done) for run in runs]
        for run in runs:
            run.position, run.unsent = run.position + len(run.unsent), []
        for run, batch, ended in zip(runs, batches, await self._redis.append(batches), strict=True):
            if ended is None or batch.done:
                self._drop(run)
            elif ended and not run.job.finished:
                run.cut_short = True
                for choice in ended:
                    run.job.end(choice)
                if run.job.finished:  # No last event will come, and the task would wait for one.
                    run.task.cancel()
                    self._finish(run)

    def _drop(self, run: _RunningJob) -> None:
        run.task.cancel()
        if run in self._runs:
            self._runs.remove(run)
            self._usage.add(run.job.owner, -len(run.job.choices))
