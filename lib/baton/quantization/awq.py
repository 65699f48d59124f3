"""INT4 in AutoAWQ's GEMM layout. Each tensor has the outputs as its last dimension, and an int32 holds 8 of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.quantized import unpack_nibbles
from baton.quantization.base import Tensors, WeightShard
from baton.quantization.grouped import GroupedFormat, GroupLayout, QuantizedShard, require_tensor, stored_group_size
from baton.quantization.stored_tensors import DTYPES, FLOAT_DTYPES, read_tensor


@dataclass(frozen=True)
class AwqFormat(GroupedFormat):
    group_sizes: frozenset[int]
    name = "int4 (AWQ)"

    def stores(self, tensors: Tensors, name: str) -> bool:
        return f"{name}.qweight" in tensors

    def layout(self, tensors: Tensors, matrix: WeightShard) -> GroupLayout:
        names = [f"{matrix.name}.{ending}" for ending in ("qweight", "scales", "qzeros")]
        (outputs, inputs), codes = matrix.shape, tensors[names[0]]
        require_tensor(tensors, names[0], ["I32"], (inputs, words := -(-outputs // 8)), qweight=codes)
        groups = (*require_tensor(tensors, names[1], FLOAT_DTYPES, qweight=codes).shape, 1)[0]
        scales = require_tensor(tensors, names[1], FLOAT_DTYPES, (groups, outputs), qweight=codes)
        size = stored_group_size(scales, groups, inputs, self.group_sizes)
        require_tensor(tensors, names[2], ["I32"], (groups, words), qweight=codes)
        return GroupLayout(names, "int4", size, DTYPES[scales.dtype].itemsize, zeros=True)

    def read(self, tensors: Tensors, matrix: WeightShard, layout: GroupLayout) -> QuantizedShard:
        qweight, scales, qzeros = (tensors[name] for name in layout.names)
        outputs = torch.arange(matrix.shape[0])[matrix.rows]
        # From its lowest bits up, a word holds the outputs 0, 2, 4, 6, 1, 3, 5 and 7.
        nibbles = outputs // 8 * 8 + outputs % 8 // 2 + outputs % 2 * 4
        zeros = unpack_nibbles(read_tensor(qzeros).view(torch.uint8))[:, nibbles].T
        codes = _by_output(read_tensor(qweight, matrix.columns).view(torch.uint8), nibbles)
        return QuantizedShard(codes, read_tensor(scales).T[matrix.rows], zeros)


def _by_output(by_input: Tensor, nibbles: Tensor) -> Tensor:
    """For each of these nibbles of a row, those of all rows, in pairs. It moves whole bytes, which is much faster."""
    first, end = int(nibbles.min()) // 2, int(nibbles.max()) // 2 + 1
    even, odd = by_input[0::2, first:end], by_input[1::2, first:end]
    lows_then_highs = torch.cat([(even & 15) | (odd << 4), (even >> 4) | (odd & 0xF0)], dim=1)
    order = (nibbles // 2 - first + nibbles % 2 * (end - first)).to(by_input.device)
    return lows_then_highs.T.contiguous().index_select(0, order)
