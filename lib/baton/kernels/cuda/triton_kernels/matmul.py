"""A matrix product for every kind of Matrix, which dequantizes in registers. Linear layers and experts share it.

A program computes the transpose, weight @ x.T. Tensor cores take their left operand from registers, where the
dequantized weight already is, and their right operand may be as narrow as a decode step.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.triton_kernels.activation import activate, activated, activation_constants, row_and_columns
from baton.kernels.cuda.triton_kernels.dependent_launch import has_pdl, wait_for_inputs
from baton.kernels.cuda.triton_kernels.floats import (
    as_bytes,
    decode_e2m1_pairs,
    decode_e4m3,
    decode_e8m0,
    decode_int4_pairs,
    decode_integer,
)
from baton.kernels.cuda.triton_kernels.matrix_stack import MAX_FAST_ACCUMULATION_INPUTS, MatrixStack
from baton.kernels.cuda.triton_kernels.quantize import Fp8Rows, quantize_rows
from baton.kernels.cuda.triton_kernels.tiles import GpuInfo, Tile, linear_tiles, splits_for, tile_for
from baton.kernels.fp8 import FP8
from baton.kernels.interface import Activation, is_gated
from baton.kernels.torch_backend import add_terms

_SUM_BLOCK = 1024
_MIN_GROUPS = 2  # in a step of a weight with zeros. With one, Triton passes the weights through shared memory.
_ROW_TILES_TOGETHER = 8  # of a long prompt. They run side by side, so that they find the weight in L2.
_SCALE_TYPES = {FP8: "e4m3", torch.uint8: "e8m0"}


class SortedTokens(NamedTuple):
    """Which rows each matrix of a stack multiplies. The arrays are int32."""

    order: Tensor  # rows of the result, those of the first matrix first
    ends: Tensor  # the end of each run in `order`
    repeats: int  # Row r of the result takes row r // repeats of the input.
    numbers: Tensor | None = None  # each run's matrix, or -1 to skip the run. By default, run n has matrix n.


class TritonLinear:
    def __init__(self, weight: MatrixStack, dtype: torch.dtype, card: GpuInfo, activation: Activation | None) -> None:
        self.weight, self.activation, self.tiles = weight, activation, linear_tiles(card, weight.matmul_path(card))
        self._dtype, self._card = dtype, card

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        tile, inputs = tile_for(self.tiles, len(x)), matmul_inputs(x, self.weight, self._card)
        if (splits := splits_for(self._card, tile, self.weight.outputs, self.weight.inputs)) > 1:
            parts = matmul(inputs, self.weight, tile, self._dtype, splits=splits)
            result = add_terms(sum_parts(parts.unflatten(0, (len(x), splits)), self._dtype), addend)
        elif addend is None:
            return matmul(inputs, self.weight, tile, self._dtype, self.activation)
        else:
            result = matmul(inputs, self.weight, tile, self._dtype).add_(addend)
        return activate(self.activation, result) if self.activation else result

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight.dequantize(0, self._dtype, indices)


def matmul_inputs(x: Tensor, weight: MatrixStack, card: GpuInfo) -> Tensor | Fp8Rows:
    """Quantizes the activations to FP8 if the weight is FP8 and the GPU has FP8 tensor cores (W8A8)."""
    return quantize_rows(x) if weight.element == "fp8" and card.has_fp8 else x


def matmul(
    x: Tensor | Fp8Rows,
    weight: MatrixStack,
    tile: Tile,
    dtype: torch.dtype,
    activation: Activation | None = None,
    runs: SortedTokens | None = None,
    splits: int = 1,
    result: Tensor | None = None,
) -> Tensor:
    """activation(x @ weight.T + bias), by the stack's first matrix, or by each matrix for its run of rows.

    Rows that are in no run are not written. With `splits`, each row comes as that many float32 terms.
    """
    x, x_scales = (x.contiguous(), None) if isinstance(x, Tensor) else x
    (_, weight_rows, row_elements), run_count = weight.codes.shape, runs.ends.shape[0] if runs else 1
    rows, scales = (runs.order if runs else x).shape[0], weight.scales
    if result is None:
        outputs = weight_rows // (2 if is_gated(activation) else 1)
        result = x.new_empty(rows * splits, outputs, dtype=dtype if splits == 1 else torch.float32)
    # Each run may end in a tile that is not full, but has a row.
    row_tiles = min(rows, rows // tile.rows + run_count) if runs else -(-rows // tile.rows)
    together = min(_ROW_TILES_TOGETHER, row_tiles) if rows > tile.rows * run_count else 1
    groups = 0 if scales is None else scales.shape[2]
    steps = -(-weight.inputs // (tile.inputs * splits))
    promote = x_scales is not None and weight.inputs > MAX_FAST_ACCUMULATION_INPUTS
    shared = (
        math.gcd(weight.group_size, tile.inputs // (1 if weight.zeros is None else _MIN_GROUPS))
        if groups > 1
        else tile.inputs
    )
    _matmul[-(-weight_rows // tile.outputs) * together, -(-row_tiles // together), splits](
        x,
        x_scales,
        result,
        weight.codes if x_scales is not None else as_bytes(weight.codes),
        None if scales is None else as_bytes(scales),
        weight.zeros,
        weight.row_scales,
        weight.bias,
        runs and runs.order,
        runs and runs.ends,
        runs and runs.numbers,
        rows,
        runs.repeats if runs else 1,
        run_count,
        groups,
        steps,
        together,
        result.shape[1],
        result.stride(0),
        weight.inputs,
        row_elements,
        ELEMENT=weight.element,
        SCALE="float" if scales is None else _SCALE_TYPES.get(scales.dtype, "float"),
        GROUP_SIZE=weight.group_size if groups > 1 else 0,
        SHARED=shared,
        RAGGED=splits * steps * tile.inputs != weight.inputs,
        PROMOTE=promote,
        STAGES=tile.stages,
        BLOCK_RUNS=1 << (run_count - 1).bit_length(),
        BLOCK_ROWS=tile.rows,
        BLOCK_OUTPUTS=tile.outputs,
        BLOCK_INPUTS=tile.inputs,
        launch_pdl=has_pdl(x.device),
        num_warps=tile.warps,
        **activation_constants(activation),
    )
    return result


def sum_parts(
    parts: Tensor,
    dtype: torch.dtype,
    weights: Tensor | None = None,
    topk_ids: Tensor | None = None,
    own: range = range(0),
) -> Tensor:
    """Sum [T, parts, size] over its parts. With `weights` and `topk_ids`, weigh them, and skip those not in `own`."""
    rows, count, size = parts.shape
    result, grid = parts.new_empty(rows, size, dtype=dtype), (rows * -(-size // _SUM_BLOCK),)
    _sum_parts[grid](
        parts,
        result,
        weights,
        topk_ids,
        own.start,
        own.stop,
        PARTS=count,
        SIZE=size,
        BLOCK=_SUM_BLOCK,
        launch_pdl=has_pdl(parts.device),
    )
    return result


@triton.jit(do_not_specialize=["rows", "repeats", "runs", "groups", "steps", "together"])
def _matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    result: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    numbers: tl.tensor,
    rows: tl.tensor,
    repeats: tl.tensor,
    runs: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    together: tl.tensor,
    outputs: tl.tensor,
    result_stride: tl.tensor,
    inputs: tl.tensor,
    row_elements: tl.tensor,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SHARED: tl.constexpr,
    RAGGED: tl.constexpr,
    PROMOTE: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """GROUP_SIZE is 0 if a row has one scale, or none. Each run of SHARED inputs lies in one group.

    Outputs beyond the last repeat the last, so that only the store needs a mask for them.
    """
    WIDTH: tl.constexpr = BLOCK_OUTPUTS // 2 if GATED else BLOCK_OUTPUTS
    first_output, split = tl.program_id(0) // together * WIDTH, tl.program_id(2)
    row_tile, lanes = tl.program_id(1) * together + tl.program_id(0) % together, tl.arange(0, BLOCK_OUTPUTS)
    if GATED:  # Eight of the gate's rows alternate with eight of up's, which leaves both sums in the same thread.
        weight_rows = tl.minimum(first_output + lanes // 16 * 8 + lanes % 8, outputs - 1) + lanes // 8 % 2 * outputs
        height = 2 * outputs
    else:
        weight_rows, height = tl.minimum(first_output + lanes, outputs - 1), outputs
    wait_for_inputs()
    if order is None:
        matrix, start, end = 0, row_tile * BLOCK_ROWS, rows
    else:
        matrix, start, end = _find_tile(ends, row_tile, runs, BLOCK_RUNS, BLOCK_ROWS)
    if numbers is not None:
        matrix = tl.load(numbers + matrix)
        end = tl.where(matrix < 0, 0, end)
    if start >= end:
        return
    places = start + tl.arange(0, BLOCK_ROWS)
    result_rows, is_row = tl.minimum(places, end - 1), (places < end)[None, :]
    if order is not None:
        result_rows = tl.load(order + result_rows)
    x_rows, first_row = result_rows // repeats, matrix * height.to(tl.int64)

    x += x_rows.to(tl.int64)[None, :] * inputs
    codes += (first_row + weight_rows)[:, None] * row_elements
    first_group = first_row * groups + weight_rows
    tl.static_assert(x_scales is None or SHARED == BLOCK_INPUTS, "an FP8 tile must lie in one block")
    sums = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    for step in tl.range(steps, num_stages=STAGES):
        at = (split * steps + step) * BLOCK_INPUTS
        columns = at + tl.arange(0, BLOCK_INPUTS)[:, None]
        tile = tl.load(x + columns, is_row & (columns < inputs) if RAGGED else is_row, 0.0)
        weight = _load_codes(codes, at, row_elements, ELEMENT, RAGGED, BLOCK_INPUTS)
        in_group = first_group[:, None]
        if GROUP_SIZE > 0:
            group = (at + tl.arange(0, BLOCK_INPUTS // SHARED) * SHARED) // GROUP_SIZE
            in_group += tl.minimum(group, groups - 1)[None, :] * height
        if weight.dtype != tile.dtype:
            weight = _decode(weight, zeros, in_group, ELEMENT, SHARED, tile.dtype)
            if GROUP_SIZE > 0:
                weight *= _repeat(_load_scales(scales, in_group, SCALE, ELEMENT).to(weight.dtype), SHARED)
            weight = weight.to(tile.dtype)
        if x_scales is not None and GROUP_SIZE > 0:
            sums += tl.dot(weight, tile) * _load_scales(scales, in_group, SCALE, ELEMENT)
        elif PROMOTE:
            sums = tl.dot(weight, tile, sums, max_num_imprecise_acc=BLOCK_INPUTS)
        else:
            sums = tl.dot(weight, tile, sums)

    if scales is not None and GROUP_SIZE == 0:
        sums *= _load_scales(scales, first_group, SCALE, ELEMENT)[:, None]
    if row_scales is not None:
        sums *= tl.load(row_scales + first_row + weight_rows)[:, None]
    if x_scales is not None:
        sums *= tl.load(x_scales + x_rows)[None, :]
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + first_row + weight_rows).to(tl.float32), 0.0)[:, None]
    up = sums
    if GATED:
        sums, up = tl.split(tl.permute(tl.reshape(sums, (WIDTH // 8, 2, 8, BLOCK_ROWS)), (0, 2, 3, 1)))
        sums, up = tl.reshape(sums, (WIDTH, BLOCK_ROWS)), tl.reshape(up, (WIDTH, BLOCK_ROWS))
    own = first_output + tl.arange(0, WIDTH)[:, None]
    result += (result_rows.to(tl.int64)[None, :] * tl.num_programs(2) + split) * result_stride + own
    tl.store(result, activated(sums, up, ACTIVATION, ALPHA, LIMIT), (own < outputs) & is_row)


@triton.jit
def _find_tile(
    ends: tl.tensor, tile: tl.tensor, runs: tl.tensor, BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The runs are cut into tiles, in order. Return this one's run, its start and its run's end, or three zeros."""
    numbers = tl.arange(0, BLOCK)
    stops = tl.load(ends + numbers, numbers < runs, 0)
    starts = tl.load(ends + numbers - 1, (numbers > 0) & (numbers < runs), 0)
    tiles = (stops - starts + BLOCK_ROWS - 1) // BLOCK_ROWS
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    found = ((within >= 0) & (within < tiles)).to(tl.int32)
    return tl.sum(found * numbers, 0), tl.sum(found * (starts + within * BLOCK_ROWS), 0), tl.sum(found * stops, 0)


