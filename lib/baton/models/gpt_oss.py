"""gpt-oss. Sliding and full layers alternate, each head has an attention sink, and every linear layer has a bias.

Each layer has experts with a clamped SwiGLU, which the releases keep in MXFP4.
"""

from typing import Any, ClassVar

from torch import Tensor

from baton.kernels.interface import ClampedSwiGLU
from baton.layers.attention import Attention, ForwardBatch
from baton.layers.linear import QKVParallelLinear, RowParallelLinear
from baton.layers.module import Module, Shapes
from baton.layers.moe import FUSED_EXPERTS, MoE, TopKRouter
from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import Positive, RotaryEmbedding
from baton.layers.weights import WeightLoader
from baton.models.config import Count, CountOrZero, ExpertCount, LayerCount
from baton.models.decoder import StoredTensors
from baton.models.llama import LlamaConfig, LlamaForCausalLM, SelfAttention
from baton.quantization.stacked_experts import unstack_experts


class GptOssConfig(LlamaConfig, frozen=True, kw_only=True):
    vocab_size: Count = 201088
    hidden_size: Count = 2880
    intermediate_size: Count = 2880  # of an expert
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    sliding_window: CountOrZero | None = 128
    eos_token_id: int | list[int] | None = None
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0
    default_theta: ClassVar[float] = 150000.0
    default_rope: ClassVar[dict[str, Any]] = {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    }

    def window(self, layer: int) -> int:
        return self.layer_window(layer, slides_by_default=layer % 2 == 0)

    def make_attention(
        self, prefix: str, layer: int, rotary: RotaryEmbedding, tp: TensorParallelGroup
    ) -> SelfAttention:
        return GptOssAttention(f"{prefix}.self_attn", layer, self, rotary, tp)

    def make_mlp(self, prefix: str, layer: int, tp: TensorParallelGroup) -> MoE:
        experts, top_k = self.num_local_experts, self.num_experts_per_tok
        return MoE(
            f"{prefix}.mlp",
            TopKRouter(f"{prefix}.mlp.router", self.hidden_size, experts, top_k, normalize=True, bias=True),
            self.intermediate_size,
            tp,
            layout=FUSED_EXPERTS._replace(interleaved=True),
            activation=ClampedSwiGLU(self.swiglu_alpha, self.swiglu_limit),
            bias=True,
        )


class GptOssAttention(Module):
    def __init__(
        self, prefix: str, layer: int, config: GptOssConfig, rotary: RotaryEmbedding, tp: TensorParallelGroup
    ) -> None:
        heads, kv_heads, size = config.num_attention_heads, config.kv_heads, config.head_size
        self.prefix, self.rotary, self._own_heads = prefix, rotary, tp.shard(heads, "num_attention_heads")
        self.qkv_proj = QKVParallelLinear(prefix, config.hidden_size, heads, kv_heads, size, tp, config.attention_bias)
        self.attn = Attention(layer, heads, kv_heads, size, tp, window=config.window(layer), sinks=True)
        self.o_proj = RowParallelLinear(f"{prefix}.o_proj", heads * size, config.hidden_size, tp, config.attention_bias)

    def tensors(self) -> Shapes:
        return {f"{self.prefix}.sinks": (self.attn.heads,)}

    def load(self, weights: WeightLoader) -> None:
        self._sinks = weights.tensor(f"{self.prefix}.sinks")[self._own_heads]

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.o_proj(self.attn(self.qkv_proj(x), batch, self.rotary, sinks=self._sinks))


class GptOssForCausalLM(LlamaForCausalLM):
    def rename_tensors(self, stored: StoredTensors) -> StoredTensors:
        return unstack_experts(stored, transposed=True)
