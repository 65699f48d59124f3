"""From config.json to the few numbers that tell the supported architectures apart."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton.config.hf_config import ENCODERS, VISION_FAMILIES, language_config
from baton.quantization.config import is_fp8
from baton.utils.errors import BatonError
from baton.utils.parsing import convert

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
ExpertCount = Annotated[int, Meta(ge=0, le=4096)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]

ROTARY_TYPES = ("default", "linear", "llama3", "yarn")
# A language model, or one without its head. A reward model, or one that attends in both directions, is neither.
_CAUSAL_CLASS = re.compile(r".*ForCausalLM|(?!.*(For[A-Z]|Bi(directional|Encoder)?Model)).*Model")

# What transformers assumes of a key that is absent, where that differs from `_Stated`.
_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "eos_token_id": None,
}
_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": _MISTRAL,
    "mixtral": _MISTRAL
    | {"rms_norm_eps": 1e-5, "sliding_window": None, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4},
}


class _Stated(Struct):
    """The keys of config.json that shape the arithmetic."""

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)] = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = 4096
    use_sliding_window: bool | None = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    rope_theta: Positive | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Count | None = None
    eos_token_id: int | list[int] | None = 2
    num_experts: ExpertCount = 128
    num_local_experts: ExpertCount | None = None  # Mixtral's name for it, and that of transformers 5 for both
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None


class Rotary(Struct, frozen=True):
    """Named as in `rope_parameters`."""

    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1, le=1e30)]
    original_max_position_embeddings: Count
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0  # llama3
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0  # yarn, from here on
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


@dataclass(frozen=True)
class MoEConfig:
    layers: frozenset[int]  # the others have a plain feed-forward block
    experts: int
    chosen: int  # by each token
    expert_size: int
    normalised: bool  # the weights of a token's experts add up to 1
    block: str  # these two are as the checkpoint names them
    projections: tuple[str, str, str]  # gate, up and down


@dataclass(frozen=True)
class ModelConfig:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    hidden_size: int
    feed_forward_size: int
    vocab_size: int
    context_tokens: int  # the model's own limit
    windows: tuple[int, ...]  # by layer; 0 sees every position
    rotary: Rotary
    norm_eps: float
    head_norms: bool
    qkv_bias: bool
    output_bias: bool
    feed_forward_bias: bool
    may_tie: bool  # one saved matrix may stand for both the embedding and the output head
    end_tokens: tuple[int, ...]
    mixture: MoEConfig | None = None
    fp8: bool = False  # linear layers may be stored so, with scales


def parse_config(config: dict[str, Any]) -> ModelConfig:
    family = _family(config := language_config(config))
    fp8 = is_fp8(config)
    stated = convert(_DEFAULTS[family] | config, _Stated, "config.json")
    if stated.hidden_act not in ("silu", "swish"):
        raise BatonError(f"The activation {stated.hidden_act!r} (hidden_act) is not supported. Baton has silu.")
    heads = stated.num_attention_heads
    kv_heads = stated.num_key_value_heads or heads
    if heads % kv_heads:
        raise BatonError(f"config.json: num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    head_size = stated.head_dim or stated.hidden_size // heads
    if head_size % 2 or not head_size:
        raise BatonError(f"config.json: head_dim ({head_size}) must be even and positive")
    rotary = _rotary(stated, 1e6 if family == "mixtral" else 1e4)
    # Qwen's instructions for yarn leave max_position_embeddings as it was.
    stretched = int(rotary.original_max_position_embeddings * rotary.factor) if rotary.rope_type == "yarn" else 0
    attention_bias = stated.attention_bias and family in ("llama", "qwen3", "qwen3_moe")
    ends = stated.eos_token_id
    return ModelConfig(
        layers=stated.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        hidden_size=stated.hidden_size,
        feed_forward_size=stated.intermediate_size,
        vocab_size=stated.vocab_size,
        context_tokens=max(stated.max_position_embeddings, stretched),
        windows=_windows(family, stated),
        rotary=rotary,
        norm_eps=stated.rms_norm_eps,
        head_norms=family.startswith("qwen3"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        feed_forward_bias=stated.mlp_bias and family == "llama",
        may_tie=stated.tie_word_embeddings,
        end_tokens=(ends,) if isinstance(ends, int) else tuple(ends or ()),
        mixture=_mixture(family, stated),
        fp8=fp8,
    )


def _family(config: dict[str, Any]) -> str:
    family = str(config.get("model_type"))
    classes = convert(config.get("architectures") or [], list[str], "config.json: architectures")
    generates = not classes or any(map(_CAUSAL_CLASS.fullmatch, classes))
    if family not in _DEFAULTS or not generates:
        raise BatonError(
            f"The architecture {', '.join(classes) or family} (model_type {config.get('model_type')!r}) is not "
            f"supported. Baton has the causal language models of {', '.join(_DEFAULTS)}; the vision models "
            f"of {', '.join(VISION_FAMILIES)}; and the encoders of {', '.join(ENCODERS)}."
        )
    return family


def _mixture(family: str, stated: _Stated) -> MoEConfig | None:
    experts = stated.num_experts if stated.num_local_experts is None else stated.num_local_experts
    if family not in ("mixtral", "qwen3_moe") or not experts:
        return None
    if (chosen := stated.num_experts_per_tok) > experts:
        raise BatonError(f"config.json: num_experts_per_tok ({chosen}) is more than the {experts} experts")
    layers, step = frozenset(range(stated.num_hidden_layers)), stated.decoder_sparse_step
    if family == "mixtral":
        return MoEConfig(
            layers, experts, chosen, stated.intermediate_size, True, "block_sparse_moe", ("w1", "w3", "w2")
        )
    layers = frozenset(each for each in layers - {*(stated.mlp_only_layers or ())} if (each + 1) % step == 0)
    projections = "gate_proj", "up_proj", "down_proj"
    return MoEConfig(layers, experts, chosen, stated.moe_intermediate_size, stated.norm_topk_prob, "mlp", projections)


def _windows(family: str, stated: _Stated) -> tuple[int, ...]:
    layers = stated.num_hidden_layers
    if family == "llama" or (family.startswith("qwen") and not stated.use_sliding_window):
        return (0,) * layers
    window = stated.sliding_window or 0
    if stated.layer_types is None:
        first = stated.max_window_layers if family in ("qwen2", "qwen3") else 0
        return tuple(window if layer >= first else 0 for layer in range(layers))
    if len(stated.layer_types) != layers:
        raise BatonError(f"config.json: layer_types has {len(stated.layer_types)} entries for {layers} layers")
    return tuple(window if kind == "sliding_attention" else 0 for kind in stated.layer_types)


def _rotary(stated: _Stated, usual_theta: float) -> Rotary:
    key = "rope_scaling" if stated.rope_scaling else "rope_parameters"
    parameters = stated.rope_parameters or {}
    given = {name: value for name, value in (stated.rope_scaling or parameters).items() if value is not None}
    if nested := [name for name, value in given.items() if isinstance(value, dict)]:
        raise BatonError(f"config.json: {key} for each layer type ({', '.join(nested)}) is not supported")
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in ROTARY_TYPES:
        raise BatonError(f"The rotary type {kind!r} ({key}) is not supported. Baton has {', '.join(ROTARY_TYPES)}.")
    if given.get("partial_rotary_factor", stated.partial_rotary_factor) not in (None, 1):
        raise BatonError("config.json: partial_rotary_factor is not supported")
    if kind != "default" and "factor" not in given:
        raise BatonError(f"config.json: {key} of type {kind!r} needs a factor")
    # An override that adds rope_scaling must not lose a theta that is kept under rope_parameters.
    given.setdefault("rope_theta", stated.rope_theta or parameters.get("rope_theta", usual_theta))
    given.setdefault("original_max_position_embeddings", stated.max_position_embeddings)
    if stated.original_max_position_embeddings:
        given["original_max_position_embeddings"] = stated.original_max_position_embeddings
    return convert(given | {"rope_type": kind}, Rotary, f"config.json: {key}")
