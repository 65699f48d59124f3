"""Qwen3-Next and Qwen3.5: three layers in four are a gated delta net, and the fourth is gated attention."""

from typing import ClassVar, Literal

from torch import Tensor

from baton.kernels.recurrent import RecurrentShape
from baton.layers.attention import Attention, ForwardBatch
from baton.layers.linear import FusedLinear, GatedMLP, Linear, QKVParallelLinear, RowParallelLinear
from baton.layers.module import Module
from baton.layers.moe import MoE, TopKRouter
from baton.layers.norm import RMSNorm
from baton.layers.parallel import TensorParallelGroup
from baton.layers.recurrent import GatedDeltaNet, heads_per_group
from baton.layers.rotary import RotaryEmbedding
from baton.layers.weights import WeightLoader
from baton.models.config import Count, CountOrZero, ExpertCount, LayerCount, ModelConfig, UnsupportedFeatureError
from baton.models.decoder import DecoderLayer, DecoderModel
from baton.models.mtp import MTPHead, expects_mtp_head
from baton.quantization.base import WeightShard
from baton.store.weights.checkpoint import Checkpoint


class Qwen3NextConfig(ModelConfig, frozen=True, kw_only=True):
    vocab_size: Count = 151936
    hidden_size: Count = 2048
    intermediate_size: Count = 5632
    num_hidden_layers: LayerCount = 48
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 256
    max_position_embeddings: Count = 32768
    eos_token_id: int | list[int] | None = None
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None  # type: ignore[assignment]
    full_attention_interval: Count = 4
    attn_output_gate: bool = True
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    num_experts: ExpertCount = 512
    num_experts_per_tok: Count = 10
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None
    mtp_num_hidden_layers: CountOrZero | None = None  # Qwen3-Next has a head, and does not state it.
    mtp_use_dedicated_embeddings: bool | None = False
    fused_projections: ClassVar[bool] = True

    def make_rotary(self) -> RotaryEmbedding:
        return RotaryEmbedding(self.rope(default_partial=0.25), self.head_size)

    def is_recurrent(self, layer: int) -> bool:
        usual = "linear_attention" if (layer + 1) % self.full_attention_interval else "full_attention"
        return self.of_layer("layer_types", layer, usual) == "linear_attention"

    def recurrent_shape(self) -> RecurrentShape:
        counts = self.linear_num_value_heads, "linear_num_value_heads", self.linear_num_key_heads
        heads = heads_per_group(*counts, "linear_num_key_heads")
        return RecurrentShape(heads, self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim)

    def make_mlp(self, prefix: str, layer: int, tp: TensorParallelGroup) -> GatedMLP | MoE:
        size = self.hidden_size
        if not self.num_experts or layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return GatedMLP(prefix, size, self.intermediate_size, tp)
        router = TopKRouter(f"{prefix}.gate", size, self.num_experts, self.num_experts_per_tok, self.norm_topk_prob)
        shared = GatedMLP(f"{prefix}.shared_expert", size, self.shared_expert_intermediate_size, tp, reduce=False)
        shared_gate = Linear(f"{prefix}.shared_expert_gate", size, 1)
        return MoE(prefix, router, self.moe_intermediate_size, tp, shared=shared, shared_gate=shared_gate)


class Qwen35MoeConfig(Qwen3NextConfig, frozen=True, kw_only=True):
    vocab_size: Count = 248320
    num_hidden_layers: LayerCount = 40
    num_experts: ExpertCount = 256
    num_experts_per_tok: Count = 8
    fused_projections: ClassVar[bool] = False


class Qwen35Config(Qwen35MoeConfig, frozen=True, kw_only=True):
    hidden_size: Count = 4096
    intermediate_size: Count = 12288
    num_hidden_layers: LayerCount = 32
    num_key_value_heads: Count | None = 4
    num_experts: ExpertCount = 0


