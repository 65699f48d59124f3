"""A worker's front as its administrator sees it. Before anything changes, the requests that it has are finished."""

import asyncio
from collections.abc import Sequence

from msgspec import structs

from baton.protocol.admin import (
    LOCAL_GENERATION,
    AdminRequest,
    AdminResult,
    AdminState,
    ApplyAdminState,
    GetLatestState,
    SyncPoolState,
)
from baton.utils.clock import active_time
from baton.utils.errors import RequestError
from baton.worker.frontend.frontend import Frontend

_POLL_SECONDS = 0.02


class FrontendAdmin:
    """The Crew of one Hand."""

    def __init__(self, front: Frontend) -> None:
        self.id, self.origin = front.id, front.origin
        self._front = front
        self._one_at_a_time = asyncio.Lock()

    def list_workers(self) -> Sequence["FrontendAdmin"]:
        return [self]

    def state_of(self, origin: str) -> AdminState:
        return self._front.state

    async def commit(self, states: dict[str, AdminState]) -> dict[str, AdminState]:
        """A change that is sent to the worker itself."""
        front = self._front
        if front.routers or front.given.generation or front.settings.state_file:
            raise RequestError("conflict", "This worker is part of a pool. Send the change to the pool's router.")
        return {origin: structs.replace(state, generation=LOCAL_GENERATION) for origin, state in states.items()}

    async def do(self, errand: AdminRequest) -> AdminResult:
        front = self._front
        if isinstance(errand, GetLatestState):
            return AdminResult(given=front.given, released=front.state.released, stored=front.pins.state)
        if isinstance(errand, SyncPoolState):
            front.sync(errand.state)
            return AdminResult()
        while not front.started:
            await asyncio.sleep(_POLL_SECONDS)
        if not isinstance(errand, ApplyAdminState):
            return await front.engine.ask(errand)
        front.expect(errand.state)
        async with self._one_at_a_time:
            try:
                return await self._adopt(errand)
            finally:
                front.paused = front.changing = False
                front.announce()

    async def _adopt(self, errand: ApplyAdminState) -> AdminResult:
        front, state = self._front, errand.state
        card, before = front.loaded().card, front.state
        if max(state.generation, 0) < before.generation:
            return AdminResult(refusal="A later change has overtaken this one.")
        # A hub model's own weights are those of this worker's commit, which another revision may not share.
        if not state.fingerprint or (card.commit and not state.source):
            state = structs.replace(state, fingerprint=front.first_fingerprint)
        if (state.released, state.fingerprint, state.source) == (before.released, card.fingerprint, before.source):
            front.state = state
            return AdminResult(fingerprint=card.fingerprint, released=state.released)
        outcome = await self._once_idle(ApplyAdminState(state, errand.seconds))
        if outcome.fingerprint:
            front.state = structs.replace(before, released=outcome.released) if outcome.refusal else state
            front.rename(outcome.fingerprint, outcome.root_hash)
        return outcome

    async def _once_idle(self, errand: ApplyAdminState) -> AdminResult:
        front, deadline = self._front, active_time() + errand.seconds
        front.paused = True
        front.announce()
        while True:
            for request in front.own_requests:
                request.lift_backpressure()
            quarantined = front.engine.load.pages.quarantined
            if front.draining and quarantined and not front.engine.jobs:
                return AdminResult(
                    refusal=f"It has {quarantined} quarantined pages, and is being replaced.", exits=True
                )
            if not (obstacle := self._obstacle(errand.state)):
                front.changing = True
                if not (outcome := await front.engine.ask(errand)).busy or outcome.refusal:
                    return outcome
                front.changing = False
            if active_time() > deadline:
                return AdminResult(
                    refusal=f"After {errand.seconds:g} s it still has {obstacle or f'{quarantined} quarantined pages'}."
                )
            await asyncio.sleep(_POLL_SECONDS)

    def _obstacle(self, state: AdminState) -> str | None:
        front = self._front
        if front.stuck:
            return "a stuck engine"
        if front.engine.jobs:
            return f"{front.engine.jobs} requests"
        if front.role == "decode" and not front.state.released and not front.routers.have_drained(state.generation):
            return "a router with streams that need its weights"
        return None
