"""Ending a request from another connection, by the id that its client gave it."""

import asyncio
from collections.abc import AsyncGenerator, Hashable, Iterator
from contextlib import contextmanager

from baton.api.backend import Backend, WrappedBackend
from baton.api.output.async_generators import closing
from baton.protocol.job import Job, Output, Tokens
from baton.utils.arrival import Arrival
from baton.utils.errors import RequestError

MAX_OPEN_PROMPTS = 1 << 16


class Switch:
    """Stops one prompt's job, wherever that is waiting."""

    def __init__(self) -> None:
        self.thrown = False
        self._wait: asyncio.Timeout | None = None

    def throw(self) -> None:
        if self._wait and not self.thrown:
            self._wait.reschedule(0)
        self.thrown = True

    async def next(self, events: AsyncGenerator[Output, None]) -> Output | None:
        try:
            async with asyncio.timeout(None) as self._wait:
                return None if self.thrown else await anext(events, None)
        except TimeoutError:
            if not self.thrown:
                raise
            return None
        finally:
            self._wait = None


class Switchboard:
    """The prompts of the requests that are open. Several may have one rid, and a caller reaches only its own."""

    def __init__(self) -> None:
        self._named: dict[tuple[Hashable, str | None], set[Switch]] = {}  # None names all of a caller's
        self._open = 0

    @contextmanager
    def connect(self, caller: Hashable, rids: list[list[str]]) -> Iterator[list[Switch]]:
        """One switch for each list of ids."""
        if self._open + len(rids) > MAX_OPEN_PROMPTS:
            raise RequestError("overloaded", f"This server already has {self._open} prompts from /generate.")
        switches = [Switch() for _ in rids]
        entries = [((caller, rid), switch) for own, switch in zip(rids, switches, strict=True) for rid in {*own, None}]
        self._open += len(switches)
        for key, switch in entries:
            self._named.setdefault(key, set()).add(switch)
        try:
            yield switches
        finally:
            self._open -= len(switches)
            for key, switch in entries:
                self._named[key].remove(switch)
                if not self._named[key]:
                    del self._named[key]

    def abort(self, caller: Hashable, rid: str | None) -> int:
        """Return how many prompts it has reached that were not aborted already."""
        switches = [switch for switch in self._named.get((caller, rid), ()) if not switch.thrown]
        for switch in switches:
            switch.throw()
        return len(switches)


class Abortable(WrappedBackend):
    """A back end on which a job whose switch is thrown is cancelled, and its choices finish with no further token."""

    def __init__(self, backend: Backend, switches: dict[str, Switch]) -> None:
        super().__init__(backend)
        self._switches = switches  # by job id

    async def generate(self, job: Job, arrival: Arrival) -> AsyncGenerator[Output, None]:
        switch = self._switches[job.id]
        async with closing(self._backend.generate(job, arrival)) as events:
            while event := await switch.next(events):
                yield event
        if switch.thrown:
            for choice in range(len(job.choices)):
                yield Tokens([], "length", choice)
