"""Which workers serve a request. Pure, so that it can be tested and simulated without any."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from baton.protocol.wire import WorkerStatus

Handle = TypeVar("Handle")

_QUEUED_PER_CACHED_TOKEN = 4  # more than 1, since computing a prefix again also delays others and evicts theirs
_LEAD_REQUESTS, _LEAD_SHARE = 8, 0.2  # how much busier than others a decode worker may get for having a whole prompt
_QUEUED_PER_REQUEST = 4096  # prompt tokens that it has yet to read weigh as much as one more answer
_SLOT_REQUESTS, _SLOT_TOKENS = 4, 2048  # what an adapter in a slot is worth, on decode and on prefill
_TELLING_TOKENS = 1024  # a shorter prompt earns less of that lead


@dataclass(slots=True)
class Candidate(Generic[Handle]):
    """A worker that is ready."""

    handle: Handle
    status: WorkerStatus
    dispatched: int  # by this router, and not yet ended
    last_chosen: int  # lower is longer ago
    dispatched_tokens: int = 0  # of this router's prompts that it has yet to compute
    overcounted_tokens: int = 0  # in the queue that it reports, since its cache should supply them
    cached_tokens: int = 0  # of the prompt in question
    prompt_tokens: int = 0
    lacks_slot: bool = False  # it would first have to load the request's adapter, and perhaps wait for a slot

    @property
    def version(self) -> tuple[str, str, str]:
        return self.status.revision, self.status.fingerprint, self.status.files_digest

    @property
    def requests(self) -> int:
        # The worker's own count takes in other routers, and ours takes in what it has not reported yet.
        return max(self.dispatched, self.status.load.running + self.status.load.waiting)

    @property
    def queued_tokens(self) -> int:
        return max(self.dispatched_tokens, self.status.load.queued_tokens - self.overcounted_tokens)

    def rank(self, colocated: bool) -> tuple[float, int, int]:
        """Its load less what its cache is worth. That is bounded, so a hot prefix spreads to more workers."""
        requests = self.requests
        if self.status.role == "prefill":
            queued = self.queued_tokens + _SLOT_TOKENS * self.lacks_slot
            return queued - _QUEUED_PER_CACHED_TOKEN * self.cached_tokens, requests, self.last_chosen
        share = self.cached_tokens / max(self.prompt_tokens, _TELLING_TOKENS)
        load = requests + self.queued_tokens / _QUEUED_PER_REQUEST + _SLOT_REQUESTS * self.lacks_slot
        lead = share * (_LEAD_REQUESTS + _LEAD_SHARE * requests)
        if colocated:  # What it lacks is then computed, not just sent, so a long prefix is worth what it is on prefill.
            lead = max(lead, _QUEUED_PER_CACHED_TOKEN * self.cached_tokens / _QUEUED_PER_REQUEST)
        return load - lead, requests, self.last_chosen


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
    """The best decode worker that can serve, with the best prefill worker of its revision, if any.

    `avoided` holds the ids of prefill and decode workers that are not to be paired.
    """
    ranked = list(candidates)
    colocated = not any(worker.status.role == "prefill" for worker in ranked)
    ranked.sort(key=lambda worker: worker.rank(colocated))
    prefills = [worker for worker in ranked if worker.status.role == "prefill"]
    for worker in ranked:
        if worker.status.role == "decode" and fingerprint in (None, worker.status.fingerprint):
            for partner in prefills:
                if partner.version == worker.version and (partner.status.id, worker.status.id) not in avoided:
                    return Pair(worker, partner)
            if not needs_prefill:
                return Pair(worker, None)
    return None
