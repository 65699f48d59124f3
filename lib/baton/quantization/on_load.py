"""`model.quantization`: online quantization (round to nearest) to int8, int4 or fp8, one matrix at a time.

There is no calibration. Groups are counted from the start of a whole row, and each is rounded by
itself, so the values are the same for any number of ranks, and on a CPU or a GPU. The fingerprint stands for these
rules: a change in their results must raise QUANTIZATION_VERSION, or cached KV would outlive the weights that made it.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.config.settings import Quantization
from baton.kernels.fp8 import FP8, FP8_MAX, quantize
from baton.kernels.quantized import GROUP_MULTIPLE, pack_nibbles
from baton.quantization.base import Tensors, WeightFormat, WeightShard
from baton.quantization.fp8 import Fp8Weight
from baton.quantization.grouped import GroupedFormat, GroupLayout, QuantizedShard
from baton.quantization.stored_tensors import read_tensor, require_floats

MAX_UNQUANTIZED_OUTPUTS = 64  # Such matrices compute gates and decays, and would save next to nothing.
# A CPU keeps the float32 copies in its cache. On a GPU they take about 100 MiB in each thread that loads.
_VALUES_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 23}
_SMALLEST_SCALE = 1e-30


def on_load_format(quantization: Quantization) -> WeightFormat:
    return Fp8OnLoad() if quantization == "fp8" else IntOnLoad(8, 64) if quantization == "int8" else IntOnLoad(4, 32)


def vocabulary_format(quantization: Quantization) -> WeightFormat | None:
    """Of the embedding and the LM head. Their errors go straight to the logits, so int4 and FP8 are too coarse."""
    return None if quantization == "fp8" else IntOnLoad(8, 32, int16_activations=True)


def _should_quantize(tensors: Tensors, name: str) -> bool:
    shape = stored.shape if (stored := tensors.get(f"{name}.weight")) else ()
    return len(shape) == 2 and shape[0] > MAX_UNQUANTIZED_OUTPUTS and not shape[1] % GROUP_MULTIPLE


class Fp8OnLoad(WeightFormat):
    """With a scale for each row, which every card with FP8 can apply."""

    name = "fp8 (on load)"

    def stores(self, tensors: Tensors, name: str) -> bool:
        return _should_quantize(tensors, name)

    def find(self, tensors: Tensors, matrix: WeightShard, ranks: int) -> list[str]:
        require_floats(tensors[name := f"{matrix.name}.weight"], matrix.shape)
        return [name]

    def memory_bytes(self, tensors: Tensors, matrix: WeightShard, dtype: torch.dtype) -> int:
        return matrix.shard_shape[0] * (matrix.shard_shape[1] + 4)

    def load(self, tensors: Tensors, matrix: WeightShard, dtype: torch.dtype) -> Fp8Weight:
        whole = read_tensor(tensors[f"{matrix.name}.weight"], matrix.rows)
        values, scales = (
            whole.new_empty(matrix.shard_shape, dtype=FP8),
            whole.new_empty(len(whole), 1, dtype=torch.float32),
        )
        for rows in _chunks(whole):
            largest = whole[rows].abs().amax(1, keepdim=True).float()
            scales[rows] = _divide(largest, FP8_MAX).clamp_(min=_SMALLEST_SCALE)
            values[rows] = quantize(whole[rows, matrix.columns], scales[rows])
        return Fp8Weight(values, scales)


@dataclass(frozen=True)
class IntOnLoad(GroupedFormat):
    """int8 is symmetric, and int4 has zero points. In both, a group's largest magnitude falls on a code.

    A search for a clipped range lowers the weights' squared error, but not the model's loss.
    """

    bits: int
    group_size: int
    int16_activations: bool = False  # as in QuantizedMatrix

    @property
    def name(self) -> str:
        return f"int{self.bits} (on load)"

    def stores(self, tensors: Tensors, name: str) -> bool:
        return _should_quantize(tensors, name)

    def layout(self, tensors: Tensors, matrix: WeightShard) -> GroupLayout:
        require_floats(tensors[name := f"{matrix.name}.weight"], matrix.shape)
        size = math.gcd(self.group_size, matrix.shape[1])
        return GroupLayout([name], "int8" if self.bits == 8 else "int4", size, scale_bytes=2, zeros=self.bits == 4)

    def read(self, tensors: Tensors, matrix: WeightShard, layout: GroupLayout) -> QuantizedShard:
        size, columns, (outputs, inputs) = layout.group_size, matrix.own_columns, matrix.shard_shape
        touched = slice(columns.start // size, -(-columns.stop // size))
        groups = read_tensor(tensors[layout.names[0]], matrix.rows).unflatten(1, (-1, size))
        codes = groups.new_empty(outputs, inputs * self.bits // 8, dtype=torch.uint8)
        scales = groups.new_zeros(groups.shape[:2], dtype=torch.bfloat16)
        zeros = groups.new_zeros(groups.shape[:2], dtype=torch.uint8)
        for rows in _chunks(groups[:, touched]):
            values = groups[rows, touched].to(torch.float32, memory_format=torch.contiguous_format)
            scale, zero = _fit_int4(values) if self.bits == 4 else _fit_int8(values)
            rounded = (values / scale).round_().add_(zero).clamp_(0, (1 << self.bits) - 1)
            own = rounded.flatten(1)[:, columns.start % size :][:, :inputs].byte()
            codes[rows] = pack_nibbles(own) if self.bits == 4 else own
            scales[rows, touched], zeros[rows, touched] = scale[:, :, 0], zero[:, :, 0]
        return QuantizedShard(codes, scales, zeros if layout.zeros else None, int16_activations=self.int16_activations)


def _chunks(values: Tensor) -> list[slice]:
    step = max(1, _VALUES_AT_ONCE[values.device.type] // math.prod(values.shape[1:]))
    return [slice(first, first + step) for first in range(0, len(values), step)]


def _divide(values: Tensor, divisor: float) -> Tensor:
    """Given a Python number, a GPU would multiply by its reciprocal, which rounds differently."""
    return values / values.new_full((), divisor)


def _as_held(scale: Tensor) -> Tensor:
    """Codes are chosen for the scale as it will be read back."""
    return scale.clamp_(min=_SMALLEST_SCALE).bfloat16().float()


def _fit_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The scales and the zero points of [rows, groups, size], each as [rows, groups, 1]."""
    scale = _as_held(_divide(groups.abs().amax(2, keepdim=True), 127))
    return scale, torch.full_like(scale, 128)


def _fit_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The 15 steps are shared between the two signs. The largest weight falls on a code, as its error costs most."""
    below, above = -groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
    largest = torch.maximum(below, above).clamp_(min=_SMALLEST_SCALE)
    steps = (15 * largest / (below + above).clamp_(min=_SMALLEST_SCALE)).round_()
    return _as_held(largest / steps), torch.where(above > below, 15 - steps, steps)
