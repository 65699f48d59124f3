"""Gemma 3's text model.

Five local layers, which attend within a sliding window, come before each global one. The two kinds have different RoPE
base frequencies, and only the global layers are scaled for long contexts. Queries and keys are normed, and each
attention block and MLP has an RMS norm both before and after it.
"""

from typing import Literal

from msgspec import structs
from torch import Tensor

from baton.layers.attention import Attention, ForwardBatch
from baton.layers.linear import GatedMLP, QKVParallelLinear, RowParallelLinear
from baton.layers.module import Module
from baton.layers.norm import RMSNorm
from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import Positive, RopeParameters, RotaryEmbedding
from baton.models.config import Count, LayerCount, ModelConfig, UnsupportedFeatureError
from baton.models.decoder import DecoderLayer, DecoderModel
from baton.utils.errors import BatonError


class Gemma3Config(ModelConfig, frozen=True, kw_only=True):
    vocab_size: Count = 262208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    eos_token_id: int | list[int] | None = 1
    hidden_activation: str = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive = 256
    sliding_window: Count = 4096
    sliding_window_pattern: Count = 6  # Every n-th layer is global.
    rope_local_base_freq: Positive = 1e4
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: None = None
    use_bidirectional_attention: bool | None = False

    def rope_of(self, kind: Literal["full_attention", "sliding_attention"]) -> RopeParameters:
        own = structs.replace(self, rope_parameters=(self.rope_parameters or {}).get(kind))
        if not isinstance(own.rope_parameters, dict | None) or (self.rope_parameters and not own.rope_parameters):
            raise BatonError(f"config.json: rope_parameters needs settings for {kind}")
        if kind == "full_attention":
            return own.rope(default_theta=1e6)
        return structs.replace(own, rope_scaling=None, rope_theta=None).rope(self.rope_local_base_freq)

    def window(self, layer: int) -> int:
        return self.layer_window(layer, slides_by_default=(layer + 1) % self.sliding_window_pattern > 0)

    def norm(self, prefix: str, size: int | None = None) -> RMSNorm:
        return RMSNorm(prefix, size or self.hidden_size, self.rms_norm_eps, plus_one=True)


class Gemma3Attention(Module):
    def __init__(
        self, prefix: str, layer: int, config: Gemma3Config, rotary: RotaryEmbedding, tp: TensorParallelGroup
    ) -> None:
        heads, kv_heads, size = config.num_attention_heads, config.kv_heads, config.head_size
        bias, scale = config.attention_bias, config.query_pre_attn_scalar**-0.5
        self.prefix, self.rotary = prefix, rotary
        self.qkv_proj = QKVParallelLinear(prefix, config.hidden_size, heads, kv_heads, size, tp, bias)
        self.q_norm, self.k_norm = config.norm(f"{prefix}.q_norm", size), config.norm(f"{prefix}.k_norm", size)
        self.attn = Attention(layer, heads, kv_heads, size, tp, scale=scale, window=config.window(layer))
        self.o_proj = RowParallelLinear(f"{prefix}.o_proj", heads * size, config.hidden_size, tp, bias)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.o_proj(self.attn(self.qkv_proj(x), batch, self.rotary, (self.q_norm, self.k_norm)))


class Gemma3DecoderLayer(DecoderLayer):
    def __init__(self, layer: int, config: Gemma3Config, rotary: RotaryEmbedding, tp: TensorParallelGroup) -> None:
        prefix = f"model.layers.{layer}"
        self.input_layernorm = config.norm(f"{prefix}.input_layernorm")
        self.self_attn = Gemma3Attention(f"{prefix}.self_attn", layer, config, rotary, tp)
        self.post_attention_layernorm = config.norm(f"{prefix}.post_attention_layernorm")
        self.pre_feedforward_layernorm = config.norm(f"{prefix}.pre_feedforward_layernorm")
        self.mlp = GatedMLP(f"{prefix}.mlp", config.hidden_size, config.intermediate_size, tp, "gelu_tanh")
        self.post_feedforward_layernorm = config.norm(f"{prefix}.post_feedforward_layernorm")

    def mlp_block(self, residual: Tensor, update: Tensor) -> Tensor:
        x = self.pre_feedforward_layernorm(residual, self.post_attention_layernorm(update))
        return self.post_feedforward_layernorm(self.mlp(x))


class Gemma3ForCausalLM(DecoderModel):
    def __init__(self, config: Gemma3Config, tp: TensorParallelGroup) -> None:
        if config.use_bidirectional_attention:
            raise BatonError("config.json: use_bidirectional_attention is not supported. Baton's attention is causal.")
        if config.hidden_activation != "gelu_pytorch_tanh":
            raise UnsupportedFeatureError(f"The hidden_activation {config.hidden_activation!r} is not supported")
        local = RotaryEmbedding(config.rope_of("sliding_attention"), config.head_size, prefix="local rotary")
        global_ = RotaryEmbedding(config.rope_of("full_attention"), config.head_size, prefix="global rotary")
        rotaries = [local if config.window(layer) else global_ for layer in range(config.num_hidden_layers)]
        layers = [Gemma3DecoderLayer(layer, config, rotary, tp) for layer, rotary in enumerate(rotaries)]
        norm, embedding_scale = config.norm("model.norm"), config.hidden_size**0.5
        super().__init__(config, tp, layers, norm, embedding_scale, config.final_logit_softcapping)
