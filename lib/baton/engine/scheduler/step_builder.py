"""Fills one step from the running sequences: decoding ones with their draft tokens, then chunks of prompts."""

import itertools
from collections.abc import Callable

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.plan import SequenceSegment
from baton.engine.scheduler.fairness import is_one_burst, reorder_prefills, resumed_first
from baton.engine.scheduler.sequence import Sequence
from baton.engine.spec_decode.draft_scheduler import DraftScheduler
from baton.protocol.step_cost import NO_TARGET, ChunkBudget, StepCostModel
from baton.utils.fair_queue import TenantUsage

MAX_DRAFTS_PER_STEP = 64  # each takes a row of logits
DECODE_ONLY_EVERY = 8  # One step in this many has no prefill, to measure what decoding alone costs.


class StepBuilder:
    def __init__(
        self,
        pool: PagePool,
        page_size: int,
        batch_tokens: int,
        running: dict[int, Sequence],
        demand: TenantUsage,
        grow_or_retract: Callable[[Sequence, int], bool],
        drafts: DraftScheduler,
    ) -> None:
        """`running` and `demand` are the scheduler's. `grow_or_retract` may take any sequence out of `running`."""
        self._pool, self._page_size, self._batch_tokens = pool, page_size, batch_tokens
        self._running, self._demand, self._grow_or_retract = running, demand, grow_or_retract
        self._drafts = drafts
        self._steps_with_itl_target = itertools.count(1)
        self._steps_with_several_prefills = itertools.count(1)

    def build(self, sequences: list[Sequence], step_cost: StepCostModel) -> list[SequenceSegment]:
        """Decoding sequences come first, and chunked prefill fills the rest of the step's token and time budgets."""
        decodes, prompts = [], []
        for sequence in sequences:
            if (count := sequence.ready_tokens) == 1:
                decodes.append(sequence)
            elif count > 1:
                prompts.append((sequence, count))
        del decodes[self._batch_tokens :]
        segments: list[SequenceSegment] = []
        if self._add_decodes(decodes, step_cost, segments):
            itl_targets = {sequence.itl_target for sequence in decodes if sequence.itl_target is not None}
            decode_only = itl_targets and not next(self._steps_with_itl_target) % DECODE_ONLY_EVERY
            if prompts and not decode_only:
                if is_one_burst(decodes, prompts):
                    itl_targets.discard(NO_TARGET)
                self._add_chunks(prompts, ChunkBudget(step_cost, itl_targets), segments)
        return segments

    def _add_decodes(self, decodes: list[Sequence], step_cost: StepCostModel, segments: list[SequenceSegment]) -> bool:
        """Returns False if a sequence must be retracted first. That one is in flight, and must not be planned again."""
        spare, size = min(self._batch_tokens - len(decodes), MAX_DRAFTS_PER_STEP), self._page_size
        if states := self._pool.states:  # A draft token takes a slot, and so does a step ahead of its grammar mask.
            ahead = [each for each in decodes if each.matcher and each.samples_in_flight]
            waiting, spare = set(ahead[states.available :]), min(spare, max(0, states.available - len(ahead)))
            decodes = [each for each in decodes if each not in waiting]
        chosen = self._drafts.choose(decodes, spare, step_cost.token_seconds)
        for sequence in decodes:
            drafts = sequence.draft_tokens() if spare and sequence.matcher else chosen.get(sequence)
            drafts = drafts and drafts[:spare]
            if not drafts and sequence.samples_in_flight == 1 and sequence.planned < sequence.sent_pages * size:
                segments.append(sequence.advance_pending())  # nearly every segment on a GPU
            elif segment := self._advance(sequence, 1, drafts or []):
                segments.append(segment)
                spare -= segment.drafts
            elif sequence.samples_in_flight <= 1 and sequence.number in self._running:
                return False
        return True

    def _add_chunks(
        self, prompts: list[tuple[Sequence, int]], chunks: ChunkBudget, segments: list[SequenceSegment]
    ) -> None:
        budget = self._batch_tokens - sum([len(segment.tokens) for segment in segments])
        # Every other step goes by age, so that no prompt starves.
        if len(prompts) > 1 and next(self._steps_with_several_prefills) % 2:
            prompts = reorder_prefills(prompts, self._demand)
        for sequence, count in resumed_first(prompts):
            count = budget and chunks.take(sequence.planned, min(count, budget))
            if count and (segment := self._advance(sequence, count, [])):
                segments.append(segment)
                budget -= len(segment.tokens)

    def _advance(self, sequence: Sequence, count: int, drafts: list[int]) -> SequenceSegment | None:
        """Draft tokens, and the token after those in flight, may take available pages but never cause a retraction."""
        table, size, start = sequence.block_table, self._page_size, sequence.next_start
        pages = -(-(start + count) // size)
        if pages > table.allocated:
            if sequence.samples_in_flight > 1:
                if not self._pool.grow(table, pages):
                    return None
            elif pages > table.length:
                if not self._grow_or_retract(sequence, pages):
                    return None
            elif not self._pool.grow(table, pages):
                # A prefill retracts no other sequence. It computes as far as it has pages, and gets more later.
                count = table.allocated * size - start
                return sequence.advance(count, [], table.allocated) if count > 0 else None
        if drafts and self._pool.grow(table, more := -(-(start + 1 + len(drafts)) // size)):
            return sequence.advance(count, drafts, more)
        return sequence.advance(count, [], pages)
