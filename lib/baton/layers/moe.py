"""Mixture of experts (MoE), and its routers. With a grouped kernel, a CUDA graph can hold a step."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.layers.linear import GatedMLP
from baton.layers.module import Module, Shapes
from baton.layers.parallel import TensorParallelGroup
from baton.layers.weights import WeightLoader
from baton.quantization.base import WeightShard
from baton.utils.errors import BatonError


class TopKRouter(Module):
    """Takes each token's `top_k` experts by softmax. With `normalize`, their weights add up to 1."""

    def __init__(self, prefix: str, hidden_size: int, experts: int, top_k: int, normalize: bool) -> None:
        if top_k > experts:
            raise BatonError(f"config.json: num_experts_per_tok ({top_k}) is more than the {experts} experts")
        self.prefix, self.hidden_size = prefix, hidden_size
        self.experts, self.top_k, self.normalize = experts, top_k, normalize

    def matrices(self) -> list[WeightShard]:
        return [WeightShard(self.prefix, (self.experts, self.hidden_size))]

    def load(self, weights: WeightLoader) -> None:
        self._kernel = weights.linear(self.matrices(), bias=False)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the numbers of each token's experts, both [T, top_k]."""
        weights, chosen = self._kernel(x).float().softmax(dim=1).topk(self.top_k)
        return weights / weights.sum(dim=1, keepdim=True) if self.normalize else weights, chosen


class GroupedSigmoidRouter(TopKRouter):
    """Scores by sigmoid, in float32, and takes experts only from the `top_groups` best of `groups`.

    A learned bias, which balances the load, is added to the scores for choosing. It does not enter the weights.
    """

    def __init__(
        self,
        prefix: str,
        hidden_size: int,
        experts: int,
        top_k: int,
        normalize: bool,
        groups: int,
        top_groups: int,
        scale: float,
    ) -> None:
        super().__init__(prefix, hidden_size, experts, top_k, normalize)
        if experts % groups or experts < 2 * groups or top_groups > groups or top_k > top_groups * experts // groups:
            raise BatonError(
                f"config.json: n_group ({groups}) and topk_group ({top_groups}) do not fit {top_k} of {experts} experts"
            )
        self.groups, self.top_groups, self.scale = groups, top_groups, scale

    def tensors(self) -> Shapes:
        return {f"{self.prefix}.e_score_correction_bias": (self.experts,)}

    def load(self, weights: WeightLoader) -> None:
        weight = weights.weight(*self.matrices()).dequantize(torch.float32)
        self._weight = weight.to(weights.kernels.device, copy=True)
        self._bias = weights.tensor(f"{self.prefix}.e_score_correction_bias", torch.float32)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = functional.linear(x.float(), self._weight).sigmoid()
        by_group = (scores + self._bias).unflatten(1, (self.groups, -1))
        best = by_group.topk(2).values.sum(dim=2).topk(self.top_groups).indices  # A group counts its two best experts.
        dropped = x.new_ones(len(x), self.groups, dtype=torch.bool).scatter_(1, best, False)
        chosen = by_group.masked_fill(dropped[:, :, None], -torch.inf).flatten(1).topk(self.top_k).indices
        weights = scores.gather(1, chosen)
        if self.normalize:
            weights /= weights.sum(dim=1, keepdim=True) + 1e-20
        return weights * self.scale, chosen


class MoE(Module):
    """Expert parallelism: each rank holds a subset of the experts, unsharded, and an all-reduce sums their results."""

    def __init__(
        self,
        prefix: str,
        router: TopKRouter,
        expert_size: int,
        tp: TensorParallelGroup,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        shared_size: int = 0,
    ) -> None:
        """`names` are those of an expert's matrices. `shared_size` is the width of an MLP that every token takes."""
        self.prefix, self.router, self.expert_size, self._names, self._tp = prefix, router, expert_size, names, tp
        self._own = range(router.experts)[tp.shard(router.experts, "the number of experts")]
        shared = f"{prefix}.shared_experts", router.hidden_size, shared_size, tp
        self.shared_experts = GatedMLP(*shared, reduce=False) if shared_size else None

    def matrices(self) -> list[WeightShard]:
        """Those of other ranks' experts have empty shards, so that every rank checks the whole checkpoint."""
        shards = [slice(None if number in self._own else 0) for number in range(self.router.experts)]
        return [each._replace(rows=rows) for number, rows in enumerate(shards) for each in self._expert(number)]

    def activations_per_token(self) -> int:
        return 3 * self.router.top_k * (self.router.hidden_size + self.expert_size)

    def load(self, weights: WeightLoader) -> None:
        self._kernels, self.experts = weights.kernels, weights.experts([self._expert(number) for number in self._own])

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.unfused(self._forward, x.shape[1], x)

    def _forward(self, x: Tensor) -> Tensor:
        (weights, chosen), own, top_k = self.router(x), self._own, self.router.top_k
        elsewhere = (chosen < own.start) | (chosen >= own.stop)
        experts, order = (chosen - own.start).masked_fill_(elsewhere, len(own)).flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(len(own), device=x.device), right=True, out_int32=True)
        grouped = self.experts(x.index_select(0, order // top_k), ends)
        # Back in each token's own order, so that its sum does not depend on the batch.
        results: Tensor = torch.empty_like(grouped).index_copy_(0, order, grouped).unflatten(0, (len(x), top_k))
        result = results.masked_fill_(elsewhere[:, :, None], 0).mul_(weights[:, :, None].to(x.dtype)).sum(dim=1)
        return self._tp.all_reduce(result.add_(self.shared_experts(x)) if self.shared_experts else result)

    def _expert(self, number: int) -> list[WeightShard]:
        shape = self.expert_size, self.router.hidden_size
        shapes = zip(self._names, (shape, shape, shape[::-1]), strict=True)
        return [WeightShard(f"{self.prefix}.experts.{number}.{name}", each) for name, each in shapes]
