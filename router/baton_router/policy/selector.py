"""Selects the workers for a request: filters those that may take it, looks up its prefix, and balances the load."""

import itertools
from functools import partial

from baton.config.spec import Role
from baton.protocol.block_hash import hash_blocks, salted_root
from baton.protocol.job import Job
from baton.protocol.wire import RESERVED_DECODE_TOKENS
from baton.utils.queue_time import QueueTimeTracker
from baton_router.dispatch.request import SUSPECT_LOSSES, Attempt, BlockHashes, Request
from baton_router.policy.disaggregation import PrefillPlacement
from baton_router.policy.elastic import choose_spare, may_lend
from baton_router.policy.load_balancing import CandidateWorker, WorkerPair, choose_pair
from baton_router.policy.prefix_index import PrefixMatches, common_pages
from baton_router.workers.registry import SHORTLIST, WorkerRegistry
from baton_router.workers.state import WorkerState

_MIN_MATCH_SHARE = 1 / 8  # of a prompt. Following a mere system prompt would leave other workers' caches empty.
_MAX_QUEUED_STEPS = 2  # A worker may queue prompt tokens for so many steps, so that it never waits for a router.


class PairSelector:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry, self._index, self._policy = registry, registry.prefix_index, registry.policy

    def select(self, request: Request, now: float) -> WorkerPair | None:
        """None means that the request must wait. Raises RequestError if every pair for its model is incompatible."""
        job, registry = request.job, self._registry
        if pair := (self._policy.shared_queue and self._best(request, now, at_once=True)) or self._best(request, now):
            return pair
        if job.begun:  # A worker that has paused for a weight update still finishes the streams that need its weights.
            paused = (each for each in registry.by_role["decode"] if each.discovered and each.status.paused)
            context = registry.required_context(job)
            return choose_pair(
                [CandidateWorker(each) for each in paused if _may_take(each, request, context, now)], False
            )
        if (incompatible := registry.circuit_breaker.incompatible_pairs()) and self._policy.needs_prefill(job):
            pair = registry.pair_with_model(job)
            if pair and pair.prefill and not registry.pair_with_model(job, incompatible):
                raise incompatible[pair.prefill.worker.status.id, pair.decode.worker.status.id].error()
        return None

    def can_start_at_once(self, job: Job, block_hashes: BlockHashes, now: float) -> bool:
        """Whether workers would admit the job without queueing it. `block_hashes` is a cache for the next call."""
        request = Request(job, 0, QueueTimeTracker(now), now, block_hashes=block_hashes, token_times=[])
        return bool(self._best(request, now, at_once=True))

    def track_prefill(self, request: Request, pair: WorkerPair, placement: PrefillPlacement) -> None:
        """Count a new attempt's prompt as queued on its worker, and as cached wherever it is about to be."""
        attempt = request.attempt
        assert attempt and attempt.prefilling
        chosen = pair.prefill if pair.prefill and placement.remote else pair.decode
        # Decode will probably find so much of the prompt in its cache that it does not join the room.
        declined = placement.remote and attempt.prompt_tokens - pair.decode.cached_tokens <= placement.max_local_tokens
        attempt.expected_hit_tokens = attempt.prompt_tokens if declined else _expected_hit_tokens(request, chosen)
        attempt.decode.unstarted += 1
        attempt.prefilling.prefill_tokens += attempt.prompt_tokens
        attempt.prefilling.expected_hit_tokens += attempt.expected_hit_tokens
        for worker in filter(None, [attempt.decode, None if declined else attempt.prefill]):
            if hashes := request.block_hashes.get(worker.status.root_hash):
                attempt.claims.append((worker, self._index.claim(worker, hashes)))

    def untrack_prefill(self, attempt: Attempt) -> None:
        if attempt.prefilling:
            attempt.decode.unstarted -= 1
            attempt.prefilling.prefill_tokens -= attempt.prompt_tokens
            attempt.prefilling.expected_hit_tokens -= attempt.expected_hit_tokens
        while attempt.claims:
            self._index.release(*attempt.claims.pop())

    def _best(self, request: Request, now: float, at_once: bool = False) -> WorkerPair | None:
        job, matches, failing = request.job, self._match_prefix(request), self._registry.circuit_breaker.open_pairs(now)
        context, needs_prefill = self._registry.required_context(job), self._policy.needs_prefill(job)

        def candidates_among(workers: list[WorkerState]) -> list[CandidateWorker]:
            able = (each for each in workers if each.ready and _may_take(each, request, context, now))
            candidates = [CandidateWorker(each, 0, len(job.prompt)) for each in able]
            for each in candidates if matches else ():
                each.cached_tokens = self._index.tokens(matches, each.worker)
            for each in candidates if job.adapter else ():
                each.needs_lora_load = job.adapter not in each.worker.status.slots
            return candidates

        def choose(workers: list[WorkerState], at_once: bool = at_once) -> WorkerPair | None:
            candidates = candidates_among(workers)
            if at_once:
                candidates = _with_free_capacity(candidates, job, needs_prefill)
            return choose_pair(candidates, needs_prefill, job.fingerprint, failing)

        pair = self._registry.search(choose, matches)
        if not self._registry.roles.spare:
            return pair
        # A spare worker may start a job at once for which every decode worker is too full.
        usual = pair or (self._registry.search(partial(choose, at_once=False), matches) if at_once else None)
        if not usual or not may_lend(job, usual.decode.worker, self._policy):
            return pair
        spare = candidates_among(self._registry.spare_shortlist())
        if at_once:
            spare = [each for each in spare if _can_prefill(each.worker) and _has_pages_for(each, job)]
        chosen = choose_spare(job, usual.decode.worker, spare, self._policy)
        return WorkerPair(chosen, None) if chosen else pair

    def _match_prefix(self, request: Request) -> PrefixMatches:
        job, hashes, matches = request.job, request.block_hashes, []
        for fingerprint, root, page_size in self._registry.hash_schemes:
            if root and fingerprint == job.fingerprint and not job.inputs:
                if root not in hashes:
                    salted = salted_root(root, job.cache_salt, job.adapter)
                    cacheable = ((job.scored_from or len(job.prompt)) - 1) // page_size
                    # Cutting the hashes is quicker than copying a long prompt.
                    hashes[root] = hash_blocks(salted, job.prompt, page_size, job.marks())[:cacheable]
                matches += self._index.match(hashes[root], page_size)
        return [each for each in matches if each[0] >= _MIN_MATCH_SHARE * len(job.prompt)]


