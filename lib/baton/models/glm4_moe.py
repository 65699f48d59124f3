"""GLM-4.5 to 4.7: DeepSeek V3's experts, with grouped-query attention that rotates half of each head.

GLM-4.7-Flash has DeepSeek V3's attention too. All have its head for multi-token prediction.
"""

from typing import Literal

from baton.layers.rotary import Positive, RotaryEmbedding
from baton.models.config import Count, CountOrZero, ExpertCount, LayerCount
from baton.models.deepseek_v3 import DeepseekMoEConfig, DeepseekV3Config


class Glm4MoeConfig(DeepseekMoEConfig, frozen=True, kw_only=True):
    vocab_size: Count = 151552
    intermediate_size: Count = 10944
    num_hidden_layers: LayerCount = 46
    num_attention_heads: Count = 96
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    eos_token_id: int | list[int] | None = None
    use_qk_norm: bool = False
    first_k_dense_replace: CountOrZero = 1
    moe_intermediate_size: Count = 1408
    n_routed_experts: ExpertCount = 128
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.0

    def attention_biases(self) -> tuple[bool, bool]:
        return self.attention_bias, False

    def has_head_norms(self) -> bool:
        return self.use_qk_norm

    def make_rotary(self) -> RotaryEmbedding:
        return RotaryEmbedding(self.rope(default_partial=0.5), self.head_size)


class Glm4vMoeTextConfig(Glm4MoeConfig, frozen=True, kw_only=True):
    """The text model of GLM-4.5V."""

    vocab_size: Count = 151424
    max_position_embeddings: Count = 65536
    attention_bias: bool = True


class Glm4MoeLiteConfig(DeepseekV3Config, frozen=True, kw_only=True):
    vocab_size: Count = 154880
    hidden_size: Count = 2048
    intermediate_size: Count = 10240
    num_hidden_layers: LayerCount = 47
    num_attention_heads: Count = 20
    max_position_embeddings: Count = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    first_k_dense_replace: CountOrZero = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: Count = 1536
    n_routed_experts: ExpertCount = 64
    num_experts_per_tok: Count = 4
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.8

    def is_dense(self, layer: int) -> bool:
        if layer == self.num_hidden_layers:  # the MTP head's, which mlp_layer_types leaves out
            return False
        return self.of_layer("mlp_layer_types", layer, "dense" if super().is_dense(layer) else "sparse") == "dense"
