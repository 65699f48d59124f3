"""Paged attention for any head size and any latent size, with KV in 16 bits or in FP8.

The query heads that share a KV head are the rows of one tile, token after token, so that they read the KV once.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.triton_kernels.floats import decode_e4m3, encode_e4m3
from baton.kernels.interface import AttentionParams, AttentionShape
from baton.protocol.kv_cache_spec import KVScales

_MAX_SPLITS = 32
_STORED_AT_ONCE = _MERGED_AT_ONCE = 2048  # values


class PagedIndices(NamedTuple):
    """What the kernels read of a batch: int32, on the device."""

    positions: Tensor  # [T]
    sequence_positions: Tensor  # [T]
    sequences: Tensor  # [T] that each token belongs to
    page_starts: Tensor  # [S + 1]
    pages: Tensor
    last_page_lengths: Tensor  # [S] from 1 to the page size


def tile_rows(shape: AttentionShape, decode: bool) -> int:
    """The most rows in a tile. Those of wide heads must fit in registers and shared memory."""
    most = 64 if shape.head_size <= 384 else 32
    return min(most, _padded(shape.heads // shape.kv_heads)) if decode else most


def query_tiles(shape: AttentionShape, query_starts: Tensor, decode: bool) -> Tensor:
    """Each tile's first row and its end, as int32 [tiles, 2] on the host. No tile has rows of two sequences."""
    bounds, size = query_starts.numpy() * (shape.heads // shape.kv_heads), tile_rows(shape, decode)
    counts = -(-np.diff(bounds) // size)
    starts = (bounds[:-1] - (counts.cumsum() - counts) * size).repeat(counts) + np.arange(counts.sum()) * size
    ends = np.minimum(starts + size, bounds[1:].repeat(counts))
    return torch.from_numpy(np.stack([starts, ends], axis=1).astype(np.int32))


def store(
    queries: Tensor,
    keys: Tensor,
    values: Tensor | None,
    pages: Tensor,
    indices: PagedIndices,
    rotary: Tensor | None,
    scales: KVScales,
) -> None:
    """Rotate the queries in place, and write the rotated keys and the values. Each is [T, heads, head_size]."""
    (tokens, heads, size), block = queries.shape, _padded(queries.shape[2])
    _store[(tokens,)](
        queries,
        keys,
        values,
        _as_bytes(pages),
        rotary,
        *indices[:5],
        queries.stride(0),
        keys.stride(0),
        0 if values is None else values.stride(0),
        pages.stride(0),
        *map(float, scales),
        HEADS=heads,
        KV_HEADS=keys.shape[1],
        SIZE=size,
        PAGE_SIZE=pages.shape[3],
        ROTATED=0 if rotary is None else rotary.shape[1],
        BLOCK_HEADS=max(1, _STORED_AT_ONCE // block),
        BLOCK=block,
    )


def attend(
    shape: AttentionShape,
    queries: Tensor,
    pages: Tensor,
    indices: PagedIndices,
    tiles: Tensor,
    decode: bool,
    num_sms: int,
    params: AttentionParams,
    scales: KVScales,
    sinks: Tensor | None,
) -> Tensor:
    """[T, heads, value size]. Where there are too few tiles to fill the card, each is split along the KV."""
    tokens, size = len(queries), params.value_size or shape.head_size
    splits = max(1, min(2 * num_sms // (len(tiles) * shape.kv_heads), _MAX_SPLITS))
    parts = queries.new_empty(tokens, shape.heads, splits, size)
    lse = queries.new_empty(tokens, shape.heads, splits, dtype=torch.float32)
    _attend[len(tiles), shape.kv_heads, splits](
        queries,
        _as_bytes(pages),
        parts,
        lse,
        tiles,
        indices.positions,
        indices.sequences,
        indices.page_starts,
        indices.pages,
        queries.stride(0),
        pages.stride(0),
        params.window,
        float((params.scale or shape.head_size**-0.5) * scales[0]),
        float(scales[1]),
        HEADS=shape.heads,
        KV_HEADS=shape.kv_heads,
        SIZE=shape.head_size,
        VALUE_SIZE=size,
        PLANES=shape.planes,
        PAGE_SIZE=shape.page_size,
        SOFT_CAP=float(params.soft_cap),
        BLOCK_ROWS=tile_rows(shape, decode),
        BLOCK_KEYS=64 if size <= 128 else 32 if size <= 256 else 16,
        BLOCK=_padded(size),
        BLOCK_REST=_padded(shape.head_size - size),
        num_warps=4 if size <= 128 else 8,
        num_stages=2,
    )
    return parts[:, :, 0] if splits == 1 and sinks is None else merge_attn_states(parts, lse, sinks)


def merge_attn_states(parts: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
    """Combine attention over parts of the KV, and add each head's sink to its softmax.

    `parts` is [T, heads, splits, size]. `lse` has the base-2 logarithm of each part's sum of exp(score).
    """
    tokens, heads, splits, size = parts.shape
    result, rows = parts.new_empty(tokens, heads, size), max(1, _MERGED_AT_ONCE // _padded(size))
    sizes = {"HEADS": heads, "SIZE": size, "BLOCK_ROWS": rows, "BLOCK": _padded(size)}
    _merge[(triton.cdiv(tokens * heads, rows),)](parts, lse, sinks, result, tokens * heads, splits, **sizes)
    return result


def _padded(size: int) -> int:
    """A block's sides are powers of two, and tl.dot takes none under 16."""
    return max(16, 1 << math.ceil(math.log2(max(size, 1))))


def _as_bytes(pages: Tensor) -> Tensor:
    return pages.view(torch.uint8) if pages.itemsize == 1 else pages


@triton.jit
def _store(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pool: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    sequence_positions: tl.tensor,
    sequences: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    page_stride: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    position = tl.load(positions + token)
    page = tl.load(pages + tl.load(page_starts + tl.load(sequences + token)) + position // PAGE_SIZE)
    pool += page.to(tl.int64) * page_stride + position % PAGE_SIZE * SIZE + columns
    if rotary is not None:
        # Column c becomes x[c] * cos + x[partner] * sin, with the sine negated in the first half.
        angles = rotary + tl.load(sequence_positions + token).to(tl.int64) * ROTATED + columns % (ROTATED // 2)
        turns, first_half = columns < ROTATED, columns < ROTATED // 2
        cos = tl.load(angles, turns, 1.0)
        sin = tl.load(angles + ROTATED // 2, turns, 0.0) * tl.where(first_half, -1.0, 1.0)
        to_partner = tl.where(first_half, ROTATED // 2, -(ROTATED // 2))
        for first in range(0, HEADS, BLOCK_HEADS):
            heads = first + tl.arange(0, BLOCK_HEADS)[:, None]
            at, inside = queries + token * query_stride + heads * SIZE + columns, (heads < HEADS) & turns
            x = tl.load(at, inside, 0.0) * cos + tl.load(at + to_partner, inside, 0.0) * sin
            tl.debug_barrier()  # Another thread reads what this one is about to overwrite.
            tl.store(at, x, inside)
    for first in range(0, KV_HEADS, BLOCK_HEADS):
        heads = first + tl.arange(0, BLOCK_HEADS)[:, None]
        at, inside = keys + token * key_stride + heads * SIZE + columns, (heads < KV_HEADS) & (columns < SIZE)
        x = tl.load(at, inside, 0.0).to(tl.float32)
        if rotary is not None:
            x = x * cos + tl.load(at + to_partner, inside & turns, 0.0) * sin
        _store_kv(pool + heads * PAGE_SIZE * SIZE, x, inside, key_scale)
        if values is not None:
            x = tl.load(values + token * value_stride + heads * SIZE + columns, inside, 0.0).to(tl.float32)
            _store_kv(pool + (KV_HEADS + heads) * PAGE_SIZE * SIZE, x, inside, value_scale)


@triton.jit
def _store_kv(at: tl.tensor, x: tl.tensor, inside: tl.tensor, scale: tl.tensor) -> None:
    if at.dtype.element_ty == tl.uint8:
        x = encode_e4m3(x / scale)
    tl.store(at, x, inside)


@triton.jit
def _load_kv(at: tl.tensor, inside: tl.tensor, queries: tl.tensor) -> tl.tensor:
    """Zeros where it is masked, since a page may hold NaN beyond its sequence's length."""
    x = tl.load(at, inside, 0)
    if at.dtype.element_ty == tl.uint8:
        x = decode_e4m3(x).to(queries.dtype)
    return x


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries: tl.tensor,
    pool: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    tiles: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    query_stride: tl.tensor,
    page_stride: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PLANES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    """A head is its first VALUE_SIZE dimensions, and for a latent the rest, which only adds to the scores."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_row, end_row = tl.load(tiles + 2 * tl.program_id(0)), tl.load(tiles + 2 * tl.program_id(0) + 1)
    is_row = first_row + tl.arange(0, BLOCK_ROWS) < end_row
    rows = tl.minimum(first_row + tl.arange(0, BLOCK_ROWS), end_row - 1)
    tokens, heads = (rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    newest = tl.load(positions + tokens)
    oldest = tl.where(window > 0, tl.maximum(newest - window + 1, 0), 0)
    pages += tl.load(page_starts + tl.load(sequences + first_row // GROUP))

    columns, rest = tl.arange(0, BLOCK)[None, :], VALUE_SIZE + tl.arange(0, BLOCK_REST)[None, :]
    queries += (tokens * query_stride + heads * SIZE)[:, None]
    q = tl.load(queries + columns, columns < VALUE_SIZE, 0.0)
    if VALUE_SIZE < SIZE:
        q_rest = tl.load(queries + rest, rest < SIZE, 0.0)

    start, end = tl.min(oldest, 0), tl.max(newest, 0) + 1
    share = tl.cdiv(end - start, splits * BLOCK_KEYS) * BLOCK_KEYS
    start += split * share
    end = tl.minimum(end, start + share)
    # `row_max` starts finite, so that a row which sees no key of a block gets weights of 0, and not NaN.
    row_max, row_sum = tl.full((BLOCK_ROWS,), -1e30, tl.float32), tl.zeros((BLOCK_ROWS,), tl.float32)
    output = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
    for first in range(start, end, BLOCK_KEYS):
        at = first + tl.arange(0, BLOCK_KEYS)
        page = tl.load(pages + at // PAGE_SIZE, at < end, 0).to(tl.int64)
        entries = pool + (page * page_stride + (kv_head * PAGE_SIZE + at % PAGE_SIZE) * SIZE)[:, None]
        inside = (at < end)[:, None] & (columns < VALUE_SIZE)
        kv = _load_kv(entries + columns, inside, q)
        scores = tl.dot(q, tl.trans(kv))
        if VALUE_SIZE < SIZE:
            scores = tl.dot(q_rest, tl.trans(_load_kv(entries + rest, (at < end)[:, None] & (rest < SIZE), q)), scores)
        scores *= scale
        if SOFT_CAP > 0:  # tanh(x) is 2 * sigmoid(2 * x) - 1
            scores = SOFT_CAP * (2.0 * tl.sigmoid(scores * (2.0 / SOFT_CAP)) - 1.0)
        visible = (at[None, :] >= oldest[:, None]) & (at[None, :] <= newest[:, None])
        scores = tl.where(visible, scores * 1.4426950408889634, float("-inf"))  # to base 2
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        if PLANES == 2:
            kv = _load_kv(entries + KV_HEADS * PAGE_SIZE * SIZE + columns, inside, q)
        output = tl.dot(weights.to(q.dtype), kv, output * kept[:, None])
        row_max, row_sum = new_max, row_sum * kept + tl.sum(weights, 1)

    row_sum = tl.maximum(row_sum, 1.0)  # Its best key alone gives a row 1, so this changes only rows that saw none.
    places = (tokens * HEADS + heads) * splits + split
    tl.store(lse + places, row_max + tl.log2(row_sum), is_row)
    output *= (value_scale / row_sum)[:, None]
    tl.store(parts + places[:, None] * VALUE_SIZE + columns, output, is_row[:, None] & (columns < VALUE_SIZE))


@triton.jit(do_not_specialize=["count", "splits"])
def _merge(
    parts: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A sink is one more part, whose value is 0."""
    numbers, columns = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK)[None, :]
    rows = tl.minimum(numbers, count - 1).to(tl.int64)
    if sinks is None:
        row_max, row_sum = tl.full((BLOCK_ROWS,), -1e30, tl.float32), tl.zeros((BLOCK_ROWS,), tl.float32)
    else:
        row_max = tl.maximum(tl.load(sinks + rows % HEADS).to(tl.float32) * 1.4426950408889634, -1e30)
        row_sum = tl.full((BLOCK_ROWS,), 1.0, tl.float32)
    output = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
    for split in range(splits):
        part_lse = tl.load(lse + rows * splits + split)
        new_max = tl.maximum(row_max, part_lse)
        weight, kept = tl.exp2(part_lse - new_max), tl.exp2(row_max - new_max)
        part = tl.load(parts + (rows * splits + split)[:, None] * SIZE + columns, columns < SIZE, 0.0)
        output = output * kept[:, None] + part.to(tl.float32) * weight[:, None]
        row_max, row_sum = new_max, row_sum * kept + weight
    inside = (numbers < count)[:, None] & (columns < SIZE)
    tl.store(result + rows[:, None] * SIZE + columns, output / row_sum[:, None], inside)
