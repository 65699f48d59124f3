"""LoRA in two launches, however many adapters there are. Shrink computes h = x A^T, and expand computes h B^T.

Rows are not sorted. A program takes a tile of rows, and loops over the slots that occur in it, so no other slot is
read. A prompt's tile has one slot. Where tiles are too few to fill the card, as in decode, a tile's slots are shared
out between `lanes` programs, and shrink splits its inputs. Each value is written once, so the result is deterministic.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_OUTPUT_BLOCK = 128
_NO_SLOT = tl.constexpr(1 << 30)


class LoRATile(NamedTuple):
    max_rows: float  # of a step that takes it
    shrink_rows: int
    inputs: int  # that shrink takes at a time
    width: int  # the most values of h that a program of shrink computes for a row
    splits: int  # of the inputs. Expand adds up their partial sums.
    expand_rows: tuple[int, int]  # for ranks up to 32, and for higher ones
    programs: tuple[int, int]  # Lanes are added until shrink and expand have about this many.


# Tuned on an H100, with Llama-8B's layers and ranks of 16 and 64.
TILES = (
    LoRATile(32, shrink_rows=16, inputs=256, width=16, splits=8, expand_rows=(16, 16), programs=(2048, 2048)),
    LoRATile(512, shrink_rows=64, inputs=128, width=64, splits=8, expand_rows=(32, 64), programs=(4096, 512)),
    LoRATile(4096, shrink_rows=64, inputs=128, width=64, splits=4, expand_rows=(32, 64), programs=(4096, 512)),
    LoRATile(math.inf, shrink_rows=32, inputs=256, width=64, splits=1, expand_rows=(32, 64), programs=(512, 512)),
)


class TritonLoRA:
    def __init__(
        self, inputs: int, outputs: Sequence[int], slots: int, rank: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.downs = torch.zeros(slots, len(outputs), rank, inputs, dtype=dtype, device=device)  # A
        self.ups = self.downs.new_zeros(slots, sum(outputs), rank)  # B
        self._outputs, self._rank_block = list(outputs), min(max(triton.next_power_of_2(rank), 16), 64)
        # Expand's blocks of outputs, of which none crosses a matrix's end: the matrix, the first output, and that end.
        # They count in units of `_alignment`, from which the compiler knows that it may store whole vectors.
        unit = self._alignment = math.gcd(8, *outputs)
        blocks = [
            (matrix, first // unit, end // unit)
            for matrix, (size, end) in enumerate(zip(outputs, accumulate(outputs), strict=True))
            for first in range(end - size, end, _OUTPUT_BLOCK)
        ]
        self._blocks = torch.tensor(blocks, dtype=torch.int32, device=device)

    def load(self, slot: int, pairs: Sequence[tuple[Tensor, Tensor] | None]) -> None:
        self.downs[slot], self.ups[slot] = 0, 0
        for down, up, pair in zip(self.downs[slot], self.ups[slot].split(self._outputs), pairs, strict=True):
            if pair:
                down[: len(pair[0])], up[:, : len(pair[0])] = pair

    def __call__(self, x: Tensor, slots: Tensor, tile: LoRATile | None = None) -> Tensor:
        (count, matrices, rank, inputs), outputs, rows = self.downs.shape, self.ups.shape[1], len(x)
        result = x.new_empty(rows, outputs)
        if not rows:
            return result
        x, tile = x if x.stride(1) == 1 else x.contiguous(), tile or next(it for it in TILES if rows <= it.max_rows)
        width, splits = matrices * rank, min(tile.splits, -(-inputs // tile.inputs))
        narrow = x.new_empty(splits, rows, width, dtype=torch.float32)

        def grid(tile_rows: int, programs_per_tile: int, programs: int) -> tuple[int, int]:
            """The tiles of rows, and the lanes of each."""
            tiles = -(-rows // tile_rows)
            return tiles, max(1, min(count, rows, tile_rows, programs // (tiles * programs_per_tile)))

        width_block = tile.width if width > 16 else 16
        blocks = -(-width // width_block)
        tiles, lanes = grid(tile.shrink_rows, blocks * splits, tile.programs[0])
        _lora_shrink[(blocks * lanes, tiles, splits)](
            *(x, self.downs, slots, narrow, rows, lanes, x.stride(0), inputs, width),
            ROWS=tile.shrink_rows,
            INPUTS=tile.inputs,
            WIDTH=width_block,
        )
        blocks, expand_rows = self._blocks.shape[0], tile.expand_rows[rank > 32]
        tiles, lanes = grid(expand_rows, blocks, tile.programs[1])
        _lora_expand[(blocks * lanes, tiles)](
            *(narrow, self.ups, slots, self._blocks, result, rows, lanes, matrices, outputs),
            RANK=rank,
            SPLITS=splits,
            ALIGNMENT=self._alignment,
            ROWS=expand_rows,
            RANKS=self._rank_block,
            OUTPUTS=_OUTPUT_BLOCK,
        )
        return result

    def self_test(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields (actual, expected) for each tile size, which compiles them all. It clears the last slot."""
        last, generator = len(self.downs) - 1, torch.Generator(self.downs.device).manual_seed(0)
        downs, ups = (each[last].normal_(0, 0.1, generator=generator) for each in (self.downs, self.ups))
        x = downs.new_empty(3, downs.shape[2]).normal_(generator=generator)
        slots = torch.tensor([last, -1, last], dtype=torch.int32, device=x.device)
        pairs = zip(downs.float(), ups.float().split(self._outputs), strict=True)
        expected = torch.cat([x.float() @ down.T @ up.T for down, up in pairs], dim=1) * (slots >= 0)[:, None]
        results = [self(x, slots, tile) for tile in TILES]
        self.load(last, [None] * len(self._outputs))
        for each in results:
            yield each, expected


