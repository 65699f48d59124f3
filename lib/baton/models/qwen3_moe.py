"""Qwen3, with a mixture of experts in place of some or all MLPs."""

from baton.layers.linear import GatedMLP
from baton.layers.moe import MoE, TopKRouter
from baton.layers.parallel import TensorParallelGroup
from baton.models.config import Count, ExpertCount, LayerCount
from baton.models.llama import Qwen3Config


class Qwen3MoeConfig(Qwen3Config, frozen=True, kw_only=True):
    hidden_size: Count = 2048
    intermediate_size: Count = 6144
    num_hidden_layers: LayerCount = 24
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = None
    num_experts: ExpertCount = 128
    num_local_experts: ExpertCount | None = None  # the name that transformers 5 gives it
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def window(self, layer: int) -> int:
        return self.layer_window(layer, slides_by_default=True) if self.use_sliding_window else 0

    def make_mlp(self, prefix: str, layer: int, tp: TensorParallelGroup) -> GatedMLP | MoE:
        experts = self.num_experts if self.num_local_experts is None else self.num_local_experts
        if not experts or layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return super().make_mlp(prefix, layer, tp)
        router = TopKRouter(
            f"{prefix}.mlp.gate", self.hidden_size, experts, self.num_experts_per_tok, self.norm_topk_prob
        )
        return MoE(f"{prefix}.mlp", router, self.moe_intermediate_size, tp)
