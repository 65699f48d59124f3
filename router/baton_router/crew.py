"""The pool as its administrator sees it. A worker that missed a change, or started after it, is made to catch up."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from baton.core.admin import AdminState, Adopt, Errand, Outcome
from baton_router.fleet import Fleet
from baton_router.roster import Roster
from baton_router.worker import Worker

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
RETRY_SECONDS = 10.0
_DRAIN_SECONDS = 600.0


@dataclass
class _Hand:
    id: str
    origin: str
    worker: Worker

    async def do(self, errand: Errand) -> Outcome:
        return await self.worker.errand(errand)


class PoolCrew:
    def __init__(self, fleet: Fleet, roster: Roster) -> None:
        self._fleet, self._roster = fleet, roster
        self._catching_up: set[Worker] = set()

    def hands(self) -> Sequence[_Hand]:
        """Those that have caught up come first. One that has yet to load will catch up by itself."""
        linked = [(worker.member, worker) for worker in self._fleet.workers.values() if worker.member]
        linked.sort(key=lambda pair: pair[0].behind)
        return [_Hand(each.status.id, each.status.origin, worker) for each, worker in linked if each.status.fingerprint]

    def state_of(self, origin: str) -> AdminState:
        return self._roster.state_of(origin)

    def commit(self, origin: str, state: AdminState) -> AdminState:
        """By the clock, so that of two routers' changes the later wins."""
        state = structs.replace(state, generation=max(state.generation + 1, time.time_ns() // 1000))
        self._roster.want(origin, state)
        return state

    async def keep_in_step(self, changing: asyncio.Lock) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(LOOK_SECONDS)
                for worker in () if changing.locked() else {*self._fleet.workers.values()} - self._catching_up:
                    if (member := worker.member) and member.behind and member.status.fingerprint:
                        self._catching_up.add(worker)
                        tasks.create_task(self._catch_up(worker, member.status.origin))

    async def _catch_up(self, worker: Worker, origin: str) -> None:
        refusal = (await worker.errand(Adopt(self.state_of(origin), _DRAIN_SECONDS))).refusal
        if refusal and refusal != worker.fault:
            log.error("The worker at %s gets no requests, as it cannot take the pool's state. %s", worker.url, refusal)
        worker.fault = refusal
        await asyncio.sleep(RETRY_SECONDS if refusal else LOOK_SECONDS)
        self._catching_up.remove(worker)
