"""Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention without positions, an MLP, or experts."""

import math

from torch import Tensor

from baton.kernels.recurrent import RecurrentShape
from baton.layers.attention import Attention, ForwardBatch
from baton.layers.linear import FusedLinear, Linear, QKVParallelLinear, RowParallelLinear
from baton.layers.module import Module
from baton.layers.moe import MoE, TopKRouter
from baton.layers.norm import RMSNorm
from baton.layers.parallel import TensorParallelGroup
from baton.layers.recurrent import Mamba2Mixer, heads_per_group
from baton.layers.rotary import Positive
from baton.models.config import Count, CountOrZero, ExpertCount, Infinity, ModelConfig, UnsupportedFeatureError
from baton.models.decoder import DecoderLayer, DecoderModel, StoredTensors, renamed
from baton.models.mtp import MTPHead, expects_mtp_head
from baton.quantization.base import WeightShard
from baton.store.weights.checkpoint import Checkpoint
from baton.utils.errors import BatonError

MAMBA, ATTENTION, MLP, EXPERTS = "M*-E"  # as hybrid_override_pattern spells them
_BLOCK_NAMES = {
    "mamba": MAMBA,
    "linear_attention": MAMBA,
    "attention": ATTENTION,
    "full_attention": ATTENTION,
    "mlp": MLP,
    "moe": EXPERTS,
}
_MAX_LAYERS = 4096


class NemotronHConfig(ModelConfig, frozen=True, kw_only=True):
    vocab_size: Count = 131072
    intermediate_size: Count = 21504
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 4096
    layer_norm_epsilon: Positive = 1e-5
    hybrid_override_pattern: str = "ME*-"
    layers_block_type: list[str] | None = None  # what transformers 5 writes in its place
    mlp_hidden_act: str = "relu2"
    mlp_bias: bool = False
    mamba_hidden_act: str = "silu"
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    ssm_state_size: Count = 128
    n_groups: Count = 8
    conv_kernel: Count = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    time_step_limit: tuple[float, float | Infinity] = (0.0, math.inf)
    n_routed_experts: ExpertCount = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    num_nextn_predict_layers: CountOrZero | None = None  # heads for multi-token prediction
    mtp_hybrid_override_pattern: str | None = None
    mtp_layers_block_type: list[str] | None = None

    def mtp_pattern(self) -> str:
        names = self.mtp_layers_block_type or ["attention", "moe"]
        return self.mtp_hybrid_override_pattern or "".join(_BLOCK_NAMES.get(each, each) for each in names)

    def pattern(self) -> str:
        """One letter for each layer."""
        names = self.layers_block_type
        blocks = self.hybrid_override_pattern if names is None else [_BLOCK_NAMES.get(each, each) for each in names]
        if unknown := set(blocks) - set(_BLOCK_NAMES.values()):
            raise UnsupportedFeatureError(f"config.json: the layer type {min(unknown)!r:.80} is not supported")
        if MAMBA not in blocks or len(blocks) > _MAX_LAYERS:
            raise BatonError(f"config.json: a nemotron_h model needs a Mamba layer, and at most {_MAX_LAYERS} layers")
        return "".join(blocks)


class SquaredReluMLP(Module):
    """down_proj(relu(up_proj(x)) ** 2), sharded by its intermediate size."""

    def __init__(
        self, prefix: str, config: NemotronHConfig, size: int, tp: TensorParallelGroup, reduce: bool = True
    ) -> None:
        up = WeightShard(f"{prefix}.up_proj", (size, config.hidden_size), tp.shard(size, "intermediate_size"))
        self.up_proj = FusedLinear([up], config.mlp_bias, "relu2")
        self.down_proj = RowParallelLinear(f"{prefix}.down_proj", size, config.hidden_size, tp, config.mlp_bias, reduce)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.up_proj(x))


class NemotronHAttention(Module):
    def __init__(self, prefix: str, layer: int, config: NemotronHConfig, tp: TensorParallelGroup) -> None:
        self.prefix, heads, kv_heads, size = prefix, config.num_attention_heads, config.kv_heads, config.head_size
        self.qkv_proj = QKVParallelLinear(prefix, config.hidden_size, heads, kv_heads, size, tp, bias=False)
        self.attn = Attention(layer, heads, kv_heads, size, tp)
        self.o_proj = RowParallelLinear(f"{prefix}.o_proj", heads * size, config.hidden_size, tp)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.o_proj(self.attn(self.qkv_proj(x), batch))


def _mamba(prefix: str, layer: int, config: NemotronHConfig, tp: TensorParallelGroup) -> Mamba2Mixer:
    heads = heads_per_group(config.mamba_num_heads, "mamba_num_heads", config.n_groups, "n_groups")
    shape = RecurrentShape(heads, config.ssm_state_size, config.mamba_head_dim, config.conv_kernel)
    least, most = config.time_step_limit
    return Mamba2Mixer(
        prefix,
        layer,
        config.hidden_size,
        config.n_groups,
        shape,
        config.layer_norm_epsilon,
        tp,
        bias=config.use_bias,
        conv_bias=config.use_conv_bias,
        dt_limits=(least, math.inf if isinstance(most, Infinity) else most),
    )


