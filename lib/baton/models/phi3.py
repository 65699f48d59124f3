"""Phi-3, 3.5, 4 and 4-mini: Llama with fused projections, LongRoPE, and in Phi-4-mini a partial rotary."""

from msgspec import structs

from baton.layers.linear import GatedMLP
from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import Positive, RotaryEmbedding
from baton.models.config import Count, CountOrZero
from baton.models.llama import LlamaAttention, LlamaConfig, SelfAttention


class Phi3Config(LlamaConfig, frozen=True, kw_only=True):
    vocab_size: Count = 32064
    hidden_size: Count = 3072
    intermediate_size: Count = 8192
    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count | None = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: CountOrZero | None = None
    eos_token_id: int | list[int] | None = 32000

    def attention_biases(self) -> tuple[bool, bool]:
        return False, False

    def window(self, layer: int) -> int:
        """The long-context releases state a window that is longer than their context."""
        window = self.sliding_window or 0
        return window if window < self.max_position_embeddings else 0

    def make_rotary(self) -> RotaryEmbedding:
        config, scaling = self, self.rope_scaling or {}
        if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # what the first releases called LongRoPE
            config = structs.replace(self, rope_scaling=scaling | {"rope_type": "longrope"})
        return RotaryEmbedding(config.rope(default_partial=1), self.head_size)

    def make_attention(
        self, prefix: str, layer: int, rotary: RotaryEmbedding, tp: TensorParallelGroup
    ) -> SelfAttention:
        return LlamaAttention(f"{prefix}.self_attn", layer, self, rotary, tp, fused_name="qkv_proj")

    def make_mlp(self, prefix: str, layer: int, tp: TensorParallelGroup) -> GatedMLP:
        return GatedMLP(f"{prefix}.mlp", self.hidden_size, self.intermediate_size, tp, fused_name="gate_up_proj")
