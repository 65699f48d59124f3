"""Fused MoE for experts that differ in format, or whose columns are in act-order.

Matrices of one format share a stack, and each stack's launch skips the other experts. So the launches depend on the
number of formats, and not on the number of experts.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.triton_kernels.activation import activate, row_and_columns
from baton.kernels.cuda.triton_kernels.dependent_launch import has_pdl, wait_for_inputs
from baton.kernels.cuda.triton_kernels.matmul import SortedTokens, matmul, matmul_inputs, sum_parts
from baton.kernels.cuda.triton_kernels.matrix_stack import MatrixStack
from baton.kernels.cuda.triton_kernels.moe import sort_pairs
from baton.kernels.cuda.triton_kernels.tiles import GpuInfo, expert_tiles, rows_per_expert, tile_for
from baton.kernels.fusions import MatrixPart, MixedExpert
from baton.kernels.interface import Activation

_GATHER_BLOCK = 1024
_META = torch.device("meta")

_Projection = tuple[Sequence[MatrixPart], Tensor | None]  # an expert's up or down, and its bias


class PartStack(NamedTuple):
    """The parts of some experts that have one format, and give the same outputs."""

    weight: MatrixStack
    outputs: slice
    numbers: Tensor  # int32 [experts of this rank]: each one's place in the stack, or -1
    orders: Tensor | None  # int32 [matrices, columns]


class MixedTritonExperts:
    synchronizes = False

    def __init__(
        self,
        experts: Iterable[MixedExpert],
        own: range,
        activation: Activation,
        device: torch.device,
        dtype: torch.dtype,
        card: GpuInfo,
    ) -> None:
        self.own, self.activation, self._card, held = own, activation, card, list(experts)
        self.up = _stack_parts([(each.up, each.up_bias) for each in held], device, dtype)
        self.down = _stack_parts([(each.down, each.down_bias) for each in held], device, dtype)

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, rows: float | None = None) -> Tensor:
        """As `TritonExperts`."""
        topk_weights, topk_ids = topk_weights.contiguous(), topk_ids.contiguous()
        runs, rows = sort_pairs(topk_ids, self.own), rows or rows_per_expert(topk_ids.numel(), len(self.own))
        hidden = activate(self.activation, self._project(x.contiguous(), self.up, topk_ids, runs, rows))
        results = self._project(hidden, self.down, topk_ids, runs._replace(repeats=1), rows)
        return sum_parts(results.unflatten(0, topk_ids.shape), x.dtype, topk_weights, topk_ids, self.own)

    def _project(self, x: Tensor, stacks: list[PartStack], topk_ids: Tensor, runs: SortedTokens, rows: float) -> Tensor:
        result = x.new_empty(topk_ids.numel(), max(each.outputs.stop for each in stacks))
        for weight, outputs, numbers, orders in stacks:
            inputs, own_runs = x, runs._replace(numbers=numbers)
            if orders is not None:
                inputs, own_runs = x.new_empty(len(result), weight.inputs), own_runs._replace(repeats=1)
                _gather[(len(result) * -(-weight.inputs // _GATHER_BLOCK),)](
                    x,
                    inputs,
                    topk_ids,
                    numbers,
                    orders,
                    self.own.start,
                    self.own.stop,
                    runs.repeats,
                    INPUTS=x.shape[1],
                    COLUMNS=weight.inputs,
                    BLOCK=_GATHER_BLOCK,
                    launch_pdl=has_pdl(x.device),
                )
            tile = tile_for(expert_tiles(self._card, weight.matmul_path(self._card)), rows)
            operand = matmul_inputs(inputs, weight, self._card)
            matmul(operand, weight, tile, x.dtype, runs=own_runs, result=result[:, outputs])
        return result


def _stack_parts(projections: Sequence[_Projection], device: torch.device, dtype: torch.dtype) -> list[PartStack]:
    alike: dict[tuple[int, str, bool], list[tuple[int, MatrixPart, Tensor | None]]] = defaultdict(list)
    for expert, (parts, bias) in enumerate(projections):
        first = 0
        for part in parts:
            end, kind = first + part.matrix.shape[0], MatrixStack.like(part.matrix, None, 1, _META, dtype).kind
            alike[first, kind, part.order is None].append((expert, part, None if bias is None else bias[first:end]))
            first = end
    stacks = []
    for (first, _, _), members in alike.items():
        _, example, example_bias = members[0]
        weight, numbers = (
            MatrixStack.like(example.matrix, example_bias, len(members), device, dtype),
            [-1] * len(projections),
        )
        for number, (expert, part, bias) in enumerate(members):
            weight.put(number, part.matrix, bias)
            numbers[expert] = number
        orders = [part.order for _, part, _ in members if part.order is not None]
        stacked_orders = torch.stack(orders).to(device, torch.int32) if orders else None
        on_device = torch.tensor(numbers, dtype=torch.int32, device=device)
        stacks.append(PartStack(weight, slice(first, first + weight.outputs), on_device, stacked_orders))
    return stacks


@triton.jit(do_not_specialize=["first", "end", "repeats"])
def _gather(
    x: tl.tensor,
    result: tl.tensor,
    topk_ids: tl.tensor,
    numbers: tl.tensor,
    orders: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    repeats: tl.tensor,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each pair's inputs, in its expert's order. The pairs of experts that are not in the stack are not written."""
    wait_for_inputs()
    pair, columns = row_and_columns(COLUMNS, BLOCK)
    expert = tl.load(topk_ids + pair)
    number = tl.load(numbers + expert - first, (expert >= first) & (expert < end), -1)
    wanted = (columns < COLUMNS) & (number >= 0)
    order = tl.load(orders + number * COLUMNS + columns, wanted, 0)
    tl.store(result + pair * COLUMNS + columns, tl.load(x + pair // repeats * INPUTS + order, wanted), wanted)
