"""A matrix product for every kind of Matrix, which dequantizes in registers. Linear layers and experts share it.

A program computes the transpose, weight @ x.T. Tensor cores take their left operand from registers, where the
dequantized weight already is, and their right operand may be as narrow as a decode step.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.triton_kernels.activation import activated, activation_constants
from baton.kernels.cuda.triton_kernels.floats import decode_e2m1, decode_e4m3, decode_e8m0, decode_integer
from baton.kernels.fp8 import BLOCK, FP8, Fp8Matrix, dequantize
from baton.kernels.interface import Activation, is_gated
from baton.kernels.quantized import Matrix, QuantizedMatrix
from baton.kernels.torch_backend import add_terms

_SUM_BLOCK = 512
_MAX_SPLITS = 8
_MIN_SPLIT_INPUTS = 512


@dataclass(frozen=True)
class MatrixStack:
    """Matrices of one shape and kind, with their biases. Each tensor is contiguous, and [matrices, outputs, ...]."""

    element: str  # that of a QuantizedMatrix, "fp8" or "plain"
    inputs: int
    group_size: int
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    row_scales: Tensor | None = None
    bias: Tensor | None = None

    @classmethod
    def like(cls, matrix: Matrix, bias: Tensor | None, count: int, device: torch.device, dtype: torch.dtype) -> Self:
        """Space for `count` such matrices. `dtype` is that of the activations."""
        tensors = [
            None if each is None else torch.empty(count, *each.shape, dtype=each.dtype, device=device)
            for each in _tensors(matrix.to(dtype) if isinstance(matrix, Tensor) else matrix)
        ]
        biases = None if bias is None else torch.empty(count, len(bias), dtype=dtype, device=device)
        inputs, (codes, scales, zeros, row_scales) = matrix.shape[1], tensors
        assert codes is not None
        if isinstance(matrix, QuantizedMatrix):
            return cls(matrix.element, inputs, matrix.group_size, codes, scales, zeros, row_scales, biases)
        group_size = inputs if scales is None or scales.shape[2] == 1 else BLOCK
        return cls("plain" if scales is None else "fp8", inputs, group_size, codes, scales, bias=biases)

    @property
    def outputs(self) -> int:
        return self.codes.shape[1]

    @property
    def kind(self) -> str:
        """Two stacks with the same `kind` run the same compiled kernels."""
        tensors = ((each.name, getattr(self, each.name)) for each in fields(self))
        parts = [f"{name} in {str(it.dtype).removeprefix('torch.')}" for name, it in tensors if isinstance(it, Tensor)]
        return f"{self.element} [{self.outputs}, {self.inputs}] in groups of {self.group_size} ({', '.join(parts)})"

    def put(self, number: int, matrix: Matrix, bias: Tensor | None) -> None:
        stacked = self.codes, self.scales, self.zeros, self.row_scales, self.bias
        for stack, tensor in zip(stacked, (*_tensors(matrix), bias), strict=True):
            if stack is not None and tensor is not None:
                stack[number] = tensor

    def dequantize(self, number: int, dtype: torch.dtype, rows: Tensor | slice) -> Tensor:
        """In plain torch."""
        if self.scales is None:
            return self.codes[number][rows].to(dtype)
        if self.element == "fp8":
            return dequantize(self.codes[number][rows], self.scales[number][rows], dtype)
        zeros, row_scales = (None if each is None else each[number] for each in (self.zeros, self.row_scales))
        parts: Any = self.element, self.codes[number], self.scales[number], self.group_size, zeros, row_scales
        return QuantizedMatrix(*parts).dequantize(dtype, rows)


def _tensors(matrix: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    if isinstance(matrix, QuantizedMatrix):
        return matrix.codes, matrix.scales, matrix.zeros, matrix.row_scales
    return (matrix.values, matrix.scales, None, None) if isinstance(matrix, Fp8Matrix) else (matrix, None, None, None)


class Tile(NamedTuple):
    """What one program computes, and how many inputs it takes at a time."""

    rows: int
    outputs: int  # of the weight. With a gated activation, half are the gate's.
    inputs: int
    warps: int


# Each fits in the 99 KiB of shared memory that the smallest cards give a program.
TILES = Tile(16, 64, 128, 4), Tile(64, 64, 64, 4), Tile(128, 128, 64, 8)


def tile_for(rows: float) -> Tile:
    return next((tile for tile in TILES if rows <= tile.rows), TILES[-1])


class SortedTokens(NamedTuple):
    """Which rows each matrix of a stack multiplies. Both arrays are int32."""

    order: Tensor  # rows of the result, those of the first matrix first
    ends: Tensor  # [matrices] the end of each one's run in `order`
    repeats: int  # Row r of the result takes row r // repeats of the input.


class TritonLinear:
    def __init__(self, weight: MatrixStack, dtype: torch.dtype, num_sms: int) -> None:
        self.weight, self._dtype = weight, dtype
        # With few rows, the tiles of the outputs alone may leave SMs idle, so it also uses split-K.
        wanted = 2 * num_sms // triton.cdiv(weight.outputs, TILES[0].outputs)
        self._splits = max(1, min(wanted, weight.inputs // _MIN_SPLIT_INPUTS, _MAX_SPLITS))

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        tile = tile_for(len(x))
        if tile == TILES[-1] or self._splits == 1:
            return add_terms(matmul(x, self.weight, tile), addend)
        parts = matmul(x, self.weight, tile, splits=self._splits)
        return add_terms(sum_parts(parts.unflatten(0, (len(x), self._splits)), x.dtype), addend)

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight.dequantize(0, self._dtype, indices)


def matmul(
    x: Tensor,
    weight: MatrixStack,
    tile: Tile,
    activation: Activation | None = None,
    runs: SortedTokens | None = None,
    splits: int = 1,
) -> Tensor:
    """activation(x @ weight.T + bias), by the stack's first matrix, or by each matrix for its run of rows.

    Rows that are in no run come back as any bytes. With `splits`, each row comes as that many float32 terms.
    """
    rows, halves, matrices = len(runs.order) if runs else len(x), 2 if is_gated(activation) else 1, len(weight.codes)
    outputs, scales = weight.outputs // halves, weight.scales
    result = x.new_empty(rows * splits, outputs, dtype=x.dtype if splits == 1 else torch.float32)
    # Each run may end in a tile that is not full, but has a row.
    row_tiles = min(rows, rows // tile.rows + matrices) if runs else triton.cdiv(rows, tile.rows)
    groups = 0 if scales is None else scales.shape[2]
    _matmul[triton.cdiv(outputs, tile.outputs // halves), row_tiles, splits](
        x.contiguous(),
        result,
        _as_bytes(weight.codes),
        None if scales is None else _as_bytes(scales),
        weight.zeros,
        weight.row_scales,
        weight.bias,
        runs and runs.order,
        runs and runs.ends,
        rows,
        runs.repeats if runs else 1,
        OUTPUTS=outputs,
        INPUTS=weight.inputs,
        ELEMENT=weight.element,
        SCALE="float" if scales is None else {FP8: "e4m3", torch.uint8: "e8m0"}.get(scales.dtype, "float"),
        GROUPS=groups,
        GROUP_SIZE=weight.group_size,
        SHARED=math.gcd(weight.group_size, tile.inputs) if groups > 1 else tile.inputs,
        MATRICES=matrices,
        BLOCK_MATRICES=triton.next_power_of_2(matrices),
        SPLITS=splits,
        STEPS=triton.cdiv(weight.inputs, tile.inputs * splits),
        BLOCK_ROWS=tile.rows,
        BLOCK_OUTPUTS=tile.outputs // halves,
        BLOCK_INPUTS=tile.inputs,
        num_warps=tile.warps,
        num_stages=3,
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
    result, grid = parts.new_empty(rows, size, dtype=dtype), (rows, triton.cdiv(size, _SUM_BLOCK))
    _sum_parts[grid](parts, result, weights, topk_ids, own.start, own.stop, PARTS=count, SIZE=size, BLOCK=_SUM_BLOCK)
    return result


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


@triton.jit(do_not_specialize=["rows", "repeats"])
def _matmul(
    x: tl.tensor,
    result: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    rows: tl.tensor,
    repeats: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SHARED: tl.constexpr,
    MATRICES: tl.constexpr,
    BLOCK_MATRICES: tl.constexpr,
    SPLITS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """Rows and outputs beyond the last repeat the last, so that only the store needs a mask for them."""
    outputs, split = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS), tl.program_id(2)
    weight_rows = tl.minimum(outputs, OUTPUTS - 1).to(tl.int64)
    if order is None:
        places, end = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), rows
        result_rows = tl.minimum(places, end - 1).to(tl.int64)
    else:
        matrix, start, end = _find_tile(ends, tl.program_id(1), MATRICES, BLOCK_MATRICES, BLOCK_ROWS)
        if start >= end:
            return
        places = start + tl.arange(0, BLOCK_ROWS)
        result_rows = tl.load(order + tl.minimum(places, end - 1)).to(tl.int64)
        weight_rows += matrix.to(tl.int64) * OUTPUTS * (2 if GATED else 1)

    x += (result_rows // repeats)[None, :] * INPUTS
    first = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    up = first
    RAGGED: tl.constexpr = SPLITS * STEPS * BLOCK_INPUTS != INPUTS
    for step in range(STEPS):
        at = (split * STEPS + step) * BLOCK_INPUTS
        inputs = at + tl.arange(0, BLOCK_INPUTS)[:, None]
        tile = tl.load(x + inputs, inputs < INPUTS, 0.0) if RAGGED else tl.load(x + inputs)
        weight = _load_weight(
            codes, scales, zeros, weight_rows, at, INPUTS, ELEMENT, SCALE, GROUPS, GROUP_SIZE, SHARED, RAGGED, tile
        )
        first = tl.dot(weight, tile, first)
        if GATED:
            up_rows = weight_rows + OUTPUTS
            weight = _load_weight(
                codes, scales, zeros, up_rows, at, INPUTS, ELEMENT, SCALE, GROUPS, GROUP_SIZE, SHARED, RAGGED, tile
            )
            up = tl.dot(weight, tile, up)

    first = _scale_and_bias(first, scales, row_scales, bias, weight_rows, split, SCALE, GROUPS)
    if GATED:
        up = _scale_and_bias(up, scales, row_scales, bias, weight_rows + OUTPUTS, split, SCALE, GROUPS)
    result += (result_rows[None, :] * SPLITS + split) * OUTPUTS + outputs[:, None]
    inside = (outputs < OUTPUTS)[:, None] & (places < end)[None, :]
    tl.store(result, activated(first, up, ACTIVATION, ALPHA, LIMIT), inside)


@triton.jit
def _find_tile(
    ends: tl.tensor, tile: tl.tensor, MATRICES: tl.constexpr, BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The runs are cut into tiles, in order. Return this one's matrix, its start and its run's end, or three zeros."""
    numbers = tl.arange(0, BLOCK)
    stops = tl.load(ends + numbers, numbers < MATRICES, 0)
    starts = tl.load(ends + numbers - 1, (numbers > 0) & (numbers < MATRICES), 0)
    tiles = (stops - starts + BLOCK_ROWS - 1) // BLOCK_ROWS
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    found = ((within >= 0) & (within < tiles)).to(tl.int32)
    return tl.sum(found * numbers, 0), tl.sum(found * (starts + within * BLOCK_ROWS), 0), tl.sum(found * stops, 0)


