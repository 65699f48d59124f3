"""The layout of weights on a GPU, as the matmul kernel reads them."""

from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

from baton.kernels.cuda.triton_kernels.tiles import GpuInfo, MatmulPath
from baton.kernels.fp8 import BLOCK, Fp8Matrix, dequantize
from baton.kernels.quantized import Matrix, QuantizedMatrix

# An H100 truncates as it sums FP8 products. A sum of one sign loses 3% over 2,304 inputs and 17% over 14,336, and one
# of random signs under 0.4%. So longer rows are summed in float32, a part at a time.
MAX_FAST_ACCUMULATION_INPUTS = 4096


@dataclass(frozen=True)
class MatrixStack:
    """Matrices of one shape and kind, with their biases. Each tensor is [matrices, outputs, ...].

    In memory, `scales` and `zeros` have the outputs last, since a program reads one group of many outputs at a time.
    """

    element: str  # that of a QuantizedMatrix, "fp8" or "plain"
    inputs: int
    group_size: int
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    row_scales: Tensor | None = None
    bias: Tensor | None = None

    @classmethod
    def like(cls, matrix: Matrix, bias: Tensor | None, count: int, device: torch.device, dtype: torch.dtype) -> Self:
        """Space for `count` such matrices. `dtype` is that of the activations."""
        tensors = [
            None if each is None else torch.empty(count, *each.shape, dtype=each.dtype, device=device)
            for each in _tensors(matrix.to("meta", dtype) if isinstance(matrix, Tensor) else matrix)
        ]
        tensors[1:3] = [None if each is None else each.view(each.mT.shape).mT for each in tensors[1:3]]
        biases = None if bias is None else torch.empty(count, len(bias), dtype=dtype, device=device)
        inputs, (codes, scales, zeros, row_scales) = matrix.shape[1], tensors
        assert codes is not None
        if isinstance(matrix, QuantizedMatrix):
            return cls(matrix.element, inputs, matrix.group_size, codes, scales, zeros, row_scales, biases)
        group_size = inputs if scales is None or scales.shape[2] == 1 else BLOCK
        return cls("plain" if scales is None else "fp8", inputs, group_size, codes, scales, bias=biases)

    @property
    def outputs(self) -> int:
        return self.codes.shape[1]

    @property
    def kind(self) -> str:
        """Two stacks with the same `kind` run the same compiled kernels."""
        tensors = ((each.name, getattr(self, each.name)) for each in fields(self))
        parts = [f"{name} in {str(it.dtype).removeprefix('torch.')}" for name, it in tensors if isinstance(it, Tensor)]
        return f"{self.element} [{self.outputs}, {self.inputs}] in groups of {self.group_size} ({', '.join(parts)})"

    def matmul_path(self, card: GpuInfo) -> MatmulPath:
        if self.element == "fp8" and card.has_fp8:
            if self.group_size != self.inputs:
                return "fp8 by block"
            return "fp8 by long row" if self.inputs > MAX_FAST_ACCUMULATION_INPUTS else "fp8 by row"
        return "plain" if self.element == "plain" else "dequantized"

    def put(self, number: int, matrix: Matrix, bias: Tensor | None) -> None:
        stacked = self.codes, self.scales, self.zeros, self.row_scales, self.bias
        for stack, tensor in zip(stacked, (*_tensors(matrix), bias), strict=True):
            if stack is not None and tensor is not None:
                stack[number] = tensor

    def dequantize(self, number: int, dtype: torch.dtype, rows: Tensor | slice) -> Tensor:
        """In plain torch."""
        if self.scales is None:
            return self.codes[number][rows].to(dtype)
        if self.element == "fp8":
            return dequantize(self.codes[number][rows], self.scales[number][rows], dtype)
        zeros, row_scales = (None if each is None else each[number] for each in (self.zeros, self.row_scales))
        parts: Any = self.element, self.codes[number], self.scales[number], self.group_size, zeros, row_scales
        return QuantizedMatrix(*parts).dequantize(dtype, rows)


def _tensors(matrix: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    if isinstance(matrix, QuantizedMatrix):
        return matrix.codes, matrix.scales, matrix.zeros, matrix.row_scales
    return (matrix.values, matrix.scales, None, None) if isinstance(matrix, Fp8Matrix) else (matrix, None, None, None)
