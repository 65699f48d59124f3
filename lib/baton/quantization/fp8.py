"""Weights in FP8 (E4M3), with a scale for each tensor, each channel or each block of 128 x 128."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from baton.kernels.fp8 import BLOCK, Fp8Matrix, dequantize
from baton.kernels.interface import Activation, Kernels, LinearKernel, SupportsFp8
from baton.quantization.base import ALL, Tensors, WeightFormat, WeightShard
from baton.quantization.stored_tensors import FLOAT_DTYPES, read_tensor, require_shape
from baton.store.weights.checkpoint import StoredTensor
from baton.utils.errors import BatonError

_SCALE_SUFFIXES = "_scale", "_scale_inv"  # Under either name, a value is multiplied by it.
_Settings = Iterator[tuple[str, object, list[object]]]  # a setting, its value, and the values that Baton reads


@dataclass(frozen=True)
class Fp8Weight(WeightFormat):
    values: Tensor  # [outputs, inputs]
    scales: Tensor  # float32 [outputs, 1 or blocks], whichever way the checkpoint shares them between outputs

    @staticmethod
    def matches_config(quantization_config: dict[str, Any]) -> bool:
        method = quantization_config.get("quant_method")
        if method not in ("fp8", "compressed-tensors"):
            return False
        for name, value, readable in (_fp8_settings if method == "fp8" else _compressed_settings)(quantization_config):
            if value not in readable:
                raise ValueError(f"{name} {value!r:.80}")
        return True

    @staticmethod
    def stores(tensors: Tensors, name: str) -> bool:
        return (weight := tensors.get(f"{name}.weight")) is not None and weight.dtype == "F8_E4M3"

    @staticmethod
    def find(tensors: Tensors, matrix: WeightShard, ranks: int) -> list[str]:
        require_shape(weight := tensors[name := f"{matrix.name}.weight"], matrix.shape)
        if len(weight.shape) != 2 or not (scale_name := _scale_name(tensors, matrix)):
            raise BatonError(f"{weight.path}: {weight.name} is in FP8, and has no {' or '.join(_SCALE_SUFFIXES)}")
        scales, blocks = tensors[scale_name], tuple(-(-size // BLOCK) for size in weight.shape)
        by_block = _has_blocks(scales, matrix)
        if scales.dtype not in FLOAT_DTYPES or not all(scales.shape) or (by_block and scales.shape != blocks):
            raise BatonError(
                f"{scales.path}: {scales.name} is {scales.dtype} of shape {list(scales.shape)}. A weight of "
                f"{list(weight.shape)} needs floats: one, one for each row, or {list(blocks)} for its blocks."
            )
        if by_block and (inputs := matrix.shard_shape[1]) < matrix.shape[1] and inputs % BLOCK:
            raise BatonError(
                f"tensorParallel is {ranks}, which would give each rank {inputs} inputs of {matrix.name}, "
                f"and its FP8 blocks have {BLOCK}"
            )
        return [name, scale_name]

    @staticmethod
    def bytes_per_value(dtype: torch.dtype) -> float:
        return 1 + 4 / BLOCK

    @classmethod
    def load(cls, tensors: Tensors, matrices: Sequence[WeightShard], dtype: torch.dtype) -> Self:
        values = [read_tensor(tensors[f"{each.name}.weight"], each.rows)[:, each.columns] for each in matrices]
        scales = [_read_scales(tensors[_scale_name(tensors, each)], each) for each in matrices]
        blocks = max(each.shape[1] for each in scales)
        return cls(torch.cat(values), torch.cat([each.expand(-1, blocks) for each in scales]))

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

    def linear(
        self, kernels: Kernels, bias: Tensor | None = None, activation: Activation | None = None
    ) -> LinearKernel:
        fused = isinstance(kernels, SupportsFp8) and kernels.fp8_linear(self.values, self.scales, bias, activation)
        return fused or super().linear(kernels, bias, activation)


def _scale_name(tensors: Tensors, matrix: WeightShard) -> str:
    return next((name for suffix in _SCALE_SUFFIXES if (name := f"{matrix.name}.weight{suffix}") in tensors), "")


def _has_blocks(scales: StoredTensor, matrix: WeightShard) -> bool:
    """Whether the scales are per block, and not per tensor or per channel."""
    return math.prod(scales.shape) > 1 and scales.shape not in (matrix.shape[:1], (matrix.shape[0], 1))


def _read_scales(stored: StoredTensor, matrix: WeightShard) -> Tensor:
    (outputs, inputs), scales = matrix.shape, read_tensor(stored).float()
    if not _has_blocks(stored, matrix):
        return scales.reshape(-1, 1).expand(outputs, 1)[matrix.rows]
    first, end, _ = matrix.columns.indices(inputs)
    return scales[:, first // BLOCK : -(-end // BLOCK)].repeat_interleave(BLOCK, 0)[:outputs][matrix.rows]


def _fp8_settings(config: dict[str, Any]) -> _Settings:
    yield "fmt", config.get("fmt"), [None, "e4m3"]
    yield "weight_block_size", config.get("weight_block_size"), [None, [BLOCK, BLOCK]]


def _compressed_settings(config: dict[str, Any]) -> _Settings:
    yield "sparsity_config", _mapping(config.get("sparsity_config")).get("format"), [None, "dense"]
    yield "transform_config", config.get("transform_config"), [None, {}]
    for group in _mapping(config.get("config_groups")).values():
        if weights := _mapping(_mapping(group).get("weights")):
            yield "weights of type", f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}", ["float8"]
            yield "symmetric", weights.get("symmetric", True), [True]
            yield "strategy", weights.get("strategy"), [None, "tensor", "channel", "block"]
            yield "block_structure", weights.get("block_structure"), [None, [BLOCK, BLOCK], "128x128"]


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
