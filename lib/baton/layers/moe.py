"""Mixture of experts (MoE), and its router."""

from collections.abc import Callable, Container
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from baton.kernels.fusions import SupportsFusedRouting
from baton.kernels.interface import Activation, Routing, is_gated
from baton.layers.linear import Linear
from baton.layers.module import Module, Shapes
from baton.layers.parallel import TensorParallelGroup
from baton.layers.weights import ExpertShards, WeightLoader
from baton.quantization.base import WeightShard
from baton.utils.errors import BatonError

Layer = Callable[[Tensor], Tensor]


class TopKRouter(Module):
    """Chooses each token's experts, as `Routing` describes.

    `bias` is that of the linear layer. `correction_bias` is the full name of a tensor that balances the load.
    A softmax over only the chosen logits, as in gpt-oss and Granite, is the same as `normalize`.
    """

    def __init__(
        self,
        prefix: str,
        hidden_size: int,
        experts: int,
        top_k: int,
        normalize: bool,
        *,
        scoring: Literal["softmax", "sigmoid"] = "softmax",
        bias: bool = False,
        correction_bias: str | None = None,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
    ) -> None:
        if top_k > experts:
            raise BatonError(f"config.json: num_experts_per_tok ({top_k}) is more than the {experts} experts")
        too_small = groups > 1 and experts < 2 * groups
        if experts % groups or too_small or top_groups > groups or top_k > top_groups * experts // groups:
            raise BatonError(
                f"config.json: n_group ({groups}) and topk_group ({top_groups}) do not fit {top_k} of {experts} experts"
            )
        self.prefix, self.hidden_size, self.experts = prefix, hidden_size, experts
        self.routing = Routing(top_k, scoring, normalize, scale, groups, top_groups)
        # Models that score by sigmoid were trained with logits in float32, and some store the weight in it.
        self.dequantizes = self.keeps_float32 = scoring == "sigmoid"
        self._bias_name, self._correction_name = f"{prefix}.bias" if bias else None, correction_bias

    def matrices(self) -> list[WeightShard]:
        return [WeightShard(self.prefix, (self.experts, self.hidden_size))]

    def tensors(self) -> Shapes:
        return {name: (self.experts,) for name in (self._bias_name, self._correction_name) if name}

    def load(self, weights: WeightLoader) -> None:
        load_linear = weights.float32_linear if self.keeps_float32 else weights.linear
        kernels, self._logits = weights.kernels, load_linear(self.matrices(), bool(self._bias_name))
        self._correction = weights.tensor(self._correction_name, torch.float32) if self._correction_name else None
        dtype = torch.float32 if self.keeps_float32 else kernels.activation_dtype
        fused = isinstance(kernels, SupportsFusedRouting) and kernels.fused_router(
            self.experts, dtype, self.routing, self._correction
        )
        self._route = fused or partial(kernels.route, routing=self.routing, correction_bias=self._correction)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's `topk_weights` and `topk_ids`, both [T, top_k]."""
        return self._route(self._logits(x))


class ExpertLayout(NamedTuple):
    """The names of an expert's matrices. If `gate` and `up` have the same name, they are one fused matrix."""

    gate: str = "gate_proj"  # An activation that is not gated has none.
    up: str = "up_proj"
    down: str = "down_proj"
    interleaved: bool = False  # The fused rows alternate, and are not two halves. The gate's come first either way.

    def shards(self, prefix: str, inputs: int, size: int, gated: bool) -> ExpertShards:
        down = WeightShard(f"{prefix}.{self.down}", (inputs, size))
        if gated and self.gate == self.up:
            rows = (slice(0, None, 2), slice(1, None, 2)) if self.interleaved else (slice(size), slice(size, None))
            return ExpertShards([WeightShard(f"{prefix}.{self.up}", (2 * size, inputs), each) for each in rows], down)
        names = [self.gate, self.up] if gated else [self.up]
        return ExpertShards([WeightShard(f"{prefix}.{name}", (size, inputs)) for name in names], down)


