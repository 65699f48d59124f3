"""Weights in FP8 (E4M3), with a scale for each tensor, each channel or each block of 128 x 128."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from baton.kernels.fp8 import BLOCK, Fp8Matrix, dequantize
from baton.kernels.interface import Activation, Kernels, LinearKernel, SupportsFp8
from baton.quantization.base import ALL, Tensors, Weight, WeightFormat, WeightShard
from baton.quantization.stored_tensors import FLOAT_DTYPES, read_tensor, require_shape
from baton.store.weights.checkpoint import StoredTensor
from baton.utils.errors import BatonError

_SCALE_SUFFIXES = "_scale", "_scale_inv"  # Under either name, a value is multiplied by it.


@dataclass(frozen=True)
class Fp8Weight(Weight):
    values: Tensor  # [outputs, inputs]
    scales: Tensor  # float32 [outputs, 1 or blocks], whichever way the checkpoint shares them between outputs

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def matrix(self) -> Fp8Matrix:
        return Fp8Matrix(self.values, self.scales)

    def to(self, device: torch.device) -> Self:
        return type(self)(self.values.to(device, copy=True), self.scales.to(device, copy=True))

    def dequantize(self, dtype: torch.dtype, rows: Tensor | slice = ALL) -> Tensor:
        return dequantize(self.values[rows], self.scales[rows], dtype)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        blocks = max(each.scales.shape[1] for each in parts)
        scales = torch.cat([each.scales.expand(-1, blocks) for each in parts])
        return cls(torch.cat([each.values for each in parts]), scales)

    def linear(
        self, kernels: Kernels, bias: Tensor | None = None, activation: Activation | None = None
    ) -> LinearKernel:
        fused = isinstance(kernels, SupportsFp8) and kernels.fp8_linear(self.values, self.scales, bias, activation)
        return fused or super().linear(kernels, bias, activation)


class Fp8Format(WeightFormat):
    name = "fp8"

    def stores(self, tensors: Tensors, name: str) -> bool:
        return (weight := tensors.get(f"{name}.weight")) is not None and weight.dtype == "F8_E4M3"

    def find(self, tensors: Tensors, matrix: WeightShard, ranks: int) -> list[str]:
        require_shape(weight := tensors[name := f"{matrix.name}.weight"], matrix.shape)
        if len(weight.shape) != 2 or not (scale_name := _scale_name(tensors, matrix)):
            raise BatonError(f"{weight.path}: {weight.name} is in FP8, and has no {' or '.join(_SCALE_SUFFIXES)}")
        scales, (down, across) = tensors[scale_name], _blocks(matrix)
        by_block = _has_blocks(scales, matrix)
        fits = not by_block or scales.shape in ((down, across), (down, 1, across, 1))  # The second is ModelOpt's.
        if scales.dtype not in FLOAT_DTYPES or not all(scales.shape) or not fits:
            raise BatonError(
                f"{scales.path}: {scales.name} is {scales.dtype} of shape {list(scales.shape)}. A weight of "
                f"{list(weight.shape)} needs floats: one, one for each row, or {[down, across]} for its blocks."
            )
        if by_block and (inputs := matrix.shard_shape[1]) < matrix.shape[1] and inputs % BLOCK:
            raise BatonError(
                f"tensorParallel is {ranks}, which would give each rank {inputs} inputs of {matrix.name}, "
                f"and its FP8 blocks have {BLOCK}"
            )
        return [name, scale_name]

    def memory_bytes(self, tensors: Tensors, matrix: WeightShard, dtype: torch.dtype) -> int:
        (outputs, inputs), by_block = matrix.shard_shape, _has_blocks(tensors[_scale_name(tensors, matrix)], matrix)
        return outputs * (inputs + 4 * (-(-inputs // BLOCK) if by_block else 1))

    def load(self, tensors: Tensors, matrix: WeightShard, dtype: torch.dtype) -> Fp8Weight:
        values = read_tensor(tensors[f"{matrix.name}.weight"], matrix.rows)[:, matrix.columns]
        return Fp8Weight(values.contiguous(), _read_scales(tensors[_scale_name(tensors, matrix)], matrix).contiguous())


def _scale_name(tensors: Tensors, matrix: WeightShard) -> str:
    return next((name for suffix in _SCALE_SUFFIXES if (name := f"{matrix.name}.weight{suffix}") in tensors), "")


def _blocks(matrix: WeightShard) -> tuple[int, int]:
    return -(-matrix.shape[0] // BLOCK), -(-matrix.shape[1] // BLOCK)


def _has_blocks(scales: StoredTensor, matrix: WeightShard) -> bool:
    """Whether the scales are per block, and not per tensor or per channel."""
    return math.prod(scales.shape) > 1 and scales.shape not in (matrix.shape[:1], (matrix.shape[0], 1))


def _read_scales(stored: StoredTensor, matrix: WeightShard) -> Tensor:
    outputs, columns, scales = matrix.shape[0], matrix.own_columns, read_tensor(stored).float()
    if not _has_blocks(stored, matrix):
        return scales.reshape(-1, 1).expand(outputs, 1)[matrix.rows]
    own = scales.reshape(_blocks(matrix))[:, columns.start // BLOCK : -(-columns.stop // BLOCK)]
    return own.repeat_interleave(BLOCK, 0)[:outputs][matrix.rows]
