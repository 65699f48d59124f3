"""One choice of one job, as the scheduler sees it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from baton.engine.kv_cache.block_table import BlockTable
from baton.engine.plan import PENDING, AllowedTokens, MultimodalInput, SequenceParams, SequenceSegment, StepResult
from baton.engine.scheduler.sequence_group import SequenceGroup, TokenList
from baton.engine.spec_decode.prompt_lookup import PromptLookup
from baton.protocol.block_hash import hash_blocks
from baton.protocol.job import Job, Tokens
from baton.protocol.wire import RESERVED_DECODE_TOKENS
from baton.utils.fair_queue import Owner

WaitReason = Literal["grammar", "join", "remote_kv", "tier_lookup", "tier_load", "media"]


class MatcherInterface(Protocol):
    """What a step needs of a grammar: see `structured_output/matcher.py`."""

    allowed: list[AllowedTokens]
    end_tokens: list[int]
    seconds: float

    def follow(self, tokens: list[int]) -> None: ...

    def jump(self) -> list[int]: ...


@dataclass(slots=True, eq=False)
class Sequence:
    """Positions [0, computed) have their KV, and [computed, planned) get it from steps in flight.

    A draft token counts as neither until it is accepted, so a rejected one's KV is simply overwritten. The step after
    it may be planned before that is known, and then starts at `next_start`.
    """

    number: int
    job: Job
    seq_group: SequenceGroup
    choice: int
    tokens: TokenList  # the prompt, then the answer so far
    max_length: int  # of `tokens`. A sequence that starts at this length only has its KV computed.
    owner: Owner  # whose share of the slots it counts in
    lookup: PromptLookup | None = None
    matcher: MatcherInterface | None = None
    itl_target: float | None = None  # the ITL that chunked prefill of other prompts must stay within
    arrived_before_decoding: bool = False  # it arrived while the worker had no stream
    remote: bool = False  # a peer is to supply its prompt's KV
    loading: bool = False  # a tier is still loading [computed, planned), so no token may be sampled yet
    block_table: BlockTable = field(default_factory=BlockTable)
    computed: int = 0
    planned: int = 0
    samples_in_flight: int = 0  # the most tokens that steps in flight may add
    last_drafts: list[int] = field(default_factory=list)  # of its latest segment that had any
    waits: set[WaitReason] = field(default_factory=set)  # while it has any, it is neither admitted nor stepped
    holds: int = 0  # steps and transfers that touch its pages, which outlive the sequence until none is left
    admissions: int = 0
    ended: bool = False
    hashes: list[bytes] = field(default_factory=list)  # of its first pages
    sent_pages: int = 0  # The runner has its block tables up to this index. At 0 it has nothing of the sequence.

    @property
    def ready_tokens(self) -> int:
        """How many tokens a step could take now."""
        if self.waits:
            return 0
        if not (in_flight := self.samples_in_flight):
            return len(self.tokens) - self.planned - self.loading
        # A processor needs the token in flight on the host. So does a recurrent model, to pick a draft token's state.
        if self.job.processor or (in_flight > 1 and self.lookup and self.block_table.state):
            return 0
        return 1 if len(self.tokens) + in_flight < self.max_length else 0

    @property
    def next_start(self) -> int:
        """The position of its next segment, if all draft tokens in flight are accepted."""
        return self.planned + self.samples_in_flight - 1 if self.samples_in_flight else self.planned

    @property
    def max_drafts(self) -> int:
        """The most draft tokens that its next segment can use. The answer's last token needs none."""
        return max(0, self.max_length - len(self.tokens) - self.samples_in_flight - 1)

    @property
    def prompt_logprob_rows(self) -> range:
        """The positions whose logits are still needed for prompt logprobs."""
        if self.job.scored_from is None or self.seq_group.has_prompt:
            return range(0)
        return range(self.job.scored_from - 1 + len(self.seq_group.prompt_logprobs), self.shared_prompt_length)

    @property
    def shared_prompt_length(self) -> int:
        """How much of the prompt its leader computes for all choices. On prefill, the tokens may end before that."""
        return min(len(self.job.prompt) - 1, len(self.tokens))

    @property
    def skippable_tokens(self) -> int:
        """How many tokens a cache may supply. Prompt logprobs and the first sample need logits, which no cache has."""
        return rows.start if (rows := self.prompt_logprob_rows) else len(self.tokens) - self.seq_group.answers

    def block_hashes(self, length: int, page_size: int) -> list[bytes]:
        """The block hashes of the full pages among the first `length` tokens, as far as they may be shared."""
        return self.borrow_hashes(length, page_size).copy()

    def borrow_hashes(self, length: int, page_size: int) -> list[bytes]:
        """As `block_hashes` without the copy, so the caller must neither keep nor change the list."""
        hashes, root = self.hashes, self.seq_group.root_hash
        pages = min(length, self.seq_group.shared_tokens) // page_size
        if pages > len(hashes):
            tokens = self.tokens[(start := len(hashes) * page_size) : pages * page_size]
            hashes += hash_blocks(hashes[-1] if hashes else root, tokens, page_size, self.job.marks(start))
        return hashes if pages == len(hashes) else hashes[:pages]

    def draft_tokens(self) -> list[int]:
        """Propose the next tokens, from prompt lookup or a grammar's jump."""
        if self.loading:  # Its step stops before its last token, so the drafts would follow the wrong one.
            return []
        in_flight = self.samples_in_flight
        if self.lookup:
            drafts = self.lookup.propose(self.tokens, self.last_drafts[: in_flight - 1] if in_flight else None)
        else:
            drafts = self.matcher.jump()[in_flight:] if self.matcher else []
        return drafts and drafts[: self.max_drafts]

    def advance_pending(self) -> SequenceSegment:
        """The fast path of `advance`: one PENDING token after a single sample in flight, with no new page."""
        start = self.planned
        self.planned, self.samples_in_flight = start + 1, 2
        self.holds += 1
        return SequenceSegment(self.number, start, [PENDING], (), True, 0, None)

    def advance(self, count: int, drafts: list[int], pages: int) -> SequenceSegment:
        """Plan the next `count` tokens and the drafts after them, which end before block table index `pages`."""
        job, start, in_flight = self.job, self.next_start, self.samples_in_flight
        end = start + count
        self.planned += count
        self.holds += 1
        tokens = [PENDING] if in_flight else self.tokens[start:end]
        if samples := len(self.tokens) <= end < self.max_length:
            self.samples_in_flight += 1 + len(drafts)
        if drafts:
            tokens, self.last_drafts = tokens + drafts, drafts
        segment = SequenceSegment(self.number, start, tokens, (), samples, len(drafts), None)
        if in_flight and not self.matcher:  # A grammar's jump cannot be rejected.
            segment.unverified = in_flight - 1
        if not self.sent_pages:
            self._describe(segment)
        if pages > self.sent_pages:
            segment.pages = [group.between(self.sent_pages, pages) for group in self.block_table.groups]
            self.sent_pages = pages
        if samples and self.matcher and not in_flight:
            segment.allowed = self.matcher.allowed[: len(drafts) + 1]
        if job.media and start < len(job.prompt):
            segment.mm_inputs = tuple(self.mm_inputs(start, end))
        if not self.seq_group.has_prompt and (rows := self.prompt_logprob_rows):
            rows = range(max(start, rows.start), min(end, rows.stop))
            segment.prompt_logprobs = [(row - start, self.job.prompt[row + 1]) for row in rows]
        return segment

    def mask_or_discard(self, segment: SequenceSegment) -> None:
        """Give a launched segment its grammar mask. If the mask is not ready, discard the segment and do not wait."""
        if self.matcher and not (self.ended or self.waits):
            segment.allowed = self.matcher.allowed[: segment.drafts + 1]
        else:
            segment.discarded = True
            self.planned -= 1
            self.samples_in_flight -= 1 + segment.drafts

    def _describe(self, first: SequenceSegment) -> None:
        """Add what the runner keeps for as long as the sequence runs."""
        job, length = self.job, len(self.job.prompt)
        pooling = tuple(job.pooling) if job.inputs else ()
        first.params = SequenceParams(
            job.sampling, self.choice, length, job.logprobs, job.adapter, job.processor, job.hidden_states, pooling
        )
        if (job.sampling.has_penalties or job.processor) and len(self.tokens) < self.max_length:
            first.history = job.prompt, self.tokens[length:]

    def mm_inputs(self, start: int, end: int) -> list[MultimodalInput]:
        """The views that have tokens in these positions."""
        return [
            MultimodalInput(media.digest, number, view)
            for media in self.job.media
            for number, view in enumerate(media.views)
            if view.start < end and start < view.start + view.length
        ]

    def accept(self, sampled: list[int], drafts: list[int], result: StepResult) -> Tokens:
        """Append the sampled tokens, up to and including the first that differs from its draft."""
        taken = 0
        finish: Literal["stop", "length"] | None = None
        for token in sampled:
            self.tokens.append(token)
            taken += 1
            if token in self.job.end_tokens or (self.matcher and token in self.matcher.end_tokens):
                finish = "stop"
            elif len(self.tokens) == self.max_length:
                finish = "length"
            if finish or taken > len(drafts) or token != drafts[taken - 1]:
                break
        if not (result.logprobs or result.hidden or self.matcher):  # nearly every step
            return Tokens(sampled[:taken], finish, self.choice)
        logprobs, hidden = result.logprobs.get(self.number), result.hidden.get(self.number)
        forced = sum(isinstance(each, int) for each in self.matcher.allowed[:taken]) if self.matcher else 0
        logprobs, hidden = logprobs and logprobs[:taken], hidden and hidden[:taken]
        return Tokens(sampled[:taken], finish, self.choice, logprobs, hidden, forced)


def growth_pages(sequences: Iterable[Sequence], page_size: int) -> int:
    """By how many pages their block tables may grow within the next RESERVED_DECODE_TOKENS tokens."""
    pages = 0
    for sequence in sequences:
        length = len(sequence.tokens)
        if (soon := length + RESERVED_DECODE_TOKENS) > sequence.max_length:
            soon = sequence.max_length
        pages += (soon - 1) // page_size - (length - 1) // page_size
    return pages
