"""Tracks how long a request has been queued, for the queue time-out."""

from dataclasses import dataclass


@dataclass(slots=True)
class QueueTimeTracker:
    """All jobs of a batch request share one, because jobs that wait behind each other are no sign of overload."""

    at: float
    _running: int = 0  # jobs that are admitted and have not ended
    _last_ended: float = 0.0

    def job_admitted(self) -> None:
        self._running += 1

    def job_ended(self, now: float) -> None:
        self._running -= 1
        self._last_ended = now

    def waited(self, now: float) -> float:
        """The seconds for which none of the request's jobs has been running."""
        return 0.0 if self._running else now - max(self.at, self._last_ended)
