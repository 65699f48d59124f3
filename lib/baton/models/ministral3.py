"""Ministral 3 and Devstral 2: Mistral with YaRN, and Llama 4's attention scaling (llama_4_scaling_beta)."""

from typing import Any, ClassVar

from torch import Tensor

from baton.layers.attention import ForwardBatch
from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import Positive, RotaryEmbedding
from baton.layers.weights import WeightLoader
from baton.models.config import Count, CountOrZero, LayerCount
from baton.models.llama import LlamaAttention, MistralConfig, SelfAttention


class Ministral3Config(MistralConfig, frozen=True, kw_only=True):
    vocab_size: Count = 131072
    num_hidden_layers: LayerCount = 34
    head_dim: Count | None = 128
    max_position_embeddings: Count = 262144
    rms_norm_eps: Positive = 1e-5
    sliding_window: CountOrZero | None = None
    default_rope: ClassVar[dict[str, Any]] = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }

    def make_attention(
        self, prefix: str, layer: int, rotary: RotaryEmbedding, tp: TensorParallelGroup
    ) -> SelfAttention:
        return Ministral3Attention(f"{prefix}.self_attn", layer, self, rotary, tp)


class Ministral3Attention(LlamaAttention):
    rotary: RotaryEmbedding

    def load(self, weights: WeightLoader) -> None:
        self._kernels, self._queries = weights.kernels, self.qkv_proj.matrices()[0].shard_shape[0]
        # Within the original context, every scale is 1.
        self._scales = weights.context_tokens > self.rotary.rope.original_max_position_embeddings

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv_proj(x)
        if self._scales:
            qkv = self._kernels.unfused(self._scale_queries, qkv.shape[1], qkv, batch.positions)
        return self.o_proj(self.attn(qkv, batch, self.rotary))

    def _scale_queries(self, qkv: Tensor, positions: Tensor) -> Tensor:
        qkv[:, : self._queries] *= self.rotary.rope.query_scales(positions)
        return qkv
