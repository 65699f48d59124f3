"""Llama, and the architectures that differ from it only in biases, windows or a norm: Mistral, Qwen2 and Qwen3.

Most other models have Llama's layers too, around an attention module or an MLP of their own.
"""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor

from baton.layers.attention import Attention, ForwardBatch
from baton.layers.linear import GatedMLP, QKVParallelLinear, RowParallelLinear
from baton.layers.module import Module
from baton.layers.moe import MoE
from baton.layers.norm import RMSNorm
from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import RotaryEmbedding
from baton.models.config import Count, ModelConfig
from baton.models.decoder import DecoderLayer, DecoderModel

SelfAttention = Callable[[Tensor, ForwardBatch], Tensor]


class LlamaConfig(ModelConfig, frozen=True, kw_only=True):
    """Its methods are the places where architectures differ. Each `make_` takes the prefix of a layer."""

    mlp_bias: bool = False
    default_theta: ClassVar[float] = 1e4

    def attention_biases(self) -> tuple[bool, bool]:
        """Of the query, key and value projections, and of the output projection."""
        return self.attention_bias, self.attention_bias

    def has_head_norms(self) -> bool:
        """Whether each query head and key head has an RMS norm."""
        return False

    def window(self, layer: int) -> int:
        return 0

    def make_rotary(self) -> RotaryEmbedding:
        return RotaryEmbedding(self.rope(self.default_theta), self.head_size)

    def make_attention(
        self, prefix: str, layer: int, rotary: RotaryEmbedding, tp: TensorParallelGroup
    ) -> SelfAttention:
        return LlamaAttention(f"{prefix}.self_attn", layer, self, rotary, tp)

    def make_mlp(self, prefix: str, layer: int, tp: TensorParallelGroup) -> GatedMLP | MoE:
        bias = self.mlp_bias and type(self) is LlamaConfig  # The others ignore the key, as they do in transformers.
        return GatedMLP(f"{prefix}.mlp", self.hidden_size, self.intermediate_size, tp, bias=bias)


class MistralConfig(LlamaConfig, frozen=True, kw_only=True):
    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072

    def attention_biases(self) -> tuple[bool, bool]:
        return False, False

    def window(self, layer: int) -> int:
        return self.layer_window(layer, slides_by_default=True)


class Qwen2Config(LlamaConfig, frozen=True, kw_only=True):
    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    eos_token_id: int | list[int] | None = None
    use_sliding_window: bool | None = False
    max_window_layers: int = 28

    def attention_biases(self) -> tuple[bool, bool]:
        return True, False

    def window(self, layer: int) -> int:
        return self.layer_window(layer, layer >= self.max_window_layers) if self.use_sliding_window else 0


class Qwen3Config(Qwen2Config, frozen=True, kw_only=True):
    head_dim: Count | None = 128

    def attention_biases(self) -> tuple[bool, bool]:
        return self.attention_bias, self.attention_bias

    def has_head_norms(self) -> bool:
        return True


class LlamaAttention(Module):
    def __init__(
        self,
        prefix: str,
        layer: int,
        config: LlamaConfig,
        rotary: RotaryEmbedding | None,
        tp: TensorParallelGroup,
        scale: float | None = None,
        fused_name: str | None = None,
    ) -> None:
        """`scale` is as in Attention, and `fused_name` as in QKVParallelLinear."""
        heads, kv_heads, size = config.num_attention_heads, config.kv_heads, config.head_size
        qkv_bias, output_bias = config.attention_biases()
        self.prefix, self.rotary = prefix, rotary
        self.qkv_proj = QKVParallelLinear(prefix, config.hidden_size, heads, kv_heads, size, tp, qkv_bias, fused_name)
        self.q_norm = RMSNorm(f"{prefix}.q_norm", size, config.rms_norm_eps) if config.has_head_norms() else None
        self.k_norm = RMSNorm(f"{prefix}.k_norm", size, config.rms_norm_eps) if config.has_head_norms() else None
        self.attn = Attention(layer, heads, kv_heads, size, tp, scale=scale, window=config.window(layer))
        self.o_proj = RowParallelLinear(f"{prefix}.o_proj", heads * size, config.hidden_size, tp, output_bias)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        qk_norms = (self.q_norm, self.k_norm) if self.q_norm and self.k_norm else None
        return self.o_proj(self.attn(self.qkv_proj(x), batch, self.rotary, qk_norms))


class LlamaDecoderLayer(DecoderLayer):
    def __init__(
        self, layer: int, config: LlamaConfig, rotary: RotaryEmbedding, tp: TensorParallelGroup, mtp: bool = False
    ) -> None:
        """With `mtp` it is an MTP head's layer, which is the first in a cache of its own."""
        prefix, size, eps = f"model.layers.{layer}", config.hidden_size, config.rms_norm_eps
        self.input_layernorm = RMSNorm(f"{prefix}.input_layernorm", size, eps)
        self.self_attn = config.make_attention(prefix, 0 if mtp else layer, rotary, tp)
        self.post_attention_layernorm = RMSNorm(f"{prefix}.post_attention_layernorm", size, eps)
        self.mlp = config.make_mlp(prefix, layer, tp)


class LlamaForCausalLM(DecoderModel):
    def __init__(self, config: LlamaConfig, tp: TensorParallelGroup) -> None:
        config.require_silu()
        rotary = config.make_rotary()
        layers = [LlamaDecoderLayer(layer, config, rotary, tp) for layer in range(config.num_hidden_layers)]
        super().__init__(config, tp, layers, RMSNorm("model.norm", config.hidden_size, config.rms_norm_eps))
