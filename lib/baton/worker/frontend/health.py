"""Whether a worker can go on, judged from one look each second.

Seconds are counted in looks, so that time for which the front was itself frozen counts against nobody.
"""

from baton.protocol.wire import PageCounts

STUCK_SECONDS = 3
STUCK_PATIENCE_SECONDS = 30
CHANGE_PATIENCE_SECONDS = 3600  # it takes as long as loading does, and no probe is answered meanwhile
MAX_QUARANTINED_SHARE = 0.5
QUARANTINE_PATIENCE_SECONDS = 15  # well over what a plain crash of a peer takes to settle
LONGEST_QUARANTINE_SECONDS = 600  # five times the longest wait after a proof. A lost machine never gives one.


class HealthMonitor:
    def __init__(self) -> None:
        self.stuck = False  # the worker says so, and routers move its requests
        self.hopeless = False  # it exits
        self.quarantine_exceeded = False  # by its quarantine. It drains and exits, since a new process has new pages.
        self._crowded_seconds = self._quarantine_seconds = 0

    def observe(self, missed_probes: int, pages: PageCounts, change_waits: bool = False) -> None:
        """`change_waits`: it has no job left, and waits to change its weights or memory, which needs every page."""
        self.stuck = missed_probes >= STUCK_SECONDS
        self.hopeless = missed_probes >= STUCK_PATIENCE_SECONDS
        crowded = pages.quarantined > (0 if change_waits else MAX_QUARANTINED_SHARE * pages.total)
        self._crowded_seconds = self._crowded_seconds + 1 if crowded else 0
        self._quarantine_seconds = self._quarantine_seconds + 1 if pages.quarantined else 0
        self.quarantine_exceeded = (
            self._crowded_seconds >= QUARANTINE_PATIENCE_SECONDS
            or self._quarantine_seconds >= LONGEST_QUARANTINE_SECONDS
        )
