"""Weights in FP8, with the scales that give them their values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
BLOCK = 128  # inputs that share a scale


@dataclass(frozen=True)
class Fp8Weight:
    """Whatever a checkpoint's scales were, here each output has its own: one, or one for each block of inputs."""

    values: Tensor  # FP8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, 1 or blocks]

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def block_scales(self) -> Tensor:
        return self.scales.expand(-1, -(-self.shape[1] // BLOCK))

    def widened(self, dtype: torch.dtype) -> Tensor:
        scales = self.scales if self.scales.shape[1] == 1 else self.scales.repeat_interleave(BLOCK, 1)
        return self.values.float().mul_(scales[:, : self.shape[1]]).to(dtype)

    def copy_to(self, device: torch.device) -> "Fp8Weight":
        return Fp8Weight(self.values.to(device, copy=True), self.scales.to(device, copy=True))


Weight = Tensor | Fp8Weight


def alike(weights: Sequence[Weight]) -> list[Weight]:
    """In one format. If only some are in FP8, those are widened."""
    plain = next((each for each in weights if isinstance(each, Tensor)), None)
    return [
        each.widened(plain.dtype) if plain is not None and isinstance(each, Fp8Weight) else each for each in weights
    ]


def stacked(weights: Sequence[Weight]) -> Weight:
    """One weight, with their outputs side by side."""
    weights = alike(weights)
    if len(weights) == 1:
        return weights[0]
    if not (scaled := [each for each in weights if isinstance(each, Fp8Weight)]):
        return torch.cat([each for each in weights if isinstance(each, Tensor)])
    blocks = max(each.scales.shape[1] for each in scaled)
    return Fp8Weight(
        torch.cat([each.values for each in scaled]), torch.cat([each.scales.expand(-1, blocks) for each in scaled])
    )


def quantize_kv(x: Tensor, scale: Tensor | float, dtype: torch.dtype) -> Tensor:
    """`x` as it is stored. FP8 has no infinity, so what is too large for it becomes its largest value."""
    return (x.float() / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8) if dtype == FP8 else x.to(dtype)