def _may_take(worker: WorkerState, request: Request, context: dict[Role, int], now: float) -> bool:
    if worker.stale or now < request.excluded_until.get(worker, 0):
        return False
    if worker.status.context_tokens < context[worker.status.role] or not worker.has_model(request.job):
        return False
    is_suspect = request.consecutive_losses >= SUSPECT_LOSSES
    if is_suspect and any(other.consecutive_losses >= SUSPECT_LOSSES for other in worker.calls.values()):
        return False
    return worker.has_capacity_for(request)


def _expected_hit_tokens(request: Request, chosen: CandidateWorker) -> int:
    """Compare with the worker's latest requests too. The index rounds claims down, and over a burst that adds up."""
    status, pages = chosen.worker.status, 0
    ours = request.block_hashes.get(status.root_hash, []) if chosen.cached_tokens else []
    for other in itertools.islice(reversed(chosen.worker.calls.values()), SHORTLIST if ours else 0):
        pages = max(pages, common_pages(ours, other.block_hashes.get(status.root_hash, [])))
    return max(chosen.cached_tokens, pages * status.page_size)


def _with_free_capacity(candidates: list[CandidateWorker], job: Job, needs_prefill: bool) -> list[CandidateWorker]:
    """Keep the decode workers that would start the job at once. Every prefill worker stays: its cache may pay off."""
    prefills = [each for each in candidates if each.worker.status.role == "prefill"]
    versions = {each.worker.version for each in prefills if _can_prefill(each.worker)}
    decodes = [each for each in candidates if each.worker.status.role == "decode" and _has_pages_for(each, job)]
    return prefills + [
        each for each in decodes if each.worker.version in versions or (not needs_prefill and _can_prefill(each.worker))
    ]


def _can_prefill(worker: WorkerState) -> bool:
    return worker.queued_tokens < _MAX_QUEUED_STEPS * worker.status.batch_tokens


def _has_pages_for(decode: CandidateWorker, job: Job) -> bool:
    """An idle worker takes any job, so that none waits for more pages than exist. So does an encoder, with no pages."""
    worker, load = decode.worker, decode.worker.status.load
    if not worker.requests or not load.pages.total:
        return True
    if load.waiting or worker.requests + len(job.choices) > worker.status.max_requests:
        return False
    attempts = (request.attempt for request in worker.calls.values() if request.attempt)
    unreported = (each for each in attempts if not each.admission or each.trace.started_at >= worker.last_status_at)
    prompts = [*(each.prompt_tokens for each in unreported), len(job.prompt) - decode.cached_tokens]
    growth = worker.requests * RESERVED_DECODE_TOKENS + len(job.choices) * min(job.max_tokens, RESERVED_DECODE_TOKENS)
    needed = 0  # tokens, over all cache groups
    for window in worker.status.window_pages:
        kept = (window + 1) * worker.status.page_size
        needed += growth + sum(min(tokens, kept) if window else tokens for tokens in prompts)
    return needed <= (load.pages.free + load.pages.cached) * worker.status.page_size
