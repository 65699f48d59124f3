"""What the integer and 4-bit float formats share: a scale for each group of a row's inputs, and how ranks cut those."""

import math
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from baton.kernels.interface import Activation, Kernels, LinearKernel, SupportsQuantized
from baton.kernels.quantized import GROUP_MULTIPLE, Element, QuantizedMatrix
from baton.quantization.act_order import ActOrderWeight, sort_by_group
from baton.quantization.base import ALL, Tensors, Weight, WeightFormat, WeightShard
from baton.quantization.stored_tensors import read_tensor
from baton.store.weights.checkpoint import StoredTensor
from baton.utils.errors import BatonError


@dataclass(frozen=True)
class GroupedWeight(Weight):
    quantized: QuantizedMatrix

    @property
    def shape(self) -> torch.Size:
        return self.quantized.shape

    @property
    def matrix(self) -> QuantizedMatrix:
        return self.quantized

    def to(self, device: torch.device) -> Self:
        return type(self)(self.quantized.to(device))

    def dequantize(self, dtype: torch.dtype, rows: Tensor | slice = ALL) -> Tensor:
        return self.quantized.dequantize(dtype, rows)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self | None:
        quantized = [each.quantized for each in parts]
        kinds = {
            (it.element, it.group_size, it.scales.dtype, it.zeros is None, it.row_scales is None) for it in quantized
        }
        if len(kinds) > 1:
            return None
        names = [name for name, value in vars(quantized[0]).items() if isinstance(value, Tensor)]
        joined: dict[str, Any] = {name: torch.cat([getattr(each, name) for each in quantized]) for name in names}
        return cls(replace(quantized[0], **joined))

    def linear(
        self, kernels: Kernels, bias: Tensor | None = None, activation: Activation | None = None
    ) -> LinearKernel:
        fused = isinstance(kernels, SupportsQuantized) and kernels.quantized_linear(self.quantized, bias, activation)
        return fused or super().linear(kernels, bias, activation)


class GroupLayout(NamedTuple):
    """How a checkpoint stores one matrix, as far as its tensors' types and shapes show."""

    names: list[str]  # of its tensors, with the codes first
    element: Element
    group_size: int  # The last group may be shorter.
    scale_bytes: int
    zeros: bool = False  # whether zero points are held
    row_scales: bool = False
    group_index: str | None = None  # the tensor that gives each input's group
    act_order: bool = False  # whether that is expected to differ from input // group_size


