"""Routing and experts in plain torch."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from baton.kernels.interface import Kernels, LinearKernel, Routing


def route(logits: Tensor, routing: Routing, correction_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    scores = logits.float().softmax(dim=1) if routing.scoring == "softmax" else logits.float().sigmoid()
    ranked = scores if correction_bias is None else scores + correction_bias
    if routing.top_groups < routing.groups:
        by_group = ranked.unflatten(1, (routing.groups, -1))
        best = by_group.topk(2).values.sum(dim=2).topk(routing.top_groups).indices
        dropped = scores.new_ones(len(scores), routing.groups, dtype=torch.bool).scatter_(1, best, False)
        ranked = by_group.masked_fill(dropped[:, :, None], -torch.inf).flatten(1)
    chosen = ranked.topk(routing.top_k).indices
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights /= weights.sum(dim=1, keepdim=True) + 1e-20
    return weights if routing.scale == 1 else weights * routing.scale, chosen


def apply_in_runs(
    experts: Callable[[Tensor, Tensor], Tensor], own: range, x: Tensor, weights: Tensor, chosen: Tensor
) -> Tensor:
    """An `ExpertsKernel`'s work, by sorting the rows so that each expert gets one run of them.

    `experts` takes the sorted rows and the end of each run, in int32. Rows after the last may come back as any bytes.
    """
    top_k, elsewhere = chosen.shape[1], (chosen < own.start) | (chosen >= own.stop)
    numbers, order = (chosen.long() - own.start).masked_fill_(elsewhere, len(own)).flatten().sort(stable=True)
    ends = torch.searchsorted(numbers, torch.arange(len(own), device=x.device), right=True, out_int32=True)
    grouped = experts(x.index_select(0, order // top_k), ends)
    # Back in each token's own order, so that its sum does not depend on the batch.
    results: Tensor = torch.empty_like(grouped).index_copy_(0, order, grouped).unflatten(0, (len(x), top_k))
    return results.masked_fill_(elsewhere[:, :, None], 0).mul_(weights[:, :, None].to(x.dtype)).sum(dim=1)


class LoopedExperts:
    """Computes one expert after another, with any back end's linear kernels."""

    synchronizes = True

    def __init__(self, kernels: Kernels, experts: Sequence[tuple[LinearKernel, LinearKernel]], own: range) -> None:
        self._kernels, self._experts, self._own = kernels, experts, own

    def __call__(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        return self._kernels.unfused(self._apply, x.shape[1], x, weights, chosen)

    def _apply(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        return apply_in_runs(self._runs, self._own, x, weights, chosen)

    def _runs(self, x: Tensor, ends: Tensor) -> Tensor:
        results = torch.empty_like(x)
        for (up, down), (start, end) in zip(self._experts, pairwise([0, *ends.tolist()]), strict=True):
            if start < end:
                results[start:end] = down(up(x[start:end]))
        return results
