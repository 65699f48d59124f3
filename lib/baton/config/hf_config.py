"""Reads from a config.json what the API needs too: the kind of model, and the shape of its vision tower."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from baton.utils.errors import BatonError
from baton.utils.parsing import convert

ENCODERS = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")
VISION_FAMILIES = ("idefics3", "smolvlm", "llava", "llava_next")
# Multimodal models whose vision tower Baton lacks, so that they load as text. Their decoders treat text as a text model
# does. The value is the text model's model_type, where text_config does not state one.
TEXT_ONLY_FAMILIES = {
    "gemma3": "gemma3_text",
    "glm4v_moe": "glm4v_moe_text",
    "kimi_k25": "deepseek_v3",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen2_vl": "qwen2_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
_WRAPPER_KEYS = "quantization_config", "compression_config", "dtype", "torch_dtype"  # They hold for its text model.
_TIED = "tie_word_embeddings"

Size = Annotated[int, Meta(ge=1, le=1 << 20)]

# transformers' defaults for missing keys, where they differ from those of VisionTowerConfig.
_SIGLIP = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_SMOL = _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16}
_TOWERS: dict[str, dict[str, Any]] = {
    "clip_vision_model": {},
    "siglip_vision_model": _SIGLIP | {"patch_size": 16},
    **dict.fromkeys(["idefics3", "idefics3_vision", "smolvlm", "smolvlm_vision"], _SMOL),
}
_PINPOINTS = [(336, 672), (672, 336), (672, 672), (1008, 336), (336, 1008)]


class VisionTowerConfig(Struct, frozen=True):
    model_type: str
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Annotated[int, Meta(ge=1, le=1024)] = 12
    num_attention_heads: Size = 12
    image_size: Annotated[int, Meta(ge=1, le=4096)] = 224
    patch_size: Size = 32
    hidden_act: str = "quick_gelu"
    layer_norm_eps: float = 1e-5

    @property
    def side(self) -> int:
        """The number of patches along one side of a tile."""
        return self.image_size // self.patch_size

    @property
    def has_class_token(self) -> bool:
        return self.model_type == "clip_vision_model"


class VisionConfig(Struct, frozen=True):
    """The multimodal fields of config.json, under their own names."""

    model_type: str
    vision_config: VisionTowerConfig
    image_token_id: Annotated[int, Meta(ge=0)]
    scale_factor: Size = 2  # SmolVLM: a square of this many patches a side becomes one token
    vision_feature_layer: int | list[int] = -2  # This and the following fields are LLaVA's.
    vision_feature_select_strategy: Literal["default", "full"] = "default"  # the default drops the first row
    projector_hidden_act: str = "gelu"
    multimodal_projector_bias: bool = True
    image_grid_pinpoints: Annotated[list[tuple[Size, Size]], Meta(min_length=1)] = field(
        default_factory=_PINPOINTS.copy
    )

    @property
    def is_llava(self) -> bool:
        return self.model_type.startswith("llava")

    @property
    def tile_tokens(self) -> int:
        tower = self.vision_config
        if not self.is_llava:
            return (tower.side // self.scale_factor) ** 2
        return tower.side**2 + tower.has_class_token - (self.vision_feature_select_strategy == "default")


def is_encoder(config: dict[str, Any]) -> bool:
    return config.get("model_type") in ENCODERS


def language_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the language model, which in a multimodal model is nested under text_config."""
    if (family := str(config.get("model_type"))) not in (*VISION_FAMILIES, *TEXT_ONLY_FAMILIES):
        return config
    flat = config if family in ("qwen2_vl", "qwen2_5_vl") else {}  # Their releases have no text_config.
    text = dict(convert(config.get("text_config") or flat, dict[str, Any], "config.json: text_config"))
    if text.get("model_type") in (None, family):
        text["model_type"] = TEXT_ONLY_FAMILIES.get(family, "llama")
    text |= {name: config[name] for name in _WRAPPER_KEYS if config.get(name)}
    if stated := [each[_TIED] for each in (config, text) if _TIED in each]:
        text[_TIED] = any(stated)
    classes = convert(config.get("architectures") or [], list[str], "config.json: architectures")
    classes = [name.replace("ForConditionalGeneration", "ForCausalLM") for name in classes]
    return text | {"architectures": classes if family in TEXT_ONLY_FAMILIES else []}


def parse_vision(config: dict[str, Any]) -> VisionConfig | None:
    if (family := config.get("model_type")) not in VISION_FAMILIES:
        return None
    given = {name: value for name, value in config.items() if value is not None}
    tower = convert(given.get("vision_config", {}), dict[str, Any], "config.json: vision_config")
    kind = str(tower.get("model_type") or ("clip_vision_model" if str(family).startswith("llava") else family))
    if kind not in _TOWERS:
        raise BatonError(f"The vision tower {kind!r} is not supported. Baton has CLIP and SigLIP.")
    given.setdefault("image_token_id", given.get("image_token_index", 32000 if "llava" in str(family) else 128257))
    vision = convert(
        given | {"vision_config": _TOWERS[kind] | tower | {"model_type": kind}}, VisionConfig, "config.json"
    )
    shape, tiled = vision.vision_config, family == "llava_next"
    if (
        shape.hidden_size % shape.num_attention_heads
        or not shape.side
        or (not vision.is_llava and shape.side % vision.scale_factor)
        or (tiled and vision.tile_tokens != shape.side**2)
        or (tiled and any(size % shape.image_size for point in vision.image_grid_pinpoints for size in point))
    ):
        raise BatonError("config.json: the sizes of the vision tower, its patches and its tiles do not fit each other")
    return vision
