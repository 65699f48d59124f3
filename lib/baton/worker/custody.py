"""A worker's front as its administrator sees it. Before anything changes, the requests that it has are finished."""

import asyncio
import time
from collections.abc import Sequence

from msgspec import structs

from baton.core.admin import AdminState, Adopt, Errand, Outcome, Recall
from baton.worker.front import Front

_POLL_SECONDS = 0.02


class Custody:
    """The Crew of one Hand."""

    def __init__(self, front: Front) -> None:
        self.id, self.origin = front.id, front.origin
        self._front = front
        self._one_at_a_time = asyncio.Lock()

    def hands(self) -> Sequence["Custody"]:
        return [self]

    def state_of(self, origin: str) -> AdminState:
        return self._front.state

    def commit(self, origin: str, state: AdminState) -> AdminState:
        return state  # of the same generation, so that a router neither spreads nor undoes it

    async def do(self, errand: Errand) -> Outcome:
        front = self._front
        while not front.started:
            await asyncio.sleep(_POLL_SECONDS)
        if isinstance(errand, Recall):
            return Outcome(given=front.given, released=front.state.released)
        if not isinstance(errand, Adopt):
            return await front.engine.ask(errand)
        if errand.state.generation > front.given.generation:
            front.given = errand.state
        async with self._one_at_a_time:
            try:
                return await self._adopt(errand)
            finally:
                front.paused = front.changing = False
                front.announce()

    async def _adopt(self, errand: Adopt) -> Outcome:
        front, state = self._front, errand.state
        own = front.loaded().card.fingerprint
        if state.generation < front.state.generation:
            return Outcome(refusal="A later change has overtaken this one.")
        if not state.fingerprint:
            state = structs.replace(state, source=front.state.source, fingerprint=front.state.fingerprint)
        if state.released == front.state.released and (state.fingerprint or own, state.source) == (
            own,
            front.state.source,
        ):
            front.state = state
            return Outcome(fingerprint=own, released=state.released)
        outcome = await self._once_idle(Adopt(state, errand.seconds))
        if outcome.fingerprint:
            front.state = structs.replace(front.state, released=outcome.released) if outcome.refusal else state
            front.rename(outcome.fingerprint, outcome.root_hash)
        return outcome

    async def _once_idle(self, errand: Adopt) -> Outcome:
        front, deadline = self._front, time.monotonic() + errand.seconds
        front.paused = True
        front.announce()
        while True:
            if not front.engine.jobs and not front.stuck:
                front.changing = True
                if not (outcome := await front.engine.ask(errand)).busy or outcome.refusal:
                    return outcome
                front.changing = False
            if time.monotonic() > deadline:
                left = f"{front.engine.jobs} requests and {front.engine.load.pages.quarantined} quarantined pages"
                left = "a stuck engine" if front.stuck else left
                return Outcome(refusal=f"After {errand.seconds:g} s it still has {left}.")
            await asyncio.sleep(_POLL_SECONDS)
