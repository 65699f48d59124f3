"""Paged attention for any head size and any latent size, with KV in 16 bits or in FP8.

A program computes one work item (see `attention_plan`) for one KV head. It reads its item from device memory, so one
CUDA graph serves every mix of sequences. A second kernel merges the splits of the KV.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.attention_plan import ITEM_FIELDS, Tiling
from baton.kernels.cuda.triton_kernels.dependent_launch import has_pdl, wait_for_inputs
from baton.kernels.cuda.triton_kernels.floats import as_bytes, decode_e4m3
from baton.kernels.interface import AttentionParams, AttentionShape
from baton.protocol.kv_cache_spec import KVScales

_FEW_TOKENS = 32


class TokenIndices(NamedTuple):
    """What the kernels read of each of a step's tokens. Each is int32 [T], on the device."""

    positions: Tensor  # as in AttentionMetadata
    sequence_positions: Tensor
    sequences: Tensor  # that each token belongs to
    table_starts: Tensor  # where that sequence's block table begins, or -1 for padding
    splits: Tensor  # of that sequence's KV, or 0 for padding
    part_starts: Tensor  # where the token's partial results begin, if it has several splits


class SplitKVResults(NamedTuple):
    """The partial result of each (token, KV split) pair, in float32. `merge` combines them."""

    outputs: Tensor  # [parts, heads, value size]
    lse: Tensor  # [parts, heads]: log2 of the sum of exp(score)


