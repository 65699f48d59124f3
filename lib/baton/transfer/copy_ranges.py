"""Turns lists of pages into the byte ranges that a transport moves. The simulator runs it, so it uses no numpy."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from msgspec import Struct

from baton.protocol.kv_cache_spec import KVCacheSpec

_RANGE = struct.Struct("=3q")  # source offset, target offset, length


class LayerCopy(Struct, frozen=True, gc=False):
    """The same byte ranges in each of some layers."""

    packed: bytes  # three int64 for each range: its offsets within the source and target layers, and its length
    source_layers: range  # where each layer begins, from the start of its pool
    target_layers: range
    length: int  # of all ranges in all layers

    def ranges(self) -> Iterator[tuple[int, int, int]]:
        """The source offset, target offset and length of each. Offsets are from the start of each side's pool."""
        for ours, theirs in zip(self.source_layers, self.target_layers, strict=True):
            for source, target, length in _RANGE.iter_unpack(self.packed):
                yield ours + source, theirs + target, length


@dataclass(frozen=True)
class KVPoolPair:
    """Two pools of one layout, which may differ in how many pages and state slots they have."""

    layer_page_bytes: int
    source_pages: int
    target_pages: int
    source_slots: int = 0
    target_slots: int = 0

    def spans(self, layers: range, sources: Sequence[int], targets: Sequence[int]) -> list[LayerCopy]:
        """`layers` are pool layers. Pages that are adjacent on both sides merge into one range."""
        if not layers or not sources:
            return []
        size = self.layer_page_bytes
        ours, theirs = _starts(layers, 0, self.source_pages * size), _starts(layers, 0, self.target_pages * size)
        return [LayerCopy(_runs(tuple(sources), tuple(targets), size), ours, theirs, len(layers) * len(sources) * size)]

    def state_spans(self, kv_spec: KVCacheSpec, layers: range, source: int, target: int) -> list[LayerCopy]:
        """For one slot of these recurrent layers."""
        assert kv_spec.state
        size, offsets = kv_spec.state.layer_slot_bytes, self.state_offsets(kv_spec, kv_spec)
        ours = _starts(layers, offsets[0], self.source_slots * size)
        theirs = _starts(layers, offsets[1], self.target_slots * size)
        return [LayerCopy(_RANGE.pack(source * size, target * size, size), ours, theirs, len(layers) * size)]

    def state_offsets(self, source: KVCacheSpec, target: KVCacheSpec) -> tuple[int, int]:
        """Where the states begin, in pools of these specs."""
        return self.source_pages * source.page_bytes, self.target_pages * target.page_bytes


def _starts(layers: range, offset: int, layer_bytes: int) -> range:
    return range(offset + layers.start * layer_bytes, offset + layers.stop * layer_bytes, layer_bytes)


@lru_cache(maxsize=16)  # every layer of a step asks for the same ones
def _runs(sources: tuple[int, ...], targets: tuple[int, ...], size: int) -> bytes:
    """The ranges within one layer."""
    runs: list[list[int]] = []
    for source, target in zip(sources, targets, strict=True):
        if runs and source - runs[-1][0] == target - runs[-1][1] == runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([source, target, 1])
    return b"".join([_RANGE.pack(source * size, target * size, count * size) for source, target, count in runs])
