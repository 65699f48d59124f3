"""Turns lists of pages into the byte ranges that a transport moves."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from msgspec import Struct

from baton.protocol.kv_cache_spec import KVCacheSpec


class CopyRange(Struct, frozen=True, gc=False):
    """Offsets are from the start of each side's pool."""

    source: int
    target: int
    length: int


@dataclass(frozen=True)
class KVPoolPair:
    """Two pools of one layout, which may differ in how many pages and state slots they have."""

    layer_page_bytes: int
    source_pages: int
    target_pages: int
    source_slots: int = 0
    target_slots: int = 0

    def spans(self, layers: range, sources: Sequence[int], targets: Sequence[int]) -> list[CopyRange]:
        """`layers` are pool layers. Pages that are adjacent on both sides merge into one span."""
        runs, spans = _runs(tuple(sources), tuple(targets), self.layer_page_bytes), []
        for layer in layers:
            ours, theirs = (layer * pages * self.layer_page_bytes for pages in (self.source_pages, self.target_pages))
            spans += [CopyRange(ours + run.source, theirs + run.target, run.length) for run in runs]
        return spans

    def state_spans(self, kv_spec: KVCacheSpec, layers: range, source: int, target: int) -> list[CopyRange]:
        """For one slot of these recurrent layers."""
        assert kv_spec.state
        size, ours, theirs = kv_spec.state.layer_slot_bytes, *self.state_offsets(kv_spec, kv_spec)
        return [
            CopyRange(
                ours + (layer * self.source_slots + source) * size,
                theirs + (layer * self.target_slots + target) * size,
                size,
            )
            for layer in layers
        ]

    def state_offsets(self, source: KVCacheSpec, target: KVCacheSpec) -> tuple[int, int]:
        """Where the states begin, in pools of these specs."""
        return self.source_pages * source.page_bytes, self.target_pages * target.page_bytes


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
