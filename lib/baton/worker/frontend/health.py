"""Decides whether a worker can go on, from one observation each second.

Seconds are counted in observations, so time for which the frontend was itself frozen does not count.
"""

from baton.protocol.wire import PageCounts

STUCK_SECONDS = 3
MAX_STUCK_SECONDS = 30
MAX_CHANGE_SECONDS = 3600  # A weight update takes as long as loading, and no probe is answered meanwhile.
MAX_QUARANTINED_SHARE = 0.5
QUARANTINE_PATIENCE_SECONDS = 15  # well over what a plain crash of a peer takes to settle
LONGEST_QUARANTINE_SECONDS = 600  # five times the longest wait after a proof. A lost machine never gives one.


class HealthMonitor:
    def __init__(self) -> None:
        self.stuck = False  # Its status says so, and routers move its requests.
        self.must_exit = False  # It has been stuck for too long.
        self.quarantine_exceeded = False  # It drains and exits, since a new process has new pages.
        self._over_limit_seconds = self._quarantine_seconds = 0

    def observe(self, missed_probes: int, pages: PageCounts, change_waits: bool = False) -> None:
        """`change_waits`: it has no job left, and waits to change its weights or memory, which needs every page."""
        self.stuck = missed_probes >= STUCK_SECONDS
        self.must_exit = missed_probes >= MAX_STUCK_SECONDS
        over_limit = pages.quarantined > (0 if change_waits else MAX_QUARANTINED_SHARE * pages.total)
        self._over_limit_seconds = self._over_limit_seconds + 1 if over_limit else 0
        self._quarantine_seconds = self._quarantine_seconds + 1 if pages.quarantined else 0
        self.quarantine_exceeded = (
            self._over_limit_seconds >= QUARANTINE_PATIENCE_SECONDS
            or self._quarantine_seconds >= LONGEST_QUARANTINE_SECONDS
        )
