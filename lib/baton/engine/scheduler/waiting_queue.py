"""The sequences that have no pages yet, in the order of a FairQueue. There may be thousands."""

from collections.abc import Iterator
from typing import Protocol

from baton.engine.scheduler.sequence import Sequence
from baton.utils.fair_queue import FairQueue, TenantUsage


class AdmissionGate(Protocol):
    """Why a sequence may have to stay in the queue. It is made from the running ones, for one `admit`."""

    def holds_back(self, sequence: Sequence) -> bool: ...

    def add(self, sequence: Sequence) -> None:
        """It has been admitted."""


class WaitingQueue:
    def __init__(self) -> None:
        self.tokens = 0  # that this worker will have to compute for them
        self.remote: set[Sequence] = set()  # those whose prompt a peer is to compute
        self._queue = FairQueue[Sequence]()
        self._tokens: dict[Sequence, int] = {}
        self._parked: dict[Sequence, None] = {}  # out of the order while they wait for something else

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def slots(self) -> TenantUsage:
        """Of the running sequences."""
        return self._queue.held

    def by_tenant(self) -> Iterator[Iterator[Sequence]]:
        """Each tenant's sequences that wait only for admission, next first."""
        return map(self._unblocked, self._queue.by_tenant())

    def may_preempt(self) -> bool:
        """Whether some tenant's next sequence may preempt a running one."""
        firsts = (next(sequences, None) for sequences in self.by_tenant())
        return any(first and self.slots.has_larger_owner(first.owner) for first in firsts)

    def add(self, sequence: Sequence, tokens: int) -> None:
        self._tokens[sequence] = tokens
        self.tokens += tokens
        if sequence.remote:
            self.remote.add(sequence)
        self._enqueue(sequence)

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._tokens:
            self.tokens -= self._tokens.pop(sequence)
            self.remote.discard(sequence)
            self._parked.pop(sequence, None)
            self._queue.discard(sequence)

    def take_slot(self, sequence: Sequence) -> None:
        self.discard(sequence)
        self._queue.add_held_slots(sequence.owner, 1)

    def release_slot(self, sequence: Sequence) -> None:
        self._queue.add_held_slots(sequence.owner, -1)

    def unpark(self) -> None:
        for sequence in [each for each in self._parked if not each.waits]:
            del self._parked[sequence]
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        job = sequence.job
        begun = job.begun or sequence.admissions > 0 or sequence.number != sequence.seq_group.leader
        self._queue.add(sequence, sequence.owner, sequence.number, job.priority, begun)

    def _unblocked(self, sequences: Iterator[Sequence]) -> Iterator[Sequence]:
        for sequence in sequences:
            if sequence not in self._tokens:
                continue  # Its job has failed since the iteration began.
            if sequence.waits:
                self._queue.discard(sequence)
                self._parked[sequence] = None
            else:
                yield sequence
