"""How a matrix product is cut into programs, for a card, a weight format and a number of rows."""

from typing import NamedTuple, Self

import torch


class Card(NamedTuple):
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


_SMALL_SHARED_MEMORY = {
    "plain": (Tile(16, 64, 128, 4, 4), Tile(64, 64, 64, 4, 4), Tile(128, 128, 64, 8, 3)),
    "w8a8": (Tile(16, 64, 128, 4, 4), Tile(64, 64, 128, 4, 4), Tile(128, 128, 128, 8, 3)),
    "dequantized": (Tile(16, 64, 128, 4, 3), Tile(64, 64, 64, 4, 3), Tile(128, 128, 64, 8, 3)),
}
_LARGE_SHARED_MEMORY = _SMALL_SHARED_MEMORY | {
    "plain": (Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 4), Tile(128, 256, 64, 8, 4)),
}


def tiles_for(card: Card, element: str) -> tuple[Tile, ...]:
    """By their number of rows, the smallest first."""
    family = "plain" if element == "plain" else "w8a8" if element == "fp8" and card.has_fp8 else "dequantized"
    return (_LARGE_SHARED_MEMORY if card.has_large_shared_memory else _SMALL_SHARED_MEMORY)[family]


def tile_for(tiles: tuple[Tile, ...], rows: float) -> Tile:
    return next((tile for tile in tiles if rows <= tile.rows), tiles[-1])
