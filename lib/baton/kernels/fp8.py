"""Conversions to and from FP8 (E4M3), which weights, activations and KV share."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
BLOCK = 128  # inputs that share a scale


@dataclass(frozen=True)
class Fp8Matrix:
    values: Tensor  # [outputs, inputs]
    scales: Tensor  # float32 [outputs, 1 or blocks], whichever way the checkpoint shares them between outputs

    @property
    def shape(self) -> torch.Size:
        return self.values.shape


def quantize(x: Tensor, scale: Tensor | float, dtype: torch.dtype = FP8) -> Tensor:
    """`x` as it is stored in `dtype`. FP8 has no infinity, so what is too large for it becomes its largest value."""
    return (x.float() / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8) if dtype == FP8 else x.to(dtype)


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`values` is [outputs, inputs]. `scales` is float32, with one for each output, or for each BLOCK of its inputs."""
    scales = scales if scales.shape[1] == 1 else scales.repeat_interleave(BLOCK, 1)
    return values.float().mul_(scales[:, : values.shape[1]]).to(dtype)
