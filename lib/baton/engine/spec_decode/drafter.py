"""The runner's part of speculative decoding: it runs the proposer before the target, and fills in each DRAFT token.

Draft tokens are sampled with the noise that the target will use at their positions, so where the two models' logits are
close, they draw the same token. On a GPU nothing here waits for the device.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from baton.engine.executor.input_batch import BatchSegment
from baton.engine.executor.kv_pool import KVPool
from baton.engine.executor.step_inputs import SampledTokens, StepInputs
from baton.engine.plan import PENDING, DraftRequest, SequenceSegment
from baton.engine.sampling.batch_sampler import BatchSampler
from baton.engine.spec_decode.draft_contexts import HIDDEN_STATE_ROWS, ProposerLimits
from baton.engine.spec_decode.proposer import DraftPass, Proposer
from baton.kernels.device import joined, upload
from baton.models.base import CausalLM
from baton.protocol.kv_cache_spec import KVCacheSpec


@dataclass(slots=True)
class Drafts:
    """What the proposer gave in one step."""

    passes: int = 1
    segment_indices: list[int] = field(default_factory=list)  # the index of each token's segment
    tokens: list[Tensor] = field(default_factory=list)  # of each pass, on the device

    def by_segment(self, tokens: list[int]) -> dict[int, list[int]]:
        """`tokens` are its own, end to end and on the host."""
        found: dict[int, list[int]] = {}
        for index, token in zip(self.segment_indices, tokens, strict=True):
            found.setdefault(index, []).append(token)
        return found


@dataclass(slots=True)
class _Chain:
    """One segment's draft tokens, as they are proposed."""

    request: DraftRequest
    segment: BatchSegment
    row: int  # of the segment's first token, in the target's step
    shift: int  # how many draft tokens in flight were rejected, unless only the device knows
    known: list[int] = field(default_factory=list)  # its draft tokens so far, if the host sees them
    confidence: float = 1.0


