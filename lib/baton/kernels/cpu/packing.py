"""Copies a matrix of any format into the layout that the extension's linear kernels read."""

import torch
from torch import Tensor

from baton.kernels.cpu import _native
from baton.kernels.cpu.addresses import address
from baton.kernels.cpu.shared_weights import share_finished_blocks
from baton.kernels.cpu.threads import thread_count
from baton.kernels.fp8 import BLOCK, FP8, Fp8Matrix
from baton.kernels.interface import Activation, ClampedSwiGLU, is_gated
from baton.kernels.quantized import GROUP_MULTIPLE, Matrix, QuantizedMatrix

STORAGE_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
# These two are in the order of the enumerations in jobs.h.
_ACTIVATIONS = None, "relu2", "silu", "gelu_tanh", ClampedSwiGLU
_SCALE_DTYPES = torch.float32, torch.bfloat16, torch.float16, FP8, torch.uint8


def pack(
    level: str,
    dtype: torch.dtype,
    matrix: Matrix,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    batch_invariant: bool = False,
    compress: bool = True,
) -> _native.Linear:
    """With `batch_invariant`, no row's rounding depends on the others.

    With `compress`, bfloat16 takes about 12 bits a value at the x86 levels, and gives the same results.

    `dtype` is the model's. Unless it is float32, a matrix of integers or of fp4 quantizes its activations too.
    """
    shape = tuple(matrix.shape)
    if len(shape) != 2 or not all(shape) or (is_gated(activation) and shape[0] % 2):
        raise ValueError(f"weight must be a matrix with values, and halves if gated, not {shape}")
    rows, inputs = shape
    scales, zeros, row_scales, group_size, scale_dtype = None, None, None, inputs, torch.float32
    if isinstance(matrix, QuantizedMatrix):
        _check_quantized(matrix)
        element = matrix.element + (
            "" if dtype == torch.float32 else " wide" if matrix.int16_activations else " dynamic"
        )
        dtype, values, group_size = torch.uint8, matrix.codes, matrix.group_size
        scales, zeros, row_scales, scale_dtype = matrix.scales, matrix.zeros, matrix.row_scales, matrix.scales.dtype
        shape = rows, inputs if matrix.element == "int8" else inputs // 2
    elif isinstance(matrix, Fp8Matrix):
        element, dtype, values, scales = "float8", FP8, matrix.values, matrix.scales
        group_size = BLOCK if scales.shape[-1] > 1 else inputs
    else:
        element = "compressed_bfloat16" if compress and dtype == torch.bfloat16 else STORAGE_DTYPES[dtype]
        values = matrix
    groups = rows, -(-inputs // group_size)
    weight, bias, scales, zeros, row_scales = (
        None if each is None else each.contiguous()
        for each in (values, None if bias is None else bias.float(), scales, zeros, row_scales)
    )
    clamped = activation if isinstance(activation, ClampedSwiGLU) else None
    packed = _native.Linear(
        level,
        element,
        rows,
        inputs,
        address("weight", weight, shape, dtype),
        address("bias", bias, (rows,)),
        address("scales", scales, groups, scale_dtype),
        address("zeros", zeros, groups, torch.uint8),
        address("row_scales", row_scales, (rows,)),
        group_size,
        _SCALE_DTYPES.index(scale_dtype),
        _ACTIVATIONS.index(ClampedSwiGLU if clamped else activation),
        *(clamped or (0.0, 0.0)),
        batch_invariant,
        thread_count(),
    )
    share_finished_blocks()
    return packed


def _check_quantized(matrix: QuantizedMatrix) -> None:
    size = matrix.group_size
    if (size % GROUP_MULTIPLE and size != matrix.shape[1]) or (size % 2 and matrix.element != "int8"):
        raise ValueError(f"group_size must be a multiple of {GROUP_MULTIPLE} or all the inputs in whole bytes: {size}")
    if matrix.scales.dtype not in _SCALE_DTYPES:
        raise ValueError(f"scales must not be {matrix.scales.dtype}")
    if matrix.element == "fp4" and matrix.zeros is not None:
        raise ValueError("zeros must be None for fp4")
    if matrix.int16_activations and matrix.element != "int8":
        raise ValueError(f"int16_activations must be False for {matrix.element}")
