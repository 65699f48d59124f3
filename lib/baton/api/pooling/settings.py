"""Reads a checkpoint's tokenization and pooling settings from the files of sentence-transformers."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from baton.api.input.model_files import Files, read_json, read_text
from baton.config.hf_config import is_encoder, language_config
from baton.protocol.job import PoolingMode
from baton.utils.errors import BatonError
from baton.utils.parsing import convert

_Count = Annotated[int, Meta(ge=1)]
_LEGACY_MODES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class _Module(Struct):
    type: str
    path: str = ""


class _SavedSettings(Struct):
    """The keys of all those files except the pooling module's."""

    max_seq_length: _Count | None = None
    model_max_length: Annotated[float, Meta(ge=1)] | None = None
    truncation_side: str = "right"
    do_lower_case: bool = False
    prompts: dict[str, str] | None = None
    default_prompt_name: str | None = None
    truncate_dim: _Count | None = None
    activation_fn: str | None = None


@dataclass(frozen=True)
class PoolingSettings:
    max_tokens: int  # of an input, with its special tokens
    truncates_left: bool  # a longer input loses its start, not its end
    lower_case: bool
    prefix: str
    pooling: list[PoolingMode]
    normalized: bool
    dimensions: int | None
    sigmoid: bool  # whether a pair's logit goes through a sigmoid


def read_settings(files: Files, token_limit: int) -> PoolingSettings:
    config, tokenizer = read_json(files, "config.json"), read_json(files, "tokenizer_config.json")
    if config.get("is_causal") is False and not is_encoder(config):
        raise BatonError("config.json: a decoder that attends in both directions (is_causal) is not supported")
    own = config.get("sentence_transformers")
    saved = convert(
        {name: tokenizer[name] for name in ("model_max_length", "truncation_side") if name in tokenizer}
        | {"activation_fn": config.get("sbert_ce_default_activation_function")}
        | (own if isinstance(own, dict) else {})
        | read_json(files, "sentence_bert_config.json")
        | read_json(files, "config_sentence_transformers.json"),
        _SavedSettings,
        "The settings of sentence-transformers",
    )
    activation = (saved.activation_fn or "Sigmoid").rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise BatonError(f"The activation {saved.activation_fn} is not supported. Baton has Sigmoid and Identity.")
    modules, prefix = _modules(files), (saved.prompts or {}).get(saved.default_prompt_name or "", "")
    pooling = read_json(files, path := f"{modules['Pooling']}/config.json") if "Pooling" in modules else None
    if pooling == {}:
        raise BatonError(f"modules.json names {path}, which the model lacks")
    if prefix and pooling and pooling.get("include_prompt") is False:
        raise BatonError(f"{path}: include_prompt is false, which is not supported with a default prompt")
    return PoolingSettings(
        max_tokens=int(min(saved.max_seq_length or saved.model_max_length or token_limit, token_limit)),
        truncates_left=saved.truncation_side == "left",
        lower_case=saved.do_lower_case,
        prefix=prefix,
        pooling=_modes(pooling, path) if pooling else ["lasttoken" if _is_causal(config) else "mean"],
        normalized="Normalize" in modules,
        dimensions=saved.truncate_dim,
        sigmoid=activation == "Sigmoid",
    )


def _modules(files: Files) -> dict[str, str]:
    """Map each module's class name to its folder."""
    text = read_text(files, "modules.json") if "modules.json" in files else "[]"
    try:
        listed = msgspec.json.decode(text, type=list[_Module])
    except msgspec.DecodeError as error:
        raise BatonError(f"modules.json is cut off or malformed: {error}") from None
    modules = {each.type.rpartition(".")[2]: each.path for each in listed}
    if others := sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise BatonError(f"modules.json: {others[0]} is not supported. Baton has Transformer, Pooling and Normalize.")
    return modules


def _modes(pooling: dict[str, Any], path: str) -> list[PoolingMode]:
    saved = pooling.get("pooling_mode") or [mode for key, mode in _LEGACY_MODES.items() if pooling.get(key)] or "mean"
    return convert([saved] if isinstance(saved, str) else saved, list[PoolingMode], path)


def _is_causal(config: dict[str, Any]) -> bool:
    classes = language_config(config).get("architectures") or ["ForCausalLM"]
    return not is_encoder(config) and str(classes[0]).endswith("ForCausalLM")
