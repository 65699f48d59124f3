"""Fusions that a back end may offer beyond `Kernels`. A layer gives the same result without them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from baton.kernels.interface import Activation, ExpertsKernel, LinearKernel, Routing
from baton.kernels.quantized import Matrix

RouterKernel = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From logits to `topk_weights` and `topk_ids`, as `Kernels.route`."""


class ActivationFusingLinear(ABC):
    """A linear kernel that can fuse the previous layer's activation. isinstance is faster on an ABC than a Protocol."""

    @abstractmethod
    def chain(self, first: LinearKernel, x: Tensor) -> Tensor:
        """self(first(x))"""


@runtime_checkable
class SupportsFusedRouting(Protocol):
    def fused_router(
        self, experts: int, dtype: torch.dtype, routing: Routing, correction_bias: Tensor | None
    ) -> RouterKernel | None:
        """For logits of [T, experts] in `dtype`. None if this routing has no kernel here."""


class MatrixPart(NamedTuple):
    """Consecutive rows of a weight, in one format."""

    matrix: Matrix
    order: Tensor | None = None  # With act-order, the input that each column takes.


class MixedExpert(NamedTuple):
    """As `Expert`, with each weight as its parts."""

    up: Sequence[MatrixPart]
    down: Sequence[MatrixPart]
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


@runtime_checkable
class SupportsMixedExperts(Protocol):
    def mixed_experts(
        self, experts: Iterable[MixedExpert], local_experts: range, activation: Activation
    ) -> ExpertsKernel | None:
        """Like `fused_experts`, but every part may have another format."""
