"""Fused MoE: four launches, or six in FP8, however many experts there are. Nothing waits for the device.

A pair is a token and one of its experts. The pairs are sorted by expert, go through the two matrix products, and are
summed for each token in its own order. So a token's result does not depend on which experts the others chose.
"""

from collections.abc import Iterable
from itertools import chain

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.triton_kernels.dependent_launch import has_pdl, wait_for_inputs
from baton.kernels.cuda.triton_kernels.matmul import SortedTokens, matmul, matmul_inputs, sum_parts
from baton.kernels.cuda.triton_kernels.matrix_stack import MatrixStack
from baton.kernels.cuda.triton_kernels.tiles import GpuInfo, expert_tiles, rows_per_expert, tile_for
from baton.kernels.interface import Activation, Expert

_SORT_BLOCK = 2048


class TritonExperts:
    synchronizes = False

    def __init__(
        self,
        experts: Iterable[Expert],
        own: range,
        activation: Activation,
        device: torch.device,
        dtype: torch.dtype,
        card: GpuInfo,
    ) -> None:
        self.own, self.activation, self._card = own, activation, card
        first = next(rest := iter(experts))
        self.up = MatrixStack.like(first.up, first.up_bias, len(own), device, dtype)
        self.down = MatrixStack.like(first.down, first.down_bias, len(own), device, dtype)
        for number, expert in enumerate(chain([first], rest)):
            self.up.put(number, expert.up, expert.up_bias)
            self.down.put(number, expert.down, expert.down_bias)
        self._up_tiles, self._down_tiles = (expert_tiles(card, each.matmul_path(card)) for each in (self.up, self.down))

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, rows: float | None = None) -> Tensor:
        """The tiles suit `rows` rows for each expert. The default follows from the number of tokens."""
        topk_weights, topk_ids = topk_weights.contiguous(), topk_ids.contiguous()
        runs, rows = sort_pairs(topk_ids, self.own), rows or rows_per_expert(topk_ids.numel(), len(self.own))
        inputs = matmul_inputs(x, self.up, self._card)
        hidden = matmul(inputs, self.up, tile_for(self._up_tiles, rows), x.dtype, self.activation, runs)
        inputs = matmul_inputs(hidden, self.down, self._card)
        results = matmul(inputs, self.down, tile_for(self._down_tiles, rows), x.dtype, None, runs._replace(repeats=1))
        return sum_parts(results.unflatten(0, topk_ids.shape), x.dtype, topk_weights, topk_ids, self.own)


def sort_pairs(topk_ids: Tensor, own: range) -> SortedTokens:
    """A stable sort, which leaves out the pairs of other ranks' experts."""
    order, ends = (topk_ids.new_empty(size, dtype=torch.int32) for size in (topk_ids.numel(), len(own)))
    _sort_pairs[(len(own),)](
        topk_ids, order, ends, len(order), own.start, BLOCK=_SORT_BLOCK, num_warps=8, launch_pdl=has_pdl(order.device)
    )
    return SortedTokens(order, ends, topk_ids.shape[1])


@triton.jit(do_not_specialize=["pairs", "first"])
def _sort_pairs(
    topk_ids: tl.tensor, order: tl.tensor, ends: tl.tensor, pairs: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """An expert's program counts the pairs of the experts before it, and then lists its own."""
    wait_for_inputs()
    own, counts = first + tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        experts = tl.load(topk_ids + numbers, numbers < pairs, -1)
        counts += ((experts >= first) & (experts < own)).to(tl.int32)
    end = tl.sum(counts, 0)
    for start in range(0, pairs, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        found = tl.load(topk_ids + numbers, numbers < pairs, -1) == own
        tl.store(order + end + tl.cumsum(found.to(tl.int32), 0) - 1, numbers, found)
        end += tl.sum(found.to(tl.int32), 0)
    tl.store(ends + tl.program_id(0), end)
