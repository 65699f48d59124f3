"""Weights in 4-bit floats (E2M1), two to a byte: MXFP4 and NVFP4."""

import math

import torch

from baton.quantization.base import Tensors, WeightShard
from baton.quantization.grouped import GroupedFormat, GroupLayout, QuantizedShard, require_tensor
from baton.quantization.stored_tensors import FLOAT_DTYPES, read_tensor
from baton.utils.errors import BatonError

MXFP4_GROUP, NVFP4_GROUP = 32, 16
# The names of the codes and of the scales: gpt-oss's, compressed-tensors' and ModelOpt's.
_NAMES = ("blocks", "scales"), ("weight_packed", "weight_scale"), ("weight", "weight_scale")


class Mxfp4Format(GroupedFormat):
    """Each 32 inputs share a power of two (E8M0)."""

    name = "mxfp4"

    def stores(self, tensors: Tensors, name: str) -> bool:
        return (names := _names(tensors, name)) is not None and not _has_fp8_scales(tensors, names)

    def layout(self, tensors: Tensors, matrix: WeightShard) -> GroupLayout:
        return GroupLayout(_require_packed(tensors, matrix, "U8", MXFP4_GROUP), "fp4", MXFP4_GROUP, 1)

    def read(self, tensors: Tensors, matrix: WeightShard, layout: GroupLayout) -> QuantizedShard:
        return _read_packed(tensors, matrix, layout)


class Nvfp4Format(GroupedFormat):
    """Each 16 inputs share a scale in FP8, and the matrix has one more in float32."""

    name = "nvfp4"

    def stores(self, tensors: Tensors, name: str) -> bool:
        return (names := _names(tensors, name)) is not None and _has_fp8_scales(tensors, names)

    def layout(self, tensors: Tensors, matrix: WeightShard) -> GroupLayout:
        names = _require_packed(tensors, matrix, "F8_E4M3", NVFP4_GROUP)
        name = f"{matrix.name}.{'weight_global_scale' if names[0].endswith('_packed') else 'weight_scale_2'}"
        require_tensor(tensors, name, FLOAT_DTYPES, (), (1,), (1, 1), qweight=tensors[names[0]])
        return GroupLayout([*names, name], "fp4", NVFP4_GROUP, 1, row_scales=True)

    def read(self, tensors: Tensors, matrix: WeightShard, layout: GroupLayout) -> QuantizedShard:
        scale = float(read_tensor(stored := tensors[name := layout.names[2]]))
        divides = name.endswith("_global_scale")  # compressed-tensors divides by it, and ModelOpt multiplies.
        if not math.isfinite(scale) or scale < 0 or (divides and not scale):
            raise BatonError(f"{stored.path}: {stored.name} must be a positive number, not {scale}")
        shard, factor = _read_packed(tensors, matrix, layout), 1 / scale if divides else scale
        return shard._replace(row_scales=shard.codes.new_full(matrix.shard_shape[:1], factor, dtype=torch.float32))


def _names(tensors: Tensors, name: str) -> list[str] | None:
    for codes, scales in _NAMES:
        if (stored := tensors.get(f"{name}.{codes}")) and stored.dtype == "U8":
            return [f"{name}.{codes}", f"{name}.{scales}"]
    return None


def _has_fp8_scales(tensors: Tensors, names: list[str]) -> bool:
    return (scales := tensors.get(names[1])) is not None and scales.dtype == "F8_E4M3"


def _require_packed(tensors: Tensors, matrix: WeightShard, scale_dtype: str, group: int) -> list[str]:
    names, (outputs, inputs) = _names(tensors, matrix.name) or [], matrix.shape
    codes = tensors[names[0]]
    require_tensor(
        tensors, names[0], ["U8"], (outputs, inputs // 2), (outputs, inputs // group, group // 2), qweight=codes
    )
    if inputs % group:
        raise BatonError(f"{codes.path}: {codes.name} has {inputs} inputs, and its groups have {group}")
    require_tensor(tensors, names[1], [scale_dtype], (outputs, inputs // group), qweight=codes)
    return names


def _read_packed(tensors: Tensors, matrix: WeightShard, layout: GroupLayout) -> QuantizedShard:
    codes, scales = (read_tensor(tensors[name], matrix.rows) for name in layout.names[:2])
    columns = matrix.own_columns
    return QuantizedShard(codes.flatten(1)[:, columns.start // 2 : columns.stop // 2], scales)
