"""The runner's persistent batch: each running sequence's parameters and block tables, kept from step to step.

Block tables stay in host memory, where every back end plans its attention. This needs no torch, so the simulator's
model uses it too.
"""

from array import array
from collections.abc import Sequence

from baton.engine.plan import SequenceParams, SequenceSegment, StepPlan


class BatchSegment(SequenceSegment, gc=False):
    """A plan's segment, completed with its parameters and with all the pages that its attention reads."""

    params: SequenceParams = SequenceParams()


class InputBatch:
    def __init__(self, page_size: int, windows: Sequence[int] = (0,)) -> None:
        """`windows` has each cache group's sliding window in tokens, or 0 for full attention."""
        self._page_size, self._windows = page_size, windows
        self._sequences: dict[int, tuple[SequenceParams, list[_BlockTable]]] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def clear(self) -> None:
        self._sequences.clear()

    def update(self, plan: StepPlan) -> list[BatchSegment]:
        """Applies a plan's changes. Later updates do not alter the segments that it returns."""
        sequences, size, segments = self._sequences, self._page_size, []
        for number in plan.finished:
            sequences.pop(number, None)
        for each in plan.segments:
            if each.params is not None:
                sequences[each.sequence] = each.params, [_BlockTable(window) for window in self._windows]
            params, tables = sequences[each.sequence]
            start, pages = each.start, []
            end = -(-(start + len(each.tokens)) // size)
            if each.pages:
                for table, new in zip(tables, each.pages, strict=True):
                    table.write(new, end)
            for table in tables:
                skipped = max(0, (start - table.window + 1) // size - table.first) if table.window else 0
                pages.append(table.pages[skipped : end - table.first])
            segments.append(
                BatchSegment(
                    each.sequence,
                    start,
                    each.tokens,
                    pages,
                    each.samples,
                    each.drafts,
                    params,
                    each.allowed,
                    each.prompt_logprobs,
                    each.mm_inputs,
                    state=each.state,
                )
            )
        return segments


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
