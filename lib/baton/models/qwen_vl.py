"""The text models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL. On text, they are Qwen2 and Qwen3 with other defaults."""

from typing import ClassVar

from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import Positive
from baton.models.config import Count, ExpertCount, LayerCount
from baton.models.decoder import StoredTensors
from baton.models.llama import LlamaForCausalLM, Qwen2Config, Qwen3Config
from baton.models.qwen3_moe import Qwen3MoeConfig
from baton.quantization.stacked_experts import unstack_experts


class Qwen2VLTextConfig(Qwen2Config, frozen=True, kw_only=True):
    vocab_size: Count = 152064
    hidden_size: Count = 8192
    intermediate_size: Count = 29568
    num_hidden_layers: LayerCount = 80
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Positive = 1e-5
    eos_token_id: int | list[int] | None = 151645
    max_window_layers: int = 80
    default_theta: ClassVar[float] = 1e6


class Qwen3VLTextConfig(Qwen3Config, frozen=True, kw_only=True):
    max_position_embeddings: Count = 128000
    default_theta: ClassVar[float] = 5e5


class Qwen3VLMoeTextConfig(Qwen3MoeConfig, frozen=True, kw_only=True):
    intermediate_size: Count = 5632
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    max_position_embeddings: Count = 128000
    tie_word_embeddings: bool = True
    num_experts: ExpertCount = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408
    norm_topk_prob: bool = True
    default_theta: ClassVar[float] = 5e5


class Qwen3VLMoeForCausalLM(LlamaForCausalLM):
    def __init__(self, config: Qwen3VLMoeTextConfig, tp: TensorParallelGroup) -> None:
        super().__init__(config, tp)
        self._transposed_shapes = {
            "gate_up_proj": (config.hidden_size, 2 * config.moe_intermediate_size),
            "down_proj": (config.moe_intermediate_size, config.hidden_size),
        }

    def rename_tensors(self, stored: StoredTensors) -> StoredTensors:
        """The releases stack experts as [experts, inputs, outputs]. transformers 5 may save them the other way."""
        shapes = ((self._transposed_shapes.get(name.rpartition(".")[2]), it.shape[1:]) for name, it in stored.items())
        return unstack_experts(stored, transposed=all(wanted in (None, found) for wanted, found in shapes))
