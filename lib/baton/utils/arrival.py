"""When a request came, and so until when its jobs may wait. It has no clock."""

from dataclasses import dataclass


@dataclass(slots=True)
class Arrival:
    """The jobs of a batch share one, since waiting behind each other is no sign of an overloaded pool."""

    at: float
    _served: int = 0  # jobs that are admitted and have not ended
    _last_ended: float = 0.0

    def job_admitted(self) -> None:
        self._served += 1

    def job_ended(self, now: float) -> None:
        self._served -= 1
        self._last_ended = now

    def waited(self, now: float) -> float:
        """For how long none of its jobs has been served."""
        return 0.0 if self._served else now - max(self.at, self._last_ended)
