"""A clock and a time-out that exclude the time in which this process was paused.

A suspended laptop, a migrating VM or SIGSTOP pauses a process and its peers together. When they continue, every
timer on `time.monotonic` has expired, although no peer was late.
"""

import asyncio
import math
import os
import threading
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

PAUSE_SECONDS = 0.75  # the active clock's threshold for a pause
_TICK_SECONDS = 0.25
_REMEMBERED_PAUSES = 64
_TIMEOUT_STEPS = 16


class PauseDetector:
    """Counts a gap of more than `threshold` seconds between two ticks as a pause. It reads no clock itself."""

    def __init__(self, threshold: float) -> None:
        self.last_tick = math.inf  # infinite before the first tick
        self.total_seconds = 0.0
        self._threshold = threshold
        self._pauses: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED_PAUSES)  # (start, end)

    def tick(self, now: float) -> None:
        if now - self.last_tick > self._threshold:
            self._pauses.append((self.last_tick, now))
            self.total_seconds += now - self.last_tick
        self.last_tick = now

    def paused_between(self, since: float, now: float) -> float:
        """The paused seconds since `since`, including a pause that no tick has noticed yet."""
        pauses = [*self._pauses, (self.last_tick, now)] if now - self.last_tick > self._threshold else self._pauses
        return sum(end - max(start, since) for start, end in pauses if end > since)


class _ActiveClock(PauseDetector):
    """Ticks on every reading, and from a background thread."""

    def __init__(self) -> None:
        super().__init__(PAUSE_SECONDS)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # A forked child inherits no thread.

    def _reset(self) -> None:
        self._lock, self.last_tick = threading.Lock(), math.inf

    def now(self) -> float:
        with self._lock:
            if self.last_tick == math.inf:
                threading.Thread(target=self._tick_forever, name="clock", daemon=True).start()
            self.tick(time.monotonic())
            return self.last_tick - self.total_seconds

    def _tick_forever(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self.now()


_clock = _ActiveClock()


def active_time() -> float:
    """Monotonic seconds, without pauses. Never compare it with `time.monotonic`."""
    return _clock.now()


def paused_seconds() -> float:
    """Total seconds for which this process has been paused: monotonic = active_time + paused_seconds."""
    _clock.now()  # Notice a pause that has just ended.
    return _clock.total_seconds


class IdleTimer:
    """The countdown of an `active_timeout`."""

    def __init__(self, timeout: asyncio.Timeout, seconds: float) -> None:
        self._timeout, self._loop = timeout, asyncio.get_running_loop()
        self._step_seconds = seconds / _TIMEOUT_STEPS
        self._steps_left: float = _TIMEOUT_STEPS
        self.handle = self._loop.call_later(self._step_seconds, self._step)

    def reset(self) -> None:
        """Start the countdown again, as when the peer has sent something."""
        self._steps_left = _TIMEOUT_STEPS + 1  # The step that is under way does not count.

    def suspend(self) -> None:
        """Stop the countdown until the next `reset`."""
        self._steps_left = math.inf

    def _step(self) -> None:
        self._steps_left -= 1
        if self._steps_left > 0:
            self.handle = self._loop.call_later(self._step_seconds, self._step)
        else:
            self._timeout.reschedule(self._loop.time())


@asynccontextmanager
async def active_timeout(seconds: float) -> AsyncIterator[IdleTimer]:
    """Like `asyncio.timeout`, but the time is counted in 16 short sleeps, so a pause uses up only one of them.

    The event loop reads its sockets between any two sleeps, so a busy loop cannot make a peer look silent either.
    """
    async with asyncio.timeout(None) as timeout:
        timer = IdleTimer(timeout, seconds)
        try:
            yield timer
        finally:
            timer.handle.cancel()
