"""Turns an administrator's request into errands for workers. New weights are inspected by all before any takes them."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct, structs

from baton.core.admin import AdminState, Adopt, Errand, Flush, Inspect, Outcome, ReadWeight, Recall, Tag, in_order
from baton.core.errors import RequestError

Edit = Callable[[AdminState], AdminState]


class Hand(Protocol):
    """One worker."""

    id: str
    origin: str

    async def do(self, errand: Errand) -> Outcome: ...


class Crew(Protocol):
    def hands(self) -> Sequence[Hand]: ...

    def state_of(self, origin: str) -> AdminState: ...

    async def commit(self, states: dict[str, AdminState]) -> dict[str, AdminState]:
        """Store what each origin's workers should have from now on. Return it as it is to be sent to them."""


class WorkerChange(Struct):
    id: str
    fingerprint: str
    released: tuple[Tag, ...]


class Administrator:
    def __init__(self, crew: Crew) -> None:
        self.busy = asyncio.Lock()
        self._crew = crew

    async def release(self, tags: Sequence[Tag], seconds: float) -> list[WorkerChange]:
        return await self._change(lambda state: _with_released(state, {*state.released, *tags}), False, seconds)

    async def resume(self, tags: Sequence[Tag], seconds: float) -> list[WorkerChange]:
        return await self._change(lambda state: _with_released(state, {*state.released} - {*tags}), False, seconds)

    async def update(self, source: str | None, seconds: float) -> list[WorkerChange]:
        return await self._change(lambda state: structs.replace(state, source=source), True, seconds)

    async def flush(self) -> int:
        return sum(each.flushed_pages for each in await _ask(self._hands(), Flush()))

    async def read(self, name: str, rows: int) -> Outcome:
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
            hands, states = self._hands(), dict[str, AdminState]()
            for origin in {hand.origin for hand in hands}:
                states[origin] = await self._next_state(
                    [each for each in hands if each.origin == origin], edit, updates
                )
            states = await self._crew.commit(states)
            outcomes = await asyncio.gather(*(hand.do(Adopt(states[hand.origin], seconds)) for hand in hands))
        # The successor of a worker that exits serves nothing until it has caught up, but it does take memory first.
        releases = any(state.released for state in states.values())
        done = [(hand, outcome) for hand, outcome in zip(hands, outcomes, strict=True) if releases or not outcome.exits]
        if faults := [f"{hand.id}: {outcome.refusal}" for hand, outcome in done if outcome.refusal]:
            raise RequestError("conflict", f"{len(faults)} of {len(hands)} workers have not changed. {faults[0]}")
        return [WorkerChange(hand.id, outcome.fingerprint, outcome.released) for hand, outcome in done]

    async def _next_state(self, hands: Sequence[Hand], edit: Edit, updates: bool) -> AdminState:
        """For workers of one origin. Another router may have changed them a moment ago."""
        recalled = await _ask(hands, Recall())
        known = [self._crew.state_of(hands[0].origin), *(each.given for each in recalled if each.given.generation)]
        state = edit(before := max(known, key=lambda each: each.generation))
        lacking = "weights" in before.released or any("weights" in each.released for each in recalled)
        if not updates and not (lacking and "weights" not in state.released):
            return state
        if len(fingerprints := {each.fingerprint for each in await _ask(hands, Inspect(state.source))}) > 1:
            raise RequestError("conflict", "The workers found different weights there. Nothing has changed.")
        return structs.replace(state, fingerprint=fingerprints.pop())

    def _hands(self) -> Sequence[Hand]:
        if not (hands := self._crew.hands()):
            raise RequestError("unavailable", "No worker has loaded the model yet.")
        return hands


def _with_released(state: AdminState, tags: set[Tag]) -> AdminState:
    return structs.replace(state, released=in_order(tags))


async def _ask(hands: Sequence[Hand], errand: Errand) -> list[Outcome]:
    outcomes = await asyncio.gather(*(hand.do(errand) for hand in hands))
    for hand, outcome in zip(hands, outcomes, strict=True):
        if outcome.refusal:
            raise RequestError("conflict" if outcome.busy else "invalid_request", f"{hand.id}: {outcome.refusal}")
    return outcomes
