"""What a weight format implements. It runs on every back end once it can dequantize, and may then add fused kernels."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import Activation, Kernels, LinearKernel, is_gated
from baton.kernels.quantized import Matrix
from baton.kernels.torch_backend import activate, add_terms
from baton.store.weights.checkpoint import StoredTensor

ALL = slice(None)
_DEQUANTIZED_AT_ONCE = 16 << 20  # values. Each takes up to 12 bytes meanwhile, which the memory budget does not count.

Tensors = Mapping[str, StoredTensor]  # by the names that the model uses


class WeightShard(NamedTuple):
    """The weight of one linear layer in a checkpoint, and this rank's shard of it."""

    name: str  # without `.weight`
    shape: tuple[int, ...]  # outputs, then inputs
    rows: slice = ALL  # A matrix that is fused in the checkpoint is several shards of one name. It may have a step.
    columns: slice = ALL  # A shard of the columns is row-parallel, so its results are all-reduced.

    @property
    def own_columns(self) -> range:
        return range(torch.Size(self.shape[1:]).numel())[self.columns]

    @property
    def shard_shape(self) -> tuple[int, int]:
        return len(range(self.shape[0])[self.rows]), len(self.own_columns)


class Weight(ABC):
    """One rank's shard of a matrix, as a format has loaded it."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size: ...

    @property
    def matrix(self) -> Matrix | None:
        """It as kernels take it. None if only `linear` can apply it."""
        return None

    @abstractmethod
    def to(self, device: torch.device) -> Self:
        """A copy, which keeps no file mapped."""

    @abstractmethod
    def dequantize(self, dtype: torch.dtype, rows: Tensor | slice = ALL) -> Tensor: ...

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self | None:
        """One weight with the rows of all. None if they differ too much for that."""
        return None

    def linear(
        self, kernels: Kernels, bias: Tensor | None = None, activation: Activation | None = None
    ) -> LinearKernel:
        """As `Kernels.linear`. A subclass overrides this where a back end has a fused kernel for it."""
        return DequantizingLinear(self, kernels, bias, activation)


class WeightFormat(ABC):
    """One way to store a matrix. An instance has the settings of one checkpoint. Only `load` reads any values."""

    @property
    @abstractmethod
    def name(self) -> str:
        """As `baton check` prints it. Empty for unquantized weights."""

    @abstractmethod
    def stores(self, tensors: Tensors, name: str) -> bool:
        """Whether this matrix is in the format. A checkpoint may mix formats, and leave some layers as they were."""

    @abstractmethod
    def find(self, tensors: Tensors, matrix: WeightShard, ranks: int) -> list[str]:
        """The names of its tensors, with the values first. BatonError if they do not fit, or cannot be sharded so."""

    @abstractmethod
    def memory_bytes(self, tensors: Tensors, matrix: WeightShard, dtype: torch.dtype) -> int:
        """What the shard takes once loaded, with its scales. `dtype` is that of unquantized weights."""

    @abstractmethod
    def load(self, tensors: Tensors, matrix: WeightShard, dtype: torch.dtype) -> Weight:
        """Read this rank's shard, to the device that `read_tensor` gives. Several threads may call it at once."""


class DequantizingLinear:
    """Keeps a weight quantized, and dequantizes a few rows at a time for each call."""

    def __init__(self, weight: Weight, kernels: Kernels, bias: Tensor | None, activation: Activation | None) -> None:
        self._weight, self._kernels, self._dtype = weight.to(kernels.device), kernels, kernels.activation_dtype
        self._bias = None if bias is None else bias.to(kernels.device, self._dtype, copy=True)
        self._activate = partial(activate, activation) if activation else None
        self._outputs = weight.shape[0] // (2 if is_gated(activation) else 1)

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        return self._kernels.unfused(self._apply, self._outputs, x, *([] if addend is None else [addend]))

    def rows(self, indices: Tensor) -> Tensor:
        return self._weight.dequantize(self._dtype, indices)

    def _apply(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        outputs, inputs = self._weight.shape
        step = max(1, _DEQUANTIZED_AT_ONCE // inputs)
        parts = (self._weight.dequantize(self._dtype, slice(first, first + step)) for first in range(0, outputs, step))
        result = torch.cat([functional.linear(x, part) for part in parts], dim=-1)
        result = add_terms(result, self._bias, addend)
        return self._activate(result) if self._activate else result
