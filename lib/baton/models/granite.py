"""Granite, with and without experts: Llama with four multipliers, for embeddings, scores, residuals and logits.

Each block adds `residual_multiplier * block(norm(x))` to the residual stream x, in the fused add and norm.
"""

import math
from typing import Annotated, Literal

from msgspec import Meta
from torch import Tensor

from baton.kernels.recurrent import RecurrentShape
from baton.layers.attention import ForwardBatch
from baton.layers.linear import GatedMLP
from baton.layers.moe import FUSED_EXPERTS, MoE, TopKRouter
from baton.layers.norm import RMSNorm
from baton.layers.parallel import TensorParallelGroup
from baton.layers.recurrent import Mamba2Mixer, heads_per_group
from baton.layers.rotary import RotaryEmbedding
from baton.models.config import Count, CountOrZero, ExpertCount, Infinity
from baton.models.decoder import DecoderLayer, DecoderModel, StoredTensors, renamed
from baton.models.llama import LlamaAttention, LlamaConfig, SelfAttention
from baton.quantization.stacked_experts import unstack_experts
from baton.utils.errors import BatonError

Multiplier = Annotated[float, Meta(ge=1e-6, le=1e6)]
_EXPERT_NAMES = {"input_linear": "gate_up_proj", "output_linear": "down_proj"}


class GraniteConfig(LlamaConfig, frozen=True, kw_only=True):
    embedding_multiplier: Multiplier = 1.0
    attention_multiplier: Multiplier = 1.0  # the softmax scale
    residual_multiplier: Multiplier = 1.0
    logits_scaling: Multiplier = 1.0  # Logits are divided by it.

    def make_norm(self, name: str) -> RMSNorm:
        return RMSNorm(name, self.hidden_size, self.rms_norm_eps, update_scale=self.residual_multiplier)

    def make_attention(
        self, prefix: str, layer: int, rotary: RotaryEmbedding, tp: TensorParallelGroup
    ) -> SelfAttention:
        return LlamaAttention(f"{prefix}.self_attn", layer, self, rotary, tp, self.attention_multiplier)

    def make_mlp(self, prefix: str, layer: int, tp: TensorParallelGroup) -> GatedMLP | MoE:
        return GatedMLP(f"{prefix}.mlp", self.hidden_size, self.intermediate_size, tp, bias=self.mlp_bias)


class GraniteMoeConfig(GraniteConfig, frozen=True, kw_only=True):
    """`intermediate_size` is that of an expert."""

    num_local_experts: ExpertCount = 8
    num_experts_per_tok: CountOrZero = 2
    shared_intermediate_size: CountOrZero = 0

    def make_mlp(self, prefix: str, layer: int, tp: TensorParallelGroup) -> GatedMLP | MoE:
        experts, shared = self.num_local_experts, None
        if self.shared_intermediate_size:
            shared = GatedMLP(
                f"{prefix}.shared_mlp",
                self.hidden_size,
                self.shared_intermediate_size,
                tp,
                reduce=not experts,
                fused_name="input_linear",
                down_name="output_linear",
            )
        if shared and not experts:
            return shared
        prefix, top_k = f"{prefix}.block_sparse_moe", self.num_experts_per_tok
        if not top_k:
            raise BatonError("config.json: num_experts_per_tok must be at least 1")
        router = TopKRouter(f"{prefix}.router.layer", self.hidden_size, experts, top_k, normalize=True)
        return MoE(prefix, router, self.intermediate_size, tp, layout=FUSED_EXPERTS, shared=shared)


class GraniteMoeHybridConfig(GraniteMoeConfig, frozen=True, kw_only=True):
    """Granite 4. In its H models, most layers have Mamba-2 in place of attention."""

    shared_intermediate_size: CountOrZero = 1024
    layer_types: list[Literal["attention", "full_attention", "mamba", "linear_attention"]] | None = None  # type: ignore[assignment]
    position_embedding_type: Literal["rope", "nope"] | None = None
    mamba_n_heads: Count = 128
    mamba_n_groups: Count = 1
    mamba_d_state: Count = 256
    mamba_d_conv: Count = 4
    mamba_expand: Count = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: tuple[float, float | Infinity] = (0.0, math.inf)

    def is_mamba(self, layer: int) -> bool:
        return self.of_layer("layer_types", layer, "mamba") in ("mamba", "linear_attention")

    def make_attention(
        self, prefix: str, layer: int, rotary: RotaryEmbedding, tp: TensorParallelGroup
    ) -> SelfAttention:
        number = sum(self.is_mamba(each) == self.is_mamba(layer) for each in range(layer))  # among those of its kind
        if self.is_mamba(layer):
            return self._make_mamba(f"{prefix}.mamba", number, tp)
        used = rotary if self.position_embedding_type == "rope" else None
        return LlamaAttention(f"{prefix}.self_attn", number, self, used, tp, self.attention_multiplier)

    def _make_mamba(self, prefix: str, number: int, tp: TensorParallelGroup) -> Mamba2Mixer:
        heads = heads_per_group(self.mamba_n_heads, "mamba_n_heads", self.mamba_n_groups, "mamba_n_groups")
        width = self.mamba_expand * self.hidden_size
        head_size = heads_per_group(width, "mamba_expand * hidden_size", self.mamba_n_heads, "mamba_n_heads")
        least, most = self.time_step_limit
        return Mamba2Mixer(
            prefix,
            number,
            self.hidden_size,
            self.mamba_n_groups,
            RecurrentShape(heads, self.mamba_d_state, head_size, self.mamba_d_conv),
            self.rms_norm_eps,
            tp,
            bias=self.mamba_proj_bias,
            conv_bias=self.mamba_conv_bias,
            dt_limits=(least, math.inf if isinstance(most, Infinity) else most),
        )


class GraniteDecoderLayer(DecoderLayer):
    def __init__(self, layer: int, config: GraniteConfig, rotary: RotaryEmbedding, tp: TensorParallelGroup) -> None:
        prefix = f"model.layers.{layer}"
        self.input_layernorm = config.make_norm(f"{prefix}.input_layernorm")
        self.self_attn = config.make_attention(prefix, layer, rotary, tp)
        self.post_attention_layernorm = config.make_norm(f"{prefix}.post_attention_layernorm")
        self.mlp = config.make_mlp(prefix, layer, tp)


class GraniteForCausalLM(DecoderModel):
    def __init__(self, config: GraniteConfig, tp: TensorParallelGroup) -> None:
        config.require_silu()
        rotary, norm = config.make_rotary(), config.make_norm("model.norm")
        layers = [GraniteDecoderLayer(layer, config, rotary, tp) for layer in range(config.num_hidden_layers)]
        super().__init__(config, tp, layers, norm, logit_scale=1 / config.logits_scaling)
        self.input_scale = config.embedding_multiplier

    def __call__(self, embeddings: Tensor, batch: ForwardBatch) -> Tensor:
        """The scale is applied here, and not in `embed_tokens`, since the embeddings of an image take it too."""
        scaled = self.kernels.unfused(lambda x: x * self.input_scale, embeddings.shape[1], embeddings)
        return super().__call__(scaled, batch)

    def rename_tensors(self, stored: StoredTensors) -> StoredTensors:
        """The router's other name is that of transformers 5."""
        return unstack_experts(renamed(stored, r"\.router\.weight$", ".router.layer.weight"), _EXPERT_NAMES)
