"""Finds the transformers class for a config.json, and refuses what the config alone shows to be unfit."""

import copy
import re
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING, __version__

from baton.quantization.registry import QUANTIZATION_KEYS
from baton.utils.errors import BatonError

# These choose code, files or extra outputs, and not what the model computes.
_IGNORED_KEYS = re.compile(
    r"auto_map|fusion_config|transformers_weights|.*_implementation.*|output_(attentions|hidden_states|router_logits)"
)
# A small test case could miss these, so they are refused by their keys.
_UNFIT_KEYS = {
    "is_encoder_decoder": "cross-attention",
    "add_cross_attention": "cross-attention",
    "alibi": "ALiBi",
    "attn_temperature_tuning": "an attention temperature that depends on a token's row in the batch",
    "expert_capacity": "experts that drop tokens when they are full",
    "index_topk": "sparse attention",
}


def parse_config(stated: dict[str, Any]) -> tuple[Any, Any]:
    """The model's class and its config. Only classes of the installed library are used, and never remote code."""
    if (model_type := str(stated.get("model_type"))) not in CONFIG_MAPPING:
        raise BatonError(f"transformers {__version__} does not know this model_type, and Baton runs no remote code")
    if (config_class := CONFIG_MAPPING[model_type]) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise BatonError("it is not a causal language model")
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    if (names := stated.get("architectures")) and model_class.__name__ not in names:
        headless = MODEL_MAPPING.get(config_class, None)
        if getattr(headless, "__name__", None) not in names:
            raise BatonError(f"only {model_class.__name__} is a causal language model of this model_type")
    if key := next(filter(stated.get, QUANTIZATION_KEYS), None):
        raise BatonError(f"its weights are quantized ({key})")
    if model_class.config_class is not config_class and config_class.sub_configs:
        raise BatonError("its language model is only a part of a multimodal checkpoint")
    kept = {key: value for key, value in stated.items() if not _IGNORED_KEYS.fullmatch(key)}
    config = config_class.from_dict(copy.deepcopy(kept) | {"return_dict": True})
    text = config.get_text_config(decoder=True)
    for key, feature in _UNFIT_KEYS.items():
        if getattr(config, key, None) or getattr(text, key, None):
            raise BatonError(f"it has {feature} ({key})")
    if other := set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise BatonError(f"it has layers of type {', '.join(sorted(other))}")
    return model_class, config


def context_limit(config: Any) -> int:
    """Beyond it, dynamic RoPE and LongRoPE would change every position's angles with the length of the sequence."""
    if not isinstance(limit := getattr(config, "max_position_embeddings", None), int) or limit < 2:
        raise BatonError("its config has no max_position_embeddings")
    stated = getattr(config, "rope_parameters", None) or {}
    for rope in [stated, *(each for each in stated.values() if isinstance(each, dict))]:  # or one for each layer type
        if rope.get("rope_type") == "longrope" or "long_mscale" in rope:
            limit = min(limit, rope["original_max_position_embeddings"])
    return limit
