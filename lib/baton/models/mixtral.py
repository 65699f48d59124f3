"""Mixtral: Mistral, with a mixture of experts in place of each MLP."""

from typing import ClassVar

from baton.layers.linear import GatedMLP
from baton.layers.moe import ExpertLayout, MoE, TopKRouter
from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import Positive
from baton.models.config import Count, CountOrZero, ExpertCount
from baton.models.decoder import StoredTensors, renamed
from baton.models.llama import LlamaForCausalLM, MistralConfig

MIXTRAL_EXPERTS = ExpertLayout("w1", "w3", "w2")


class MixtralConfig(MistralConfig, frozen=True, kw_only=True):
    rms_norm_eps: Positive = 1e-5
    sliding_window: CountOrZero | None = None
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Count = 2
    default_theta: ClassVar[float] = 1e6

    def make_mlp(self, prefix: str, layer: int, tp: TensorParallelGroup) -> GatedMLP | MoE:
        prefix = f"{prefix}.block_sparse_moe"
        router = TopKRouter(f"{prefix}.gate", self.hidden_size, self.num_local_experts, self.num_experts_per_tok, True)
        return MoE(prefix, router, self.intermediate_size, tp, layout=MIXTRAL_EXPERTS)


class MixtralForCausalLM(LlamaForCausalLM):
    def rename_tensors(self, stored: StoredTensors) -> StoredTensors:
        """transformers 5 has its own name for the block, and may save it."""
        return renamed(stored, r"\.mlp\.", ".block_sparse_moe.")
