"""INT8 and INT4 as compressed-tensors saves them: one to a byte (int-quantized), or in int32s (pack-quantized)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.quantized import pack_nibbles, unpack_nibbles
from baton.quantization.base import Tensors, WeightShard
from baton.quantization.grouped import GroupedFormat, GroupLayout, QuantizedShard, require_tensor, stored_group_size
from baton.quantization.stored_tensors import DTYPES, FLOAT_DTYPES, read_tensor
from baton.store.weights.checkpoint import StoredTensor
from baton.utils.errors import BatonError


@dataclass(frozen=True)
class CompressedIntFormat(GroupedFormat):
    """The fields have every value that config.json gives to some layer. A matrix's shapes tell which are its own."""

    bits: frozenset[int]
    group_sizes: frozenset[int] = frozenset()
    needs_zeros: bool = False  # True if every config group is asymmetric.

    @property
    def name(self) -> str:
        return " and ".join(f"int{bits}" for bits in sorted(self.bits))

    def stores(self, tensors: Tensors, name: str) -> bool:
        return _codes_name(tensors, name) is not None

    def layout(self, tensors: Tensors, matrix: WeightShard) -> GroupLayout:
        (outputs, inputs), prefix = matrix.shape, f"{matrix.name}.weight"
        codes = tensors[name := _codes_name(tensors, matrix.name) or ""]
        widths: dict[tuple[int, ...], int]  # the bits, by the shape that they give
        if packed := codes.dtype == "I32":
            widths = {(outputs, -(-inputs * bits // 32)): bits for bits in sorted(self.bits)}
        else:  # Bytes of a 4-bit layer are also right as INT8.
            widths = {matrix.shape: max(self.bits)}
        bits = widths[require_tensor(tensors, name, [codes.dtype], *widths, qweight=codes).shape]
        scales = require_tensor(tensors, f"{prefix}_scale", FLOAT_DTYPES, qweight=codes)
        groups = scales.shape[1] if len(scales.shape) == 2 else 1
        shapes = [(outputs, groups), (outputs,), (), (1,), (1, 1)]
        require_tensor(tensors, f"{prefix}_scale", FLOAT_DTYPES, *shapes, qweight=codes)
        size, names = stored_group_size(scales, groups, inputs, self.group_sizes), [name, f"{prefix}_scale"]
        if has_zeros := self.needs_zeros or f"{prefix}_zero_point" in tensors:
            zeros = require_tensor(tensors, f"{prefix}_zero_point", ["I8", "I32"][: 1 + packed], qweight=codes)
            shape = (-(-outputs * bits // 32), groups) if zeros.dtype == "I32" else scales.shape
            require_tensor(tensors, f"{prefix}_zero_point", [zeros.dtype], shape, qweight=codes)
            names.append(f"{prefix}_zero_point")
        if index := f"{prefix}_g_idx" if f"{prefix}_g_idx" in tensors else None:
            require_tensor(tensors, index, ["I32", "I64"], (inputs,), qweight=codes)
            names.append(index)
        scale_bytes = DTYPES[scales.dtype].itemsize
        return GroupLayout(
            names, "int8" if bits == 8 else "int4", size, scale_bytes, has_zeros, False, index, bool(index)
        )

    def read(self, tensors: Tensors, matrix: WeightShard, layout: GroupLayout) -> QuantizedShard:
        (codes, scales, *others), columns = (tensors[name] for name in layout.names), matrix.own_columns
        bits = 8 if layout.element == "int8" else 4
        if codes.dtype == "I32":  # The words hold unsigned codes, with the first in the lowest bits.
            values = read_tensor(codes, matrix.rows).contiguous().view(torch.uint8)
            values = values[:, columns.start * bits // 8 : columns.stop * bits // 8]
        else:
            values = _unsigned(codes, read_tensor(codes, matrix.rows)[:, matrix.columns], bits)
            values = values if bits == 8 else pack_nibbles(values)
        return QuantizedShard(
            values, _by_row(scales, matrix), _read_zeros(others[0], matrix, bits) if layout.zeros else None
        )


def _codes_name(tensors: Tensors, name: str) -> str | None:
    for ending, dtype in ("weight_packed", "I32"), ("weight", "I8"):
        if (stored := tensors.get(f"{name}.{ending}")) and stored.dtype == dtype:
            return f"{name}.{ending}"
    return None


def _unsigned(stored: StoredTensor, values: Tensor, bits: int) -> Tensor:
    codes = values.view(torch.uint8) + (1 << (bits - 1))
    if bits < 8 and codes.numel() and codes.max() >= 1 << bits:
        raise BatonError(f"{stored.path}: {stored.name} has values that do not fit config.json's {bits} bits")
    return codes


def _by_row(stored: StoredTensor, matrix: WeightShard) -> Tensor:
    """[rows, groups], of a tensor that may have one value for the whole matrix."""
    if math.prod(stored.shape) == 1:
        return read_tensor(stored).view(1, 1).expand(matrix.shard_shape[0], 1)
    return read_tensor(stored, matrix.rows).reshape(matrix.shard_shape[0], math.prod(stored.shape[1:]))


def _read_zeros(stored: StoredTensor, matrix: WeightShard, bits: int) -> Tensor:
    if stored.dtype == "I8":
        return _unsigned(stored, _by_row(stored, matrix), bits)
    by_group = read_tensor(stored).T.flatten().view(torch.uint8).view(stored.shape[1], -1)  # packed along the outputs
    return (by_group if bits == 8 else unpack_nibbles(by_group))[:, : matrix.shape[0]].T[matrix.rows]
