"""DeepSeek V3, R1 and Kimi K2: multi-head latent attention (MLA), and many small experts beside shared ones.

The head for multi-token prediction is saved as one more layer, after the last.
"""

from typing import ClassVar, Literal

from msgspec import structs
from torch import Tensor

from baton.layers.attention import ForwardBatch
from baton.layers.linear import GatedMLP, Linear, RowParallelLinear
from baton.layers.mla import MLAAttention, MLASizes
from baton.layers.module import Module
from baton.layers.moe import MoE, TopKRouter
from baton.layers.norm import RMSNorm
from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import Positive, RopeParameters, RotaryEmbedding
from baton.models.config import Count, CountOrZero, ExpertCount, LayerCount
from baton.models.llama import LlamaConfig, LlamaDecoderLayer, LlamaForCausalLM, SelfAttention
from baton.models.mtp import MTPHead, expects_mtp_head
from baton.store.weights.checkpoint import Checkpoint
from baton.utils.errors import BatonError

_LATENT_NORM_EPS = 1e-6  # The norms inside attention do not follow rms_norm_eps.


class DeepseekMoEConfig(LlamaConfig, frozen=True, kw_only=True):
    """DeepSeek V3's MLPs, which GLM has too: a few dense layers, and then experts that are scored by sigmoid."""

    first_k_dense_replace: CountOrZero = 3  # layers that have an MLP, and no experts
    moe_intermediate_size: Count = 2048
    n_routed_experts: ExpertCount = 256
    n_shared_experts: ExpertCount | None = 1
    num_experts_per_tok: Count = 8
    n_group: Count = 8
    topk_group: Count = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Positive = 2.5
    num_nextn_predict_layers: CountOrZero | None = None  # heads for multi-token prediction
    # Other models borrow these model_types with other values of these, which would give wrong answers here.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1
    index_topk: None = None

    def is_dense(self, layer: int) -> bool:
        return layer < self.first_k_dense_replace

    def scoring(self) -> Literal["softmax", "sigmoid"]:
        return "sigmoid"

    def make_mlp(self, prefix: str, layer: int, tp: TensorParallelGroup) -> GatedMLP | MoE:
        prefix, hidden = f"{prefix}.mlp", self.hidden_size
        if self.is_dense(layer):
            return GatedMLP(prefix, hidden, self.intermediate_size, tp)
        router = TopKRouter(
            f"{prefix}.gate",
            hidden,
            experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            normalize=bool(self.norm_topk_prob),
            scoring=self.scoring(),
            correction_bias=f"{prefix}.gate.e_score_correction_bias" if self.scoring() == "sigmoid" else None,
            groups=self.n_group,
            top_groups=self.topk_group,
            scale=self.routed_scaling_factor,
        )
        size = self.moe_intermediate_size * (self.n_shared_experts or 0)
        shared = GatedMLP(f"{prefix}.shared_experts", hidden, size, tp, reduce=False) if size else None
        return MoE(prefix, router, self.moe_intermediate_size, tp, shared=shared)


class DeepseekV3Config(DeepseekMoEConfig, frozen=True, kw_only=True):
    vocab_size: Count = 129280
    hidden_size: Count = 7168
    intermediate_size: Count = 18432
    num_hidden_layers: LayerCount = 61
    num_attention_heads: Count = 128
    max_position_embeddings: Count = 4096
    eos_token_id: int | list[int] | None = 1
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool | None = True
    yarn_scales_softmax: ClassVar[bool] = True  # by the square of YaRN's mscale

    def latent_rope(self) -> RopeParameters:
        """For the `qk_rope_head_dim` values of a head that are rotated."""
        return structs.replace(self.rope(), llama_4_scaling_beta=0.0)

    def make_rotary(self) -> RotaryEmbedding:
        if self.qk_rope_head_dim % 2 or self.kv_lora_rank % 2:
            raise BatonError("config.json: qk_rope_head_dim and kv_lora_rank must be even")
        return RotaryEmbedding(self.latent_rope(), self.qk_rope_head_dim, interleaved=bool(self.rope_interleave))

    def make_attention(
        self, prefix: str, layer: int, rotary: RotaryEmbedding, tp: TensorParallelGroup
    ) -> SelfAttention:
        return DeepseekV3Attention(f"{prefix}.self_attn", layer, self, rotary, tp)


class DeepseekV3Attention(Module):
    def __init__(
        self, prefix: str, layer: int, config: DeepseekV3Config, rotary: RotaryEmbedding, tp: TensorParallelGroup
    ) -> None:
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        q_rank, kv_rank = config.q_lora_rank, config.kv_lora_rank
        sizes = MLASizes(heads, kv_rank, config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim)
        self.prefix, self.rotary, head_size = prefix, rotary, sizes.nope + sizes.rope
        # Queries may pass through a low rank too. That saves weights, and has no effect on the cache.
        self.q_a_proj = Linear(f"{prefix}.q_a_proj", hidden, q_rank, bias) if q_rank else None
        self.q_a_layernorm = RMSNorm(f"{prefix}.q_a_layernorm", q_rank, _LATENT_NORM_EPS) if q_rank else None
        name, shard = "q_b_proj" if q_rank else "q_proj", tp.shard(heads, "num_attention_heads", head_size)
        self.q_proj = Linear(f"{prefix}.{name}", q_rank or hidden, heads * head_size, shard=shard)
        self.kv_a_proj = Linear(f"{prefix}.kv_a_proj_with_mqa", hidden, sizes.latent + sizes.rope, bias)
        rope, scale = rotary.rope, head_size**-0.5
        if rope.rope_type != "default" and config.yarn_scales_softmax:
            scale *= rope.yarn_mscale(rope.mscale_all_dim) ** 2
        latent_norm = RMSNorm(f"{prefix}.kv_a_layernorm", sizes.latent, _LATENT_NORM_EPS)
        self.mla = MLAAttention(f"{prefix}.kv_b_proj", layer, sizes, scale, latent_norm, tp)
        self.o_proj = RowParallelLinear(f"{prefix}.o_proj", heads * sizes.value, hidden, tp, bias)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        q = self.q_proj(self.q_a_layernorm(self.q_a_proj(x)) if self.q_a_proj and self.q_a_layernorm else x)
        return self.o_proj(self.mla(q, self.kv_a_proj(x), batch, self.rotary))


class DeepseekV3ForCausalLM(LlamaForCausalLM):
    def __init__(self, config: DeepseekMoEConfig, tp: TensorParallelGroup) -> None:
        super().__init__(config, tp)
        self._config = config

    def mtp_head(self, checkpoint: Checkpoint) -> MTPHead | None:
        config, layer = self._config, len(self.layers)
        prefix, size, eps = f"model.layers.{layer}", config.hidden_size, config.rms_norm_eps
        if not expects_mtp_head(self, checkpoint, config.num_nextn_predict_layers, prefix):
            return None
        return MTPHead(
            self,
            prefix,
            enorm=RMSNorm(f"{prefix}.enorm", size, eps),
            hnorm=RMSNorm(f"{prefix}.hnorm", size, eps),
            eh_proj=Linear(f"{prefix}.eh_proj", 2 * size, size),
            layer=LlamaDecoderLayer(layer, config, config.make_rotary(), self.tp, mtp=True),
            norm=RMSNorm(f"{prefix}.shared_head.norm", size, eps),
        )