class QuantizedShard(NamedTuple):
    """A shard's rows. `codes` has only the shard's inputs, and the others have the groups of all ranks."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    row_scales: Tensor | None = None
    int16_activations: bool = False


class GroupedFormat(WeightFormat):
    """A subclass says how its tensors are named and packed.

    A rank's inputs may end inside a group. It then holds shorter groups with repeated scales, so its values stay exact.
    """

    @abstractmethod
    def layout(self, tensors: Tensors, matrix: WeightShard) -> GroupLayout:
        """It raises BatonError if the tensors do not fit the matrix."""

    @abstractmethod
    def read(self, tensors: Tensors, matrix: WeightShard, layout: GroupLayout) -> QuantizedShard:
        """In the form of `QuantizedMatrix`. The shard's inputs start at a multiple of GROUP_MULTIPLE."""

    def find(self, tensors: Tensors, matrix: WeightShard, ranks: int) -> list[str]:
        if len(matrix.shape) != 2:
            raise BatonError(f"{matrix.name} is quantized, and Baton reads a convolution only unquantized")
        layout, inputs = self.layout(tensors, matrix), len(matrix.own_columns)
        if inputs < matrix.shape[1] and inputs % GROUP_MULTIPLE:
            raise BatonError(
                f"tensorParallel is {ranks}, which would give each rank {inputs} inputs of {matrix.name}. "
                f"In {layout.element} they must be a multiple of {GROUP_MULTIPLE}."
            )
        size = _shard_group_size(layout, matrix)
        if (size < inputs and size % GROUP_MULTIPLE) or (layout.element != "int8" and inputs % 2):
            raise BatonError(
                f"{matrix.name} has {matrix.shape[1]} inputs of {layout.element} in groups of {layout.group_size}. "
                f"Both must be multiples of {GROUP_MULTIPLE}."
            )
        return layout.names

    def memory_bytes(self, tensors: Tensors, matrix: WeightShard, dtype: torch.dtype) -> int:
        layout, (outputs, inputs) = self.layout(tensors, matrix), matrix.shard_shape
        size = _shard_group_size(layout, matrix)
        if layout.act_order and inputs < matrix.shape[1]:  # `sort_by_group` pads each group, by half of 16 on average.
            size, inputs = GROUP_MULTIPLE, inputs + GROUP_MULTIPLE // 2 * -(-matrix.shape[1] // layout.group_size)
        codes = inputs if layout.element == "int8" else inputs // 2
        row = codes + inputs // size * (layout.scale_bytes + layout.zeros) + 4 * layout.row_scales
        return outputs * row + 8 * inputs * bool(layout.act_order and outputs)

    def load(self, tensors: Tensors, matrix: WeightShard, dtype: torch.dtype) -> Weight:
        layout, columns = self.layout(tensors, matrix), matrix.own_columns
        codes, scales, zeros, row_scales, int16_activations = self.read(tensors, matrix, layout)
        size, order = _shard_group_size(layout, matrix), None
        groups = torch.arange(columns.start, columns.stop, device=(device := codes.device)) // layout.group_size
        stated = _read_groups(tensors[layout.group_index], scales.shape[1]) if layout.group_index else None
        if stated is not None and not stated[matrix.columns].equal(groups):
            with device:
                codes, order, groups, size = sort_by_group(codes, layout.element, zeros, stated[matrix.columns])
        own = groups[::size]
        own_zeros = None if zeros is None else zeros.index_select(1, own)
        quantized = QuantizedMatrix(
            layout.element,
            codes.contiguous(),
            scales.index_select(1, own),
            size,
            own_zeros,
            row_scales,
            int16_activations,
        )
        return (
            GroupedWeight(quantized) if order is None else ActOrderWeight(GroupedWeight(quantized), order, len(columns))
        )


def _shard_group_size(layout: GroupLayout, matrix: WeightShard) -> int:
    columns = matrix.own_columns
    if layout.group_size >= matrix.shape[1]:
        return len(columns)
    return math.gcd(layout.group_size, columns.start, len(columns))


def _read_groups(stored: StoredTensor, count: int) -> Tensor | None:
    """Each input's group. None for an index of -1s, which compressed-tensors saves where it kept the order."""
    groups = read_tensor(stored).long()
    if groups.eq(-1).all():
        return None
    if groups.min() < 0 or groups.max() >= count:
        raise BatonError(f"{stored.path}: {stored.name} must hold group numbers from 0 to {count - 1}")
    return groups


def require_tensor(
    tensors: Tensors, name: str, dtypes: Collection[str], *shapes: tuple[int, ...], qweight: StoredTensor
) -> StoredTensor:
    """A tensor of the matrix whose codes are `qweight`. With no `shapes`, it may have any."""
    if not (stored := tensors.get(name)):
        raise BatonError(f"{qweight.path}: {qweight.name} is quantized, and has no {name.rpartition('.')[2]}")
    if stored.dtype not in dtypes or (shapes and stored.shape not in shapes):
        wanted = " or ".join(str(list(each)) for each in dict.fromkeys(shapes))
        raise BatonError(
            f"{stored.path}: {stored.name} is {stored.dtype} of shape {list(stored.shape)}, but config.json calls "
            f"for {' or '.join(dtypes)}{f' of shape {wanted}' * bool(shapes)}"
        )
    return stored


def stored_group_size(scales: StoredTensor, groups: int, inputs: int, sizes: Collection[int]) -> int:
    """The one of config.json's group `sizes` that cuts the inputs into so many groups. One group is always allowed."""
    if groups == 1:
        return inputs
    if not (fitting := [size for size in sizes if -(-inputs // size) == groups]):
        raise BatonError(
            f"{scales.path}: {scales.name} has {groups} groups for {inputs} inputs, "
            f"but config.json has the group_size {' or '.join(map(str, sorted(sizes))) or None}"
        )
    return min(fitting)
