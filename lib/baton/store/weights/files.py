"""Chooses the files that make up a checkpoint, for downloads and local folders alike, and reads its text files."""

import os
import re
from collections.abc import Collection
from itertools import groupby
from pathlib import Path
from typing import Any

from baton.utils.errors import BatonError
from baton.utils.parsing import parse_json_object

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
QUANT_CONFIG = "hf_quant_config.json"  # ModelOpt's older releases state the quantization only here.
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MAX_TEXT_BYTES = 64 << 20

_TEMPLATE_FOLDER = "additional_chat_templates"
_OPTIONAL_TEXT = [
    GENERATION_CONFIG,
    QUANT_CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "modules.json",
]
_POOLING_CONFIG = re.compile(r"[0-9]+_Pooling/config\.json")
_LISTS = ("modules.json",)
_LFS_POINTER = b"version https://git-lfs"


def list_folder(folder: Path) -> set[str]:
    """List the files as the hub would. A dangling link counts, so that reading it reports what is missing."""
    try:
        paths = [*folder.iterdir(), *folder.glob(f"{_TEMPLATE_FOLDER}/*"), *folder.glob("*_Pooling/*")]
    except OSError as error:
        raise BatonError(f"Cannot read the model folder {folder}: {error.strerror}") from None
    return {path.relative_to(folder).as_posix() for path in paths}


def text_names(names: Collection[str], model: str) -> list[str]:
    if CONFIG not in names:
        raise BatonError(f"{model} has no {CONFIG}: Baton reads checkpoints in the format of transformers")
    if "tokenizer.json" in names:
        tokenizer = ["tokenizer.json"]
    elif "vocab.json" in names and "merges.txt" in names:
        tokenizer = ["vocab.json", "merges.txt"]
    elif "tekken.json" in names or "tiktoken.model" in names:
        tokenizer = ["tekken.json" if "tekken.json" in names else "tiktoken.model"]
    else:
        raise BatonError(f"{model} has no tokenizer.json. Saving its tokenizer with transformers writes one.")
    templates = sorted(name for name in names if name.startswith(f"{_TEMPLATE_FOLDER}/") and name.endswith(".jinja"))
    pooling = sorted(filter(_POOLING_CONFIG.fullmatch, names))
    return [CONFIG, *tokenizer, *(name for name in _OPTIONAL_TEXT if name in names), *templates, *pooling]


def config_names(names: Collection[str]) -> list[str]:
    """The text files that decide what the model computes."""
    return [CONFIG, QUANT_CONFIG] if QUANT_CONFIG in names else [CONFIG]


def holds_object(name: str) -> bool:
    return name.endswith(".json") and name not in _LISTS


def is_sharded(names: Collection[str], model: str) -> bool:
    """A single file wins over an index, as in transformers."""
    if WEIGHTS in names or WEIGHTS_INDEX in names:
        return WEIGHTS not in names
    others = sorted(name for name in names if name.endswith((".bin", ".pt", ".pth", ".gguf")))
    advice = f" Baton does not read {others[0]}: save the model as safetensors." if others else ""
    raise BatonError(f"{model} has neither {WEIGHTS} nor {WEIGHTS_INDEX}.{advice}")


def weight_map(index: Path) -> dict[str, str]:
    """Map each tensor's name to its shard file."""
    shards = read_json(index).get("weight_map")
    if not shards or not isinstance(shards, dict):
        raise BatonError(f"{index} has no weight_map")
    for name, _ in groupby(shards.values()):  # A large index names each shard for hundreds of tensors in a row.
        if not isinstance(name, str) or name.startswith("/") or ".." in name.split("/"):
            raise BatonError(f"{index} lists {name!r}, which is not a file of its folder")
    return shards


def shard_names(index: Path) -> list[str]:
    return sorted(set(weight_map(index).values()))


def weight_paths(folder: Path, names: Collection[str]) -> list[Path]:
    shards = shard_names(folder / WEIGHTS_INDEX) if is_sharded(names, str(folder)) else [WEIGHTS]
    return [folder / name for name in shards]


def read_start(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            length = os.fstat(file.fileno()).st_size or size  # `read(size)` would allocate `size`
            content = file.read(min(size, length))
    except OSError as error:
        raise BatonError(f"Cannot read {path}: {error.strerror}") from None
    if content.startswith(_LFS_POINTER):
        raise BatonError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return content


def read_text(path: Path) -> str:
    content = read_start(path, MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise BatonError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB")
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise BatonError(f"{path} is cut off or is not UTF-8: {error.reason} at byte {error.start}") from None


def read_json(path: Path) -> dict[str, Any]:
    return parse_json_object(read_text(path), path)