def tilings(shape: AttentionShape, num_sms: int) -> tuple[Tiling, Tiling]:
    """For decode, and for prefill. Each fits the 99 KiB of shared memory that the smallest cards give a program."""
    size, group = padded(shape.head_size), shape.heads // shape.kv_heads
    rows, keys, warps = (64, 64, 4) if size <= 128 else (64, 32, 8) if size <= 256 else (32, 16, 8)
    if shape.planes == 1:  # The keys are also the values, so twice as many fit.
        keys = max(keys, 32)
    prefill = Tiling(rows, keys, warps, 2, max(1, 2 * num_sms // shape.kv_heads), 256)
    # Converting FP8 is most of that kernel's work, and takes fewer instructions in more and smaller programs.
    keys, (warps, per_sm) = 128 if size <= 64 else keys, (2, 6) if shape.fp8 and size <= 128 else (4, 3)
    items = max(1, per_sm * num_sms // shape.kv_heads)
    rows, stages = min(rows, padded(group)), 3 if size <= 256 else 2
    # With 128 registers, four programs fit on an SM. With three, 64 streams of Llama-8B take a sixth longer.
    registers = 128 if (rows, size, warps) == (16, 128, 4) else None
    return Tiling(rows, keys, warps, stages, items, max(keys, 64), registers), prefill


def attend(
    shape: AttentionShape,
    tiling: Tiling,
    items: Tensor,
    indices: TokenIndices,
    block_tables: Tensor,
    queries: Tensor,
    pages: Tensor,
    params: AttentionParams,
    scales: KVScales,
    sinks: Tensor | None,
    result: Tensor,
    parts: SplitKVResults,
) -> None:
    """Writes to `result` for a sequence with one split, and else to `parts`. An item with no rows does nothing."""
    size = result.shape[2]
    _attend[(len(items) // ITEM_FIELDS * shape.kv_heads,)](
        queries,
        as_bytes(pages),
        result,
        *parts,
        sinks,
        items,
        indices.positions,
        indices.part_starts,
        block_tables,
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
        FIELDS=ITEM_FIELDS,
        BLOCK_ROWS=tiling.rows,
        BLOCK_KEYS=tiling.keys,
        BLOCK=padded(size),
        BLOCK_REST=padded(shape.head_size - size),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=tiling.max_registers,
        launch_pdl=has_pdl(queries.device),
    )


def merge(indices: TokenIndices, parts: SplitKVResults, result: Tensor) -> None:
    """Completes `result` for the tokens that have several splits, and sets the rows of padding to zero."""
    tokens, heads, size = result.shape
    # Few tokens have many splits, and need many programs. Many tokens have few, and most of their programs do nothing.
    splits, values = (32, 64) if tokens <= _FEW_TOKENS else (4, 1024)
    block = min(values, padded(size))
    _merge[tokens, triton.cdiv(heads, values // block), triton.cdiv(size, block)](
        *parts,
        result,
        indices.splits,
        indices.part_starts,
        HEADS=heads,
        SIZE=size,
        BLOCK_SPLITS=splits,
        BLOCK_HEADS=values // block,
        BLOCK=block,
        launch_pdl=has_pdl(result.device),
    )


def padded(size: int) -> int:
    """A block's sides are powers of two, and tl.dot takes none under 16."""
    return max(16, 1 << (size - 1).bit_length())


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
    result: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    items: tl.tensor,
    positions: tl.tensor,
    part_starts: tl.tensor,
    block_tables: tl.tensor,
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
    FIELDS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    """A head is its first VALUE_SIZE dimensions, and for a latent the rest, which only adds to the scores."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    LOG2_E: tl.constexpr = 1.4426950408889634  # The softmax is computed in base 2.
    kv_head = tl.program_id(0) % KV_HEADS
    items += tl.program_id(0) // KV_HEADS * FIELDS
    first_row, end_row, table = tl.load(items), tl.load(items + 1), block_tables + tl.load(items + 2)
    split, splits = tl.load(items + 3), tl.load(items + 4)
    if first_row == end_row:
        wait_for_inputs()
        return
    is_row = first_row + tl.arange(0, BLOCK_ROWS) < end_row
    rows = tl.minimum(first_row + tl.arange(0, BLOCK_ROWS), end_row - 1)
    tokens, heads = (rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    newest = tl.load(positions + tokens)
    oldest = tl.where(window > 0, tl.maximum(newest - window + 1, 0), 0)

    start, end = tl.load(positions + first_row // GROUP), tl.load(positions + (end_row - 1) // GROUP) + 1
    start = tl.where(window > 0, tl.maximum(start - window + 1, 0), 0)
    share = tl.cdiv(end - start, splits * BLOCK_KEYS) * BLOCK_KEYS
    start += split * share
    end = tl.minimum(end, start + share)

    wait_for_inputs()
    columns, rest = tl.arange(0, BLOCK)[None, :], VALUE_SIZE + tl.arange(0, BLOCK_REST)[None, :]
    queries += ((tokens * HEADS + heads) * SIZE)[:, None]
    q = tl.load(queries + columns, columns < VALUE_SIZE, 0.0)
    if VALUE_SIZE < SIZE:
        q_rest = tl.load(queries + rest, rest < SIZE, 0.0)
    # `row_max` starts finite, so that a row which sees no key of a block gets weights of 0, and not NaN.
    row_max, row_sum = tl.full((BLOCK_ROWS,), -1e30, tl.float32), tl.zeros((BLOCK_ROWS,), tl.float32)
    if sinks is not None:  # A sink is one more score of the first split, whose value is 0.
        row_max = tl.where(split == 0, tl.maximum(tl.load(sinks + heads).to(tl.float32) * LOG2_E, row_max), row_max)
        row_sum += (split == 0).to(tl.float32)
    output = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
    pool += kv_head * PAGE_SIZE * SIZE
    for first in range(start, end, BLOCK_KEYS):
        at = first + tl.arange(0, BLOCK_KEYS)
        page = tl.load(table + at // PAGE_SIZE, at < end, 0).to(tl.int64)
        entries = pool + (page * page_stride + at % PAGE_SIZE * SIZE)[:, None]
        inside = (at < end)[:, None] & (columns < VALUE_SIZE)
        kv = _load_kv(entries + columns, inside, q)
        scores = tl.dot(q, tl.trans(kv))
        if VALUE_SIZE < SIZE:
            keys_rest = _load_kv(entries + rest, (at < end)[:, None] & (rest < SIZE), q)
            scores = tl.dot(q_rest, tl.trans(keys_rest), scores)
        if SOFT_CAP > 0:  # tanh(x) is 2 * sigmoid(2 * x) - 1
            scores = SOFT_CAP * LOG2_E * (2.0 * tl.sigmoid(scores * (scale * 2.0 / SOFT_CAP)) - 1.0)
        else:
            scores *= scale * LOG2_E
        visible = (at[None, :] >= oldest[:, None]) & (at[None, :] <= newest[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        if PLANES == 2:
            kv = _load_kv(entries + KV_HEADS * PAGE_SIZE * SIZE + columns, inside, q)
        output = tl.dot(weights.to(q.dtype), kv, output * kept[:, None])
        row_max, row_sum = new_max, row_sum * kept + tl.sum(weights, 1)

    row_sum = tl.maximum(row_sum, 1.0)  # Its best score alone gives a row 1, so this changes only rows that saw none.
    output *= (value_scale / row_sum)[:, None]
    stored = is_row[:, None] & (columns < VALUE_SIZE)
    if splits == 1:
        tl.store(result + ((tokens * HEADS + heads) * VALUE_SIZE)[:, None] + columns, output, stored)
    else:
        places = (tl.load(part_starts + tokens) + split) * HEADS + heads
        tl.store(lse + places, row_max + tl.log2(row_sum), is_row)
        tl.store(parts + places[:, None] * VALUE_SIZE + columns, output, stored)


@triton.jit
def _merge(
    parts: tl.tensor,
    lse: tl.tensor,
    result: tl.tensor,
    token_splits: tl.tensor,
    part_starts: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    splits, start = tl.load(token_splits + token), tl.load(part_starts + token)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs()
    if splits == 1:
        return
    row_max, row_sum = tl.full((BLOCK_HEADS,), -1e30, tl.float32), tl.zeros((BLOCK_HEADS,), tl.float32)
    output = tl.zeros((BLOCK_HEADS, BLOCK), tl.float32)
    for first in range(0, splits, BLOCK_SPLITS):
        numbers = first + tl.arange(0, BLOCK_SPLITS)[:, None]
        places, inside = (start + numbers) * HEADS + heads[None, :], (numbers < splits) & (heads < HEADS)[None, :]
        part_lse = tl.load(lse + places, inside, float("-inf"))
        at = parts + places[:, :, None] * SIZE + columns[None, None, :]
        part = tl.load(at, inside[:, :, None] & (columns < SIZE)[None, None, :], 0.0)
        new_max = tl.maximum(row_max, tl.max(part_lse, 0))
        weights, kept = tl.exp2(part_lse - new_max[None, :]), tl.exp2(row_max - new_max)
        output = output * kept[:, None] + tl.sum(part * weights[:, :, None], 0)
        row_max, row_sum = new_max, row_sum * kept + tl.sum(weights, 0)
    result += ((token * HEADS + heads) * SIZE)[:, None] + columns[None, :]
    tl.store(result, output / tl.maximum(row_sum, 1.0)[:, None], (heads < HEADS)[:, None] & (columns < SIZE)[None, :])