@triton.jit
def _own_slots(slots: tl.tensor, lane: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Each row's slot if this lane computes that slot, and otherwise _NO_SLOT."""
    return tl.where((slots >= 0) & (slots % lanes == lane), slots, _NO_SLOT)


@triton.jit(do_not_specialize=["count", "lanes", "width"])
def _lora_shrink(
    x: tl.tensor,
    downs: tl.tensor,
    row_slots: tl.tensor,
    narrow: tl.tensor,
    count: tl.tensor,
    lanes: tl.tensor,
    x_stride: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """narrow[split, row] = downs[the row's slot] @ x[row], over one split of the inputs."""
    rows, split = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    columns = tl.program_id(0) // lanes * WIDTH + tl.arange(0, WIDTH)
    waiting = _own_slots(tl.load(row_slots + rows, rows < count, -1), tl.program_id(0) % lanes, lanes)
    slot = tl.min(waiting, 0)
    while slot < _NO_SLOT:
        own, sums = waiting == slot, tl.zeros((ROWS, WIDTH), tl.float32)
        weights = downs + (slot.to(tl.int64) * width + columns) * inputs
        for block in range(split, tl.cdiv(inputs, INPUTS), tl.num_programs(2)):
            at = block * INPUTS + tl.arange(0, INPUTS)
            left = tl.load(x + rows[:, None] * x_stride + at[None, :], own[:, None] & (at < inputs)[None, :], 0.0)
            right = tl.load(weights[None, :] + at[:, None], (columns < width)[None, :] & (at < inputs)[:, None], 0.0)
            sums = tl.dot(left, right, sums)
        targets = narrow + (split * count + rows[:, None]) * width + columns[None, :]
        tl.store(targets, sums, own[:, None] & (columns < width)[None, :])
        waiting = tl.where(own, _NO_SLOT, waiting)
        slot = tl.min(waiting, 0)


@triton.jit(do_not_specialize=["count", "lanes", "matrices"])
def _lora_expand(
    narrow: tl.tensor,
    ups: tl.tensor,
    row_slots: tl.tensor,
    blocks: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    lanes: tl.tensor,
    matrices: tl.tensor,
    outputs: tl.tensor,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """result[row] = ups[the row's slot] @ narrow[:, row].sum(0). The first lane writes zeros for rows with no slot."""
    rows, lane = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(0) % lanes
    block, slots = blocks + tl.program_id(0) // lanes * 3, tl.load(row_slots + rows, rows < count, -1)
    columns = tl.load(block + 1) * ALIGNMENT + tl.arange(0, OUTPUTS)
    wanted, own_slots = columns < tl.load(block + 2) * ALIGNMENT, _own_slots(slots, lane, lanes)
    sources, taken = narrow + (rows * matrices + tl.load(block)) * RANK, own_slots < _NO_SLOT
    split_stride, sums = count.to(tl.int64) * matrices * RANK, tl.zeros((ROWS, OUTPUTS), tl.float32)
    first_slot = tl.min(own_slots, 0)
    if first_slot < _NO_SLOT:
        for first in range(0, RANK, RANKS):
            at, left = first + tl.arange(0, RANKS), tl.zeros((ROWS, RANKS), tl.float32)
            weights, used = ups + columns[None, :] * RANK + at[:, None], wanted[None, :] & (at < RANK)[:, None]
            slot = first_slot
            right = tl.load(weights + slot.to(tl.int64) * outputs * RANK, used, 0.0)
            for split in tl.static_range(SPLITS):
                parts = sources[:, None] + split * split_stride + at[None, :]
                left += tl.load(parts, taken[:, None] & (at < RANK)[None, :], 0.0)
            rounded = left.to(right.dtype)
            while slot < _NO_SLOT:
                # The next slot's weights load while this one's are multiplied.
                after = tl.min(tl.where(own_slots > slot, own_slots, _NO_SLOT), 0)
                following = tl.load(weights + after.to(tl.int64) * outputs * RANK, used & (after < _NO_SLOT), 0.0)
                sums = tl.where((own_slots == slot)[:, None], tl.dot(rounded, right, sums), sums)
                slot, right = after, following
    written = taken | ((slots < 0) & (lane == 0) & (rows < count))
    targets = result + rows[:, None] * outputs + columns[None, :]
    tl.store(targets, sums.to(result.dtype.element_ty), written[:, None] & wanted[None, :])
