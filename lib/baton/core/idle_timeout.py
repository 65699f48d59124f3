"""A time-out for a peer that has stopped sending. It counts only the time in which this process was listening.

Time is counted in short sleeps. The event loop reads its sockets between any two of them, so neither a pause of the
process nor a busy event loop can make a peer look silent.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_STEPS = 16  # in a time-out, which may therefore end a sixteenth late


class IdleTimer:
    def __init__(self) -> None:
        self.seconds = 0.0

    def reset(self) -> None:
        self.seconds = 0.0

    def suspend(self) -> None:
        """Until the next `reset`."""
        self.seconds = -math.inf


@asynccontextmanager
async def peer_idle_timeout(seconds: float) -> AsyncIterator[IdleTimer]:
    """The block raises TimeoutError once its IdleTimer has not been reset for that long."""
    loop, silence = asyncio.get_running_loop(), IdleTimer()
    step = seconds / _STEPS
    timer: asyncio.TimerHandle

    def count() -> None:
        nonlocal timer
        silence.seconds += step
        if silence.seconds > seconds:
            timeout.reschedule(loop.time())
        else:
            timer = loop.call_later(step, count)

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(step, count)
        try:
            yield silence
        finally:
            timer.cancel()
