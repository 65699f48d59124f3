"""Cache-aware load balancing. The worker of each role with the lowest cost is chosen:

    prefill, in tokens:   queued + 2048 * needs_lora_load - 4 * cached + (queued + prompt - cached) * (1 / share - 1)
    decode, in requests:  requests + queued / 4096 + 4 * needs_lora_load - bonus
    bonus = (8 + 0.2 * requests) * cached / max(prompt, 1024)

`queued` is the prompt tokens that the worker has yet to compute, and `cached` those of this prompt that it has cached.
`share` is the part of its time that a prefill worker has for prompts, which is 1 unless it has streams.
The cache's worth is bounded, so a hot prefix spreads to more workers as their load grows.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from baton_router.dispatch.request import Request
from baton_router.workers.state import WorkerState

_CACHED_TOKEN_WEIGHT = 4  # Above 1, since recomputing a prefix also delays other requests and evicts their pages.
_TOKENS_PER_REQUEST = 4096
_BONUS_REQUESTS, _BONUS_SHARE, _BONUS_MIN_PROMPT = 8, 0.2, 1024
_LORA_LOAD_REQUESTS, _LORA_LOAD_TOKENS = 4, 2048


@dataclass(slots=True)
class CandidateWorker:
    """A worker that could take a request, with what it has cached for that request."""

    worker: WorkerState
    cached_tokens: int = 0
    prompt_tokens: int = 0
    needs_lora_load: bool = False  # The request's adapter is in none of the worker's LoRA slots.

    def cost(self, colocated: bool) -> tuple[float, int, int]:
        """Ties go to the worker with fewer requests, then to the one that was chosen longest ago."""
        worker = self.worker
        if worker.status.role == "decode":
            return self.decode_cost(colocated)
        queued, cached = worker.queued_tokens, self.cached_tokens
        cost = queued + _LORA_LOAD_TOKENS * self.needs_lora_load - _CACHED_TOKEN_WEIGHT * cached
        slowdown = (queued + self.prompt_tokens - cached) * (1 / worker.prefill_share - 1)
        return cost + slowdown, worker.requests, worker.last_call

    def decode_cost(self, colocated: bool) -> tuple[float, int, int]:
        requests, queued, cached = self.worker.requests, self.worker.queued_tokens, self.cached_tokens
        load = requests + queued / _TOKENS_PER_REQUEST + _LORA_LOAD_REQUESTS * self.needs_lora_load
        bonus = cached / max(self.prompt_tokens, _BONUS_MIN_PROMPT) * (_BONUS_REQUESTS + _BONUS_SHARE * requests)
        if colocated:  # With no prefill worker, decode computes what it lacks, so its cache is worth as much.
            bonus = max(bonus, _CACHED_TOKEN_WEIGHT * cached / _TOKENS_PER_REQUEST)
        return load - bonus, requests, self.worker.last_call


@dataclass(slots=True)
class WorkerPair:
    decode: CandidateWorker  # It may be a spare prefill worker, which then has no partner.
    prefill: CandidateWorker | None


def choose_pair(
    candidates: Iterable[CandidateWorker],
    needs_prefill: bool,
    fingerprint: str | None = None,
    excluded: Container[tuple[str, str]] = (),
) -> WorkerPair | None:
    """The best decode worker that can serve, with the best prefill worker of the same version if there is one.

    `excluded` holds the (prefill id, decode id) of pairs that must not be chosen.
    """
    ranked = list(candidates)
    colocated = not any(each.worker.status.role == "prefill" for each in ranked)
    ranked.sort(key=lambda each: each.cost(colocated))
    prefills = [each for each in ranked if each.worker.status.role == "prefill"]
    for decode in ranked:
        if (status := decode.worker.status).role == "decode" and fingerprint in (None, status.fingerprint):
            for prefill in prefills:
                ids = prefill.worker.status.id, status.id
                if prefill.worker.version == decode.worker.version and ids not in excluded:
                    return WorkerPair(decode, prefill)
            if not needs_prefill:
                return WorkerPair(decode, None)
    return None


def requests_to_rebalance(new: WorkerState, workers: list[WorkerState]) -> list[Request]:
    """The requests to take back for a worker that has become ready: the newest 1/n of each of n peers' queues."""
    kind = new.status.role, new.status.fingerprint
    peers = [each for each in workers if each.ready and (each.status.role, each.status.fingerprint) == kind]
    surplus: list[Request] = []
    for peer in peers:
        if peer is not new and peer.status.load.waiting:
            queued = [request for request in peer.calls.values() if _is_queued(request, peer)]
            surplus += queued[len(queued) - min(len(queued), peer.status.load.waiting) // len(peers) :]
    return surplus


def _is_queued(request: Request, worker: WorkerState) -> bool:
    attempt = request.attempt
    return bool(attempt and not attempt.running and worker not in attempt.admitted_by and not request.job.begun)
