"""Whether a snapshot in the hub's cache has every file that Baton reads.

The cache is shared, and transformers leaves only the files that it needed. Most of a checkpoint's text files are
optional, so a snapshot cannot show that one is missing. That takes the commit's list of files, or a whole download.
"""

import json
import os
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from baton.store.weights import files
from baton.utils.errors import BatonError

# If the cache is read-only, this environment variable names the verified snapshot, for a process and its children.
CHECKED_VARIABLE = "BATON_WHOLE_SNAPSHOT"

_OWN_LISTS, _CLIENT_LISTS = "baton", "trees"  # folders beside `snapshots`. `hf download` fills the second.


def is_whole(snapshot: Path) -> bool:
    try:
        if listed := _listed_names(snapshot):
            return all(path.exists() for path in _needed_paths(snapshot, listed))
        present = files.list_folder(snapshot)
        needed = _needed_paths(snapshot, present)
        return all(path.exists() for path in needed) and (
            os.environ.get(CHECKED_VARIABLE) == str(snapshot) or _is_whole_repository(snapshot, present)
        )
    except (OSError, BatonError):
        return False


def record_names(snapshot: Path, names: Collection[str]) -> None:
    """Keep the hub's list of a commit's files, once the snapshot is whole."""
    try:
        write_atomically(_list_path(snapshot, _OWN_LISTS), json.dumps({"files": sorted(names)}))
    except OSError:
        os.environ[CHECKED_VARIABLE] = str(snapshot)


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(uuid.uuid4().hex)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.write_text(text)
    draft.replace(path)


def _list_path(snapshot: Path, folder: str) -> Path:
    return snapshot.parent.parent / folder / f"{snapshot.name}.json"


def _listed_names(snapshot: Path) -> set[str]:
    for folder in (_OWN_LISTS, _CLIENT_LISTS):
        with suppress(BatonError):
            if isinstance(names := files.read_json(_list_path(snapshot, folder)).get("files"), list | dict):
                return set(map(str, names))
    return set()


def _needed_paths(snapshot: Path, names: Collection[str]) -> list[Path]:
    return [*(snapshot / name for name in files.text_names(names, str(snapshot))), *files.weight_paths(snapshot, names)]


def _is_whole_repository(snapshot: Path, present: Collection[str]) -> bool:
    """Every repository has a .gitattributes, which no loader asks for. A download that broke off leaves a blob."""
    return ".gitattributes" in present and not any(snapshot.parent.parent.glob("blobs/*.incomplete"))
