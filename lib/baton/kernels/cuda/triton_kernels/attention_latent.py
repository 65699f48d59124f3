"""MLA's latent norm and the RoPE of its queries and key, fused in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.triton_kernels.dependent_launch import has_pdl, wait_for_inputs
from baton.kernels.interface import RMSNormParams


def complete_latent_qkv(
    qkv: Tensor, q_rope: Tensor, kv: Tensor, norm: RMSNormParams, rotary: Tensor, positions: Tensor, interleaved: bool
) -> None:
    """As `SupportsFusedMLA.complete_latent_qkv`."""
    tokens, heads, rope = q_rope.shape
    latent = kv.shape[1] - rope
    _complete_latent_qkv[(tokens,)](
        qkv,
        q_rope,
        kv,
        norm.weight,
        rotary,
        positions,
        *q_rope.stride()[:2],
        kv.stride(0),
        float(norm.eps),
        float(norm.plus_one),
        HEADS=heads,
        LATENT=latent,
        ROPE=rope,
        INTERLEAVED=interleaved,
        BLOCK_HEADS=triton.next_power_of_2(heads),
        BLOCK_LATENT=triton.next_power_of_2(latent),
        BLOCK_PAIRS=triton.next_power_of_2(rope // 2),
        launch_pdl=has_pdl(qkv.device),
    )


@triton.jit
def _complete_latent_qkv(
    qkv: tl.tensor,
    q_rope: tl.tensor,
    kv: tl.tensor,
    weight: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    kv_stride: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    wait_for_inputs()
    SIZE: tl.constexpr = LATENT + ROPE
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_LATENT)
    qkv, kv = qkv + token * (HEADS + 1) * SIZE, kv + token * kv_stride
    x = tl.load(kv + columns, columns < LATENT, 0.0).to(tl.float32)
    gain = tl.load(weight + columns, columns < LATENT, 0.0).to(tl.float32) + weight_offset
    tl.store(qkv + HEADS * SIZE + columns, x * tl.rsqrt(tl.sum(x * x, 0) / LATENT + eps) * gain, columns < LATENT)

    heads, pairs = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_PAIRS)[None, :]
    angles, is_pair = rotary + tl.load(positions + token).to(tl.int64) * ROPE + pairs, pairs < ROPE // 2
    cos, sin = tl.load(angles, is_pair, 0.0), tl.load(angles + ROPE // 2, is_pair, 0.0)
    q_rope += token * q_stride + heads * q_head_stride
    _rotate(q_rope, qkv + heads * SIZE + LATENT, pairs, is_pair & (heads < HEADS), cos, sin, ROPE, INTERLEAVED)
    _rotate(kv + LATENT, qkv + HEADS * SIZE + LATENT, pairs, is_pair, cos, sin, ROPE, INTERLEAVED)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    pairs: tl.tensor,
    inside: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    source += pairs * (2 if INTERLEAVED else 1)
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + (1 if INTERLEAVED else ROPE // 2), inside, 0.0).to(tl.float32)
    tl.store(target + pairs, first * cos - second * sin, inside)
    tl.store(target + ROPE // 2 + pairs, second * cos + first * sin, inside)
