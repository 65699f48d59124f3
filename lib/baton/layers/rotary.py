"""Rotary position embeddings (RoPE). Each way of extending the context divides some of the frequencies."""

import math
from typing import Annotated

import torch
from msgspec import Meta, Struct
from torch import Tensor

from baton.kernels.torch_backend import rotate
from baton.layers.module import Module
from baton.layers.weights import WeightLoader
from baton.utils.errors import BatonError

ROPE_TYPES = ("default", "linear", "llama3", "longrope", "yarn")
Positive = Annotated[float, Meta(gt=0, le=1e30)]


class RopeParameters(Struct, frozen=True):
    """Named as in config.json's `rope_parameters`."""

    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1, le=1e30)]
    original_max_position_embeddings: Annotated[int, Meta(ge=1, le=2**31 - 1)]
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0  # the part of a head that is rotated
    factor: Positive = 1.0
    short_factor: tuple[Positive, ...] = ()  # longrope: a divisor for each pair, within the original context
    long_factor: tuple[Positive, ...] = ()  # and for a longer context
    use_long_rope: bool = False
    low_freq_factor: Positive = 1.0  # llama3
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0  # yarn, from here on
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    llama_4_scaling_beta: Annotated[float, Meta(ge=0, le=1e3)] = 0.0  # Only Mistral's models use it.

    def yarn_mscale(self, multiplier: float) -> float:
        return 1 + 0.1 * multiplier * math.log(max(self.factor, 1))

    def query_scales(self, positions: Tensor) -> Tensor:
        """Llama 4's attention temperature, as [T, 1]: 1 + beta * ln(1 + floor(position / original context))."""
        return 1 + self.llama_4_scaling_beta * (positions[:, None] // self.original_max_position_embeddings).log1p()

    def context_tokens(self, max_position_embeddings: int) -> int:
        if self.rope_type == "yarn":  # Qwen's instructions for YaRN leave max_position_embeddings as it was.
            return max(max_position_embeddings, int(self.original_max_position_embeddings * self.factor))
        if self.rope_type == "longrope" and not self.use_long_rope:
            return min(max_position_embeddings, self.original_max_position_embeddings)
        return max_position_embeddings


class RotaryEmbedding(Module):
    """Rotates the pairs (i, i + size / 2) in the first `size` values of a head. `Attention` can fuse it in."""

    def __init__(self, rope: RopeParameters, head_size: int, interleaved: bool = False, prefix: str = "rotary") -> None:
        """With `interleaved`, the pairs are (2i, 2i + 1). That form is never fused: call the layer."""
        size = int(head_size * rope.partial_rotary_factor)
        if size % 2 or not size:
            raise BatonError(
                f"config.json: partial_rotary_factor gives rotary_dim {size}, which must be even and positive"
            )
        if rope.rope_type == "longrope" and not len(rope.short_factor) == len(rope.long_factor) == size // 2:
            raise BatonError(f"config.json: longrope needs {size // 2} numbers in short_factor and in long_factor")
        self.prefix, self.rope, self.size, self.interleaved = prefix, rope, size, interleaved

    def load(self, weights: WeightLoader) -> None:
        """The table is [positions, size]: cosines, then sines. It is float32 throughout, as it was in training."""
        frequencies = 1 / self.rope.rope_theta ** (torch.arange(0, self.size, 2, dtype=torch.float32) / self.size)
        if self.rope.rope_type == "longrope":
            # One set serves every length. Switching when a sequence grows would change keys that are already cached.
            frequencies /= torch.tensor(self.rope.long_factor if self.rope.use_long_rope else self.rope.short_factor)
        share = _interpolated_share(self.rope, frequencies)
        frequencies = torch.lerp(frequencies, frequencies / self.rope.factor, share)
        angles = torch.outer(torch.arange(weights.context_tokens, dtype=torch.float32), frequencies)
        table = torch.cat([angles.cos(), angles.sin()], dim=1).mul_(_attention_factor(self.rope))
        self.table = table.to(weights.kernels.device)

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """`x` is [T, heads, size]. Interleaved pairs come back as halves, which changes no query's scores."""
        return rotate(torch.cat([x[..., ::2], x[..., 1::2]], dim=-1) if self.interleaved else x, self.table[positions])


def _interpolated_share(rope: RopeParameters, frequencies: Tensor) -> Tensor:
    """For each pair: 0 keeps its frequency, and 1 divides it by `factor`."""
    trained, pairs = rope.original_max_position_embeddings, len(frequencies)
    match rope.rope_type:
        case "linear":
            return torch.ones(pairs)
        case "llama3":
            turns = trained * frequencies / math.tau
            return 1 - _ramp(turns, rope.low_freq_factor, rope.high_freq_factor)
        case "yarn":
            # The pairs that turn beta times over the trained context.
            first, last = (
                pairs * math.log(trained / (beta * math.tau), rope.rope_theta)
                for beta in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                first, last = math.floor(first), math.ceil(last)
            return _ramp(torch.arange(pairs), max(first, 0), min(last, 2 * pairs - 1))
    return torch.zeros(pairs)


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    return ((x - start) / (end - start or 1e-3)).clamp(0, 1)


def _attention_factor(rope: RopeParameters) -> float:
    """YaRN and LongRoPE sharpen attention as the context grows."""
    if rope.rope_type not in ("yarn", "longrope"):
        return 1
    if rope.attention_factor:
        return rope.attention_factor
    if rope.rope_type == "longrope":
        return math.sqrt(1 + math.log(max(rope.factor, 1), max(rope.original_max_position_embeddings, 2)))
    if rope.mscale and rope.mscale_all_dim:
        return rope.yarn_mscale(rope.mscale) / rope.yarn_mscale(rope.mscale_all_dim)
    return rope.yarn_mscale(1)
