"""Sends admin requests to the workers. Every worker inspects new weights before any worker loads them."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct, structs

from baton.protocol import admin
from baton.protocol.admin import AdminRequest, AdminResult, AdminState, MemoryTag
from baton.utils.errors import RequestError

Edit = Callable[[AdminState], AdminState]


class AdminWorker(Protocol):
    id: str
    origin: str

    async def do(self, request: AdminRequest, /) -> AdminResult: ...


class AdminWorkers(Protocol):
    def list_workers(self) -> Sequence[AdminWorker]: ...

    def state_of(self, origin: str) -> AdminState: ...

    async def commit(self, states: dict[str, AdminState]) -> dict[str, AdminState]:
        """Store the desired state for each origin's workers. Return the states as they must be sent."""


class WorkerAdminStatus(Struct):
    id: str
    fingerprint: str
    released: tuple[MemoryTag, ...]


class AdminCoordinator:
    def __init__(self, pool: AdminWorkers) -> None:
        self.busy = asyncio.Lock()
        self._pool = pool

    async def release(self, tags: Sequence[MemoryTag], timeout: float) -> list[WorkerAdminStatus]:
        return await self._change(lambda state: _with_released(state, {*state.released, *tags}), False, timeout)

    async def resume(self, tags: Sequence[MemoryTag], timeout: float) -> list[WorkerAdminStatus]:
        return await self._change(lambda state: _with_released(state, {*state.released} - {*tags}), False, timeout)

    async def update(self, source: str | None, timeout: float) -> list[WorkerAdminStatus]:
        return await self._change(lambda state: structs.replace(state, source=source), True, timeout)

    async def flush(self) -> int:
        return sum(each.flushed_pages for each in await _send_all(self._workers(), admin.FlushCache()))

    async def read(self, name: str, rows: int) -> AdminResult:
        """Read rows of a weight from the first worker that holds it."""
        errors = []
        for worker in self._workers():
            try:
                return (await _send_all([worker], admin.ReadWeight(name, rows)))[0]
            except RequestError as error:
                errors.append(error)
        raise errors[0]

    async def _change(self, edit: Edit, new_weights: bool, timeout: float) -> list[WorkerAdminStatus]:
        if self.busy.locked():
            raise RequestError("conflict", "Another change is under way. Try again when it has ended.")
        async with self.busy:
            workers, states = self._workers(), dict[str, AdminState]()
            for origin in {worker.origin for worker in workers}:
                group = [worker for worker in workers if worker.origin == origin]
                states[origin] = await self._next_state(group, edit, new_weights)
            states = await self._pool.commit(states)
            requests = (worker.do(admin.ApplyAdminState(states[worker.origin], timeout)) for worker in workers)
            results = zip(workers, await asyncio.gather(*requests), strict=True)
        # A worker that exits is ignored, since its replacement catches up before it serves. That does not hold for a
        # release, because the replacement takes memory first.
        releases = any(state.released for state in states.values())
        done = [(worker, result) for worker, result in results if releases or not result.exits]
        if errors := [f"{worker.id}: {result.refusal}" for worker, result in done if result.refusal]:
            raise RequestError("conflict", f"{len(errors)} of {len(workers)} workers have not changed. {errors[0]}")
        return [WorkerAdminStatus(worker.id, result.fingerprint, result.released) for worker, result in done]

    async def _next_state(self, workers: Sequence[AdminWorker], edit: Edit, new_weights: bool) -> AdminState:
        """The new state for workers of one origin. It asks them first, as another router may have changed them."""
        latest = await _send_all(workers, admin.GetLatestState())
        known = [self._pool.state_of(workers[0].origin), *(each.given for each in latest if each.given.generation)]
        state = edit(before := max(known, key=lambda each: each.generation))
        weights_released = "weights" in before.released or any("weights" in each.released for each in latest)
        if not new_weights and not (weights_released and "weights" not in state.released):
            return state
        fingerprints = {each.fingerprint for each in await _send_all(workers, admin.InspectWeights(state.source))}
        if len(fingerprints) > 1:
            raise RequestError("conflict", "The workers found different weights there. Nothing has changed.")
        return structs.replace(state, fingerprint=fingerprints.pop())

    def _workers(self) -> Sequence[AdminWorker]:
        if not (workers := self._pool.list_workers()):
            raise RequestError("unavailable", "No worker has loaded the model yet.")
        return workers


def _with_released(state: AdminState, tags: set[MemoryTag]) -> AdminState:
    return structs.replace(state, released=admin.sorted_tags(tags))


async def _send_all(workers: Sequence[AdminWorker], request: AdminRequest) -> list[AdminResult]:
    results = await asyncio.gather(*(worker.do(request) for worker in workers))
    for worker, result in zip(workers, results, strict=True):
        if result.refusal:
            raise RequestError("conflict" if result.busy else "invalid_request", f"{worker.id}: {result.refusal}")
    return results
