"""Mistral 4: DeepSeek V3 with a softmax router and Llama 4's attention scaling (llama_4_scaling_beta)."""

from typing import Any, ClassVar, Literal

from msgspec import structs

from baton.layers.rotary import Positive, RopeParameters
from baton.models.config import Count, CountOrZero, ExpertCount, LayerCount
from baton.models.deepseek_v3 import DeepseekV3Config


class Mistral4Config(DeepseekV3Config, frozen=True, kw_only=True):
    vocab_size: Count = 131072
    hidden_size: Count = 4096
    intermediate_size: Count = 12288
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Count = 32
    max_position_embeddings: Count = 1048576
    eos_token_id: int | list[int] | None = 2
    q_lora_rank: Count | None = 1024
    kv_lora_rank: Count = 256
    qk_nope_head_dim: Count = 64
    first_k_dense_replace: CountOrZero = 0
    n_routed_experts: ExpertCount = 128
    num_experts_per_tok: Count = 4
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.0
    # Mistral's params.json has `apply_scale: false`, which config.json leaves out.
    yarn_scales_softmax: ClassVar[bool] = False
    default_rope: ClassVar[dict[str, Any]] = {
        "rope_type": "yarn",
        "factor": 128.0,
        "original_max_position_embeddings": 8192,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }

    def scoring(self) -> Literal["softmax", "sigmoid"]:
        return "softmax"

    def latent_rope(self) -> RopeParameters:
        """Its partial_rotary_factor only says what part of a whole head `qk_rope_head_dim` is."""
        return structs.replace(self.rope(default_partial=1), partial_rotary_factor=1.0)
