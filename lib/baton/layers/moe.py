"""A feed-forward block of experts. Its shapes do not depend on which are chosen, so a CUDA graph can hold it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.interface import Experts, Linear
from baton.models.config import MoEConfig


@dataclass(frozen=True, slots=True)
class MoE:
    config: MoEConfig
    router: Linear
    experts: Experts
    own: range  # the experts that this rank has. The others add nothing to its result.

    def __call__(self, x: Tensor) -> Tensor:
        count, chosen_count = len(self.own), self.config.chosen
        weights, chosen = self.router(x).float().softmax(dim=1).topk(chosen_count)
        if self.config.normalised:
            weights /= weights.sum(dim=1, keepdim=True)
        elsewhere = (chosen < self.own.start) | (chosen >= self.own.stop)
        experts, order = (chosen - self.own.start).masked_fill_(elsewhere, count).flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(count, device=x.device), right=True, out_int32=True)
        grouped = self.experts(x.index_select(0, order // chosen_count), ends)
        # Back in each token's own order, so that its sum does not depend on the batch.
        results: Tensor = torch.empty_like(grouped).index_copy_(0, order, grouped).unflatten(0, (len(x), chosen_count))
        return results.masked_fill_(elsewhere[:, :, None], 0).mul_(weights[:, :, None].to(x.dtype)).sum(dim=1)