@triton.jit
def _load_weight(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    at: tl.tensor,
    INPUTS: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SHARED: tl.constexpr,
    RAGGED: tl.constexpr,
    x: tl.tensor,
) -> tl.tensor:
    """The part of the weight that multiplies the tile `x`, from input `at` on. A scale for a whole row is left out.

    Each run of SHARED inputs lies in one group. What lies beyond the last input is finite, and meets zeros.
    """
    ROWS: tl.constexpr = rows.shape[0]
    BLOCK: tl.constexpr = x.shape[0]
    PER_BYTE: tl.constexpr = 2 if ELEMENT == "int4" or ELEMENT == "fp4" else 1
    columns = tl.multiple_of(at // PER_BYTE, BLOCK // PER_BYTE) + tl.arange(0, BLOCK // PER_BYTE)[None, :]
    codes += rows[:, None] * (INPUTS // PER_BYTE) + columns
    weight = tl.load(codes, columns < INPUTS // PER_BYTE, 0) if RAGGED else tl.load(codes)
    if PER_BYTE == 2:
        weight = tl.interleave(weight & 15, weight >> 4)
    if ELEMENT != "plain":
        weight = tl.reshape(weight, (ROWS, BLOCK // SHARED, SHARED))
        groups = tl.minimum((at + tl.arange(0, BLOCK // SHARED) * SHARED) // GROUP_SIZE, GROUPS - 1)
        groups = rows[:, None] * GROUPS + groups[None, :]
        if ELEMENT == "fp8":
            weight = decode_e4m3(weight)
        elif ELEMENT == "fp4":
            weight = decode_e2m1(weight)
        elif zeros is None:
            weight = decode_integer(weight) - (8388608.0 + (8 if ELEMENT == "int4" else 128))
        else:
            weight = decode_integer(weight) - decode_integer(tl.load(zeros + groups))[:, :, None]
        if GROUPS > 1:
            weight *= _load_scales(scales + groups, SCALE)[:, :, None]
        weight = tl.reshape(weight, (ROWS, BLOCK)).to(x.dtype)
    return weight


@triton.jit
def _load_scales(scales: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    stored = tl.load(scales)
    if SCALE == "e4m3":
        stored = decode_e4m3(stored)
    elif SCALE == "e8m0":
        stored = decode_e8m0(stored)
    return stored.to(tl.float32)


@triton.jit
def _scale_and_bias(
    sums: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    split: tl.tensor,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    if GROUPS == 1:
        sums *= _load_scales(scales + rows, SCALE)[:, None]
    if row_scales is not None:
        sums *= tl.load(row_scales + rows)[:, None]
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + rows).to(tl.float32), 0.0)[:, None]
    return sums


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
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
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
