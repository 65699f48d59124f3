"""Applies the pool's admin state to every worker, including those that missed a change or started after it."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass

from msgspec import structs

from baton.protocol import admin
from baton.protocol.admin import AdminState, PoolState
from baton.protocol.wire import WorkerStatus
from baton.utils.errors import RequestError
from baton_router.admin.state_store import StateStore
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.workers.connection import WorkerConnection
from baton_router.workers.manager import WorkerManager

log = logging.getLogger(__name__)

POLL_SECONDS, _POLL_SECONDS_IN_A_CHANGE = 0.25, 0.05
RETRY_SECONDS = 10.0
_DRAIN_SECONDS = 600.0


@dataclass
class _AdminWorker:
    id: str
    origin: str
    do: Callable[[admin.AdminRequest], Coroutine[None, None, admin.AdminResult]]


class AdminStateSync:
    """The router's `AdminWorkers`."""

    def __init__(self, manager: WorkerManager, dispatcher: Dispatcher, store: StateStore, upgrading: bool) -> None:
        self._connections, self._dispatcher, self._store = manager.connections, dispatcher, store
        self._upgrading = upgrading
        self._in_flight: set[tuple[str, WorkerConnection]] = set()  # A worker has at most one task of each kind.

    def list_workers(self) -> list[_AdminWorker]:
        """Up-to-date workers come first. One that is still loading is left out, and catches up later."""
        connected = [(each.worker, each) for each in self._connections.values() if each.worker]
        connected.sort(key=lambda pair: pair[0].behind)
        loaded = [(worker.status, connection) for worker, connection in connected if worker.status.fingerprint]
        return [_AdminWorker(status.id, status.origin, connection.call_admin) for status, connection in loaded]

    def state_of(self, origin: str) -> AdminState:
        return self._dispatcher.registry.admin_state(origin)

    async def commit(self, states: dict[str, AdminState]) -> dict[str, AdminState]:
        """Generations are timestamps, so when two routers make a change, the later one wins."""
        if self._upgrading:
            raise RequestError("conflict", "The pool is being upgraded, so nothing has changed. Try again afterwards.")
        now = time.time_ns() // 1000
        states = {key: structs.replace(each, generation=max(each.generation + 1, now)) for key, each in states.items()}
        await self._store.save(PoolState(admin=states))
        self._dispatcher.registry.set_admin_states(states)
        return states

    async def run(self, changing: asyncio.Lock) -> None:
        """`changing` is held while an admin request applies a change itself."""
        async with asyncio.TaskGroup() as tasks:

            def start(kind: str, connection: WorkerConnection, work: Coroutine[None, None, None]) -> None:
                if (kind, connection) in self._in_flight:
                    return work.close()
                self._in_flight.add((kind, connection))
                tasks.create_task(work).add_done_callback(lambda _: self._in_flight.remove((kind, connection)))

            while True:
                await asyncio.sleep(_POLL_SECONDS_IN_A_CHANGE if changing.locked() else POLL_SECONDS)
                for connection in self._connections.values():
                    if not (worker := connection.worker):
                        continue
                    if worker.status.state_version not in (None, self._store.state.version):
                        start("sync", connection, self._sync(connection, worker.status))
                    if worker.status.unpinned:
                        start("pin", connection, self._pin(worker.status.unpinned))
                    if worker.behind and worker.status.fingerprint and not changing.locked():
                        start("catch up", connection, self._catch_up(connection, worker.status.origin))
                self._dispatcher.release_paused_workers(time.monotonic())

    async def _sync(self, connection: WorkerConnection, status: WorkerStatus) -> None:
        """Copy the stored pool state between the router and the worker, from whichever has the newer one."""
        if (status.state_version or 0) > self._store.state.version:
            self._store.update((await connection.call_admin(admin.GetLatestState())).stored)
        else:
            await connection.call_admin(admin.SyncPoolState(self._store.state))

    async def _pin(self, commits: dict[str, str]) -> None:
        with suppress(RequestError):  # The worker's next status asks again.
            await self._store.save(PoolState(commits=commits))

    async def _catch_up(self, connection: WorkerConnection, origin: str) -> None:
        error = (await connection.call_admin(admin.ApplyAdminState(self.state_of(origin), _DRAIN_SECONDS))).refusal
        if error and error != connection.admin_error:
            log.error(
                "The worker at %s gets no requests, as it cannot take the pool's state. %s", connection.url, error
            )
        connection.admin_error = error
        await asyncio.sleep(RETRY_SECONDS if error else POLL_SECONDS)