_SEPARATE = ExpertLayout()
FUSED_EXPERTS = ExpertLayout("gate_up_proj", "gate_up_proj")


class MoE(Module):
    """Expert parallelism: each rank holds a subset of the experts, unsharded, and an all-reduce sums their results."""

    quantize_on_load = True

    def __init__(
        self,
        prefix: str,
        router: TopKRouter,
        expert_size: int,
        tp: TensorParallelGroup,
        *,
        layout: ExpertLayout = _SEPARATE,
        activation: Activation = "silu",
        bias: bool = False,
        shared: Layer | None = None,
        shared_gate: Layer | None = None,
        latent: tuple[Linear, Linear] | None = None,
    ) -> None:
        """Expert n is under `{prefix}.experts.{n}`.

        `shared` is a module that every token takes. It gives this rank's part of a sum, so it must not all-reduce.
        `shared_gate` has one output, by whose sigmoid the shared result is multiplied.
        `latent` projects into the width that the routed experts work in, and back out of it.
        """
        self.prefix, self.router, self.expert_size, self._tp = prefix, router, expert_size, tp
        self._layout, self._activation, self._bias = layout, activation, bias
        self._local_experts = range(router.experts)[tp.shard(router.experts, "the number of experts")]
        self.shared, self.shared_gate = shared, shared_gate
        self.to_latent, self.from_latent = latent[0] if latent else None, latent[1] if latent else None
        self._width = latent[0].matrices()[0].shape[0] if latent else router.hidden_size

    def adopt_layout(self, stored: Container[str]) -> None:
        """Quantizers and transformers 5 save a model's experts in other layouts. `stored` names the saved matrices."""
        layouts = self._layout, _SEPARATE, FUSED_EXPERTS
        self._layout = next((it for it in layouts if f"{self.prefix}.experts.0.{it.up}" in stored), self._layout)

    def matrices(self) -> list[WeightShard]:
        """Those of other ranks' experts have empty shards, so that every rank checks the whole checkpoint."""
        return [
            each if expert_id in self._local_experts else each._replace(rows=slice(0))
            for expert_id in range(self.router.experts)
            for each in self._expert(expert_id).matrices
        ]

    def tensors(self) -> Shapes:
        return {f"{each.name}.bias": each.shape[:1] for each in self.matrices()} if self._bias else {}

    def activations_per_token(self) -> int:
        return 3 * self.router.routing.top_k * (self._width + self.expert_size)

    def load(self, weights: WeightLoader) -> None:
        shards = [self._expert(expert_id) for expert_id in self._local_experts]
        self._kernels, self.experts = (
            weights.kernels,
            weights.experts(shards, self._local_experts, self._bias, self._activation),
        )

    def __call__(self, x: Tensor) -> Tensor:
        if not len(x):  # The last layer has no rows in a step that needs no logits.
            return x
        if self.to_latent and self.from_latent:
            # Every rank applies `from_latent`, with its bias, to the whole sum.
            routed = self.from_latent(self._all_reduce(self.experts(self.to_latent(x), *self.router(x))))
            return self._add_shared_experts(routed, x, self._all_reduce)
        return self._all_reduce(self._add_shared_experts(self.experts(x, *self.router(x)), x, lambda part: part))

    def _add_shared_experts(self, routed: Tensor, x: Tensor, reduce: Layer) -> Tensor:
        if not self.shared:
            return routed
        gate = self.shared_gate(x) if self.shared_gate else None
        return self._kernels.add_gated(routed, reduce(self.shared(x)), gate)

    def _all_reduce(self, x: Tensor) -> Tensor:
        return self._kernels.unfused(self._tp.all_reduce, x.shape[1], x) if self._tp.size > 1 else x

    def _expert(self, expert_id: int) -> ExpertShards:
        prefix = f"{self.prefix}.experts.{expert_id}"
        return self._layout.shards(prefix, self._width, self.expert_size, is_gated(self._activation))
