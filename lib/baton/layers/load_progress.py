"""Logs how far a model's weights have loaded."""

import logging
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 5


class LoadProgress:
    def __init__(self, bytes_read: Callable[[], int], clock: Callable[[], float] = time.monotonic) -> None:
        self._bytes_read, self._clock = bytes_read, clock
        self._start = self._last_line = clock()

    def update(self, fraction: float) -> None:
        if (now := self._clock()) - self._last_line >= INTERVAL_SECONDS:
            self._last_line = now
            log.info("Loading weights: %d%%, %s", 100 * fraction, self._figures(now))

    def finish(self) -> None:
        log.info("Read the weights: %s", self._figures(self._clock()))

    def _figures(self, now: float) -> str:
        mebibytes, seconds = self._bytes_read() / (1 << 20), now - self._start
        return f"{mebibytes:,.0f} MiB in {seconds:.1f} s ({mebibytes / max(seconds, 1e-9):,.0f} MiB/s)"
