"""The sequences that have no pages yet, next first. There may be thousands, so no step should have to walk them."""

from bisect import bisect_left
from collections.abc import Iterator

from baton.engine.sequence import Sequence

_Rank = tuple[bool, int, int, int]


class WaitingQueue:
    """Jobs that have begun come first, then those of lower priority, then those that came sooner."""

    def __init__(self) -> None:
        self.tokens = 0  # that this worker will have to compute for them
        self._order: list[Sequence] = []
        self._entries: dict[Sequence, tuple[_Rank, int]] = {}

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Sequence]:
        """Each may be discarded as it comes, and one that is added in its place comes next."""
        order, index = self._order, 0
        while index < len(order):
            yield (sequence := order[index])
            index += sequence in self._entries

    def add(self, sequence: Sequence, tokens: int) -> None:
        job, leader = sequence.job, sequence.family.leader
        begun = job.begun or sequence.admissions > 0 or sequence.number != leader
        rank = not begun, job.priority, leader, sequence.number
        self._order.insert(self._place(rank), sequence)
        self._entries[sequence] = rank, tokens
        self.tokens += tokens

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._entries:
            del self._order[self._place(self._entries[sequence][0])]
            self.tokens -= self._entries.pop(sequence)[1]

    def _place(self, rank: _Rank) -> int:
        return bisect_left(self._order, rank, key=lambda sequence: self._entries[sequence][0])
