"""SmolLM3: Llama, with no position embedding (NoPE) in every fourth layer."""

from typing import ClassVar

from baton.layers.linear import GatedMLP
from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import RotaryEmbedding
from baton.models.config import Count, CountOrZero, LayerCount
from baton.models.llama import LlamaAttention, LlamaConfig, SelfAttention


class SmolLM3Config(LlamaConfig, frozen=True, kw_only=True):
    vocab_size: Count = 128256
    hidden_size: Count = 2048
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    tie_word_embeddings: bool = True
    eos_token_id: int | list[int] | None = 128001
    use_sliding_window: bool = False
    sliding_window: CountOrZero | None = None
    no_rope_layers: list[int] | None = None  # Despite its name, 1 marks a layer that has RoPE.
    no_rope_layer_interval: Count = 4
    default_theta: ClassVar[float] = 2e6

    def has_rope(self, layer: int) -> bool:
        return bool(self.of_layer("no_rope_layers", layer, (layer + 1) % self.no_rope_layer_interval))

    def window(self, layer: int) -> int:
        return self.layer_window(layer, not self.has_rope(layer)) if self.use_sliding_window else 0

    def make_attention(
        self, prefix: str, layer: int, rotary: RotaryEmbedding, tp: TensorParallelGroup
    ) -> SelfAttention:
        return LlamaAttention(f"{prefix}.self_attn", layer, self, rotary if self.has_rope(layer) else None, tp)

    def make_mlp(self, prefix: str, layer: int, tp: TensorParallelGroup) -> GatedMLP:
        return GatedMLP(f"{prefix}.mlp", self.hidden_size, self.intermediate_size, tp, bias=self.mlp_bias)
