"""Handles admin requests in the frontend. The worker finishes its requests before its weights or memory change."""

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
    """An AdminWorker, and also the AdminWorkers of a server that has only this one."""

    def __init__(self, frontend: Frontend) -> None:
        self.id, self.origin = frontend.id, frontend.origin
        self._frontend = frontend
        self._applying = asyncio.Lock()

    def list_workers(self) -> Sequence["FrontendAdmin"]:
        return [self]

    def state_of(self, origin: str) -> AdminState:
        return self._frontend.state

    async def commit(self, states: dict[str, AdminState]) -> dict[str, AdminState]:
        """Accepts a change that was sent to the worker itself, and not through a router."""
        frontend = self._frontend
        if frontend.routers or frontend.given.generation or frontend.settings.state_file:
            raise RequestError("conflict", "This worker is part of a pool. Send the change to the pool's router.")
        return {origin: structs.replace(state, generation=LOCAL_GENERATION) for origin, state in states.items()}

    async def do(self, request: AdminRequest) -> AdminResult:
        frontend = self._frontend
        if isinstance(request, GetLatestState):
            return AdminResult(given=frontend.given, released=frontend.state.released, stored=frontend.pins.state)
        if isinstance(request, SyncPoolState):
            frontend.sync_pool_state(request.state)
            return AdminResult()
        while not frontend.started:
            await asyncio.sleep(_POLL_SECONDS)
        if not isinstance(request, ApplyAdminState):
            return await frontend.engine.call_admin(request)
        frontend.set_desired_state(request.state)
        async with self._applying:
            try:
                return await self._apply(request)
            finally:
                frontend.paused = frontend.changing = False
                frontend.notify_changed()

    async def _apply(self, request: ApplyAdminState) -> AdminResult:
        frontend, state = self._frontend, request.state
        card, before = frontend.loaded().card, frontend.state
        if max(state.generation, 0) < before.generation:
            return AdminResult(refusal="A later change has overtaken this one.")
        # A hub model's own weights are those of this worker's commit, which another revision may not share.
        if not state.fingerprint or (card.commit and not state.source):
            state = structs.replace(state, fingerprint=frontend.initial_fingerprint)
        if (state.released, state.fingerprint, state.source) == (before.released, card.fingerprint, before.source):
            frontend.state = state
            return AdminResult(fingerprint=card.fingerprint, released=state.released)
        result = await self._apply_when_idle(ApplyAdminState(state, request.seconds))
        if result.fingerprint:
            frontend.state = structs.replace(before, released=result.released) if result.refusal else state
            frontend.set_weights(result.fingerprint, result.root_hash)
        return result

    async def _apply_when_idle(self, request: ApplyAdminState) -> AdminResult:
        frontend, deadline = self._frontend, active_time() + request.seconds
        frontend.paused = True
        frontend.notify_changed()
        while True:
            for direct in frontend.direct_requests:
                direct.lift_backpressure()
            quarantined = frontend.engine.load.pages.quarantined
            if frontend.draining and quarantined and not frontend.engine.jobs:
                refusal = f"It has {quarantined} quarantined pages, and is being replaced."
                return AdminResult(refusal=refusal, exits=True)
            if not (blocker := self._blocker(request.state)):
                frontend.changing = True
                if not (result := await frontend.engine.call_admin(request)).busy or result.refusal:
                    return result
                frontend.changing = False
            if active_time() > deadline:
                blocker = blocker or f"{quarantined} quarantined pages"
                return AdminResult(refusal=f"After {request.seconds:g} s it still has {blocker}.")
            await asyncio.sleep(_POLL_SECONDS)

    def _blocker(self, state: AdminState) -> str | None:
        frontend = self._frontend
        if frontend.stuck:
            return "a stuck engine"
        if frontend.engine.jobs:
            return f"{frontend.engine.jobs} requests"
        undrained = any(generation < state.generation for generation in frontend.routers.values())
        if frontend.role == "decode" and not frontend.state.released and undrained:
            return "a router with streams that need its weights"
        return None
