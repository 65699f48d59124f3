"""Opens the checkpoint at a model's source: a hub id, /folder, ./folder or redis://host:port/name."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from baton.config.settings import WorkerSettings
from baton.config.spec import is_in_redis
from baton.store.weights import files
from baton.utils.errors import BatonError

if TYPE_CHECKING:
    from baton.store.weights.checkpoint import Checkpoint


def open_checkpoint(
    source: str,
    revision: str = "main",
    overrides: dict[str, Any] | None = None,
    tokenizer: bool = True,
    own_urls: Iterable[str] = (),
) -> "Checkpoint":
    """Without `tokenizer`, a folder needs only its config and its weights, which is all that a trainer may save.

    A source in Redis gets REDIS_PASSWORD only if one of `own_urls` names its server.
    """
    from baton.store.weights.checkpoint import read_checkpoint  # which the base install cannot import

    if is_in_redis(source):
        from baton.store.weights.pushed import PushedModel

        return PushedModel(source, own_urls).checkpoint(overrides)
    folder = fetch_model(source, revision)
    return replace(read_checkpoint(folder, overrides, tokenizer), commit=commit_of(source, folder))


def own_urls_of(settings: WorkerSettings) -> list[str]:
    """The Redis URLs that a worker's own settings may hold. Only these are sent REDIS_PASSWORD."""
    return [settings.model, settings.redis_url or ""]


def download(source: str, revision: str) -> dict[str, Any]:
    """Download the model with a progress bar, which a worker's engine could not show. Return its config."""
    if is_in_redis(source):
        return open_checkpoint(source, own_urls=[source]).config
    folder = fetch_model(source, revision, progress=True)
    files.text_names(files.list_folder(folder), str(folder))
    return files.read_json(folder / files.CONFIG)


def fetch_model(source: str, revision: str = "main", progress: bool = False) -> Path:
    if not is_folder(source):
        from baton.store.weights.hub import fetch_from_hub  # the hub's client is slow to import

        return fetch_from_hub(source, revision, progress)
    folder = _absolute(source)
    if not os.path.isdir(folder):
        raise BatonError(f"The model {source} is not a folder that this user can reach (looked for {folder})")
    return folder


def fetch_adapter(source: str, revision: str) -> Path:
    if is_folder(source):
        return _absolute(source)
    from baton.store.weights.hub import fetch_adapter_from_hub

    return fetch_adapter_from_hub(source, revision)


def commit_of(source: str, folder: Path) -> str | None:
    """The hub commit in the folder that `fetch_model` or `fetch_adapter` returned. A user's own folder has none."""
    return None if is_folder(source) else folder.name


def served_name(source: str) -> str:
    if is_in_redis(source):
        return source.rstrip("/").rpartition("/")[2]
    return _absolute(source).name if is_folder(source) else source


def is_folder(source: str) -> bool:
    """Decide by the spelling alone, so that a manifest means the same in every working directory."""
    return source.startswith(("/", ".", "~"))


def _absolute(source: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(source)))