@triton.jit
def _load_codes(
    rows: tl.tensor,
    at: tl.tensor,
    row_elements: tl.tensor,
    ELEMENT: tl.constexpr,
    RAGGED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """BLOCK codes of each row, from input `at` on. Codes past the last input are finite, and are multiplied by 0."""
    PER_BYTE: tl.constexpr = 2 if ELEMENT == "int4" or ELEMENT == "fp4" else 1
    columns = tl.multiple_of(at // PER_BYTE, BLOCK // PER_BYTE) + tl.arange(0, BLOCK // PER_BYTE)[None, :]
    return tl.load(rows + columns, columns < row_elements, 0.0) if RAGGED else tl.load(rows + columns)


@triton.jit
def _decode(
    codes: tl.tensor,
    zeros: tl.tensor,
    in_group: tl.tensor,
    ELEMENT: tl.constexpr,
    SHARED: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """To unscaled values. Codes of 4 bits are decoded two at a time, in DTYPE."""
    if ELEMENT == "fp8":
        values = decode_e4m3(codes)
    elif ELEMENT == "int8":
        values = decode_integer(codes)
    elif ELEMENT == "fp4":
        values = decode_e2m1_pairs(codes, DTYPE)
    else:
        values = decode_int4_pairs(codes, DTYPE)
    if ELEMENT == "int8":
        values -= 8388608.0 + 128 if zeros is None else _repeat(decode_integer(_load_small(zeros, in_group)), SHARED)
    elif ELEMENT == "int4":
        quarters = tl.full((1, 1), 8, tl.uint8) if zeros is None else _load_small(zeros, in_group)
        values -= _repeat((quarters.to(tl.float32) * 0.25).to(DTYPE), SHARED)
    return values


@triton.jit
def _repeat(by_group: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """[outputs, groups] to [outputs, groups * SIZE], or to what broadcasts to that."""
    ROWS: tl.constexpr = by_group.shape[0]
    GROUPS: tl.constexpr = by_group.shape[1]
    if GROUPS > 1:
        by_group = tl.reshape(tl.broadcast_to(by_group[:, :, None], (ROWS, GROUPS, SIZE)), (ROWS, GROUPS * SIZE))
    return by_group


@triton.jit
def _load_small(tensor: tl.tensor, at: tl.tensor) -> tl.tensor:
    """tensor[at], through the aligned 4 bytes that hold it. Triton starts a smaller load only when it is needed."""
    BITS: tl.constexpr = tensor.dtype.element_ty.primitive_bitwidth
    if BITS >= 32:
        values = tl.load(tensor + at)
    else:
        words = tl.load(tensor.to(tl.pointer_type(tl.uint32)) + (at >> (1 if BITS == 16 else 2)))
        bits = words >> (at.to(tl.uint32) * BITS & 31)
        values = bits.to(tl.uint16 if BITS == 16 else tl.uint8).to(tensor.dtype.element_ty, bitcast=True)
    return values


@triton.jit
def _load_scales(scales: tl.tensor, at: tl.tensor, SCALE: tl.constexpr, ELEMENT: tl.constexpr) -> tl.tensor:
    """In float32. Those of int4 make up for the quarter that `decode_int4_pairs` gives."""
    stored = _load_small(scales, at)
    if SCALE == "e4m3":
        stored = decode_e4m3(stored)
    elif SCALE == "e8m0":
        stored = decode_e8m0(stored)
    return stored.to(tl.float32) * (4.0 if ELEMENT == "int4" else 1.0)


@triton.jit(do_not_specialize=["first", "end"])
def _sum_parts(
    parts: tl.tensor,
    result: tl.tensor,
    weights: tl.tensor,
    topk_ids: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, columns = row_and_columns(SIZE, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for number in tl.static_range(PARTS):
        part = row * PARTS + number
        if weights is None:
            total += tl.load(parts + part * SIZE + columns, columns < SIZE, 0.0)
        else:
            expert = tl.load(topk_ids + part)
            wanted = (columns < SIZE) & (expert >= first) & (expert < end)
            total += tl.load(parts + part * SIZE + columns, wanted, 0.0).to(tl.float32) * tl.load(weights + part)
    tl.store(result + row * SIZE + columns, total, columns < SIZE)
