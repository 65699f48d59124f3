"""Turns lists of pages into the byte ranges that a transport moves."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from msgspec import Struct


class CopyRange(Struct, frozen=True, gc=False):
    """Offsets are from the start of each side's pool."""

    source: int
    target: int
    length: int


@dataclass(frozen=True)
class KVPoolPair:
    """Two pools of one layout, which may differ in how many pages they have."""

    layer_page_bytes: int
    source_pages: int
    target_pages: int

    def spans(self, layers: range, sources: Sequence[int], targets: Sequence[int]) -> list[CopyRange]:
        """`layers` are pool layers. Pages that are adjacent on both sides merge into one span."""
        runs, spans = _runs(tuple(sources), tuple(targets), self.layer_page_bytes), []
        for layer in layers:
            ours, theirs = (layer * pages * self.layer_page_bytes for pages in (self.source_pages, self.target_pages))
            spans += [CopyRange(ours + run.source, theirs + run.target, run.length) for run in runs]
        return spans


@lru_cache(maxsize=16)  # every layer of a step asks for the same ones
def _runs(sources: tuple[int, ...], targets: tuple[int, ...], size: int) -> list[CopyRange]:
    """The spans within one layer."""
    runs: list[list[int]] = []
    for source, target in zip(sources, targets, strict=True):
        if runs and source - runs[-1][0] == target - runs[-1][1] == runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([source, target, 1])
    return [CopyRange(source * size, target * size, count * size) for source, target, count in runs]
