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
    topk_ids = ranked.topk(routing.top_k).indices
    topk_weights = scores.gather(1, topk_ids)
    if routing.normalize:
        topk_weights /= topk_weights.sum(dim=1, keepdim=True) + 1e-20
    return topk_weights if routing.scale == 1 else topk_weights * routing.scale, topk_ids


def grouped_moe(
    experts: Callable[[Tensor, Tensor], Tensor], local_experts: range, x: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> Tensor:
    """An `ExpertsKernel`'s work, by sorting the rows so that each expert gets one group of them.

    `experts` takes the sorted rows and the end of each group, in int32. Rows after the last may come back as any bytes.
    """
    top_k, elsewhere = topk_ids.shape[1], (topk_ids < local_experts.start) | (topk_ids >= local_experts.stop)
    expert_ids, order = (
        (topk_ids.long() - local_experts.start).masked_fill_(elsewhere, len(local_experts)).flatten().sort(stable=True)
    )
    expert_offsets = torch.searchsorted(
        expert_ids, torch.arange(len(local_experts), device=x.device), right=True, out_int32=True
    )
    grouped = experts(x.index_select(0, order // top_k), expert_offsets)
    # Back in each token's own order, so that its sum does not depend on the batch.
    results: Tensor = torch.empty_like(grouped).index_copy_(0, order, grouped).unflatten(0, (len(x), top_k))
    return results.masked_fill_(elsewhere[:, :, None], 0).mul_(topk_weights[:, :, None].to(x.dtype)).sum(dim=1)


class LoopedExperts:
    """Computes one expert after another, with any back end's linear kernels."""

    synchronizes = True

    def __init__(
        self, kernels: Kernels, experts: Sequence[tuple[LinearKernel, LinearKernel]], local_experts: range
    ) -> None:
        self._kernels, self._experts, self._local_experts = kernels, experts, local_experts

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        return self._kernels.unfused(self._apply, x.shape[1], x, topk_weights, topk_ids)

    def _apply(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        return grouped_moe(self._apply_groups, self._local_experts, x, topk_weights, topk_ids)

    def _apply_groups(self, x: Tensor, expert_offsets: Tensor) -> Tensor:
        results = torch.empty_like(x)
        for (up, down), (start, end) in zip(self._experts, pairwise([0, *expert_offsets.tolist()]), strict=True):
            if start < end:
                results[start:end] = down(up(x[start:end]))
        return results
