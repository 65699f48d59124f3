"""Weights in bfloat16, float16 or float32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from baton.kernels.interface import Activation, Kernels, LinearKernel
from baton.quantization.base import ALL, Tensors, Weight, WeightFormat, WeightShard
from baton.quantization.stored_tensors import read_tensor, require_floats


@dataclass(frozen=True)
class UnquantizedWeight(Weight):
    values: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def matrix(self) -> Tensor:
        return self.values

    def to(self, device: torch.device) -> Self:
        return type(self)(self.values.to(device, copy=True))

    def dequantize(self, dtype: torch.dtype, rows: Tensor | slice = ALL) -> Tensor:
        return self.values[rows].to(dtype)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(torch.cat([each.values for each in parts]))

    def linear(
        self, kernels: Kernels, bias: Tensor | None = None, activation: Activation | None = None
    ) -> LinearKernel:
        return kernels.linear(self.values, bias, activation)


class UnquantizedFormat(WeightFormat):
    name = ""

    def stores(self, tensors: Tensors, name: str) -> bool:
        return f"{name}.weight" in tensors

    def find(self, tensors: Tensors, matrix: WeightShard, ranks: int) -> list[str]:
        require_floats(tensors[name := f"{matrix.name}.weight"], matrix.shape)
        return [name]

    def memory_bytes(self, tensors: Tensors, matrix: WeightShard, dtype: torch.dtype) -> int:
        return math.prod(matrix.shard_shape) * dtype.itemsize

    def load(self, tensors: Tensors, matrix: WeightShard, dtype: torch.dtype) -> UnquantizedWeight:
        values = read_tensor(tensors[f"{matrix.name}.weight"], matrix.rows).flatten(1)[:, matrix.columns]
        return UnquantizedWeight(values.to(dtype))
