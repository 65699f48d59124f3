"""Takes work from the queue when this router's workers have room for it, and writes the answers back."""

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
from baton.utils.arrival import Arrival
from baton.utils.errors import ModelReplacedError, RequestError
from baton.utils.fair_queue import TenantUsage
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.dispatch.request import BlockHashes
from baton_router.shared_queue.readers import Reader
from baton_router.shared_queue.redis_queue import Entry, Part, RedisDownError, RedisQueue, Replaced, Waiting
from baton_router.shared_queue.wakeup import Wakeup

IDLE_SECONDS, BUSY_SECONDS = 0.5, 0.05  # between looks at a queue that is empty, and at one that is not
_CHECK_SECONDS = 1.0  # after which a silent job asks whether it is still wanted
# It follows an answer whose reader has ended a choice, for a later reader that would not end it there.
_CUT_SHORT = json.encode(Failed("conflict", "The answer was cut short when it was first asked for.")).decode()


@dataclass(eq=False)
class _Run:
    waiting: Waiting
    job: Job
    position: int
    cut: bool  # a reader has ended a choice
    task: asyncio.Task[None] = field(init=False)
    unsent: list[str] = field(default_factory=list)  # for no longer than a call to Redis may take
    done: bool = False


class QueueConsumer:
    def __init__(
        self, ledger: RedisQueue, dispatcher: Dispatcher, workers: Backend, readers: Mapping[str, Reader]
    ) -> None:
        """`readers` are this router's own clients, by key."""
        self.only: Container[str] | None = None  # the keys that a draining router still takes
        self.taken = self.taken_over = 0
        self.look = Wakeup()
        self._ledger, self._dispatcher, self._workers = ledger, dispatcher, workers
        self._readers = readers
        self._runs: set[_Run] = set()
        self._shares = TenantUsage()  # of their choices
        self._write = Wakeup()
        self._seen: dict[str, tuple[Job, BlockHashes]] = {}  # by entry, of those that the last survey listed
        ledger.on_failure.append(self.drop_all)

    @property
    def running(self) -> set[str]:
        return {run.waiting.key for run in self._runs}

    async def pull(self) -> None:
        while True:
            head: list[Waiting] = []
            with suppress(RedisDownError):
                head = await self._ledger.survey()
                await self._take_what_fits(head)
            await self.look.wait(BUSY_SECONDS if head else IDLE_SECONDS)

    async def write(self) -> None:
        checked = 0.0
        while True:
            await self._write.wait(_CHECK_SECONDS if self._runs else None)
            if everyone := time.monotonic() > checked + _CHECK_SECONDS:
                checked = time.monotonic()
            if runs := [run for run in self._runs if run.unsent or run.done or everyone]:
                with suppress(RedisDownError):
                    await self._send(runs)

    def drop_all(self) -> None:
        """Their entries go back to the queue when this router's lease ends."""
        for run in list(self._runs):
            self._drop(run)

    async def _take_what_fits(self, head: list[Waiting]) -> None:
        """No job passes one that waits for a worker's slot or pages, or a long prompt could wait for ever.

        The exception is a job that is owed its share. It goes to a worker at once, which preempts for it.
        """
        left, full = await self._read_jobs(head), set()

        def rank(waiting: Waiting) -> tuple[object, ...]:
            job = self._seen[waiting.entry][0]
            of_tenant, of_request = self._shares.of(job.owner)
            return not waiting.begun, of_tenant, job.priority, of_request, waiting.position

        while left:
            left.sort(key=rank, reverse=True)  # anew after each job that is taken, which changes the shares
            while left:
                job, names = self._seen[(waiting := left.pop()).entry]
                if not self._dispatcher.can_serve(job):
                    continue
                fits = job.fingerprint not in full and self._dispatcher.has_vacancy(job, names, time.monotonic())
                if waiting.begun or fits or self._shares.has_larger_owner(job.owner, len(job.choices)):
                    await self._take(waiting, job)
                    self.look.ring()
                    break
                full.add(job.fingerprint)

    async def _read_jobs(self, head: list[Waiting]) -> list[Waiting]:
        """Return those that this router may take."""
        seen, self._seen = self._seen, {}
        for waiting in head:
            if self.only is None or waiting.key in self.only:
                if known := seen.get(waiting.entry):
                    self._seen[waiting.entry] = known
                elif job := await self._ledger.job(waiting.key):
                    self._seen[waiting.entry] = job, {}
        return [waiting for waiting in head if waiting.entry in self._seen]

    async def _take(self, waiting: Waiting, job: Job) -> None:
        if not (taken := await self._ledger.take(waiting)):
            return
        ended, answer = taken
        for event in answer:
            if isinstance(event, (Tokens, PromptLogprobs)):
                job.record(event)
        for choice in ended:
            job.end(choice)
        self.taken += 1
        self.taken_over += bool(answer)
        # A worker may still have the job from a router that is frozen.
        run = _Run(waiting, structs.replace(job, id=f"{job.id}.{secrets.token_hex(3)}"), len(answer), bool(ended))
        run.task = asyncio.create_task(self._serve(run))
        self._runs.add(run)
        self._shares.add(run.job.owner, len(job.choices))
        await asyncio.sleep(0)  # so that the dispatcher counts it before the next is judged

    async def _serve(self, run: _Run) -> None:
        def add(event: Entry) -> None:
            run.unsent.append(json.encode(event).decode())
            self._write.ring()

        admitted, reader = run.position > 0, self._readers.get(run.waiting.key)
        REQUEST_CONTEXT.set(reader.context if reader else RequestContext(run.job.label or RequestLabel("")))
        try:
            async with aclosing(self._workers.generate(run.job, Arrival(time.monotonic()))) as events:
                async for event in events:
                    if not (admitted and isinstance(event, Admitted)):
                        add(event)
        except RequestError as error:
            add(Replaced(error.message) if isinstance(error, ModelReplacedError) else Failed.of(error))
        self._finish(run)

    def _finish(self, run: _Run) -> None:
        run.unsent += [_CUT_SHORT] * (run.cut and run.job.finished)
        run.done = True
        self._write.ring()

    async def _send(self, runs: list[_Run]) -> None:
        parts = [Part(run.waiting.key, run.waiting.entry, run.position, run.unsent, run.done) for run in runs]
        for run in runs:
            run.position, run.unsent = run.position + len(run.unsent), []
        for run, part, ended in zip(runs, parts, await self._ledger.append(parts), strict=True):
            if ended is None or part.done:
                self._drop(run)
            elif ended and not run.job.finished:
                run.cut = True
                for choice in ended:
                    run.job.end(choice)
                if run.job.finished:  # with no last event, for which its task would wait
                    run.task.cancel()
                    self._finish(run)

    def _drop(self, run: _Run) -> None:
        run.task.cancel()
        if run in self._runs:
            self._runs.remove(run)
            self._shares.add(run.job.owner, -len(run.job.choices))
