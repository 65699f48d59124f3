"""A monotonic clock that excludes time in which this process was suspended, for time-outs on peers.

A suspended laptop, a migrating VM or SIGSTOP pauses a process and its peers together. When they continue, every
timer on `time.monotonic` has run out, although nobody was late.
"""

import asyncio
import math
import os
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

PAUSE_SECONDS = 0.75  # a longer gap between two readings is a pause, and does not count
_TICK_SECONDS = 0.25


class _ActiveClock:
    def __init__(self) -> None:
        self.paused = 0.0
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # a child inherits no thread

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._last_read: float | None = None

    def now(self) -> float:
        with self._lock:
            now = time.monotonic()
            if self._last_read is None:
                threading.Thread(target=self._tick, name="clock", daemon=True).start()
            elif now - self._last_read > PAUSE_SECONDS:
                self.paused += now - self._last_read
            self._last_read = now
            return now - self.paused

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self.now()


_clock = _ActiveClock()


def active_time() -> float:
    """Seconds for which this process has been able to run. Never compare it with `time.monotonic`."""
    return _clock.now()


def paused_seconds() -> float:
    """Total seconds for which this process has been suspended: monotonic = active_time + paused_seconds."""
    _clock.now()  # which notices a pause that has just ended
    return _clock.paused


@asynccontextmanager
async def active_timeout(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, but by `active_time`."""
    async with asyncio.timeout(None) as timeout:
        timer = _Timer(timeout, seconds)
        try:
            yield
        finally:
            timer.handle.cancel()


class _Timer:
    """It is a class because a closure that calls itself would leave a reference cycle for each request."""

    def __init__(self, timeout: asyncio.Timeout, seconds: float) -> None:
        self._timeout, self._deadline, self._loop = timeout, active_time() + seconds, asyncio.get_running_loop()
        self.handle = self._loop.call_later(seconds, self._check)

    def _check(self) -> None:
        if (left := self._deadline - active_time()) > 0:
            self.handle = self._loop.call_later(left, self._check)
        else:
            self._timeout.reschedule(self._loop.time())


# A time-out for a peer that has stopped sending. It counts only the time in which this process was listening.
#
# Time is counted in short sleeps. The event loop reads its sockets between any two of them, so neither a pause of the
# process nor a busy event loop can make a peer look silent.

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
