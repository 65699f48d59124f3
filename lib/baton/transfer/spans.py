"""From pages to the byte ranges that a transport moves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Span(NamedTuple):
    """Offsets are from the start of each side's pool."""

    source: int
    target: int
    length: int


@dataclass(frozen=True)
class PoolPair:
    """Two pools of one layout, which may differ in how many pages they have."""

    layer_page_bytes: int
    source_pages: int
    target_pages: int

    def spans(self, layers: range, sources: Sequence[int], targets: Sequence[int]) -> list[Span]:
        """Pages that are adjacent on both sides merge into one span."""
        runs: list[list[int]] = []
        for source, target in zip(sources, targets, strict=True):
            if runs and source - runs[-1][0] == target - runs[-1][1] == runs[-1][2]:
                runs[-1][2] += 1
            else:
                runs.append([source, target, 1])
        size = self.layer_page_bytes
        return [
            Span((layer * self.source_pages + source) * size, (layer * self.target_pages + target) * size, count * size)
            for layer in layers
            for source, target, count in runs
        ]
