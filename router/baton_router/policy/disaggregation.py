"""Whether a prompt is read by the prefill worker, or by the decode worker that will answer it."""

from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from baton.protocol.job import Job
from baton.protocol.step_cost import NO_TARGET, StepCostModel
from baton.utils.errors import prompt_too_long
from baton_router.policy.load_balancing import Candidate, Pair

_HANDOVER_STEPS = 2  # decode takes up a join, and then a commit, only between two steps
_HANDOVER_SECONDS = 0.005
_DECODE_PREMIUM = 1.25  # an idle decode worker may have streams to serve before the prompt is read


@dataclass(frozen=True)
class RoutingPolicy:
    always: bool = False  # every prompt of two tokens or more goes through a prefill worker
    first_token_seconds: float | None = None
    inter_token_seconds: float | None = None
    waits_for_workers: bool = False  # having none is no fault in this pool
    seeks_vacancy: bool = False  # requests come from the shared queue, which is for waiting in

    def needs_prefill(self, prompt_tokens: int) -> bool:
        return self.always and prompt_tokens > 1


@dataclass(frozen=True)
class Placement:
    """The last two are as in Dispatch."""

    has_room: bool
    keep_tokens: int = 0
    gap_seconds: float | None = None


def place_job(job: Job, tokens: int, pair: Pair[Any], policy: RoutingPolicy) -> Placement:
    if job.inputs:
        return Placement(has_room=False)
    placement = place(tokens, pair, policy, job.begun, job.longest)
    if job.media and pair.prefill and placement.keep_tokens and job.longest < pair.prefill.status.context_tokens:
        # The tower takes far longer than its tokens suggest, and cannot be cut into chunks.
        last = job.media[-1].views[-1]
        after = tokens - last.start - last.length
        return replace(placement, has_room=True, keep_tokens=max(1, min(placement.keep_tokens, after)))
    return placement


def place(
    prompt_tokens: int, pair: Pair[Any], policy: RoutingPolicy, resumed: bool = False, longest: int = 0
) -> Placement:
    """A resumed stream's prompt takes in its answer so far, and `longest` that of its longest choice."""
    decode, prefill, gap = pair.decode, pair.prefill, policy.inter_token_seconds
    if not prefill:
        return Placement(has_room=False, gap_seconds=gap)
    fits = max(prompt_tokens, longest) < prefill.status.context_tokens
    if policy.always and not resumed:
        if not fits:
            raise prompt_too_long(prompt_tokens, prefill.status.context_tokens)
        return Placement(has_room=prompt_tokens > 1, gap_seconds=gap)
    keep_tokens = max(1, _tokens_to_keep(prompt_tokens, decode, prefill, policy))
    return Placement(fits and prompt_tokens > keep_tokens, keep_tokens, gap or NO_TARGET)


def _tokens_to_keep(prompt_tokens: int, decode: Candidate[Any], prefill: Candidate[Any], policy: RoutingPolicy) -> int:
    """The most uncached tokens for which decode is the better place. Only decode knows for sure."""
    ours, theirs = decode.status.load.step_cost, prefill.status.load.step_cost
    if not ours.token_seconds:
        return 0
    # Decode may never have computed a long prompt. It is assumed to be no faster at attention than prefill is.
    if theirs.attention_seconds > ours.attention_seconds:
        ours = structs.replace(ours, attention_seconds=theirs.attention_seconds)
    middle = (decode.cached_tokens + prompt_tokens) // 2
    share = _prompt_share(ours, policy.inter_token_seconds or NO_TARGET, middle) if decode.requests else 1
    if not share:
        return 0
    handover = _HANDOVER_STEPS * ours.step_seconds + _HANDOVER_SECONDS
    # Each token also pays its part of a full step's fixed cost.
    batch_tokens, uncached = prefill.status.batch_tokens, prompt_tokens - prefill.cached_tokens
    overhead = batch_tokens and (theirs.step_seconds + theirs.chunk_seconds) / batch_tokens
    remote = theirs.span_seconds(prefill.cached_tokens, uncached) + uncached * overhead + handover
    queue = prefill.queued_tokens * (theirs.mean_token_seconds + overhead)
    # A queue that still meets the target is no reason to disturb decode.
    if policy.first_token_seconds is None or remote + queue > policy.first_token_seconds:
        remote += queue
    ahead = max(0, decode.queued_tokens - decode.cached_tokens)  # its queue may be this very prefix
    return ours.tokens_before(prompt_tokens, remote * share / _DECODE_PREMIUM - ahead * ours.mean_token_seconds)


def _prompt_share(step_cost: StepCostModel, gap: float, position: int) -> float:
    """The part of its time that a worker with streams spends on the tokens of a prompt."""
    if not step_cost.allows_chunks(gap, position):
        return 0.0
    seconds = step_cost.prompt_seconds_within(gap, position)
    return seconds and seconds / (seconds + step_cost.step_seconds + step_cost.fixed_seconds(position))
