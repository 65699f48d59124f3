"""OLMo 2. Each block is normed after it runs, and not before: x + norm(block(x)). Queries and keys are normed too."""

from torch import Tensor

from baton.layers.attention import Attention, ForwardBatch
from baton.layers.linear import QKVParallelLinear, RowParallelLinear
from baton.layers.module import Module
from baton.layers.norm import FullQKNorm, RMSNorm
from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import Positive, RotaryEmbedding
from baton.layers.weights import WeightLoader
from baton.models.config import Count
from baton.models.decoder import DecoderLayer, DecoderModel
from baton.models.llama import LlamaConfig


class Olmo2Config(LlamaConfig, frozen=True, kw_only=True):
    vocab_size: Count = 50304
    rms_norm_eps: Positive = 1e-5
    eos_token_id: int | list[int] | None = 50279


class Olmo2Attention(Module):
    def __init__(
        self, prefix: str, layer: int, config: LlamaConfig, rotary: RotaryEmbedding, tp: TensorParallelGroup
    ) -> None:
        heads, kv_heads, size = config.num_attention_heads, config.kv_heads, config.head_size
        qkv_bias, output_bias = config.attention_biases()
        self.prefix, self.rotary = prefix, rotary
        self.qkv_proj = QKVParallelLinear(prefix, config.hidden_size, heads, kv_heads, size, tp, qkv_bias)
        self.qk_norm = FullQKNorm(prefix, self.qkv_proj, config.rms_norm_eps, tp)
        self.attn = Attention(layer, heads, kv_heads, size, tp)
        self.o_proj = RowParallelLinear(f"{prefix}.o_proj", heads * size, config.hidden_size, tp, output_bias)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.o_proj(self.attn(self.qk_norm(self.qkv_proj(x)), batch, self.rotary))


class Olmo2DecoderLayer(DecoderLayer):
    def __init__(self, layer: int, config: Olmo2Config, rotary: RotaryEmbedding, tp: TensorParallelGroup) -> None:
        prefix, size, eps = f"model.layers.{layer}", config.hidden_size, config.rms_norm_eps
        self.self_attn = Olmo2Attention(f"{prefix}.self_attn", layer, config, rotary, tp)
        self.post_attention_layernorm = RMSNorm(f"{prefix}.post_attention_layernorm", size, eps)
        self.mlp = config.make_mlp(prefix, layer, tp)
        self.post_feedforward_layernorm = RMSNorm(f"{prefix}.post_feedforward_layernorm", size, eps)

    def load(self, weights: WeightLoader) -> None:
        self._add = weights.kernels.add_gated

    def attention_block(self, residual: Tensor, update: Tensor | None, batch: ForwardBatch) -> Tensor:
        return self.self_attn(residual if update is None else self._add(residual, update), batch)

    def mlp_block(self, residual: Tensor, update: Tensor) -> Tensor:
        return self.post_feedforward_layernorm(self.mlp(self._add(residual, self.post_attention_layernorm(update))))


class Olmo2ForCausalLM(DecoderModel):
    def __init__(self, config: Olmo2Config, tp: TensorParallelGroup) -> None:
        config.require_silu()
        rotary = config.make_rotary()
        layers = [Olmo2DecoderLayer(layer, config, rotary, tp) for layer in range(config.num_hidden_layers)]
        super().__init__(config, tp, layers, RMSNorm("model.norm", config.hidden_size, config.rms_norm_eps))
