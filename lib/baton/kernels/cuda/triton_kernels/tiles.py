"""The matmul kernel's tile sizes and split-K, by GPU, weight format and number of rows."""

import math
from typing import Literal, NamedTuple, Self

import torch

_MAX_SPLITS = 8
_MIN_SPLIT_INPUTS = 1024
_MIN_PLAIN_INPUTS = 2048
_MANY_WAVES = 7


class GpuInfo(NamedTuple):
    num_sms: int
    capability: int  # 90 for sm_90

    @classmethod
    def of(cls, device: torch.device) -> Self:
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.multi_processor_count, 10 * properties.major + properties.minor)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_large_shared_memory(self) -> bool:
        """227 KiB for a program. Any other card is taken to have 99 KiB."""
        return self.capability // 10 in (9, 10)


class Tile(NamedTuple):
    """What one program computes, and how many inputs it takes at a time."""

    rows: int
    outputs: int  # of the weight. With a gated activation, half are the gate's.
    inputs: int
    warps: int
    stages: int  # of loads in flight
    programs_per_sm: float = 0  # A linear layer uses split-K to reach up to this many.


MatmulPath = Literal["plain", "fp8 by row", "fp8 by long row", "fp8 by block", "dequantized"]
"""Which inner loop a weight takes. The FP8 ones multiply in FP8.

A long row is summed in float32, and the largest tiles have no registers for that second sum.
"""

_Tiles = dict[MatmulPath, tuple[Tile, ...]]

_SMALL_FP8 = Tile(16, 64, 128, 4, 4, 2), Tile(64, 64, 128, 4, 4, 2), Tile(128, 128, 128, 8, 3)
_SMALL_SHARED_MEMORY: _Tiles = {
    "plain": (Tile(16, 64, 128, 4, 4, 2), Tile(64, 64, 64, 4, 4, 2), Tile(128, 128, 64, 8, 3)),
    "fp8 by row": _SMALL_FP8,
    "fp8 by long row": _SMALL_FP8[:2],
    "fp8 by block": _SMALL_FP8,
    "dequantized": (Tile(16, 64, 128, 4, 4, 4), Tile(64, 64, 64, 4, 3, 2), Tile(128, 128, 64, 8, 3)),
}
# These two were measured on an H100. A linear layer has few programs, so each keeps more loads in flight.
_LINEAR: _Tiles = {
    "plain": (Tile(16, 64, 256, 4, 5), Tile(64, 128, 128, 8, 4), Tile(128, 256, 64, 8, 4)),
    "fp8 by row": (Tile(16, 64, 256, 4, 5, 0.75), Tile(64, 64, 256, 4, 4, 1), Tile(256, 128, 128, 8, 4)),
    "fp8 by long row": (Tile(16, 64, 256, 4, 5, 0.75), Tile(64, 64, 256, 4, 4, 1)),
    "fp8 by block": (Tile(16, 64, 128, 4, 7, 0.75), Tile(64, 64, 128, 4, 6, 1), Tile(128, 64, 128, 4, 4)),
    "dequantized": (
        Tile(8, 32, 256, 2, 3, 8),
        Tile(16, 64, 256, 4, 3, 4),
        Tile(64, 128, 128, 8, 3, 1),
        Tile(128, 128, 128, 8, 3, 1),
        Tile(256, 128, 64, 8, 4, 1),
        Tile(256, 128, 64, 8, 4),
    ),
}
_EXPERTS: _Tiles = {
    "plain": (Tile(16, 128, 128, 4, 3), Tile(64, 128, 64, 4, 4), Tile(128, 256, 64, 8, 4)),
    "fp8 by row": (Tile(16, 128, 128, 4, 5), Tile(64, 128, 128, 4, 4), Tile(128, 256, 128, 8, 4)),
    "fp8 by long row": (Tile(16, 128, 128, 4, 5), Tile(64, 128, 128, 4, 4)),
    "fp8 by block": (Tile(16, 128, 128, 4, 5), Tile(64, 128, 128, 4, 4)),
    "dequantized": (
        Tile(8, 64, 128, 4, 4),
        Tile(16, 64, 128, 2, 4),
        Tile(64, 128, 64, 8, 4),
        Tile(256, 128, 64, 8, 4),
    ),
}


def linear_tiles(card: GpuInfo, path: MatmulPath) -> tuple[Tile, ...]:
    """By their number of rows, the smallest first."""
    return (_LINEAR if card.has_large_shared_memory else _SMALL_SHARED_MEMORY)[path]


def expert_tiles(card: GpuInfo, path: MatmulPath) -> tuple[Tile, ...]:
    return (_EXPERTS if card.has_large_shared_memory else _SMALL_SHARED_MEMORY)[path]


def tile_for(tiles: tuple[Tile, ...], rows: float) -> Tile:
    return next((tile for tile in tiles if rows <= tile.rows), tiles[-1])


def rows_per_expert(pairs: int, experts: int) -> float:
    """The rows to size an expert's tile for: the mean plus two standard deviations, under uniform routing.

    Where other ranks have experts too, this overstates it, which costs less than too small a tile.
    """
    return pairs / experts + 2 * math.sqrt(pairs / experts)


def splits_for(card: GpuInfo, tile: Tile, outputs: int, inputs: int) -> int:
    """With few rows, the tiles of the outputs alone may leave SMs idle, so a linear layer also uses split-K."""
    wanted = int(tile.programs_per_sm * card.num_sms) // -(-outputs // tile.outputs)
    return max(1, min(wanted, inputs // _MIN_SPLIT_INPUTS, _MAX_SPLITS))


def max_rows_for_triton(card: GpuInfo, outputs: int, inputs: int) -> int:
    """The most rows for which Triton is faster than cuBLAS with a 16-bit weight. Only sm_90 was measured.

    An SM holds one program, so a last wave of few programs would leave the memory's bandwidth unused.
    """
    rows = 0
    for tile, min_waves in zip(_LINEAR["plain"], (0, 1), strict=False):
        waves, last = divmod(-(-outputs // tile.outputs), card.num_sms)
        fills = waves >= min_waves and (waves >= _MANY_WAVES or not 0 < last < card.num_sms // 3)
        if card.capability != 90 or inputs % tile.inputs or inputs < _MIN_PLAIN_INPUTS or not fills:
            break
        rows = tile.rows
    return rows
