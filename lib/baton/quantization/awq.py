"""INT4 in AutoAWQ's GEMM layout. Each tensor has the outputs as its last dimension, and an int32 holds 8 of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.quantized import unpack_nibbles
from baton.quantization.base import Tensors, WeightShard
from baton.quantization.grouped import GroupedFormat, Groups, Layout, require_tensor, stored_group_size
from baton.quantization.stored_tensors import DTYPES, FLOAT_DTYPES, read_tensor


@dataclass(frozen=True)
class AwqFormat(GroupedFormat):
    group_sizes: frozenset[int]
    name = "int4 (AWQ)"

    def stores(self, tensors: Tensors, name: str) -> bool:
        return f"{name}.qweight" in tensors

    def layout(self, tensors: Tensors, matrix: WeightShard) -> Layout:
        names = [f"{matrix.name}.{ending}" for ending in ("qweight", "scales", "qzeros")]
        (outputs, inputs), codes = matrix.shape, tensors[names[0]]
        require_tensor(tensors, names[0], ["I32"], (inputs, words := -(-outputs // 8)), beside=codes)
        groups = (*require_tensor(tensors, names[1], FLOAT_DTYPES, beside=codes).shape, 1)[0]
        scales = require_tensor(tensors, names[1], FLOAT_DTYPES, (groups, outputs), beside=codes)
        size = stored_group_size(scales, groups, inputs, self.group_sizes)
        require_tensor(tensors, names[2], ["I32"], (groups, words), beside=codes)
        return Layout(names, "int4", size, DTYPES[scales.dtype].itemsize, zeros=True)

    def read(self, tensors: Tensors, matrix: WeightShard, layout: Layout) -> Groups:
        qweight, scales, qzeros = (tensors[name] for name in layout.names)
        by_input = _unpack(read_tensor(qweight, matrix.columns), matrix)
        codes = (by_input[0::2] | (by_input[1::2] << 4)).T
        return Groups(codes, read_tensor(scales).T[matrix.rows], _unpack(read_tensor(qzeros), matrix).T)


def _unpack(words: Tensor, matrix: WeightShard) -> Tensor:
    """The shard's outputs of each row. From its lowest bits up, a word holds the outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
    start, stop, step = matrix.rows.indices(matrix.shape[0])
    own = words[:, start // 8 : -(-stop // 8)].flatten().view(torch.uint8)
    nibbles = unpack_nibbles(own).view(len(words), -1, 2, 4).transpose(2, 3).flatten(1)
    return nibbles[:, start % 8 : start % 8 + stop - start : step]
