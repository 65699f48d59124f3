"""Opens the checkpoint at a model's source: a hub id, /folder, ./folder or redis://host:port/name."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from baton.config.settings import WorkerSettings
from baton.config.spec import is_in_redis
from baton.store.weights import files
from baton.utils.errors import BatonError

if TYPE_CHECKING:
    from baton.store.weights.checkpoint import Checkpoint
    from baton.store.weights.hub import HubModel


class DownloadedModel(NamedTuple):
    config: dict[str, Any]  # without overrides
    commit: str | None  # if it came from the hub


def open_checkpoint(
    source: str,
    revision: str = "main",
    overrides: dict[str, Any] | None = None,
    tokenizer: bool = True,
    own_urls: Iterable[str] = (),
    before_download: "Callable[[Checkpoint], object] | None" = None,
) -> "Checkpoint":
    """Without `tokenizer`, a folder needs only its config and its weights, which is all that a trainer may save.

    A source in Redis gets REDIS_PASSWORD only if one of `own_urls` names its server.
    If weights must be downloaded, `before_download` first gets the checkpoint without them, and may raise.
    """
    from baton.store.weights.checkpoint import read_checkpoint  # which the base install cannot import

    if is_in_redis(source):
        from baton.store.weights.pushed import PushedModel

        return PushedModel(source, own_urls).checkpoint(overrides)
    if is_folder(source):
        return read_checkpoint(fetch_model(source), overrides, tokenizer)
    hub = _hub_model(source, revision)
    if before_download and (preview := _preview(source, hub, overrides)):
        before_download(preview)
    folder = hub.download(progress=False)
    return replace(read_checkpoint(folder, overrides, tokenizer), commit=folder.name)


def open_for_worker(
    settings: WorkerSettings,
    source: str | None = None,
    revision: str | None = None,
    tokenizer: bool = True,
    before_download: "Callable[[Checkpoint], object] | None" = None,
) -> "Checkpoint":
    """Its model, or other weights for it, with its overrides and its quantization."""

    def quantized(checkpoint: "Checkpoint") -> "Checkpoint":
        return replace(checkpoint, quantization=settings.quantization)

    place = source or settings.model, revision or settings.model_revision
    check = (lambda preview: before_download(quantized(preview))) if before_download else None
    return quantized(open_checkpoint(*place, settings.config_overrides, tokenizer, own_urls_of(settings), check))


def inspect_checkpoint(settings: WorkerSettings) -> "Checkpoint":
    """The checkpoint that a worker would open, with no weight downloaded."""
    found = _inspect(settings.model, settings.model_revision, settings.config_overrides, own_urls_of(settings))
    return replace(found, quantization=settings.quantization)


def open_draft(settings: WorkerSettings, before_download: "Callable[[Checkpoint], object]") -> "Checkpoint":
    """A worker's draft model. The model's overrides and quantization do not apply to it."""
    assert settings.draft_model
    place = settings.draft_model, settings.draft_model_revision
    return open_checkpoint(*place, own_urls=own_urls_of(settings), before_download=before_download)


def inspect_draft(settings: WorkerSettings) -> "Checkpoint":
    """As `open_draft`, with no weight downloaded."""
    assert settings.draft_model
    return _inspect(settings.draft_model, settings.draft_model_revision, None, own_urls_of(settings))


def own_urls_of(settings: WorkerSettings) -> list[str]:
    """The Redis URLs that a worker's own settings may hold. Only these are sent REDIS_PASSWORD."""
    return [settings.model, settings.draft_model or "", settings.redis_url or ""]


def download(
    source: str, revision: str, before_download: Callable[[dict[str, Any]], object] = lambda _: None
) -> DownloadedModel:
    """Download the model with a progress bar, which a worker's engine could not show.

    If weights must be downloaded, `before_download` first gets the model's config, and may raise.
    """
    if is_in_redis(source):
        return DownloadedModel(open_checkpoint(source, own_urls=[source]).config, None)
    if is_folder(source):
        folder = fetch_model(source)
        files.text_names(files.list_folder(folder), str(folder))
    else:
        if (hub := _hub_model(source, revision)).missing:
            before_download(files.read_json(hub.folder / files.CONFIG))
        folder = hub.download(progress=True)
    return DownloadedModel(files.read_json(folder / files.CONFIG), commit_of(source, folder))


def fetch_model(source: str, revision: str = "main", progress: bool = False) -> Path:
    if not is_folder(source):
        return _hub_model(source, revision).download(progress)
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


def _inspect(source: str, revision: str, overrides: dict[str, Any] | None, own_urls: list[str]) -> "Checkpoint":
    from baton.store.weights.checkpoint import read_checkpoint

    if is_in_redis(source) or is_folder(source):
        return open_checkpoint(source, revision, overrides, own_urls=own_urls)
    hub = _hub_model(source, revision)
    return replace(_preview(source, hub, overrides) or read_checkpoint(hub.folder, overrides), commit=hub.folder.name)


def _hub_model(source: str, revision: str) -> "HubModel":
    from baton.store.weights.hub import HubModel  # the hub's client is slow to import

    return HubModel(source, revision)


def _preview(source: str, hub: "HubModel", overrides: dict[str, Any] | None) -> "Checkpoint | None":
    """None if the cache has all the weights."""
    from baton.store.weights.checkpoint import preview_checkpoint

    return preview_checkpoint(source, hub.folder, headers, overrides) if (headers := hub.headers()) else None


def _absolute(source: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(source)))
