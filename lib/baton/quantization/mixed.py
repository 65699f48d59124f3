"""Fuses matrices that take the same input. Where their formats differ, each keeps its own, and its own kernel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import torch
from torch import Tensor

from baton.kernels.fusions import MatrixPart, MixedExpert, SupportsMixedExperts
from baton.kernels.interface import Activation, ExpertsKernel, Kernels, LinearKernel, is_gated
from baton.kernels.torch_backend import activate, add_terms
from baton.kernels.torch_moe import LoopedExperts
from baton.quantization.act_order import ActOrderWeight
from baton.quantization.base import ALL, Weight


def concatenate(parts: Sequence[Weight]) -> Weight:
    """One weight with the rows of all."""
    runs: list[Weight] = []
    for _, group in groupby(parts, type):
        run = list(group)
        runs += [joined] if len(run) > 1 and (joined := run[0].concatenate(run)) else run
    return runs[0] if len(runs) == 1 else MixedWeight(runs)


def experts_of_any_format(
    kernels: Kernels,
    experts: Iterable[tuple[Weight, Weight, Tensor | None, Tensor | None]],
    local_experts: range,
    activation: Activation,
) -> ExpertsKernel:
    """Each expert is its up, its down and their biases. One kernel if the back end has it, and else a loop."""
    if isinstance(kernels, SupportsMixedExperts):
        experts = list(experts)
        mixed = [MixedExpert(_parts(up), _parts(down), *biases) for up, down, *biases in experts]
        if all(it.up and it.down for it in mixed) and (
            fused := kernels.mixed_experts(mixed, local_experts, activation)
        ):
            return fused
    linears = [
        (up.linear(kernels, up_bias, activation), down.linear(kernels, down_bias))
        for up, down, up_bias, down_bias in experts
    ]
    return LoopedExperts(kernels, linears, local_experts)


def _parts(weight: Weight) -> list[MatrixPart]:
    """Empty if some part has no form that kernels take."""
    parts = []
    for each in weight.parts if isinstance(weight, MixedWeight) else [weight]:
        matrix, order = (each.sorted.matrix, each.order) if isinstance(each, ActOrderWeight) else (each.matrix, None)
        if matrix is None:
            return []
        parts.append(MatrixPart(matrix, order))
    return parts


@dataclass(frozen=True)
class MixedWeight(Weight):
    parts: Sequence[Weight]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([sum(each.shape[0] for each in self.parts), self.parts[0].shape[1]])

    def to(self, device: torch.device) -> Self:
        return type(self)([each.to(device) for each in self.parts])

    def dequantize(self, dtype: torch.dtype, rows: Tensor | slice = ALL) -> Tensor:
        return torch.cat([each.dequantize(dtype) for each in self.parts])[rows]

    def linear(
        self, kernels: Kernels, bias: Tensor | None = None, activation: Activation | None = None
    ) -> LinearKernel:
        sizes = [each.shape[0] for each in self.parts]
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        parts = [each.linear(kernels, own) for each, own in zip(self.parts, biases, strict=True)]
        return _MixedLinear(kernels, parts, sizes, activation)


@dataclass(frozen=True)
class _MixedLinear:
    kernels: Kernels
    parts: Sequence[LinearKernel]
    sizes: Sequence[int]
    activation: Activation | None

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        outputs = sum(self.sizes) // (2 if is_gated(self.activation) else 1)
        terms = [part(x) for part in self.parts] + ([] if addend is None else [addend])
        return self.kernels.unfused(self._join, outputs, *terms)

    def rows(self, indices: Tensor) -> Tensor:
        result, first = self.parts[0].rows(indices.clamp(max=self.sizes[0] - 1)), self.sizes[0]
        for part, size in zip(self.parts[1:], self.sizes[1:], strict=True):
            result = torch.where((indices >= first)[:, None], part.rows((indices - first).clamp(0, size - 1)), result)
            first += size
        return result

    def _join(self, *terms: Tensor) -> Tensor:
        result = add_terms(torch.cat(terms[: len(self.parts)], dim=1), *terms[len(self.parts) :])
        return activate(self.activation, result) if self.activation else result
