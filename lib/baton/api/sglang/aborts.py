"""Aborts a /generate request from another connection, by the `rid` that its client gave it."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager

from baton.api.backend import Backend, WrappedBackend
from baton.api.output.async_generators import closing
from baton.protocol.job import Job, Output, Tokens
from baton.utils.errors import RequestError
from baton.utils.queue_time import QueueTimeTracker

MAX_OPEN_PROMPTS = 1 << 16


class AbortSignal:
    """Stops one prompt's job, wherever the job is waiting."""

    def __init__(self) -> None:
        self.is_set = False
        self._timeout: asyncio.Timeout | None = None

    def set(self) -> None:
        if self._timeout and not self.is_set:
            self._timeout.reschedule(0)
        self.is_set = True

    async def next_event(self, events: AsyncGenerator[Output, None]) -> Output | None:
        try:
            async with asyncio.timeout(None) as self._timeout:
                return None if self.is_set else await anext(events, None)
        except TimeoutError:
            if not self.is_set:
                raise
            return None
        finally:
            self._timeout = None


class AbortRegistry:
    """The prompts of open requests. Several may share a rid, and a caller can abort only its own."""

    def __init__(self) -> None:
        self._by_rid: dict[tuple[str, str | None], set[AbortSignal]] = {}  # the rid None holds all of a caller's
        self._open = 0

    @contextmanager
    def register(self, caller: str, rids: list[list[str]]) -> Iterator[list[AbortSignal]]:
        """Yield one signal for each prompt. `rids` has the ids that abort each prompt."""
        if self._open + len(rids) > MAX_OPEN_PROMPTS:
            raise RequestError("overloaded", f"This server already has {self._open} prompts from /generate.")
        signals = [AbortSignal() for _ in rids]
        entries = [((caller, rid), signal) for ids, signal in zip(rids, signals, strict=True) for rid in {*ids, None}]
        self._open += len(signals)
        for key, signal in entries:
            self._by_rid.setdefault(key, set()).add(signal)
        try:
            yield signals
        finally:
            self._open -= len(signals)
            for key, signal in entries:
                self._by_rid[key].remove(signal)
                if not self._by_rid[key]:
                    del self._by_rid[key]

    def abort(self, caller: str, rid: str | None) -> int:
        """Return how many prompts were newly aborted."""
        signals = [signal for signal in self._by_rid.get((caller, rid), ()) if not signal.is_set]
        for signal in signals:
            signal.set()
        return len(signals)


def abortable(backend: Backend, signals: dict[str, AbortSignal]) -> Backend:
    """Cancels a job when the signal for its id is set. The job's choices then finish with no further token."""

    async def generate(job: Job, arrival: QueueTimeTracker) -> AsyncGenerator[Output, None]:
        signal = signals[job.id]
        async with closing(backend.generate(job, arrival)) as events:
            while event := await signal.next_event(events):
                yield event
        if signal.is_set:
            for choice in range(len(job.choices)):
                yield Tokens([], "length", choice)

    return WrappedBackend(backend, generate)
