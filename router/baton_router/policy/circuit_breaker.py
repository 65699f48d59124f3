"""The pairs whose handovers have failed. Both workers of such a pair go on serving with others."""

from dataclasses import dataclass

from baton.protocol.job import Failed

FIRST_SECONDS, LONGEST_SECONDS = 1.0, 30.0
PROBE_SECONDS = 6.0  # longer than a handover takes to fail

Ids = tuple[str, str]  # of the prefill and the decode worker


@dataclass
class _Entry:
    failure: Failed
    until: float
    seconds: float
    probed: bool = False


class CircuitBreaker:
    def __init__(self) -> None:
        self._entries: dict[Ids, _Entry] = {}

    def avoided(self, now: float) -> set[Ids]:
        return {pair for pair, entry in self._entries.items() if now < entry.until}

    def failure(self, pair: Ids) -> Failed | None:
        entry = self._entries.get(pair)
        return entry.failure if entry else None

    def tried(self, pair: Ids, now: float) -> None:
        """One request finds out whether the pair works again, and the others stay away meanwhile."""
        if entry := self._entries.get(pair):
            entry.until, entry.probed = now + PROBE_SECONDS, True

    def failed(self, pair: Ids, failure: Failed, now: float) -> None:
        entry = self._entries.get(pair)
        if not entry or entry.probed:  # the rooms that fail together count once
            seconds = min(2 * entry.seconds, LONGEST_SECONDS) if entry else FIRST_SECONDS
            self._entries[pair] = _Entry(failure, now + seconds, seconds)

    def worked(self, pair: Ids) -> None:
        self._entries.pop(pair, None)

    def forget(self, worker: str) -> None:
        self._entries = {pair: entry for pair, entry in self._entries.items() if worker not in pair}