class Drafter:
    """Every rank has one. A rank without a proposer only receives the first rank's draft tokens."""

    def __init__(
        self, limits: ProposerLimits, kind: type[Proposer], kv_spec: KVCacheSpec | None, target: CausalLM
    ) -> None:
        """`kv_spec` is the proposer's, on the ranks that run it."""
        self.limits, self._kind, self._kv_spec = limits, kind, kv_spec
        self._tp, self._device, self._vocab_size = target.tp, target.kernels.device, target.vocab_size
        self._model: CausalLM | None = None
        self.drop_pool()

    def set_weights(self, model: CausalLM | None) -> None:
        """Without a model, every draft token is 0. Those miss, so the scheduler soon stops asking."""
        self._model = model
        self.drop_pool()

    def drop_pool(self) -> None:
        self._proposer: Proposer | None = None
        self._hidden_states: Tensor | None = None  # [slots * HIDDEN_STATE_ROWS, size], a ring for each slot

    def restore_pool(self) -> None:
        """Allocates the proposer's KV, and makes its graphs."""
        limits, spec = self.limits, self._kv_spec
        if self._model and spec and not self._proposer:
            pool = KVPool(
                self._model, spec, limits.slots * slot_pages(spec, limits.context_tokens), 0, limits.max_pass_tokens
            )
            self._proposer = self._kind(self._model, pool, limits.slots)

    def observe(
        self, observed: Sequence[tuple[int, int]], segments: Sequence[BatchSegment], inputs: StepInputs, states: Tensor
    ) -> None:
        """Keeps the target's hidden states, of which `states` has every row of the step, at their true positions."""
        if not self._proposer:
            return
        if self._hidden_states is None:
            self._hidden_states = states.new_zeros(self.limits.slots * HIDDEN_STATE_ROWS, states.shape[1])
        starts = list(accumulate([len(each.tokens) for each in segments], initial=0))
        table = [
            (starts[index] + offset, index, slot * HIDDEN_STATE_ROWS, segments[index].start + offset)
            for index, slot in observed
            for offset in range(len(segments[index].tokens))[-HIDDEN_STATE_ROWS:]
        ]
        rows, segment_indices, rings, positions = self._upload(*zip(*table, strict=True))
        if inputs.rejected is not None:
            positions = positions - inputs.rejected.index_select(0, segment_indices)
        self._hidden_states.index_copy_(0, rings + positions % HIDDEN_STATE_ROWS, states.index_select(0, rows))

    def propose(
        self,
        requests: Sequence[DraftRequest],
        segments: Sequence[BatchSegment],
        inputs: StepInputs,
        last: SampledTokens | None,
        sampler: BatchSampler,
    ) -> Drafts:
        """Writes the draft tokens into `inputs.tokens`. The segments are as planned, before any correction."""
        rejected, proposer = inputs.rejected, self._proposer
        on_device = rejected is not None and (not proposer or proposer.pool.rewinds_on_device)
        shifts = [0] * len(segments) if rejected is None or on_device else rejected.tolist()
        starts = list(accumulate([len(each.tokens) for each in segments], initial=0))
        chains = [
            _Chain(it, segments[it.segment], starts[it.segment], shifts[it.segment]) for it in requests if it.count
        ]
        rows, segment_indices = self._upload([each.row for each in chains], [each.request.segment for each in chains])
        rejected = None if rejected is None else rejected.index_select(0, segment_indices)
        may_stop = not any(each.mm_inputs for each in segments)  # Images are merged by the plan's rows.
        step, drafts = self._first_pass(requests, segments, last, rejected), Drafts()
        while True:
            logits, states = proposer.forward(step) if proposer else (None, None)
            if not chains:
                return drafts
            tokens, kept = self._sample(chains, logits, rejected, step.depth, sampler, may_stop)
            inputs.tokens.index_copy_(0, rows + (step.depth + 1), tokens)
            drafts.tokens.append(tokens)
            drafts.segment_indices += [each.request.segment for each in chains]
            if not kept:
                return drafts
            states = states if self.limits.uses_hidden_states else None
            if len(kept) < len(chains):
                chains, (indices,) = [chains[at] for at in kept], self._upload(kept)
                tokens, rows = tokens.index_select(0, indices), rows.index_select(0, indices)
                rejected, states = (None if it is None else it.index_select(0, indices) for it in (rejected, states))
            depth, drafts.passes = step.depth + 1, drafts.passes + 1
            own = [self._segment(it.request, it.segment.start - it.shift + depth, 1) for it in chains if proposer]
            everyone, states = (
                torch.arange(len(chains), device=self._device),
                None if states is None else states.clone(),
            )
            step = DraftPass(own, tokens, everyone, rejected if on_device else None, states, depth)

    def _first_pass(
        self,
        requests: Sequence[DraftRequest],
        segments: Sequence[BatchSegment],
        last: SampledTokens | None,
        rejected: Tensor | None,
    ) -> DraftPass:
        """It reads what the proposer lacks, and then all the samples in flight, as if their drafts were accepted.

        Each chain starts from the row of the last sample that really counts. Later passes overwrite the KV after it.
        """
        flat = [token for each in requests for token in each.tokens]
        ends = accumulate(len(each.tokens) for each in requests)
        logit_rows = [end - 1 for end, each in zip(ends, requests, strict=True) if each.count]
        pending, sources = [row for row, token in enumerate(flat) if token == PENDING], list[int]()
        if pending and last:
            firsts = {each.sequence: first for each, first in zip(last.segments, last.bounds, strict=False)}
            for each in requests:
                first = firsts.get(segments[each.segment].sequence, 0)
                sources += range(first, first + each.tokens.count(PENDING))
        cells = [
            each.slot * HIDDEN_STATE_ROWS + (position - 1) % HIDDEN_STATE_ROWS
            for each in (requests if self._hidden_states is not None else ())
            for position in range(each.start, each.start + len(each.tokens))
        ]
        tokens, rows, targets, samples, ring_rows = self._upload(flat, logit_rows, pending, sources, cells)
        if sources and last:
            tokens.index_copy_(0, targets, last.tokens.index_select(0, samples))
        if pending:
            self._tp.broadcast(tokens)
        own = [self._segment(each, each.start, len(each.tokens)) for each in requests if self._proposer]
        states = None if self._hidden_states is None else self._hidden_states.index_select(0, ring_rows)
        return DraftPass(own, tokens, rows if rejected is None else rows - rejected, None, states, 0)

    def _sample(
        self,
        chains: list[_Chain],
        logits: Tensor | None,
        rejected: Tensor | None,
        depth: int,
        sampler: BatchSampler,
        may_stop: bool,
    ) -> tuple[Tensor, list[int]]:
        """Each chain's next token, which the first rank picks, and the indices of the chains that go on."""
        stops = may_stop and any(each.request.min_confidence for each in chains)
        if self._tp.rank or logits is None:
            tokens, confidences = torch.zeros(len(chains), dtype=torch.int64, device=self._device), [0.0] * len(chains)
        else:
            if (missing := self._vocab_size - logits.shape[1]) != 0:
                logits = functional.pad(logits, (0, missing), value=-math.inf)
            segments, known = [each.segment for each in chains], [each.known for each in chains]
            tokens, confidences = sampler.sample_drafts(segments, logits, rejected, depth, known)
        self._tp.broadcast(tokens)
        if sampler.on_host:
            for chain, token in zip(chains, tokens.tolist(), strict=True):
                chain.known.append(token)
        if stops:
            confidences = self._tp.broadcast(torch.tensor(confidences)).tolist()
            for chain, confidence in zip(chains, confidences, strict=True):
                chain.confidence *= confidence
        going_on = (
            depth + 1 < it.request.count and not (stops and it.confidence < it.request.min_confidence) for it in chains
        )
        return tokens, [at for at, goes_on in enumerate(going_on) if goes_on]

    def _segment(self, request: DraftRequest, start: int, count: int) -> SequenceSegment:
        """`start` is a position in the sequence. A slot has a run of pages for each cache group."""
        spec, start = self._kv_spec, start - request.first
        assert spec and start + count <= self.limits.context_tokens
        length, used = spec.pages_for(self.limits.context_tokens), spec.pages_for(start + count)
        firsts = [(request.slot * len(spec.groups) + group) * length for group in range(len(spec.groups))]
        return SequenceSegment(request.slot, start, [0] * count, [range(first, first + used) for first in firsts])

    def _upload(self, *lists: Sequence[int]) -> Sequence[Tensor]:
        return upload(joined(lists), self._device).split_with_sizes([len(each) for each in lists])


def slot_pages(kv_spec: KVCacheSpec, context_tokens: int) -> int:
    return len(kv_spec.groups) * kv_spec.pages_for(context_tokens)
