"""Fused MoE: four launches, however many experts there are. Nothing waits for the device, so a graph can hold it.

A pair is a token and one of its experts. The pairs are sorted by expert, go through the two matrix products, and are
summed for each token in its own order. So a token's result does not depend on which experts the others chose.
"""

from collections.abc import Iterable
from itertools import chain

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.triton_kernels.matmul import MatrixStack, Runs, Tile, matmul, sum_parts, tile_for
from baton.kernels.interface import Activation, Expert

_SORT_BLOCK = 2048


class TritonExperts:
    synchronizes = False

    def __init__(
        self, experts: Iterable[Expert], own: range, activation: Activation, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.own, self.activation = own, activation
        first = next(rest := iter(experts))
        self.up = MatrixStack.like(first.up, first.up_bias, len(own), device, dtype)
        self.down = MatrixStack.like(first.down, first.down_bias, len(own), device, dtype)
        for number, expert in enumerate(chain([first], rest)):
            self.up.put(number, expert.up, expert.up_bias)
            self.down.put(number, expert.down, expert.down_bias)

    def __call__(self, x: Tensor, weights: Tensor, chosen: Tensor, tile: Tile | None = None) -> Tensor:
        weights, chosen = weights.contiguous(), chosen.contiguous()
        # Where other ranks have experts too, this overstates the rows of each, which costs less than too small a tile.
        runs, tile = sort_pairs(chosen, self.own), tile or tile_for(chosen.numel() / len(self.own))
        hidden = matmul(x, self.up, tile, self.activation, runs)
        results = matmul(hidden, self.down, tile, None, runs._replace(repeats=1))
        return sum_parts(results.unflatten(0, chosen.shape), x.dtype, weights, chosen, self.own)


def sort_pairs(chosen: Tensor, own: range) -> Runs:
    """A stable sort, which leaves out the pairs of other ranks' experts."""
    order, ends = (chosen.new_empty(size, dtype=torch.int32) for size in (chosen.numel(), len(own)))
    _sort_pairs[(len(own),)](chosen, order, ends, len(order), own.start, BLOCK=_SORT_BLOCK)
    return Runs(order, ends, chosen.shape[1])


@triton.jit(do_not_specialize=["pairs", "first"])
def _sort_pairs(
    chosen: tl.tensor, order: tl.tensor, ends: tl.tensor, pairs: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """An expert's program counts the pairs of the experts before it, and then lists its own."""
    own, counts = first + tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        experts = tl.load(chosen + numbers, numbers < pairs, -1)
        counts += ((experts >= first) & (experts < own)).to(tl.int32)
    end = tl.sum(counts, 0)
    for start in range(0, pairs, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        found = tl.load(chosen + numbers, numbers < pairs, -1) == own
        tl.store(order + end + tl.cumsum(found.to(tl.int32), 0) - 1, numbers, found)
        end += tl.sum(found.to(tl.int32), 0)
    tl.store(ends + tl.program_id(0), end)
