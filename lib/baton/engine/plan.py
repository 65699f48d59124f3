"""What the scheduler asks of a runner, like vLLM's SchedulerOutput. It is plain data, so other ranks can be sent it.

A plan carries only changes. The runner keeps each sequence's parameters, block tables and penalty counts from its
first segment until a plan lists it as finished.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct, structs

from baton.protocol.job import LogitProcessorSpec, LogprobEntry, PlaceholderRange, PoolingMode, SamplingParams

PENDING = -1
"""Stands for the last token that the previous step gives the same sequence, while that step is still in flight."""

DRAFT = -2
"""Stands for a draft token that the runner's proposer is to fill in."""

AllowedTokens = int | bytes
"""What a grammar allows at one position: a single token, or a bitmask with token 0 in the lowest bit."""


class SequenceParams(Struct, frozen=True, omit_defaults=True):
    """What stays the same in all of a sequence's steps."""

    sampling: SamplingParams = SamplingParams()
    choice: int = 0
    prompt_length: int = 0
    top_logprobs: int | None = None  # If set, each sampled token gets a LogprobEntry with this many top logprobs.
    adapter: str = ""  # as in its job
    processor: LogitProcessorSpec | None = None
    hidden_states: bool = False  # whether to return the hidden state that each token was sampled from
    pooling: tuple[PoolingMode, ...] = ()  # If set, the hidden states of the whole prompt are pooled into one vector.


class MultimodalInput(Struct):
    """Rows of a segment that come from the vision tower."""

    digest: bytes  # of the image or video
    number: int  # of the image or frame, within that file
    view: PlaceholderRange


class StateIndices(Struct, gc=False, array_like=True):
    """Where a segment's recurrent layers read and write their state."""

    source: int | None  # has the state before its first token. None is the empty state of position 0.
    targets: list[tuple[int, int]]  # (row, the slot that gets the state after that row)


class SequenceSegment(Struct, gc=False, array_like=True, omit_defaults=True):  # gc=False: it is in no cycle
    """One sequence's share of a step: compute the KV of positions [start, start + len(tokens)).

    A segment with `params` stands alone: it has all its pages, and replaces what the runner kept under its number.
    """

    sequence: int
    start: int
    tokens: list[int]
    pages: Sequence[Sequence[int]]  # by cache group, those that the runner lacks, up to the last position's page
    samples: bool = False  # whether to sample after the last known token, and after each draft token
    drafts: int = 0  # how many of the last tokens are draft tokens
    params: SequenceParams | None = SequenceParams()  # None after the sequence's first segment
    allowed: list[AllowedTokens] | None = None  # for each token that is sampled
    prompt_logprobs: Sequence[tuple[int, int]] = ()  # (row, the prompt's next token), for each logprob to return
    mm_inputs: tuple[MultimodalInput, ...] = ()
    history: tuple[list[int], list[int]] | None = None  # (prompt, answer), with `params`, for penalties or a processor
    # Set later, if its earlier KV or its grammar mask came too late, or its image was unreadable.
    discarded: bool = False
    state: StateIndices | None = None  # if the model has recurrent layers
    # Draft tokens in flight that `start` assumes are accepted. The true start is `start` minus the rejected ones.
    unverified: int = 0


class DraftRequest(Struct, gc=False, array_like=True):
    """The proposer is to read `tokens` into a slot of its KV, and then propose a segment's draft tokens."""

    segment: int  # its index in the plan
    slot: int
    first: int  # the position in the sequence at which the slot begins
    start: int  # the position of `tokens`
    tokens: list[int]  # They end with one PENDING for each sample in flight, unless `count` is 0.
    count: int  # of draft tokens. With 0 the proposer only catches up.
    min_confidence: float = 0.0  # It stops early once the product of its tokens' probabilities is lower.


class DraftPlan(Struct):
    requests: list[DraftRequest]
    observed: list[tuple[int, int]]  # (a segment's index, the slot that keeps its hidden states for the proposer)
    timed: bool = False  # whether the result is to have `times`


class StepTimes(Struct):
    """In seconds, on the device."""

    draft: float
    draft_passes: int
    target: float


class StepPlan(Struct):
    segments: list[SequenceSegment]
    finished: Sequence[int] = ()  # sequences that have ended or were retracted. The runner frees these first.
    extra_seconds: float = 0.0  # set during the launch: how long it may take beyond what its tokens explain
    awaits_kv: bool = False  # A tier still loads KV that the step reads, so `before_layer` may block.
    masks_pending: bool = False  # Some segments get `allowed`, or are discarded, only when the previous step completes.
    drafts: DraftPlan | None = None

    def for_followers(self) -> "StepPlan":
        """Only rank 0 samples, so the others get no token histories and no grammar masks."""
        segments = [
            structs.replace(each, history=None, allowed=None) if each.history or each.allowed else each
            for each in self.segments
        ]
        return StepPlan(segments, self.finished, awaits_kv=self.awaits_kv, drafts=self.drafts)


class StepResult(Struct):
    """The dictionaries are by sequence, and have only those that asked."""

    tokens: list[list[int]]  # that were sampled, for each segment
    logprobs: dict[int, list[LogprobEntry]] = {}  # of those tokens
    prompt_logprobs: dict[int, list[LogprobEntry]] = {}
    hidden: dict[int, list[bytes]] = {}  # hidden states, or one pooled vector
    failures: dict[int, str] = {}  # why a logit processor or an image failed
    drafts: dict[int, list[int]] = {}  # what the proposer gave for DRAFT, which may be fewer tokens
    times: StepTimes | None = None


Wait = Callable[[], None]
"""Blocks until work that was launched has really finished. Any thread may call it."""


class LayerHooks:
    """What the runner calls around each layer of a step. By default they do nothing."""

    def before_layer(self, layer: int) -> None:
        """Called before the layer reads its pages."""

    def after_layer(self, layer: int, written: Wait) -> None:
        """Called once the write of the layer's KV is launched. The pages hold it when `written` returns."""

    def after_state(self, layer: int, written: Wait) -> None:
        """Likewise for a recurrent layer and its state. Those layers have numbers of their own, from 0."""


class StepRunner(Protocol):
    def launch(self, plan: StepPlan, hooks: LayerHooks | None = None) -> Callable[[], StepResult]:
        """Start a step. Calling what it returns waits for the step.

        With `masks_pending`, only the forward pass starts now. Sampling starts with that call or the next launch.
        """
