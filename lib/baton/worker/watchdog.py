"""Ends a worker that cannot recover by itself, so that a new process takes its place."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from baton.core.errors import BatonError
from baton.worker.front import Front

log = logging.getLogger(__name__)

# Seconds are counted in rounds, so that time for which this process was itself frozen counts against nobody.
STUCK_SECONDS = 3  # then the worker says so, and routers move its requests
STUCK_PATIENCE_SECONDS = 30
MAX_QUARANTINED_SHARE = 0.5
QUARANTINE_PATIENCE_SECONDS = 15  # well over what a plain crash of a peer takes to settle


async def watch(front: Front, drain: Callable[[], Awaitable[None]]) -> None:
    """It ends only by raising."""
    seconds_over = 0
    while seconds_over < QUARANTINE_PATIENCE_SECONDS:
        await asyncio.sleep(1)
        if front.started:
            _check_engine(front)
        pages = front.engine.load.pages
        seconds_over = seconds_over + 1 if pages.quarantined > MAX_QUARANTINED_SHARE * pages.total else 0
    # Pages that a silent peer may still touch cannot be freed, but a new process has new pages.
    await drain()
    raise BatonError(f"{pages.quarantined} of {pages.total} KV pages are quarantined for a peer that is silent")


def _check_engine(front: Front) -> None:
    seconds = front.engine.missed_probes
    if seconds >= STUCK_PATIENCE_SECONDS:
        raise BatonError(f"The engine has been stuck for {seconds} s")
    if front.stuck != (seconds >= STUCK_SECONDS):
        front.stuck = not front.stuck
        log.warning("The engine is stuck" if front.stuck else "The engine runs again")
        front.announce()
    front.engine.probe()
