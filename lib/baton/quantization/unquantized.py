"""Weights in bfloat16, float16 or float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from baton.kernels.interface import Activation, Kernels, LinearKernel
from baton.quantization.base import ALL, Tensors, WeightFormat, WeightShard
from baton.quantization.stored_tensors import read_tensor, require_floats


@dataclass(frozen=True)
class UnquantizedWeight(WeightFormat):
    values: Tensor

    @staticmethod
    def matches_config(quantization_config: dict[str, Any]) -> bool:
        return not quantization_config

    @staticmethod
    def stores(tensors: Tensors, name: str) -> bool:
        return f"{name}.weight" in tensors

    @staticmethod
    def find(tensors: Tensors, matrix: WeightShard, ranks: int) -> list[str]:
        require_floats(tensors[name := f"{matrix.name}.weight"], matrix.shape)
        return [name]

    @staticmethod
    def bytes_per_value(dtype: torch.dtype) -> float:
        return dtype.itemsize

    @classmethod
    def load(cls, tensors: Tensors, matrices: Sequence[WeightShard], dtype: torch.dtype) -> Self:
        parts = [read_tensor(tensors[f"{it.name}.weight"], it.rows).flatten(1)[:, it.columns] for it in matrices]
        return cls(torch.cat([part.to(dtype) for part in parts]) if len(parts) > 1 else parts[0].to(dtype))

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

    def linear(
        self, kernels: Kernels, bias: Tensor | None = None, activation: Activation | None = None
    ) -> LinearKernel:
        return kernels.linear(self.values, bias, activation)
