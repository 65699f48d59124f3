"""Conditional disaggregation: whether a prompt is prefilled remotely, or locally by its decode worker.

Under `disaggregate: auto` the router sends decode the largest number n of uncached tokens for which

    1.25 * (decode's queue + prefilling n tokens on decode) / share <= prefill's queue + remote prefill + KV transfer

Each term is in seconds, from the workers' step cost models. `share` is the fraction of decode's time that chunked
prefill may use within the ITL target, or 1 if decode is idle. With no target it is also 1 until decode's first stream
begins. Only decode knows for sure how much of the prompt it has cached, so it makes the final choice.

Workers that share a machine's cores are no faster together than one is with all the cores. So there decode prefills
every prompt if an ITL target is so loose that share >= 0.9 with no load. A split under load would take cores from
decode, lengthen its step, and so cause more splits. So it splits again only when its step leaves no time for a chunk.
"""

import math
from dataclasses import dataclass, replace

from msgspec import structs

from baton.protocol.job import Job
from baton.protocol.step_cost import NO_TARGET, StepCostModel
from baton.utils.errors import prompt_too_long
from baton_router.policy.load_balancing import CandidateWorker, WorkerPair

_TRANSFER_STEPS = 2  # Decode joins the room, and later sees the commit, only between two steps.
_TRANSFER_SECONDS = 0.005
_LONG_POSITION = 2048  # Before it, attention is too small a part of a token's cost to be mistaken for another.
_FREE_QUEUE_SHARE = 0.6  # Within this part of the TTFT target, prefill's queue costs nothing. The rest is for errors.
_LOOSE_ITL_SHARE = 0.9  # With no load, that takes an ITL target of 12 to 17 steps.
_LOCAL_PENALTY = 1.25  # An idle decode worker may get streams to serve before the prefill is done.


@dataclass(frozen=True)
class RoutingConfig:
    always: bool = False  # `disaggregate: always`: every prompt of two tokens or more goes through a prefill worker
    ttft_target: float | None = None  # in seconds
    itl_target: float | None = None
    waits_for_workers: bool = False  # The pool may scale to zero, so having no workers is not a fault.
    shared_queue: bool = False  # Requests wait in Redis, so workers that can start them at once are preferred.
    elastic: bool = True  # Under `auto`, spare prefill workers take streams. Benchmarks turn it off to compare.

    @property
    def lends(self) -> bool:
        return self.elastic and not self.always

    def needs_prefill(self, job: Job) -> bool:
        """Whether the job must wait for a prefill worker."""
        return self.always and len(job.prompt) > 1 and not job.begun and not job.inputs


@dataclass(frozen=True)
class PrefillPlacement:
    remote: bool  # The request goes to a prefill worker too, with a bootstrap room.
    max_local_tokens: int = 0  # With no more uncached tokens than this, decode prefills locally all the same.
    itl_target: float | None = None  # how much other prompts' chunks may slow this answer's steps


def place_job(job: Job, tokens: int, pair: WorkerPair, policy: RoutingConfig) -> PrefillPlacement:
    if job.inputs:
        return PrefillPlacement(remote=False)
    placement = place(tokens, pair, policy, job.begun, job.longest)
    local_tokens, prefill = placement.max_local_tokens, pair.prefill
    if job.media and prefill and local_tokens and job.longest < prefill.worker.status.context_tokens:
        # The vision encoder costs far more than its tokens suggest and cannot be chunked, so decode should not run it.
        last = job.media[-1].views[-1]
        after_media = tokens - last.start - last.length
        return replace(placement, remote=True, max_local_tokens=max(1, min(local_tokens, after_media)))
    return placement


