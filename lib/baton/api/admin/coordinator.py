"""Turns an administrator's request into errands for workers. New weights are inspected by all before any takes them."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct, structs

from baton.protocol.admin import (
    AdminRequest,
    AdminResult,
    AdminState,
    ApplyAdminState,
    FlushCache,
    GetLatestState,
    InspectWeights,
    MemoryTag,
    ReadWeight,
    sorted_tags,
)
from baton.utils.errors import RequestError

Edit = Callable[[AdminState], AdminState]


class AdminWorker(Protocol):
    """One worker."""

    id: str
    origin: str

    async def do(self, errand: AdminRequest) -> AdminResult: ...


class AdminWorkers(Protocol):
    def list_workers(self) -> Sequence[AdminWorker]: ...

    def state_of(self, origin: str) -> AdminState: ...

    async def commit(self, states: dict[str, AdminState]) -> dict[str, AdminState]:
        """Store what each origin's workers should have from now on. Return it as it is to be sent to them."""


class WorkerChange(Struct):
    id: str
    fingerprint: str
    released: tuple[MemoryTag, ...]


class AdminCoordinator:
    def __init__(self, crew: AdminWorkers) -> None:
        self.busy = asyncio.Lock()
        self._crew = crew

    async def release(self, tags: Sequence[MemoryTag], seconds: float) -> list[WorkerChange]:
        return await self._change(lambda state: _with_released(state, {*state.released, *tags}), False, seconds)

    async def resume(self, tags: Sequence[MemoryTag], seconds: float) -> list[WorkerChange]:
        return await self._change(lambda state: _with_released(state, {*state.released} - {*tags}), False, seconds)

    async def update(self, source: str | None, seconds: float) -> list[WorkerChange]:
        return await self._change(lambda state: structs.replace(state, source=source), True, seconds)

    async def flush(self) -> int:
        return sum(each.flushed_pages for each in await _ask(self._hands(), FlushCache()))

    async def read(self, name: str, rows: int) -> AdminResult:
        """From the first worker that holds it."""
        refusals = []
        for hand in self._hands():
            try:
                return (await _ask([hand], ReadWeight(name, rows)))[0]
            except RequestError as error:
                refusals.append(error)
        raise refusals[0]

    async def _change(self, edit: Edit, updates: bool, seconds: float) -> list[WorkerChange]:
        if self.busy.locked():
            raise RequestError("conflict", "Another change is under way. Try again when it has ended.")
        async with self.busy:
            list_workers, states = self._hands(), dict[str, AdminState]()
            for origin in {hand.origin for hand in list_workers}:
                states[origin] = await self._next_state(
                    [each for each in list_workers if each.origin == origin], edit, updates
                )
            states = await self._crew.commit(states)
            outcomes = await asyncio.gather(
                *(hand.do(ApplyAdminState(states[hand.origin], seconds)) for hand in list_workers)
            )
        # The successor of a worker that exits serves nothing until it has caught up, but it does take memory first.
        releases = any(state.released for state in states.values())
        done = [
            (hand, outcome)
            for hand, outcome in zip(list_workers, outcomes, strict=True)
            if releases or not outcome.exits
        ]
        if faults := [f"{hand.id}: {outcome.refusal}" for hand, outcome in done if outcome.refusal]:
            raise RequestError(
                "conflict", f"{len(faults)} of {len(list_workers)} workers have not changed. {faults[0]}"
            )
        return [WorkerChange(hand.id, outcome.fingerprint, outcome.released) for hand, outcome in done]

    async def _next_state(self, list_workers: Sequence[AdminWorker], edit: Edit, updates: bool) -> AdminState:
        """For workers of one origin. Another router may have changed them a moment ago."""
        recalled = await _ask(list_workers, GetLatestState())
        known = [
            self._crew.state_of(list_workers[0].origin),
            *(each.given for each in recalled if each.given.generation),
        ]
        state = edit(before := max(known, key=lambda each: each.generation))
        lacking = "weights" in before.released or any("weights" in each.released for each in recalled)
        if not updates and not (lacking and "weights" not in state.released):
            return state
        if (
            len(fingerprints := {each.fingerprint for each in await _ask(list_workers, InspectWeights(state.source))})
            > 1
        ):
            raise RequestError("conflict", "The workers found different weights there. Nothing has changed.")
        return structs.replace(state, fingerprint=fingerprints.pop())

    def _hands(self) -> Sequence[AdminWorker]:
        if not (list_workers := self._crew.list_workers()):
            raise RequestError("unavailable", "No worker has loaded the model yet.")
        return list_workers


def _with_released(state: AdminState, tags: set[MemoryTag]) -> AdminState:
    return structs.replace(state, released=sorted_tags(tags))


async def _ask(list_workers: Sequence[AdminWorker], errand: AdminRequest) -> list[AdminResult]:
    outcomes = await asyncio.gather(*(hand.do(errand) for hand in list_workers))
    for hand, outcome in zip(list_workers, outcomes, strict=True):
        if outcome.refusal:
            raise RequestError("conflict" if outcome.busy else "invalid_request", f"{hand.id}: {outcome.refusal}")
    return outcomes
