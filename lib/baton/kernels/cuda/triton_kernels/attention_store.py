"""QK norm, RoPE and the KV cache write, fused in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.triton_kernels.attention import TokenIndices, padded
from baton.kernels.cuda.triton_kernels.dependent_launch import has_pdl, wait_for_inputs
from baton.kernels.cuda.triton_kernels.floats import as_bytes, encode_e4m3
from baton.kernels.interface import AttentionShape, RMSNormParams
from baton.protocol.kv_cache_spec import KVScales

_PROGRAM_VALUES = 2048


def store(
    shape: AttentionShape,
    qkv: Tensor,
    pages: Tensor,
    indices: TokenIndices,
    block_tables: Tensor,
    rotary: Tensor | None,
    qk_norms: tuple[RMSNormParams, RMSNormParams] | None,
    scales: KVScales,
) -> Tensor:
    """As `AttentionKernel.store`. The queries are [T, heads, head_size]."""
    tokens, block = len(qkv), padded(shape.head_size)
    queries = torch.empty(tokens, shape.heads, shape.head_size, dtype=qkv.dtype, device=qkv.device)
    block_heads = max(1, _PROGRAM_VALUES // block)
    norms = [(it.weight, float(it.plus_one), float(it.eps)) for it in qk_norms] if qk_norms else [(None, 0.0, 0.0)] * 2
    _store[tokens, triton.cdiv(shape.qkv_size // shape.head_size, block_heads)](
        qkv,
        queries,
        as_bytes(pages),
        rotary,
        indices.positions,
        indices.sequence_positions,
        indices.table_starts,
        block_tables,
        qkv.stride(0),
        pages.stride(0),
        *norms[0],
        *norms[1],
        *map(float, scales),
        HEADS=shape.heads,
        KV_HEADS=shape.kv_heads,
        PLANES=shape.planes,
        SIZE=shape.head_size,
        PAGE_SIZE=shape.page_size,
        ROTATED=0 if rotary is None else rotary.shape[1],
        BLOCK_HEADS=block_heads,
        BLOCK=block,
        launch_pdl=has_pdl(qkv.device),
    )
    return queries


@triton.jit
def _store(
    qkv: tl.tensor,
    queries: tl.tensor,
    pool: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    sequence_positions: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    qkv_stride: tl.tensor,
    page_stride: tl.tensor,
    q_weight: tl.tensor,
    q_offset: tl.tensor,
    q_eps: tl.tensor,
    k_weight: tl.tensor,
    k_offset: tl.tensor,
    k_eps: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PLANES: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Heads are numbered as they lie in `qkv`: queries, keys and then values. A row of padding writes no KV."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    inside = (heads < HEADS + PLANES * KV_HEADS) & (columns < SIZE)
    position, table = tl.load(positions + token), tl.load(table_starts + token)
    page = tl.load(block_tables + table + position // PAGE_SIZE, table >= 0, 0).to(tl.int64)
    if rotary is not None:
        # Column c becomes y[c] * cos + y[partner] * sin, with the sine negated in the first half.
        turns, first_half = columns < ROTATED, columns < ROTATED // 2
        angles = rotary + tl.load(sequence_positions + token).to(tl.int64) * ROTATED + columns % (ROTATED // 2)
        cos = tl.load(angles, turns, 1.0)
        sin = tl.load(angles + ROTATED // 2, turns, 0.0) * tl.where(first_half, -1.0, 1.0)
    wait_for_inputs()
    qkv += token * qkv_stride + heads * SIZE
    x = tl.load(qkv + columns, inside, 0.0).to(tl.float32)

    y = x
    if q_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + tl.where(is_query, q_eps, k_eps))
        y = x * inverse_rms * _gains(q_weight, q_offset, k_weight, k_offset, is_query, columns, columns < SIZE)
    if rotary is not None:
        partners = columns + tl.where(first_half, ROTATED // 2, -(ROTATED // 2))
        other = tl.load(qkv + partners, inside & turns, 0.0).to(tl.float32)
        if q_weight is not None:
            other *= inverse_rms * _gains(q_weight, q_offset, k_weight, k_offset, is_query, partners, turns)
        y = y * cos + other * sin

    tl.store(queries + (token * HEADS + heads) * SIZE + columns, y, inside & is_query)
    entry = tl.where(is_value, x, y)
    if pool.dtype.element_ty == tl.uint8:
        entry = encode_e4m3(entry / tl.where(is_value, value_scale, key_scale))
    pool += page * page_stride + ((heads - HEADS) * PAGE_SIZE + position % PAGE_SIZE) * SIZE + columns
    tl.store(pool, entry, inside & (heads >= HEADS) & (table >= 0))


@triton.jit
def _gains(
    q_weight: tl.tensor,
    q_offset: tl.tensor,
    k_weight: tl.tensor,
    k_offset: tl.tensor,
    is_query: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    of_queries = tl.load(q_weight + columns, inside, 0.0).to(tl.float32) + q_offset
    return tl.where(is_query, of_queries, tl.load(k_weight + columns, inside, 0.0).to(tl.float32) + k_offset)
