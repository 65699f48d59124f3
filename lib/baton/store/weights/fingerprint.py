"""Computes a model's fingerprint: a digest of its weights and its effective config, wherever they are stored."""

import hashlib
import json
import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants

# A file changed more recently than this could change again without its timestamps moving.
SETTLE_SECONDS = 2

_PROVENANCE_KEYS = {"_name_or_path", "transformers_version"}
_HUB_BLOB = re.compile(r".*/models--[^/]+/blobs/([0-9a-f]{64})")


def fingerprint(digests: list[str], config: dict[str, Any]) -> str:
    settings = {key: value for key, value in config.items() if key not in _PROVENANCE_KEYS}
    return hashlib.sha256(json.dumps([digests, settings], sort_keys=True).encode()).hexdigest()


def weight_digests(places: Mapping[str, Path], all_used: bool) -> list[str]:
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
    """The file's SHA-256."""
    return _hub_digest(path) or _cached_digest(path.resolve())


def _hub_digest(path: Path) -> str | None:
    """The hub's cache names a large file by its SHA-256. That file may itself be a link to another store."""
    while path.is_symlink():
        path = Path(os.path.normpath(path.parent.resolve() / path.readlink()))
        if blob := _HUB_BLOB.fullmatch(str(path)):
            return blob[1]
    return None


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
