"""The runner's persistent batch: each running sequence's parameters and block tables, kept from step to step.

Block tables stay in host memory, where every back end plans its attention. This needs no torch, so the simulator's
model uses it too.
"""

from array import array
from collections.abc import Sequence

from msgspec import structs

from baton.engine.plan import PENDING, SequenceParams, SequenceSegment, StateIndices, StepPlan


class BatchSegment(SequenceSegment, gc=False):
    """A plan's segment, completed with its parameters and with all the pages that its attention reads."""

    params: SequenceParams = SequenceParams()


def take_masks(plan: StepPlan, segments: Sequence[BatchSegment]) -> bool:
    """Copies the grammar masks that came after the launch. Returns whether any segment is now not to sample."""
    dropped = False
    for planned, segment in zip(plan.segments, segments, strict=True):
        segment.allowed = planned.allowed
        # One that is discarded for an unreadable image still samples, since a PENDING token may follow it.
        if planned.discarded and segment.tokens[0] == PENDING:
            segment.samples, segment.drafts, dropped = False, 0, True
    return dropped


class InputBatch:
    def __init__(self, page_size: int, windows: Sequence[int] = (0,)) -> None:
        """`windows` has each cache group's sliding window in tokens, or 0 for full attention."""
        self._page_size, self._windows = page_size, windows
        self._sequences: dict[int, _Entry] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def clear(self) -> None:
        self._sequences.clear()

    def update(self, plan: StepPlan) -> list[BatchSegment]:
        """Applies a plan's changes. Later updates do not alter the segments that it returns."""
        sequences, segments = self._sequences, []
        for number in plan.finished:
            sequences.pop(number, None)
        for each in plan.segments:
            if each.params is not None:
                sequences[each.sequence] = _Entry(each.params, [_BlockTable(window) for window in self._windows])
            entry, start, tokens = sequences[each.sequence], each.start, each.tokens
            if not entry.since <= start < entry.until or len(tokens) > 1 or each.pages or each.unverified:
                self._select_pages(entry, each)
            segments.append(
                BatchSegment(
                    each.sequence,
                    start,
                    tokens,
                    entry.pages,
                    each.samples,
                    each.drafts,
                    entry.params,
                    each.allowed,
                    each.prompt_logprobs,
                    each.mm_inputs,
                    None,
                    False,
                    each.state,
                    each.unverified,
                )
            )
        return segments

    def corrected(self, segment: BatchSegment, rejected: int) -> BatchSegment:
        """The segment at its true position, once it is known how many of the draft tokens before it were rejected."""
        if not segment.unverified:
            return segment
        size, start = self._page_size, segment.start - rejected
        assumed_end, end = (-(-(each + len(segment.tokens)) // size) for each in (segment.start, start))
        pages = []
        for window, own in zip(self._windows, segment.pages, strict=True):
            first = assumed_end - len(own)
            pages.append(own[max(0, (start - window + 1) // size - first) if window else 0 : end - first])
        return structs.replace(segment, start=start, pages=pages, unverified=0)

    def with_drafts(self, segment: BatchSegment, drafts: list[int]) -> BatchSegment:
        """The segment with the proposer's draft tokens, which may be fewer than were planned."""
        tokens, size, state = segment.tokens[: -segment.drafts] + drafts, self._page_size, segment.state
        planned_end, end = (-(-(segment.start + len(each)) // size) for each in (segment.tokens, tokens))
        pages = [own[: len(own) - (planned_end - end)] for own in segment.pages]
        if state:
            state = StateIndices(state.source, [(row, slot) for row, slot in state.targets if row < len(tokens)])
        return structs.replace(segment, tokens=tokens, drafts=len(drafts), pages=pages, state=state)

    def _select_pages(self, entry: "_Entry", segment: SequenceSegment) -> None:
        """From the window of its earliest possible start, to the page of its last token."""
        size, earliest = self._page_size, segment.start - segment.unverified
        last = segment.start + len(segment.tokens) - 1
        end = last // size + 1
        if segment.pages:
            for table, new in zip(entry.tables, segment.pages, strict=True):
                table.write(new, end)
        entry.pages, entry.since, entry.until = [], last, end * size
        for table in entry.tables:
            first = table.first
            if table.window:
                first = max(first, (earliest - table.window + 1) // size)
                entry.until = min(entry.until, (first + 1) * size + table.window - 1)
            entry.pages.append(table.pages[first - table.first : end - table.first])


class _Entry:
    """A sequence. A single token at any position in [since, until) reads `pages`, so most steps copy no table."""

    __slots__ = ("pages", "params", "since", "tables", "until")

    def __init__(self, params: SequenceParams, tables: list["_BlockTable"]) -> None:
        self.params, self.tables = params, tables
        self.pages: list[Sequence[int]] = []
        self.since = self.until = 0


class _BlockTable:
    """A sequence's pages in one cache group, from index `first` on. A sliding group may never get the earlier ones."""

    __slots__ = ("first", "pages", "window")

    def __init__(self, window: int) -> None:
        self.window, self.first, self.pages = window, 0, array("i")

    def write(self, pages: Sequence[int], end: int) -> None:
        """Sets the pages just before index `end`."""
        start = end - len(pages)
        if not self.first <= start <= self.first + len(self.pages):
            self.first, self.pages = start, array("i")
        self.pages[start - self.first : end - self.first] = array("i", pages)
