"""The sequences that have no pages yet, next first. There may be thousands, so no step should have to walk them."""

from collections.abc import Iterator

from baton.engine.sequence import Sequence


class WaitingQueue:
    def __init__(self) -> None:
        self.tokens = 0  # that this worker will have to compute for them
        self._sequences: dict[Sequence, int] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        """Each may be discarded as it comes."""
        return iter(list(self._sequences))

    def add(self, sequence: Sequence, first: bool = False) -> None:
        self._sequences[sequence] = tokens = 0 if sequence.remote else len(sequence.tokens)
        if first:
            self._sequences = {sequence: tokens} | self._sequences
        self.tokens += tokens

    def discard(self, sequence: Sequence) -> None:
        self.tokens -= self._sequences.pop(sequence, 0)
