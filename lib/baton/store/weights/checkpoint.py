"""Reads and validates a checkpoint without loading any tensor, and computes its fingerprint."""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from safetensors import SafetensorError, safe_open

from baton.config.settings import Quantization
from baton.store.weights import files
from baton.store.weights.headers import TensorHeader
from baton.utils.errors import BatonError
from baton.utils.parsing import parse_json_object

log = logging.getLogger(__name__)

SETTLE_SECONDS = 2  # A file that changed more recently could change again without its timestamps moving.
QUANTIZATION_VERSION = 2  # of the rules by which weights are quantized as they load
_PROVENANCE_KEYS = {"_name_or_path", "transformers_version"}
_HUB_BLOB = re.compile(r".*/models--[^/]+/blobs/([0-9a-f]{64})")


@dataclass(frozen=True)
class StoredTensor:
    path: Path | str  # a file, or the URL of a model in Redis
    name: str
    dtype: str  # as safetensors spells it: BF16
    shape: tuple[int, ...]
    fetch: Callable[..., bytearray] | None = None  # for a tensor in Redis: reads its bytes, or a range of them
    digest: str | None = None  # for a tensor in Redis: the SHA-256 of its blob
    # With an `index`, it is a view of that entry of the first dimension, and `shape` is the view's.
    index: int | None = None
    transposed: bool = False  # The view has the entry's two dimensions the other way round.


@dataclass(frozen=True)
class Checkpoint:
    folder: Path | str  # or the URL of a model in Redis
    config: dict[str, Any]  # with the overrides
    tensors: dict[str, StoredTensor]
    files: dict[str, str]  # for the model's card
    end_tokens: list[int]
    digests: Callable[[], list[str]]  # returns the digests of the weight files, and may have to read them all
    commit: str | None = None  # if it came from the hub
    missing_bytes: int | None = None  # If set, these are still to be downloaded, and no tensor can be read.
    quantization: Quantization | None = None  # what its weights are to become as they load

    def fingerprint(self) -> str:
        """A digest of the weights and the effective config, which is the same wherever they are stored."""
        settings = {key: value for key, value in self.config.items() if key not in _PROVENANCE_KEYS}
        quantized = [self.quantization, QUANTIZATION_VERSION] if self.quantization else []
        return hashlib.sha256(json.dumps([self.digests(), settings, *quantized], sort_keys=True).encode()).hexdigest()

    def files_digest(self) -> str:
        """A digest of the tokenizer, template and other text files. The fingerprint covers config.json."""
        texts = {name: text for name, text in self.files.items() if name != files.CONFIG}
        return hashlib.sha256(json.dumps(texts, sort_keys=True).encode()).hexdigest()[:16]


def read_checkpoint(folder: Path, overrides: dict[str, Any] | None = None, tokenizer: bool = True) -> Checkpoint:
    names = files.list_folder(folder)
    wanted = files.text_names(names, str(folder)) if tokenizer else files.config_names(names)
    texts = {name: files.read_text(folder / name) for name in wanted}
    stored = [tensor for path in files.weight_paths(folder, names) for tensor in _list_tensors(path)]
    sharded = files.is_sharded(names, str(folder))
    tensors = {tensor.name: tensor for tensor in (_named_by_index(folder, folder, stored) if sharded else stored)}
    places = {name: Path(tensor.path) for name, tensor in tensors.items()}
    digests = partial(_weight_digests, places, len(places) == len(stored))
    return checkpoint_of(folder, texts, tensors, overrides, digests)


def preview_checkpoint(
    model: str, folder: Path, headers: Mapping[str, Mapping[str, TensorHeader]], overrides: dict[str, Any] | None
) -> Checkpoint:
    """A hub snapshot that lacks some weight files. `headers` has theirs, by file name. It has no fingerprint."""
    names, root, stored = files.list_folder(folder) | headers.keys(), Path(model), []
    texts = {name: files.read_text(folder / name) for name in files.text_names(names, model)}
    sharded = files.is_sharded(names, model)
    for shard in files.shard_names(folder / files.WEIGHTS_INDEX) if sharded else [files.WEIGHTS]:
        path = root / shard
        listed = headers[shard] if shard in headers else {each.name: each for each in _list_tensors(folder / shard)}
        stored += [StoredTensor(path, name, each.dtype, each.shape) for name, each in listed.items()]
    tensors = {tensor.name: tensor for tensor in (_named_by_index(folder, root, stored) if sharded else stored)}
    size = sum(each.data_offsets[1] - each.data_offsets[0] for header in headers.values() for each in header.values())
    return replace(checkpoint_of(model, texts, tensors, overrides, list), commit=folder.name, missing_bytes=size)


