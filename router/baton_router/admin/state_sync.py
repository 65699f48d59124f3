"""The pool as its administrator sees it. A worker that missed a change, or started after it, is made to catch up."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass

from msgspec import structs

from baton.protocol.admin import (
    AdminRequest,
    AdminResult,
    AdminState,
    ApplyAdminState,
    GetLatestState,
    PoolState,
    SyncPoolState,
)
from baton.protocol.wire import Drained, WorkerStatus
from baton.utils.errors import RequestError
from baton_router.admin.state_store import StateStore
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.dispatch.request import WorkerState
from baton_router.workers.connection import WorkerConnection
from baton_router.workers.manager import WorkerManager

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.25
RETRY_SECONDS = 10.0
_CHANGING_LOOK_SECONDS = 0.05
_DRAIN_SECONDS = 600.0


@dataclass
class _Hand:
    id: str
    origin: str
    worker: WorkerConnection

    async def do(self, errand: AdminRequest) -> AdminResult:
        return await self.worker.errand(errand)


class AdminStateSync:
    def __init__(self, fleet: WorkerManager, dispatcher: Dispatcher, store: StateStore, upgrading: bool) -> None:
        self._upgrading = upgrading
        self._fleet, self._dispatcher, self._roster, self._store = fleet, dispatcher, dispatcher.registry, store
        self._under_way: set[tuple[str, WorkerConnection]] = set()  # each kind of errand, at most once for each worker

    def list_workers(self) -> Sequence[_Hand]:
        """Those that have caught up come first. One that has yet to load will catch up by itself."""
        linked = [(worker.member, worker) for worker in self._fleet.workers.values() if worker.member]
        linked.sort(key=lambda pair: pair[0].behind)
        return [_Hand(each.status.id, each.status.origin, worker) for each, worker in linked if each.status.fingerprint]

    def state_of(self, origin: str) -> AdminState:
        return self._roster.state_of(origin)

    async def commit(self, states: dict[str, AdminState]) -> dict[str, AdminState]:
        """Generations are timestamps, so when two routers make a change, the later one wins."""
        if self._upgrading:
            raise RequestError("conflict", "The pool is being upgraded, so nothing has changed. Try again afterwards.")
        now = time.time_ns() // 1000
        states = {key: structs.replace(each, generation=max(each.generation + 1, now)) for key, each in states.items()}
        await self._store.save(PoolState(admin=states))
        apply_newer_states(self._dispatcher, PoolState(admin=states))
        return states

    async def keep_in_step(self, changing: asyncio.Lock) -> None:
        async with asyncio.TaskGroup() as tasks:

            def start(kind: str, worker: WorkerConnection, errand: Coroutine[None, None, None]) -> None:
                if (kind, worker) in self._under_way:
                    return errand.close()
                self._under_way.add((kind, worker))
                tasks.create_task(errand).add_done_callback(lambda _: self._under_way.remove((kind, worker)))

            while True:
                await asyncio.sleep(_CHANGING_LOOK_SECONDS if changing.locked() else LOOK_SECONDS)
                paused = []
                for worker in self._fleet.workers.values():
                    if not (member := worker.member):
                        continue
                    status = member.status
                    if status.state_version not in (None, self._store.state.version):
                        start("sync", worker, self._sync(worker, status))
                    if status.unpinned:
                        start("pin", worker, self._pin(status.unpinned))
                    if member.behind and status.fingerprint and not changing.locked():
                        start("catch up", worker, self._catch_up(worker, status.origin))
                    if status.paused and status.role == "decode":
                        paused.append(member)
                self._release(paused)

    async def _sync(self, worker: WorkerConnection, status: WorkerStatus) -> None:
        """The stored state passes to whichever of the two has the older one."""
        if (status.state_version or 0) > self._store.state.version:
            self._store.take((await worker.errand(GetLatestState())).stored)
        else:
            await worker.errand(SyncPoolState(self._store.state))

    async def _pin(self, commits: dict[str, str]) -> None:
        with suppress(RequestError):  # The worker's next status asks again.
            await self._store.save(PoolState(commits=commits))

    async def _catch_up(self, worker: WorkerConnection, origin: str) -> None:
        refusal = (await worker.errand(ApplyAdminState(self.state_of(origin), _DRAIN_SECONDS))).refusal
        if refusal and refusal != worker.fault:
            log.error("The worker at %s gets no requests, as it cannot take the pool's state. %s", worker.url, refusal)
        worker.fault = refusal
        await asyncio.sleep(RETRY_SECONDS if refusal else LOOK_SECONDS)

    def _release(self, paused: list[WorkerState]) -> None:
        """Let these workers change, once no stream here needs their weights or other workers go on serving those."""
        for fingerprint in {each.status.fingerprint for each in paused}:
            served = self._roster.any_pair(False, fingerprint)
            if served or self._dispatcher.finish_streams(fingerprint, time.monotonic()):
                for member in (each for each in paused if each.status.fingerprint == fingerprint):
                    member.link.send(Drained(member.status.given.generation))


def apply_newer_states(dispatcher: Dispatcher, state: PoolState) -> None:
    """Make workers adopt each admin state in `state` that is newer than the router's."""
    for origin, wanted in state.admin.items():
        if wanted.generation > dispatcher.registry.state_of(origin).generation:
            dispatcher.registry.want(origin, wanted)
