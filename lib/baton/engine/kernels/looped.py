"""Experts as any back end can compute them: one after another, each with all of its rows."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor

from baton.engine.kernels.interface import Expert, Kernels


class LoopedExperts:
    waits = True

    def __init__(self, kernels: Kernels, experts: Iterable[Expert]) -> None:
        self._blocks = [(kernels.gated_linear(gate, up), kernels.linear(down)) for gate, up, down in experts]

    def __call__(self, x: Tensor, ends: Tensor) -> Tensor:
        results = torch.empty_like(x)
        for (gated, down), (start, end) in zip(self._blocks, pairwise([0, *ends.tolist()]), strict=True):
            if start < end:
                results[start:end] = down(gated(x[start:end]))
        return results