def checkpoint_of(
    place: Path | str,
    texts: dict[str, str],
    tensors: dict[str, StoredTensor],
    overrides: dict[str, Any] | None,
    digests: Callable[[], list[str]],
) -> Checkpoint:
    parsed = {name: parse_json_object(texts[name], f"{place}/{name}") for name in filter(files.holds_object, texts)}
    config = parsed[files.CONFIG] = merged(_with_quant_config(parsed), overrides or {})
    texts = texts | {files.CONFIG: json.dumps(config, sort_keys=True, default=str)}
    ends = [_end_tokens(parsed.get(name, {}), f"{place}/{name}") for name in (files.CONFIG, files.GENERATION_CONFIG)]
    return Checkpoint(place, json.loads(texts[files.CONFIG]), tensors, texts, sorted({*ends[0], *ends[1]}), digests)


def merged(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge at every depth. Any other value replaces, null included."""
    result = dict(base)
    for key, value in overrides.items():
        both_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_mappings else value
    return result


def _with_quant_config(parsed: dict[str, dict[str, Any]]) -> dict[str, Any]:
    config, stated = parsed[files.CONFIG], parsed.get(files.QUANT_CONFIG, {}).get("quantization")
    if not isinstance(stated, dict) or "quantization_config" in config:
        return config
    return config | {"quantization_config": {"quant_method": "modelopt", **stated}}


def _end_tokens(settings: dict[str, Any], path: str) -> list[int]:
    stated = settings.get("eos_token_id")
    tokens = [] if stated is None else stated if isinstance(stated, list) else [stated]
    if any(type(token) is not int for token in tokens):
        raise BatonError(f"{path}: eos_token_id must be a token id or a list of them, not {stated!r}")
    return tokens


def _named_by_index(folder: Path, root: Path, stored: list[StoredTensor]) -> list[StoredTensor]:
    """Keep the tensors that the index lists. A shard may also hold a stale copy of another shard's tensor.

    The index is in `folder`, and the tensors' paths are under `root`.
    """
    shards, index = files.weight_map(folder / files.WEIGHTS_INDEX), root / files.WEIGHTS_INDEX
    paths = {shard: root / shard for shard in set(shards.values())}
    named = [each for each in stored if each.name in shards and each.path == paths[shards[each.name]]]
    if absent := sorted(shards.keys() - {each.name for each in named}):
        raise BatonError(f"{index} puts {absent[0]} in {shards[absent[0]]}, which lacks it")
    if unlisted := sorted({each.name for each in stored} - shards.keys()):
        log.warning("%s does not list %d tensors of its shards, such as %s", index, len(unlisted), unlisted[0])
    return named


def _list_tensors(path: Path) -> list[StoredTensor]:
    files.read_start(path, 64)  # raises a clear error for a missing file or a Git LFS pointer
    try:
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [StoredTensor(path, name, it.get_dtype(), tuple(it.get_shape())) for name, it in slices.items()]
    except (SafetensorError, OSError) as error:
        raise BatonError(f"{path} is cut off or is not a safetensors file: {error}") from None


def _weight_digests(places: Mapping[str, Path], all_used: bool) -> list[str]:
    """The digests of the weight files. `places` maps each tensor that is used to its file.

    If the files also hold unused copies, one more digest records which copy of each tensor is used.
    """
    paths = list(set(places.values()))
    with ThreadPoolExecutor(max_workers=4) as threads:
        by_path = dict(zip(paths, threads.map(file_digest, paths), strict=True))
    if all_used:
        return sorted(by_path.values())
    choice = json.dumps({name: by_path[path] for name, path in places.items()}, sort_keys=True)
    return [*sorted(by_path.values()), hashlib.sha256(choice.encode()).hexdigest()]


def file_digest(path: Path) -> str:
    """The file's SHA-256. The hub's cache names a large file by it, and that file may itself be a link."""
    link = path
    while link.is_symlink():
        link = Path(os.path.normpath(link.parent.resolve() / link.readlink()))
        if blob := _HUB_BLOB.fullmatch(str(link)):
            return blob[1]
    return _cached_digest(path.resolve())


def _cached_digest(path: Path) -> str:
    """Hash the file, and cache the digest on disk for as long as the file is unchanged."""
    entry = Path(constants.HF_ASSETS_CACHE, "baton", "digests", hashlib.sha256(bytes(path)).hexdigest())
    status = path.stat()
    version = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    with suppress(OSError):
        if known := re.fullmatch(f"{version} ([0-9a-f]{{64}})", entry.read_text(errors="replace")):
            return known[1]
    settled = time.time() - status.st_ctime >= SETTLE_SECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if settled:
        with suppress(OSError):  # there may be no writable cache
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_text(f"{version} {digest}")
    return digest
