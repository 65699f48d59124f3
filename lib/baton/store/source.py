"""From a model's source, which is a hub id, /folder or ./folder, to a folder on this machine."""

import os
from pathlib import Path

from baton.core.errors import BatonError


def fetch_model(source: str, revision: str = "main", progress: bool = False) -> Path:
    if not is_folder(source):
        from baton.store.hub import fetch_from_hub  # the hub's client is slow to import

        return fetch_from_hub(source, revision, progress)
    folder = _absolute(source)
    if not os.path.isdir(folder):
        raise BatonError(f"The model {source} is not a folder that this user can reach (looked for {folder})")
    return folder


def served_name(source: str) -> str:
    return _absolute(source).name if is_folder(source) else source


def is_folder(source: str) -> bool:
    """By its spelling alone, so that a manifest means the same in every working directory."""
    return source.startswith(("/", ".", "~"))


def _absolute(source: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(source)))
