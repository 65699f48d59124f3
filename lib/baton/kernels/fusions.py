"""Fusions that a back end may offer beyond `Kernels`. A layer gives the same result without them."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from baton.kernels.interface import Routing

RouterKernel = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From logits to `topk_weights` and `topk_ids`, as `Kernels.route`."""


@runtime_checkable
class SupportsFusedRouting(Protocol):
    def fused_router(
        self, experts: int, dtype: torch.dtype, routing: Routing, correction_bias: Tensor | None
    ) -> RouterKernel | None:
        """For logits of [T, experts] in `dtype`. None if this routing has no kernel here."""
