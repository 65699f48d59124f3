"""What the scheduler asks of a runner. A plan is plain data, so it can be sent to other ranks or simulated."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct, structs

from baton.protocol.job import LogitProcessorSpec, LogprobEntry, PlaceholderRange, PoolingMode, SamplingParams

PENDING = -1
"""Stands for the token that the previous step draws for the same sequence, in a step planned before that is known."""

AllowedTokens = int | bytes
"""What a grammar allows at one position: a single token, or a bit for each, the lowest first."""


class SamplingMetadata(Struct, gc=False):
    """Sample the token that follows a segment."""

    sampling: SamplingParams
    choice: int
    position: int  # of the new token, within the answer
    prompt: list[int] = []  # this and `answer` are filled only where penalties or a processor need them
    answer: list[int] = []


class MultimodalInput(Struct):
    """Rows of a segment that come from the vision tower."""

    digest: bytes  # of the image or video
    number: int  # of the view, within that
    view: PlaceholderRange


class Segment(Struct, gc=False):  # One is made for each stream in each step, and none is in a cycle.
    """One sequence's share of a step: compute the KV of positions [start, start + len(tokens))."""

    sequence: int
    start: int
    tokens: list[int]
    pages: list[int]  # the first cache group's, up to the last position. Pages that have left a window may be cut off.
    draw: SamplingMetadata | None = None
    drafts: int = 0  # how many of the last tokens are guesses. `draw` is then for the position of the first.
    alternatives: int | None = None  # if set, each draw gets a LogprobEntry, with this many
    scored: list[tuple[int, int]] = []  # rows whose next token is the prompt's and gets a LogprobEntry, with that token
    allowed: list[AllowedTokens] | None = None  # for each draw
    processor: LogitProcessorSpec | None = None
    hidden_states: bool = False  # each draw also gives the state that it was made from
    adapter: str = ""  # as in its job
    mm_inputs: tuple[MultimodalInput, ...] = ()
    pooling: tuple[PoolingMode, ...] = ()  # with any, every row goes into one vector, in place of a hidden state
    pooled_tokens: int = 0  # in all of its sequence's segments
    more_pages: tuple[list[int], ...] = ()  # like `pages`, for each cache group after the first
    void: bool = False  # set during the launch: the KV before it did not come in time. It has no draw.

    def draws(self) -> list[SamplingMetadata]:
        """One for each of the last rows: what follows the known tokens, then what follows each guess."""
        if not self.draw:
            return []
        draws = [self.draw]
        for guess in self.tokens[len(self.tokens) - self.drafts :]:
            last = draws[-1]
            draws.append(
                SamplingMetadata(last.sampling, last.choice, last.position + 1, last.prompt, [*last.answer, guess])
            )
        return draws


class StepPlan(Struct):
    segments: list[Segment]
    extra_seconds: float = 0.0  # set during the launch: how long it may take beyond what its tokens explain

    def without_histories(self) -> "StepPlan":
        """For the ranks that do not sample. Each would otherwise get a copy of the prompt for every penalised draw."""
        segments = [
            structs.replace(each, draw=structs.replace(each.draw, prompt=[], answer=[]))
            if each.draw and each.draw.prompt
            else each
            for each in self.segments
        ]
        return structs.replace(self, segments=segments)


class StepResult(Struct):
    tokens: list[list[int]]  # for each segment, one for each of its draws
    scores: dict[int, list[LogprobEntry]] = {}  # of the draws, by sequence, for the segments that ask
    prompt_scores: dict[int, list[LogprobEntry]] = {}  # likewise, for their `scored` rows
    hidden: dict[int, list[bytes]] = {}  # likewise, of their draws
    failures: dict[int, str] = {}  # why a sequence's processor failed


Wait = Callable[[], None]
"""Blocks until work that was launched has really finished. Any thread may call it."""


class LayerHooks(Protocol):
    def before_layer(self, layer: int) -> None:
        """Called before the layer reads its pages."""

    def after_layer(self, layer: int, written: Wait) -> None:
        """Called once the write of the layer's KV is launched. The pages hold it when `written` returns."""


class StepRunner(Protocol):
    def launch(self, plan: StepPlan, hooks: LayerHooks | None = None) -> Callable[[], StepResult]:
        """Start a step. Calling what it returns waits for the step."""
