"""Rotary position embeddings. Each way of stretching the context slows some of the frequencies by `factor`."""

import math

import torch
from torch import Tensor

from baton.models.config import Rotary


def rotary_table(rotary: Rotary, head_size: int, positions: int) -> Tensor:
    """[positions, head_size]: cosines, then sines. In float32 throughout, which is how the models were trained."""
    frequencies = 1 / rotary.rope_theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    frequencies = torch.lerp(frequencies, frequencies / rotary.factor, _slowed_share(rotary, frequencies))
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(_amplitude(rotary))


def _slowed_share(rotary: Rotary, frequencies: Tensor) -> Tensor:
    """For each pair: 0 keeps its frequency, and 1 slows it fully."""
    trained, pairs = rotary.original_max_position_embeddings, len(frequencies)
    match rotary.rope_type:
        case "linear":
            return torch.ones(pairs)
        case "llama3":
            turns = trained * frequencies / math.tau
            return 1 - _ramp(turns, rotary.low_freq_factor, rotary.high_freq_factor)
        case "yarn":
            # The pairs that turn beta times over the trained context.
            first, last = (
                pairs * math.log(trained / (beta * math.tau), rotary.rope_theta)
                for beta in (rotary.beta_fast, rotary.beta_slow)
            )
            if rotary.truncate:
                first, last = math.floor(first), math.ceil(last)
            return _ramp(torch.arange(pairs), max(first, 0), min(last, 2 * pairs - 1))
    return torch.zeros(pairs)


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    return ((x - start) / (end - start or 1e-3)).clamp(0, 1)


def _amplitude(rotary: Rotary) -> float:
    """Yarn sharpens attention as the context grows."""
    if rotary.rope_type != "yarn":
        return 1
    if rotary.attention_factor:
        return rotary.attention_factor
    growth = 0.1 * math.log(max(rotary.factor, 1))
    if rotary.mscale and rotary.mscale_all_dim:
        return (1 + growth * rotary.mscale) / (1 + growth * rotary.mscale_all_dim)
    return 1 + growth
