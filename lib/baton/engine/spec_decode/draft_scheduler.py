"""The scheduler's part of speculative decoding: which streams get draft tokens in a step, from where, and how many.

A stream's drafts come from prompt lookup, or from the runner's proposer if it has one. Like the scheduler, this holds
no tensor and reads no clock.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.engine.plan import DRAFT, DraftPlan, SequenceSegment, StepPlan, StepTimes
from baton.engine.scheduler.sequence import Sequence
from baton.engine.spec_decode.controller import (
    AcceptanceRate,
    DraftCostEstimator,
    DraftCosts,
    ProbeBudget,
    draft_lengths,
    net_gains,
)
from baton.engine.spec_decode.draft_contexts import MAX_CATCH_UP_TOKENS, DraftContexts, DraftPrefill, ProposerLimits

_PRIOR_RATE = 0.65  # of acceptance. It is high enough that a new worker or stream tries.
_MIN_CATCH_UP_TOKENS = 32  # in one step
_CATCH_UP_SHARE = 0.5  # of a step's time, which catching up may add to it
_PAYBACK_SHARE = 0.5  # of the time that a stream's drafts should save, which catching up may cost
_PAYBACK_TOKENS = 256  # A stream is not expected to go on for longer, whatever its limit.


@dataclass(slots=True)
class _Stream:
    lookup: AcceptanceRate = field(default_factory=AcceptanceRate)
    proposer: AcceptanceRate = field(default_factory=AcceptanceRate)


class DraftScheduler:
    def __init__(self, proposer: ProposerLimits | None = None, adaptive: bool = False) -> None:
        """If `adaptive`, the runner times its steps, and only drafts that pay are taken. Otherwise all are."""
        self.drafted = self.accepted = 0
        self._limits = proposer
        self._contexts = DraftContexts(proposer) if proposer else None
        self._estimator = DraftCostEstimator() if adaptive else None
        self._costs = DraftCosts()
        self._streams: dict[int, _Stream] = {}  # by running sequence
        self._acceptance = AcceptanceRate()  # of the proposer, over all streams
        self._lookup_probes, self._proposer_probes, self._probes = ProbeBudget(), ProbeBudget(), 0
        self._lookup_hits = self._proposer_hits = 0  # in the step that is being completed
        self._prefills: dict[int, tuple[DraftPrefill, float]] = {}  # for the step being built, with `min_confidence`
        self._decodes = 0  # in that step

    def choose(self, decodes: list[Sequence], spare: int, token_seconds: float) -> dict[Sequence, list[int]]:
        """Draft tokens for a step's decoding sequences, which has `spare` rows left. A proposer's are DRAFT."""
        self._prefills, self._decodes = {}, len(decodes)
        streams = [each for each in decodes if each.lookup and not each.loading]
        if not streams or not spare:
            return {}
        if not self._estimator and not self._limits:
            return {each: each.draft_tokens() for each in streams}
        costs = self._costs = self._estimator.costs(len(decodes), token_seconds) if self._estimator else DraftCosts()
        candidates, limit = self._candidates(streams, spare)
        prior = self._acceptance.rate(_PRIOR_RATE)
        rates = [self._stream(each).proposer.rate(prior) for each in candidates]
        lengths, speed = draft_lengths(costs, len(decodes), rates, limit)
        cost_in_tokens = (costs.draft_pass / max(1, sum(map(bool, lengths))) + costs.row) * speed
        wanted = {each: (rate, length) for each, rate, length in zip(candidates, rates, lengths, strict=True) if length}
        chosen = {}
        for sequence in streams:
            proposer_gain = sum(net_gains(*wanted[sequence], cost_in_tokens)) if sequence in wanted else 0.0
            if drafts := self._look_up(sequence, costs.row * speed, proposer_gain):
                chosen[sequence] = drafts
                wanted.pop(sequence, None)
        if wanted:
            chosen |= self._ask_proposer(
                wanted, limit, cost_in_tokens, costs.step / len(decodes) - 1 / speed if speed else 0.0
            )
        if not self._prefills:
            chosen |= self._probe([each for each in candidates if each not in chosen])
        if self._estimator and self._estimator.should_vary_draft_count(len(decodes)):
            return {sequence: drafts[:-1] for sequence, drafts in chosen.items()}
        return chosen

    def plan(self, segments: list[SequenceSegment], sequences: Mapping[int, Sequence]) -> DraftPlan | None:
        """What the runner must do for the step that was built from the latest choice."""
        if not segments or not (self._contexts or self._estimator):
            return None
        plan = DraftPlan([], [], timed=bool(self._estimator))
        if contexts := self._contexts:
            for at, segment in enumerate(segments):
                if segment.sequence in self._prefills:
                    prefill, min_confidence = self._prefills[segment.sequence]
                    if request := contexts.request(at, segment, sequences[segment.sequence], prefill):
                        request.min_confidence = min_confidence
                        plan.requests.append(request)
                else:
                    contexts.skip(segment.sequence)
            plan.observed = contexts.observe(segments, sequences, self._decodes)
        return plan

    def verified(self, sequence: Sequence, segment: SequenceSegment, drafted: int, accepted: int) -> None:
        """A step has verified this many of the segment's draft tokens, and the sequence has its new tokens."""
        self.drafted += drafted
        self.accepted += accepted
        proposed = segment.tokens[-1] == DRAFT
        if proposed:
            self._acceptance.update(accepted, drafted)
            self._proposer_hits += accepted
        elif sequence.lookup:
            sequence.lookup.update(accepted)
            self._lookup_hits += accepted
        if stream := self._streams.get(sequence.number):
            (stream.proposer if proposed else stream.lookup).update(accepted, drafted)
        if proposed and self._contexts:
            self._contexts.verified(sequence, drafted, accepted)

    def record(self, plan: StepPlan, sampled: list[list[int]], times: StepTimes) -> None:
        """A timed step has completed."""
        assert self._estimator and plan.drafts
        segments = plan.segments
        only_streams = all(each.samples and len(each.tokens) == each.drafts + 1 for each in segments)
        self._estimator.record_target(
            len(segments) * only_streams, sum(map(len, sampled)) - len(segments), times.target
        )
        if times.draft_passes:
            self._estimator.record_proposer(times, sum(len(each.tokens) - 1 for each in plan.drafts.requests))
        self._lookup_probes.earn(self._costs.step, self._lookup_hits / len(segments))
        self._proposer_probes.earn(self._costs.step, self._proposer_hits / len(segments))
        self._lookup_hits = self._proposer_hits = 0

    def release(self, number: int) -> None:
        """The sequence no longer runs."""
        self._streams.pop(number, None)
        if self._contexts:
            self._contexts.release(number)

    def _stream(self, sequence: Sequence) -> _Stream:
        return self._streams.get(sequence.number) or self._streams.setdefault(sequence.number, _Stream())

    def _candidates(self, streams: list[Sequence], spare: int) -> tuple[list[Sequence], int]:
        """The streams that the proposer may draft for, and how far. A batch beyond its slots gets no drafts."""
        if not self._limits or not self._contexts or self._decodes > self._limits.slots:
            return [], 0
        candidates = [each for each in streams if each.max_drafts and self._contexts.reserve(each)][:spare]
        return candidates, min(self._limits.draft_tokens, spare // max(1, len(candidates)))

    def _look_up(self, sequence: Sequence, cost_in_tokens: float, proposer_gain: float) -> list[int]:
        """As many of prompt lookup's draft tokens as pay, if they gain more than `proposer_gain`."""
        if (sequence.samples_in_flight > 1 and DRAFT in sequence.last_drafts) or not (
            drafts := sequence.draft_tokens()
        ):
            return []
        gains = net_gains(self._stream(sequence).lookup.rate(_PRIOR_RATE), len(drafts), cost_in_tokens)
        if sum(gains) > proposer_gain:
            return drafts[: len(gains)]
        return drafts[:1] if not proposer_gain and self._lookup_probes.spend(self._costs.row) else []

    def _ask_proposer(
        self, wanted: dict[Sequence, tuple[float, int]], limit: int, cost_in_tokens: float, seconds_saved: float
    ) -> dict[Sequence, list[int]]:
        """A stream drafts once the proposer has caught up with it. The streams with the least to read go first.

        `cost_in_tokens` is of one draft token. `seconds_saved` is what drafts save for each output token.
        """
        assert self._contexts and self._limits
        costs, chosen, budget = self._costs, {}, self._catch_up_budget()
        prefills = [(prefill, each) for each in wanted if (prefill := self._affordable_prefill(each, seconds_saved))]
        for prefill, sequence in sorted(prefills, key=lambda pair: pair[0].catch_up_tokens):
            rate, length = wanted[sequence]
            if prefill.catch_up_tokens > budget:
                if budget:
                    self._prefills[sequence.number] = prefill.cut(budget), 0.0
                break
            budget -= prefill.catch_up_tokens
            # A proposer that stops when it is unsure may go further than pays on average.
            stops = self._limits.stops_early and costs.step > 0
            self._prefills[sequence.number] = prefill, cost_in_tokens / rate if stops else 0.0
            chosen[sequence] = [DRAFT] * min(2 * length + 1 if stops else length, limit, sequence.max_drafts)
        return chosen

    def _affordable_prefill(self, sequence: Sequence, seconds_saved: float) -> DraftPrefill | None:
        """Of the whole context if that should pay back, or else of a short one."""
        assert self._contexts
        seconds = _PAYBACK_SHARE * min(sequence.max_drafts, _PAYBACK_TOKENS) * seconds_saved
        prefills = (self._contexts.prefill(sequence, short) for short in (False, True))
        return next((each for each in prefills if each.catch_up_tokens * self._costs.catch_up_token <= seconds), None)

    def _catch_up_budget(self) -> int:
        costs = self._costs
        tokens = int(_CATCH_UP_SHARE * costs.step / costs.catch_up_token) if costs.catch_up_token else 0
        return min(max(tokens, _MIN_CATCH_UP_TOKENS), MAX_CATCH_UP_TOKENS)

    def _probe(self, candidates: list[Sequence]) -> dict[Sequence, list[int]]:
        """One draft token for one stream, from a short context."""
        if not candidates or not self._contexts:
            return {}
        costs, sequence = self._costs, candidates[self._probes % len(candidates)]
        prefill = self._contexts.prefill(sequence, short=True)
        if not self._proposer_probes.spend(
            prefill.catch_up_tokens * costs.catch_up_token + costs.draft_pass + costs.row
        ):
            return {}
        self._probes += 1
        self._prefills[sequence.number] = prefill, 0.0
        return {sequence: [DRAFT]}
