"""Ends a worker that cannot recover by itself, so that a new process takes its place."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from baton.api.http.server import wait_until
from baton.utils.errors import BatonError
from baton.worker.commit_pins import FILE_LAG_SECONDS, commit_in_file, state_in_file
from baton.worker.frontend.frontend import Frontend
from baton.worker.frontend.health import CHANGE_PATIENCE_SECONDS, HealthMonitor

log = logging.getLogger(__name__)


async def watch(front: Frontend, drain: Callable[[], Awaitable[None]]) -> None:
    """It ends only by raising."""
    health, changing_seconds, age_seconds = HealthMonitor(), 0, 0
    while not health.quarantine_exceeded:
        await asyncio.sleep(1)
        pages = front.engine.load.pages
        changing_seconds = changing_seconds + 1 if front.changing else 0
        if changing_seconds > CHANGE_PATIENCE_SECONDS:
            raise BatonError(f"The engine has been changing its weights or memory for {CHANGE_PATIENCE_SECONDS} s")
        if front.changing:
            front.engine.missed_probes = 0
        health.observe(front.engine.missed_probes, pages, change_waits=front.paused and not front.engine.jobs)
        if health.hopeless:
            raise BatonError(f"The engine has been stuck for {front.engine.missed_probes} s")
        if front.stuck != health.stuck:
            front.stuck = health.stuck
            log.warning("The engine is stuck" if front.stuck else "The engine runs again")
            front.announce()
        if front.started and not front.changing:
            front.engine.probe()
        age_seconds += 1
        if age_seconds > FILE_LAG_SECONDS and front.pins.version == 0:  # No router has the state: no operator runs.
            front.sync(await asyncio.to_thread(state_in_file, front.settings))
        # It waits for the file, which is where the next process will learn of the commit.
        if (commit := front.pins.overruled_by) and commit == await asyncio.to_thread(commit_in_file, front.settings):
            await drain()
            raise BatonError(f"This worker has commit {front.loaded().card.commit}, and its pool has pinned {commit}")
    await drain()
    await wait_until(lambda: not front.paused, 1)  # for a change to be told that this worker exits
    raise BatonError(f"{pages.quarantined} of {pages.total} KV pages are quarantined for a peer that is silent")
