"""MiniMax M2: OLMo 2's attention with a partial rotary, and in every layer experts that are scored by sigmoid."""

from typing import ClassVar, Literal

from baton.layers.moe import MoE, TopKRouter
from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import RotaryEmbedding
from baton.models.config import Count, ExpertCount, LayerCount, UnsupportedFeatureError
from baton.models.llama import LlamaConfig, SelfAttention
from baton.models.mixtral import MIXTRAL_EXPERTS, MixtralForCausalLM
from baton.models.olmo2 import Olmo2Attention
from baton.store.weights.checkpoint import Checkpoint


class MiniMaxM2Config(LlamaConfig, frozen=True, kw_only=True):
    vocab_size: Count = 200064
    hidden_size: Count = 3072
    intermediate_size: Count = 1536  # of an expert
    num_hidden_layers: LayerCount = 62
    num_attention_heads: Count = 48
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 196608
    eos_token_id: int | list[int] | None = 200020
    rotary_dim: Count | None = None  # The releases have it in place of partial_rotary_factor.
    num_local_experts: ExpertCount = 256
    num_experts_per_tok: Count = 8
    use_mtp: bool | None = False
    # The releases state these. Other values would give wrong answers here.
    attn_type_list: list[Literal[1]] | None = None
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    default_theta: ClassVar[float] = 5e6

    def attention_biases(self) -> tuple[bool, bool]:
        return False, False

    def make_rotary(self) -> RotaryEmbedding:
        partial = (self.rotary_dim or self.head_size) / self.head_size
        return RotaryEmbedding(self.rope(self.default_theta, partial), self.head_size)

    def make_attention(
        self, prefix: str, layer: int, rotary: RotaryEmbedding, tp: TensorParallelGroup
    ) -> SelfAttention:
        return Olmo2Attention(f"{prefix}.self_attn", layer, self, rotary, tp)

    def make_mlp(self, prefix: str, layer: int, tp: TensorParallelGroup) -> MoE:
        prefix = f"{prefix}.block_sparse_moe"
        router = TopKRouter(
            f"{prefix}.gate",
            self.hidden_size,
            experts=self.num_local_experts,
            top_k=self.num_experts_per_tok,
            normalize=True,
            scoring="sigmoid",
            correction_bias=f"{prefix}.e_score_correction_bias",
        )
        return MoE(prefix, router, self.intermediate_size, tp, layout=MIXTRAL_EXPERTS)


class MiniMaxM2ForCausalLM(MixtralForCausalLM):
    def __init__(self, config: MiniMaxM2Config, tp: TensorParallelGroup) -> None:
        super().__init__(config, tp)
        self._config = config

    def mtp_head(self, checkpoint: Checkpoint) -> None:
        if self._config.use_mtp:
            raise UnsupportedFeatureError("config.json has use_mtp, but MiniMax has not released those weights")
