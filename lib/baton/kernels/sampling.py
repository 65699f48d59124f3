"""Top-k and top-p filtering, for which a back end may have kernels of its own."""

import math
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from baton.kernels.device import upload


@runtime_checkable
class TopKTopPFilters(Protocol):
    """Each takes float32 [rows, vocabulary] and a setting for each row, and returns it with dropped tokens at -inf."""

    def top_k(self, scores: Tensor, top_ks: list[int], /) -> Tensor:
        """0 < k < vocabulary."""

    def top_p(self, scores: Tensor, top_ps: list[float], /) -> Tensor:
        """0 < p < 1."""


class SortingFilters:
    """For a back end that has none of its own."""

    def top_k(self, scores: Tensor, top_ks: list[int]) -> Tensor:
        ranks = upload(torch.tensor(top_ks)[:, None] - 1, scores.device)
        return scores.masked_fill(scores < scores.topk(max(top_ks)).values.gather(1, ranks), -math.inf)

    def top_p(self, scores: Tensor, top_ps: list[float]) -> Tensor:
        best = scores.sort(dim=1, descending=True).values
        reached = best.exp().cumsum(dim=1)
        mass = upload(torch.tensor(top_ps, dtype=torch.float32), scores.device)[:, None]
        ranks = (reached[:, :-1] < mass * reached[:, -1:]).sum(dim=1, keepdim=True)
        return scores.masked_fill(scores < best.gather(1, ranks), -math.inf)
