"""What a weight format implements. It runs on every back end once it can dequantize, and may then add fused kernels."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import Activation, Kernels, LinearKernel, is_gated
from baton.kernels.quantized import Matrix
from baton.kernels.torch_backend import activate, add_terms
from baton.store.weights.checkpoint import StoredTensor

ALL = slice(None)
_DEQUANTIZED_AT_ONCE = 32 << 20  # values. Each takes 10 bytes meanwhile, which the memory budget does not count.

Tensors = Mapping[str, StoredTensor]  # by the names that the model uses


class WeightShard(NamedTuple):
    """The weight of one linear layer in a checkpoint, and this rank's shard of it."""

    name: str  # without `.weight`
    shape: tuple[int, ...]  # outputs, then inputs
    rows: slice = ALL  # A matrix that is fused in the checkpoint is several shards of one name. It may have a step.
    columns: slice = ALL  # A shard of the columns is row-parallel, so its results are all-reduced.

    @property
    def shard_shape(self) -> tuple[int, int]:
        outputs, inputs = self.shape[0], torch.Size(self.shape[1:]).numel()
        return len(range(outputs)[self.rows]), len(range(inputs)[self.columns])


class WeightFormat(ABC):
    """The class reads a format from a checkpoint. An instance is one rank's shard of a matrix."""

    @staticmethod
    @abstractmethod
    def matches_config(quantization_config: dict[str, Any]) -> bool:
        """Whether config.json calls for this format. It raises ValueError for a variant that the class cannot read."""

    @staticmethod
    @abstractmethod
    def stores(tensors: Tensors, name: str) -> bool:
        """Whether this matrix is in the format. A quantized checkpoint often leaves some layers as they were."""

    @staticmethod
    @abstractmethod
    def find(tensors: Tensors, matrix: WeightShard, ranks: int) -> list[str]:
        """The names of the matrix's tensors. It raises BatonError if they do not fit it, or cannot be sharded so."""

    @staticmethod
    @abstractmethod
    def bytes_per_value(dtype: torch.dtype) -> float:
        """In memory, with scales. `dtype` is that of unquantized weights."""

    @classmethod
    @abstractmethod
    def load(cls, tensors: Tensors, matrices: Sequence[WeightShard], dtype: torch.dtype) -> Self:
        """Read this rank's shards to the host, concatenated by rows."""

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

    def linear(
        self, kernels: Kernels, bias: Tensor | None = None, activation: Activation | None = None
    ) -> LinearKernel:
        """As `Kernels.linear`. A format overrides this where a back end has a fused kernel for it."""
        return DequantizingLinear(self, kernels, bias, activation)


class DequantizingLinear:
    """Keeps a weight quantized, and dequantizes a few rows at a time for each call."""

    def __init__(
        self, weight: WeightFormat, kernels: Kernels, bias: Tensor | None, activation: Activation | None
    ) -> None:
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
