"""Keeps track of what the proposer's KV holds of each sequence. It holds no tensor.

That KV lies in a pool of its own, which has a fixed number of slots of a fixed length. A slot holds a sequence's recent
tokens, as a text that starts at position 0. It is computed on this worker and from the tokens, so it does not matter
where the target's KV came from. When a slot is full, it starts again from the latest tokens.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from baton.config.settings import MAX_DRAFT_TOKENS
from baton.engine.plan import DRAFT, PENDING, DraftRequest, SequenceSegment
from baton.engine.scheduler.sequence import Sequence

MAX_CATCH_UP_TOKENS = 256  # of all streams in one step
MIN_CONTEXT_TOKENS = 64  # of a slot
HIDDEN_STATE_ROWS = 512  # of the target's, in each slot

_STEP_TOKENS = 2 * (MAX_DRAFT_TOKENS + 1)  # the most that a step, and the one in flight before it, add to a sequence
_SHORT_TOKENS = 16


class ProposerLimits(NamedTuple):
    draft_tokens: int
    slots: int
    context_tokens: int  # of a slot
    uses_hidden_states: bool = False
    stops_early: bool = False  # It may give fewer tokens than were planned. Steps must not overlap then.

    @property
    def max_pass_tokens(self) -> int:
        return MAX_CATCH_UP_TOKENS + self.slots * (self.draft_tokens + 3)


class DraftPrefill(NamedTuple):
    """The proposer is to read positions [start, end) of a sequence, into a slot that begins at position `first`."""

    first: int
    start: int
    end: int

    @property
    def catch_up_tokens(self) -> int:
        """How many more tokens those are than a stream that drafts in every step has to read."""
        return max(0, self.end - self.start - 2)

    def cut(self, tokens: int) -> "DraftPrefill":
        return self._replace(end=self.start + tokens)


@dataclass(slots=True)
class _Context:
    slot: int
    floor: int = 0  # The proposer can read no earlier token, since it lacks the hidden state before it.
    first: int = 0
    end: int = 0  # The slot holds positions [first, end).
    current: bool = False  # Its latest segment's request read up to that segment's first token.


class DraftContexts:
    def __init__(self, limits: ProposerLimits) -> None:
        self._limits = limits
        self._contexts: dict[int, _Context] = {}  # by sequence
        self._free = list(reversed(range(limits.slots)))
        # A new context leaves half of its slot to grow into.
        self._new_tokens = max(1, limits.context_tokens // 2 - _STEP_TOKENS)
        if limits.uses_hidden_states:
            self._new_tokens = min(self._new_tokens, HIDDEN_STATE_ROWS - 2 * _STEP_TOKENS)

    def reserve(self, sequence: Sequence) -> bool:
        """Whether the proposer can draft for the sequence. If it needs only a slot for that, it takes one."""
        context = self._contexts.get(sequence.number)
        if self._limits.uses_hidden_states:
            return context is not None and context.floor < len(sequence.tokens) + bool(sequence.samples_in_flight)
        return bool(context or (self._free and self._take(sequence.number)))

    def prefill(self, sequence: Sequence, short: bool = False) -> DraftPrefill:
        """What the proposer must read before it can draft. If `short`, a few tokens of context will do."""
        context, known, in_flight = self._contexts[sequence.number], len(sequence.tokens), sequence.samples_in_flight
        last_start = known if in_flight else known - 1  # The first pass needs a row to draft from.
        first = max(0, known - (_SHORT_TOKENS if short else self._new_tokens), context.floor)
        if not self._limits.uses_hidden_states:  # A draft model sees no images, so it reads the text after them.
            first = max([first, *(view.start + view.length for each in sequence.job.media for view in each.views)])
        first = min(first, last_start)
        if context.end and (short or context.first <= first):
            start = known if in_flight and context.current else min(context.end, last_start)
            if start >= first and known + _STEP_TOKENS <= context.first + self._limits.context_tokens:
                return DraftPrefill(context.first, start, known)
        return DraftPrefill(first, first, known)

    def request(
        self, index: int, segment: SequenceSegment, sequence: Sequence, prefill: DraftPrefill
    ) -> DraftRequest | None:
        """For a planned segment. It has no draft tokens if the proposer only catches up, or if pages were short."""
        drafts = segment.drafts if segment.tokens[-1] == DRAFT else 0
        tokens = sequence.tokens[prefill.start : prefill.end]
        if drafts and segment.tokens[0] == PENDING:
            tokens += [PENDING] * (segment.unverified + 1)
        if not tokens:
            self.skip(sequence.number)
            return None
        context = self._contexts[sequence.number]
        context.first, context.end, context.current = prefill.first, prefill.end, drafts > 0
        return DraftRequest(index, context.slot, prefill.first, prefill.start, tokens, drafts)

    def skip(self, number: int) -> None:
        """The sequence has a segment for which the proposer reads nothing."""
        if context := self._contexts.get(number):
            context.current = False

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """The slot has the segment's first token, and every draft token but the last.

        A proposer that uses hidden states reads the accepted ones again, this time with the target's states.
        """
        if (context := self._contexts.get(sequence.number)) and not sequence.samples_in_flight:
            kept = 0 if self._limits.uses_hidden_states else min(accepted, drafted - 1)
            context.end = len(sequence.tokens) - 1 - accepted + kept

    def observe(
        self, segments: list[SequenceSegment], sequences: Mapping[int, Sequence], decodes: int
    ) -> list[tuple[int, int]]:
        """The index and the slot of each segment whose hidden states the proposer may need."""
        if not self._limits.uses_hidden_states:
            return []
        if decodes > self._limits.slots:
            for number in list(self._contexts):
                self.release(number)
            return []
        observed = []
        for index, segment in enumerate(segments):
            sequence = sequences[segment.sequence]
            near_end = segment.start + len(segment.tokens) > len(sequence.tokens) - self._new_tokens
            if segment.sequence not in self._contexts and sequence.lookup and near_end and self._free:
                self._take(segment.sequence).floor = segment.start + 1
            if context := self._contexts.get(segment.sequence):
                observed.append((index, context.slot))
        return observed

    def release(self, number: int) -> None:
        """Steps run in order, so the slot may be reused while a step that has it is in flight."""
        if context := self._contexts.pop(number, None):
            self._free.append(context.slot)

    def _take(self, number: int) -> _Context:
        context = self._contexts[number] = _Context(self._free.pop())
        return context