class GatedAttention(Module):
    """Each head's output is multiplied by the sigmoid of a gate. `q_proj` has a head's query, and then its gate."""

    def __init__(
        self, prefix: str, layer: int, config: Qwen3NextConfig, rotary: RotaryEmbedding, tp: TensorParallelGroup
    ) -> None:
        hidden, heads, size = config.hidden_size, config.num_attention_heads, config.head_size
        bias = config.attention_bias
        _, keys, values = QKVParallelLinear(prefix, hidden, heads, config.kv_heads, size, tp, bias).matrices()
        starts = range(0, 2 * heads * size, size)[tp.shard(heads, "num_attention_heads", 2)]
        halves = [WeightShard(f"{prefix}.q_proj", (2 * heads * size, hidden), slice(at, at + size)) for at in starts]
        self.prefix, self.rotary = prefix, rotary
        self.qkv_proj = FusedLinear([*halves[::2], keys, values], bias)
        self.gate_proj = FusedLinear(halves[1::2], bias)
        self.q_norm = RMSNorm(f"{prefix}.q_norm", size, config.rms_norm_eps, plus_one=True)
        self.k_norm = RMSNorm(f"{prefix}.k_norm", size, config.rms_norm_eps, plus_one=True)
        self.attn = Attention(layer, heads, config.kv_heads, size, tp)
        self.o_proj = RowParallelLinear(f"{prefix}.o_proj", heads * size, hidden, tp, bias)

    def load(self, weights: WeightLoader) -> None:
        self._kernels = weights.kernels

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        y = self.attn(self.qkv_proj(x), batch, self.rotary, (self.q_norm, self.k_norm))
        if batch.output_rows is not None and self.attn.layer == len(batch.caches) - 1:  # `y` has only those rows.
            x = x.index_select(0, batch.output_rows)
        return self.o_proj(self._kernels.mul_sigmoid(y, self.gate_proj(x)) if len(y) else y)


class Qwen3NextDecoderLayer(DecoderLayer):
    def __init__(
        self, layer: int, config: Qwen3NextConfig, rotary: RotaryEmbedding, tp: TensorParallelGroup, mtp: bool = False
    ) -> None:
        """With `mtp` it is the MTP head's layer, which always attends."""
        prefix, size, eps = f"{'mtp' if mtp else 'model'}.layers.{layer}", config.hidden_size, config.rms_norm_eps
        recurrent = not mtp and config.is_recurrent(layer)
        number = sum(config.is_recurrent(each) == recurrent for each in range(layer))  # among the layers of its kind
        self.input_layernorm = RMSNorm(f"{prefix}.input_layernorm", size, eps, plus_one=True)
        if recurrent:
            sizes = size, config.linear_num_key_heads, config.recurrent_shape()
            self.self_attn = GatedDeltaNet(f"{prefix}.linear_attn", number, *sizes, eps, tp, config.fused_projections)
        else:
            self.self_attn = GatedAttention(f"{prefix}.self_attn", number, config, rotary, tp)
        self.post_attention_layernorm = RMSNorm(f"{prefix}.post_attention_layernorm", size, eps, plus_one=True)
        self.mlp = config.make_mlp(f"{prefix}.mlp", layer, tp)


class Qwen3NextForCausalLM(DecoderModel):
    def __init__(self, config: Qwen3NextConfig, tp: TensorParallelGroup) -> None:
        config.require_silu()
        if not config.attn_output_gate:
            raise UnsupportedFeatureError("config.json: attn_output_gate must be true")
        rotary = config.make_rotary()
        layers = [Qwen3NextDecoderLayer(layer, config, rotary, tp) for layer in range(config.num_hidden_layers)]
        norm = RMSNorm("model.norm", config.hidden_size, config.rms_norm_eps, plus_one=True)
        super().__init__(config, tp, layers, norm)
        self._config = config

    def mtp_head(self, checkpoint: Checkpoint) -> MTPHead | None:
        config, size, eps = self._config, self._config.hidden_size, self._config.rms_norm_eps
        if not expects_mtp_head(self, checkpoint, config.mtp_num_hidden_layers, "mtp"):
            return None
        if config.mtp_use_dedicated_embeddings:
            raise UnsupportedFeatureError("config.json: mtp_use_dedicated_embeddings is not supported")
        return MTPHead(
            self,
            "mtp",
            enorm=RMSNorm("mtp.pre_fc_norm_embedding", size, eps, plus_one=True),
            hnorm=RMSNorm("mtp.pre_fc_norm_hidden", size, eps, plus_one=True),
            eh_proj=Linear("mtp.fc", 2 * size, size),
            layer=Qwen3NextDecoderLayer(0, config, config.make_rotary(), self.tp, mtp=True),
            norm=RMSNorm("mtp.norm", size, eps, plus_one=True),
        )
