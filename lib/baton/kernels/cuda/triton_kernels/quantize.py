"""Dynamic FP8 quantization of activations in one launch, for GPUs with FP8 (sm_89 and later)."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.triton_kernels.activation import activation_constants, load_activated
from baton.kernels.cuda.triton_kernels.dependent_launch import has_pdl, wait_for_inputs
from baton.kernels.fp8 import BLOCK, FP8
from baton.kernels.interface import Activation, is_gated

_ROW_MULTIPLE = 4  # that cuBLAS wants of a GEMM with scales by block
_MIN_PROGRAM_VALUES = 2048
_WARP_VALUES = 1024


class Fp8Rows(NamedTuple):
    values: Tensor  # [rows, inputs]
    scales: Tensor  # float32 [rows, 1 or blocks], column-major


def quantize_rows(x: Tensor, activation: Activation | None = None, by_block: bool = False) -> Fp8Rows:
    """`activation(x)`, scaled so that the largest value of each row, or of each BLOCK of a row, is 448.

    With `by_block`, rows of zeros pad the result to a multiple of 4.
    """
    size = x.shape[1] // (2 if is_gated(activation) else 1)
    rows, width = len(x) + -len(x) % (_ROW_MULTIPLE if by_block else 1), 1 << (size - 1).bit_length()
    values = x.new_empty(rows, size, dtype=FP8)
    scales = x.new_empty(-(-size // BLOCK) if by_block else 1, rows, dtype=torch.float32)
    block_rows = max(1, _MIN_PROGRAM_VALUES // width)
    _quantize[(-(-rows // block_rows),)](
        x.contiguous(),
        values,
        scales,
        len(x),
        rows,
        SIZE=size,
        GROUP_SIZE=min(BLOCK, width) if by_block else width,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=width,
        launch_pdl=has_pdl(x.device),
        num_warps=min(max(4, width // _WARP_VALUES), 32),
        **activation_constants(activation),
    )
    return Fp8Rows(values, scales.t() if by_block else scales.view(rows, 1))


@triton.jit(do_not_specialize=["rows", "padded_rows"])
def _quantize(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """A program holds whole rows, so each value is read once."""
    wait_for_inputs(LET_NEXT_START=False)  # cuBLAS may come next, and might not wait to read the scales.
    row = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None, None]
    group = tl.arange(0, BLOCK_COLUMNS // GROUP_SIZE)[None, :, None]
    column = group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, None, :]
    x = load_activated(x, row, column, (row < rows) & (column < SIZE), SIZE, ACTIVATION, GATED, ALPHA, LIMIT)
    largest = tl.maximum(tl.max(tl.abs(x), 2, keep_dims=True), 1e-12)
    rounded = (x * (448.0 / largest)).to(tl.float8e4nv)
    tl.store(values + row * SIZE + column, rounded, (row < padded_rows) & (column < SIZE))
    tl.store(scales + group * padded_rows + row, largest / 448.0, (row < padded_rows) & (group * GROUP_SIZE < SIZE))
