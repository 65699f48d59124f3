"""The keys of config.json that most decoders share. A subclass adds its own, and the defaults of transformers."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from msgspec import Meta, Struct, field, structs

from baton.layers.rotary import ROPE_TYPES, Positive, RopeParameters
from baton.utils.errors import BatonError
from baton.utils.parsing import convert

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
CountOrZero = Annotated[int, Meta(ge=0, le=2**31 - 1)]
LayerCount = Annotated[int, Meta(ge=1, le=4096)]
ExpertCount = Annotated[int, Meta(ge=0, le=4096)]
Entry = TypeVar("Entry")
_PARTIAL = "partial_rotary_factor"


class UnsupportedFeatureError(BatonError):
    """The config is valid, but the native model lacks something that it asks for."""


class Infinity(Struct, frozen=True):
    """How transformers 5 writes it in JSON."""

    name: Literal["Infinity"] = field(name="__float__")


class ModelConfig(Struct, frozen=True, kw_only=True):
    """The defaults are Llama's."""

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False  # One saved matrix may stand for both the embedding and the LM head.
    attention_bias: bool = False
    sliding_window: CountOrZero | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    rope_theta: Positive | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Count | None = None
    use_long_rope: bool = False  # Baton's own key. It makes longrope use long_factor, and not short_factor.
    eos_token_id: int | list[int] | None = 2
    default_rope: ClassVar[dict[str, Any]] = {}  # what an absent rope_parameters stands for

    @property
    def kv_heads(self) -> int:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads
        if heads % kv_heads:
            raise BatonError(f"config.json: num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
        return kv_heads

    @property
    def head_size(self) -> int:
        size = self.head_dim or self.hidden_size // self.num_attention_heads
        if size % 2 or not size:
            raise BatonError(f"config.json: head_dim ({size}) must be even and positive")
        return size

    def require_silu(self) -> None:
        if self.hidden_act not in ("silu", "swish"):
            raise UnsupportedFeatureError(
                f"The activation {self.hidden_act!r} (hidden_act) is not supported. Baton has silu."
            )

    def layer_window(self, layer: int, slides_by_default: bool) -> int:
        """The layer's sliding window, or 0. `layer_types` says which layers have one, if it is given."""
        kind = self.of_layer("layer_types", layer, "sliding_attention" if slides_by_default else "full_attention")
        return (self.sliding_window or 0) if kind == "sliding_attention" else 0

    def of_layer(self, key: str, layer: int, default: Entry) -> Entry:
        """The layer's entry in a list that has one for each layer, or `default` if the list is not given."""
        entries: list[Entry] | None = getattr(self, key)
        if entries is not None and len(entries) != self.num_hidden_layers:
            raise BatonError(f"config.json: {key} has {len(entries)} entries for {self.num_hidden_layers} layers")
        return default if entries is None else entries[layer]

    def rope(self, default_theta: float = 1e4, default_partial: float | None = None) -> RopeParameters:
        """From `rope_parameters`, or from `rope_scaling` and `rope_theta`, as transformers 4 spelled them.

        An architecture that has partial_rotary_factor gives its default. M-RoPE's sections are ignored: a text token
        has the same position on all three axes.
        """
        key = "rope_scaling" if self.rope_scaling else "rope_parameters"
        parameters = self.default_rope if self.rope_parameters is None else self.rope_parameters
        given = {name: value for name, value in (self.rope_scaling or parameters).items() if value is not None}
        if nested := [name for name, value in given.items() if isinstance(value, dict)]:
            raise UnsupportedFeatureError(
                f"config.json: {key} for each layer type ({', '.join(nested)}) is not supported"
            )
        kind = given.get("rope_type", given.get("type", "default"))
        kind = "default" if kind == "mrope" else kind
        if kind not in ROPE_TYPES:
            raise UnsupportedFeatureError(
                f"The rotary type {kind!r} ({key}) is not supported. Baton has {', '.join(ROPE_TYPES)}."
            )
        if kind not in ("default", "longrope") and "factor" not in given:
            raise BatonError(f"config.json: {key} of type {kind!r} needs a factor")
        # An override that adds rope_scaling must not lose a theta or a partial factor kept under rope_parameters.
        partial = [given.get(_PARTIAL), parameters.get(_PARTIAL), self.partial_rotary_factor, default_partial, 1]
        given[_PARTIAL] = next(each for each in partial if each is not None)
        if default_partial is None and given[_PARTIAL] != 1:
            raise UnsupportedFeatureError(f"config.json: {_PARTIAL} is not supported for this architecture")
        given.setdefault("rope_theta", self.rope_theta or parameters.get("rope_theta", default_theta))
        given.setdefault("original_max_position_embeddings", self.max_position_embeddings)
        if self.original_max_position_embeddings:
            given["original_max_position_embeddings"] = self.original_max_position_embeddings
        given |= {"rope_type": kind, "use_long_rope": self.use_long_rope and kind == "longrope"}
        rope = convert(given, RopeParameters, f"config.json: {key}")
        if kind == "longrope" and "factor" not in given:
            return structs.replace(rope, factor=self.max_position_embeddings / rope.original_max_position_embeddings)
        return rope