def place(
    prompt_tokens: int, pair: WorkerPair, policy: RoutingConfig, resumed: bool = False, longest: int = 0
) -> PrefillPlacement:
    """For a resumed stream, `prompt_tokens` includes the answer so far, and `longest` its longest choice."""
    if pair.decode.worker.status.role == "prefill":
        return PrefillPlacement(remote=False, itl_target=policy.itl_target or NO_TARGET)
    if not pair.prefill:
        return PrefillPlacement(remote=False, itl_target=policy.itl_target)
    fits = max(prompt_tokens, longest) < (context := pair.prefill.worker.status.context_tokens)
    if policy.always and not resumed:
        if not fits:
            raise prompt_too_long(prompt_tokens, context)
        return PrefillPlacement(remote=prompt_tokens > 1, itl_target=policy.itl_target)
    local_tokens = max(1, _max_local_tokens(prompt_tokens, pair.decode, pair.prefill, policy))
    return PrefillPlacement(fits and prompt_tokens > local_tokens, local_tokens, policy.itl_target or NO_TARGET)


def _max_local_tokens(
    prompt_tokens: int, decode: CandidateWorker, prefill: CandidateWorker, policy: RoutingConfig
) -> int:
    """Solve the module's inequality for n."""
    local, remote = decode.worker.status.load.step_cost, prefill.worker.status.load.step_cost
    if not local.token_seconds:
        return 0
    middle, overhead = (decode.cached_tokens + prompt_tokens) // 2, _step_seconds_per_token(prefill, prompt_tokens)
    # Decode may never have computed a long prompt. It is assumed to be no faster at attention than prefill is. The
    # prefill fit may have put attention's time into a token's cost, so for long prompts that is a floor too.
    if remote.attention_seconds > local.attention_seconds:
        local = structs.replace(local, attention_seconds=remote.attention_seconds)
    if min(middle, remote.mean_position) > max(_LONG_POSITION, 2 * local.mean_position):
        local = structs.replace(local, token_seconds=max(local.token_seconds, remote.token_seconds + overhead))
    if policy.itl_target and decode.worker.shares_cores_with(prefill.worker):
        unloaded = structs.replace(local, step_seconds=_idle_step_seconds(decode))
        is_loose = prefill_share(unloaded, policy.itl_target, middle) >= _LOOSE_ITL_SHARE
        if is_loose and local.allows_chunks(policy.itl_target, middle):
            return prompt_tokens
    streams_with_itl_limit = decode.worker.requests - (0 if policy.itl_target else decode.worker.unstarted)
    share = prefill_share(local, policy.itl_target or NO_TARGET, middle) if streams_with_itl_limit else 1
    if not share:
        return 0
    transfer = _TRANSFER_STEPS * local.step_seconds + _TRANSFER_SECONDS
    uncached, remote_share = prompt_tokens - prefill.cached_tokens, prefill.worker.prefill_share
    ttft = (remote.span_seconds(prefill.cached_tokens, uncached) + uncached * overhead) / remote_share + transfer
    queue = prefill.worker.queued_tokens * (remote.mean_token_seconds + overhead) / remote_share
    if policy.ttft_target is None or ttft + queue > _FREE_QUEUE_SHARE * policy.ttft_target:
        ttft += queue
    ahead = max(0, decode.worker.queued_tokens - decode.cached_tokens)  # Decode's queue may be this same prefix.
    return local.tokens_before(prompt_tokens, ttft * share / _LOCAL_PENALTY - ahead * local.mean_token_seconds)


def _step_seconds_per_token(prefill: CandidateWorker, prompt_tokens: int) -> float:
    """The fixed cost of a full step in the middle of this prompt, for each of its tokens."""
    status, cost = prefill.worker.status, prefill.worker.status.load.step_cost
    fixed = _idle_step_seconds(prefill) + cost.fixed_seconds((prefill.cached_tokens + prompt_tokens) // 2)
    return status.batch_tokens and fixed / status.batch_tokens


def _idle_step_seconds(candidate: CandidateWorker) -> float:
    """A step without the streams that the worker has, or has lately had."""
    status = candidate.worker.status
    return min(status.load.step_cost.step_seconds, status.idle_step_seconds or math.inf)


def prefill_share(cost: StepCostModel, itl_target: float, position: int) -> float:
    """The fraction of its time that a worker with streams spends on a prompt's tokens."""
    if not cost.allows_chunks(itl_target, position):
        return 0.0
    seconds = cost.prompt_seconds_within(itl_target, position)
    return seconds and seconds / (seconds + cost.step_seconds + cost.fixed_seconds(position))
