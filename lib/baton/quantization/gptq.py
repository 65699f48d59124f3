"""INT4 and INT8 as AutoGPTQ and GPTQModel save them. Each tensor has the outputs as its last dimension."""

from dataclasses import dataclass

import torch

from baton.kernels.quantized import unpack_nibbles
from baton.quantization.base import Tensors, WeightShard
from baton.quantization.grouped import GroupedFormat, GroupLayout, QuantizedShard, require_tensor, stored_group_size
from baton.quantization.stored_tensors import DTYPES, FLOAT_DTYPES, read_tensor

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class GptqFormat(GroupedFormat):
    """`bits` and `group_sizes` have every value that config.json gives to some layer."""

    bits: frozenset[int]
    group_sizes: frozenset[int]
    act_order: bool
    version: int  # Version 1 stores each zero point less one.

    @property
    def name(self) -> str:
        return " and ".join(f"int{bits}" for bits in sorted(self.bits)) + " (GPTQ)"

    def stores(self, tensors: Tensors, name: str) -> bool:
        return f"{name}.qweight" in tensors

    def layout(self, tensors: Tensors, matrix: WeightShard) -> GroupLayout:
        names = [f"{matrix.name}.{ending}" for ending in ("qweight", "scales", "qzeros")]
        (outputs, inputs), codes = matrix.shape, tensors[names[0]]
        widths: dict[tuple[int, ...], int] = {(-(-inputs * bits // 32), outputs): bits for bits in sorted(self.bits)}
        bits = widths[require_tensor(tensors, names[0], ["I32"], *widths, qweight=codes).shape]
        groups = (*require_tensor(tensors, names[1], FLOAT_DTYPES, qweight=codes).shape, 1)[0]
        scales = require_tensor(tensors, names[1], FLOAT_DTYPES, (groups, outputs), qweight=codes)
        size = stored_group_size(scales, groups, inputs, self.group_sizes)
        require_tensor(tensors, names[2], ["I32"], (groups, -(-outputs * bits // 32)), qweight=codes)
        act_order = self.act_order and groups > 1
        if index := f"{matrix.name}.g_idx" if act_order or f"{matrix.name}.g_idx" in tensors else None:
            require_tensor(tensors, index, ["I32", "I64"], (inputs,), qweight=codes)
            names.append(index)
        if f"{matrix.name}.bias" in tensors:  # AutoGPTQ gives a layer without a bias one of zeros.
            names.append(f"{matrix.name}.bias")
            require_tensor(tensors, names[-1], FLOAT_DTYPES, (outputs,), qweight=codes)
        scale_bytes = DTYPES[scales.dtype].itemsize
        return GroupLayout(names, "int8" if bits == 8 else "int4", size, scale_bytes, True, False, index, act_order)

    def read(self, tensors: Tensors, matrix: WeightShard, layout: GroupLayout) -> QuantizedShard:
        qweight, scales, qzeros = (tensors[name] for name in layout.names[:3])
        bits, columns = 8 if layout.element == "int8" else 4, matrix.own_columns
        words = read_tensor(qweight, slice(columns.start * bits // 32, -(-columns.stop * bits // 32)))
        codes = words.T[matrix.rows].flatten().contiguous().view(torch.uint8).view(-1, 4 * len(words))
        # v1 subtracts 0x11111111 from each packed int32 (0x01010101 in int8), so add it back before unpacking.
        zeros = (read_tensor(qzeros) + _ONE_IN_EACH_FIELD[bits] * (self.version == 1)).view(torch.uint8)
        zeros = (zeros if bits == 8 else unpack_nibbles(zeros))[:, : matrix.shape[0]]
        return QuantizedShard(
            codes[:, : len(columns) * bits // 8], read_tensor(scales).T[matrix.rows], zeros.T[matrix.rows]
        )
