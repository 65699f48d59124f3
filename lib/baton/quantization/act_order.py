"""Act-order (GPTQ's desc_act): a group's inputs are scattered over the row, and `g_idx` says where.

The weight's columns are sorted by group as it loads, so that the usual kernels apply. Each call gathers its input in
that order. A row-parallel rank has only some inputs of each group, so it pads each group with columns of zeros.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from baton.kernels.interface import Activation, Kernels, LinearKernel
from baton.kernels.quantized import DEFAULT_ZEROS, GROUP_MULTIPLE, Element, pack_nibbles, unpack_nibbles
from baton.quantization.base import ALL, Weight


def sort_by_group(
    codes: Tensor, element: Element, zeros: Tensor | None, groups: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Returns the new codes, each new column's input, each new column's group, and a size that divides every group."""
    counts = groups.bincount()
    padded = -(-counts // GROUP_MULTIPLE) * GROUP_MULTIPLE
    new_groups = torch.arange(len(counts)).repeat_interleave(padded)
    is_input = torch.arange(len(new_groups)) < (padded.cumsum(0) - padded + counts)[new_groups]
    order = torch.zeros_like(new_groups).masked_scatter_(is_input, groups.argsort(stable=True))
    result = (codes if element == "int8" else unpack_nibbles(codes)).index_select(1, order)
    result[:, ~is_input] = DEFAULT_ZEROS[element] if zeros is None else zeros[:, new_groups[~is_input]]
    return result if element == "int8" else pack_nibbles(result), order, new_groups, math.gcd(*padded.tolist())


@dataclass(frozen=True)
class ActOrderWeight(Weight):
    sorted: Weight
    order: Tensor  # int64: the input that each column of `sorted` takes. A column of padding takes input 0.
    inputs: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.sorted.shape[0], self.inputs])

    def to(self, device: torch.device) -> Self:
        return type(self)(self.sorted.to(device), self.order.to(device, copy=True), self.inputs)

    def dequantize(self, dtype: torch.dtype, rows: Tensor | slice = ALL) -> Tensor:
        return _unsort(self.sorted.dequantize(dtype, rows), self.order, self.inputs)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self | None:
        """Matrices with the same input were calibrated alike, and so they usually have the same order."""
        first = parts[0]
        if not all(each.order.equal(first.order) for each in parts):
            return None
        joined = first.sorted.concatenate([each.sorted for each in parts])
        return cls(joined, first.order, first.inputs) if joined else None

    def linear(
        self, kernels: Kernels, bias: Tensor | None = None, activation: Activation | None = None
    ) -> LinearKernel:
        inner = self.sorted.linear(kernels, bias, activation)
        return _ActOrderLinear(kernels, inner, self.order.to(kernels.device), self.inputs)


@dataclass(frozen=True)
class _ActOrderLinear:
    kernels: Kernels
    sorted: LinearKernel
    order: Tensor
    inputs: int

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        return self.sorted(self.kernels.unfused(self._gather, len(self.order), x), addend)

    def rows(self, indices: Tensor) -> Tensor:
        return _unsort(self.sorted.rows(indices), self.order, self.inputs)

    def _gather(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.order)


def _unsort(rows: Tensor, order: Tensor, inputs: int) -> Tensor:
    """The columns of padding add 0."""
    return rows.new_zeros(len(rows), inputs).index_add_(1, order, rows)