def _experts(prefix: str, config: NemotronHConfig, tp: TensorParallelGroup) -> MoE:
    hidden, width, latent = config.hidden_size, config.moe_latent_size, None
    router = TopKRouter(
        f"{prefix}.gate",
        hidden,
        config.n_routed_experts,
        config.num_experts_per_tok,
        config.norm_topk_prob,
        scoring="sigmoid",
        correction_bias=f"{prefix}.gate.e_score_correction_bias",
        groups=config.n_group,
        top_groups=config.topk_group,
        scale=config.routed_scaling_factor,
    )
    shared_size = config.moe_shared_expert_intermediate_size
    shared = SquaredReluMLP(f"{prefix}.shared_experts", config, shared_size, tp, reduce=False)
    if width:
        into = Linear(f"{prefix}.fc1_latent_proj", hidden, width, config.mlp_bias)
        latent = into, Linear(f"{prefix}.fc2_latent_proj", width, hidden, config.mlp_bias)
    return MoE(prefix, router, config.moe_intermediate_size, tp, activation="relu2", shared=shared, latent=latent)


class NemotronHLayer(DecoderLayer):
    """Its one block runs as the attention block, and its MLP block does nothing."""

    mixer: Mamba2Mixer | NemotronHAttention | SquaredReluMLP | MoE

    def __init__(self, layer: int, pattern: str, config: NemotronHConfig, tp: TensorParallelGroup) -> None:
        self.norm = RMSNorm(f"model.layers.{layer}.norm", config.hidden_size, config.layer_norm_epsilon)
        prefix, kind = f"model.layers.{layer}.mixer", pattern[layer]
        number = pattern.count(kind, 0, layer)  # among the layers of its kind
        if kind == MAMBA:
            self.mixer = _mamba(prefix, number, config, tp)
        elif kind == ATTENTION:
            self.mixer = NemotronHAttention(prefix, number, config, tp)
        elif kind == MLP:
            self.mixer = SquaredReluMLP(prefix, config, config.intermediate_size, tp)
        else:
            self.mixer = _experts(prefix, config, tp)

    def attention_block(self, residual: Tensor, update: Tensor | None, batch: ForwardBatch) -> Tensor:
        x = self.norm(residual, update)
        return self.mixer(x, batch) if isinstance(self.mixer, Mamba2Mixer | NemotronHAttention) else self.mixer(x)

    def mlp_block(self, residual: Tensor, update: Tensor) -> Tensor:
        return update


class NemotronHMTPLayer(DecoderLayer):
    """The MTP head's two blocks, attention and then experts, are together a usual layer."""

    def __init__(self, config: NemotronHConfig, tp: TensorParallelGroup) -> None:
        size, eps = config.hidden_size, config.layer_norm_epsilon
        self.input_layernorm = RMSNorm("mtp.layers.0.norm", size, eps)
        self.self_attn = NemotronHAttention("mtp.layers.0.mixer", 0, config, tp)
        self.post_attention_layernorm = RMSNorm("mtp.layers.1.norm", size, eps)
        self.mlp = _experts("mtp.layers.1.mixer", config, tp)


class NemotronHForCausalLM(DecoderModel):
    def __init__(self, config: NemotronHConfig, tp: TensorParallelGroup) -> None:
        if (activations := (config.mlp_hidden_act, config.mamba_hidden_act)) != ("relu2", "silu"):
            raise UnsupportedFeatureError(
                f"The activations {activations} (mlp_hidden_act, mamba_hidden_act) are not supported. "
                "Baton has relu2 and silu."
            )
        pattern = config.pattern()
        layers = [NemotronHLayer(layer, pattern, config, tp) for layer in range(len(pattern))]
        super().__init__(config, tp, layers, RMSNorm("model.norm_f", config.hidden_size, config.layer_norm_epsilon))
        self._config = config

    def mtp_head(self, checkpoint: Checkpoint) -> MTPHead | None:
        config, size, eps = self._config, self._config.hidden_size, self._config.layer_norm_epsilon
        if not expects_mtp_head(self, checkpoint, config.num_nextn_predict_layers, "mtp"):
            return None
        if (pattern := config.mtp_pattern()) != ATTENTION + EXPERTS:
            raise UnsupportedFeatureError(f"config.json: the MTP head's pattern is {pattern!r:.80}, and Baton has '*E'")
        return MTPHead(
            self,
            "mtp",
            enorm=RMSNorm("mtp.layers.0.enorm", size, eps),
            hnorm=RMSNorm("mtp.layers.0.hnorm", size, eps),
            eh_proj=Linear("mtp.layers.0.eh_proj", 2 * size, size),
            layer=NemotronHMTPLayer(config, self.tp),
            norm=RMSNorm("mtp.layers.1.final_layernorm", size, eps),
        )

    def rename_tensors(self, stored: StoredTensors) -> StoredTensors:
        return renamed(renamed(stored, r"^backbone\.", "model."), r"^model\.embeddings?\.", "model.embed_tokens.")
