"""Which workers serve a request. Pure, so that it can be tested and simulated without any."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from baton.core.wire import WorkerStatus

Handle = TypeVar("Handle")


@dataclass(frozen=True)
class Candidate(Generic[Handle]):
    """A worker that is ready."""

    handle: Handle
    status: WorkerStatus
    dispatched: int  # by this router, and not yet ended
    last_chosen: int  # lower is longer ago

    @property
    def version(self) -> tuple[str, str]:
        return self.status.revision, self.status.fingerprint

    @property
    def rank(self) -> tuple[int, int]:
        # The worker's own count takes in other routers, and ours takes in what it has not reported yet.
        load = self.status.load
        return max(self.dispatched, load.running + load.waiting), self.last_chosen


@dataclass(frozen=True)
class Pair(Generic[Handle]):
    decode: Candidate[Handle]
    prefill: Candidate[Handle] | None


def choose_pair(
    candidates: Iterable[Candidate[Handle]], disaggregate: bool, fingerprint: str | None = None
) -> Pair[Handle] | None:
    """The least loaded decode worker that has a partner, and the least loaded prefill worker of its revision."""
    ranked = sorted(candidates, key=lambda candidate: candidate.rank)
    prefills = {worker.version: worker for worker in reversed(ranked) if worker.status.role == "prefill"}
    for worker in ranked:
        if worker.status.role != "decode" or fingerprint not in (None, worker.status.fingerprint):
            continue
        if not disaggregate:
            return Pair(worker, None)
        if partner := prefills.get(worker.version):
            return Pair(worker, partner)
    return None
