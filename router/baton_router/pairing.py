"""Which workers serve a request. Pure, so that it can be tested and simulated without any."""

from collections.abc import Container, Iterable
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
    dispatched_tokens: int = 0  # of this router's prompts that it has yet to finish

    @property
    def version(self) -> tuple[str, str]:
        return self.status.revision, self.status.fingerprint

    @property
    def requests(self) -> int:
        # The worker's own count takes in other routers, and ours takes in what it has not reported yet.
        return max(self.dispatched, self.status.load.running + self.status.load.waiting)

    @property
    def queued_tokens(self) -> int:
        return max(self.dispatched_tokens, self.status.load.queued_tokens)

    @property
    def rank(self) -> tuple[int, int, int]:
        return self.queued_tokens if self.status.role == "prefill" else 0, self.requests, self.last_chosen


@dataclass(frozen=True)
class Pair(Generic[Handle]):
    decode: Candidate[Handle]
    prefill: Candidate[Handle] | None


def choose_pair(
    candidates: Iterable[Candidate[Handle]],
    needs_prefill: bool,
    fingerprint: str | None = None,
    avoided: Container[tuple[str, str]] = (),
) -> Pair[Handle] | None:
    """The least loaded decode worker that can serve, with the least loaded prefill worker of its revision, if any.

    `avoided` holds the ids of prefill and decode workers that are not to be paired.
    """
    ranked = sorted(candidates, key=lambda candidate: candidate.rank)
    prefills = [worker for worker in ranked if worker.status.role == "prefill"]
    for worker in ranked:
        if worker.status.role == "decode" and fingerprint in (None, worker.status.fingerprint):
            for partner in prefills:
                if partner.version == worker.version and (partner.status.id, worker.status.id) not in avoided:
                    return Pair(worker, partner)
            if not needs_prefill:
                return Pair(worker, None)
    return None
