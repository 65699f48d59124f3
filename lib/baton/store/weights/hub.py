"""Downloads models from the Hugging Face hub into the cache that its other clients share.

transformers leaves only the files that it needed in that cache, and most of a checkpoint's text files are optional.
So a snapshot counts as complete only with the commit's list of files, or if the whole repository was downloaded.
"""

import json
import logging
import os
import sys
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub  # which imports its API client on first use, so a start from the cache does without
from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from tqdm import tqdm

from baton.protocol.pool_state import is_commit
from baton.store.weights import files
from baton.utils.errors import BatonError

# How long the hub may take to say which commit a revision is. A complete copy in the cache makes waiting pointless.
TIMEOUT_SECONDS = 30
CACHED_TIMEOUT_SECONDS = 2
# If the cache is read-only, this environment variable names the verified snapshot, for a process and its children.
CHECKED_VARIABLE = "BATON_WHOLE_SNAPSHOT"
_OWN_LISTS, _CLIENT_LISTS = "baton", "trees"  # folders of file lists. `hf download` fills the second.

log = logging.getLogger(__name__)


def fetch_from_hub(model: str, revision: str, progress: bool) -> Path:
    try:
        validate_repo_id(model)
    except errors.HFValidationError:
        raise BatonError(f"The model {model!r} is not a hub id (owner/name), /folder, ./folder or redis://") from None
    found = _cached_snapshot(model, revision)
    cached = found if found and _is_complete(found) else None
    if cached and (constants.HF_HUB_OFFLINE or is_commit(revision)):
        return cached
    try:
        return _download(model, revision, progress, CACHED_TIMEOUT_SECONDS if cached else TIMEOUT_SECONDS)
    except Exception as error:  # the client's HTTP library and its downloader share no narrower class
        reason = _explain(error, model, revision)
    if found and not cached:
        raise BatonError(
            f"{reason.rstrip('.')}. The copy in {found} is not known to have every file. Where the hub can be reached, "
            f"start Baton on this cache once or run `hf download {model} --revision {revision}`."
        )
    if not cached:
        raise BatonError(reason)
    log.warning("Using the cached copy of %s. %s", model, reason)
    return cached


def fetch_adapter_from_hub(adapter: str, revision: str) -> Path:
    """If the hub cannot be reached, its client falls back on the cache."""
    wanted = [files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS]
    try:
        return Path(huggingface_hub.snapshot_download(adapter, revision=revision, allow_patterns=wanted))
    except errors.HFValidationError:
        raise BatonError(f"{adapter!r} is not a hub id (owner/name), /folder or ./folder") from None
    except Exception as error:  # as above
        raise BatonError(_explain(error, adapter, revision)) from None


def _cached_snapshot(model: str, revision: str) -> Path | None:
    with suppress(OSError):
        if isinstance(config := try_to_load_from_cache(model, files.CONFIG, revision=revision), str):
            return Path(config).parent
    return None


def _download(model: str, revision: str, progress: bool, timeout: float) -> Path:
    info = huggingface_hub.HfApi().model_info(model, revision=revision, timeout=timeout)
    names = {file.rfilename for file in info.siblings or []}

    def fetch(name: str, advance: Callable[[float], object] = lambda _: None) -> Path:
        return Path(hf_hub_download(model, name, revision=info.sha, tqdm_class=_reporting_to(advance)))

    sharded = files.is_sharded(names, model)
    texts = files.text_names(names, model)
    snapshot = fetch(files.CONFIG).parent
    weights = files.shard_names(fetch(files.WEIGHTS_INDEX)) if sharded else [files.WEIGHTS]
    if absent := [name for name in weights if name not in names]:
        raise BatonError(f"{model} has no {absent[0]}, which its {files.WEIGHTS_INDEX} lists")
    # Weights come last, so that a snapshot that has them all lacks no optional file either.
    missing = [name for name in texts + weights if not (snapshot / name).exists()]
    shown = missing if progress else []
    total = sum(hf_hub_download(model, name, revision=info.sha, dry_run=True).file_size or 0 for name in shown)
    with tqdm(desc=model, total=total, unit="B", unit_scale=True, file=sys.stderr, disable=not shown) as bar:
        for name in missing:
            fetch(name, bar.update)
    try:
        _write_atomically(_list_path(snapshot, _OWN_LISTS), json.dumps({"files": sorted(names)}))
    except OSError:
        os.environ[CHECKED_VARIABLE] = str(snapshot)
    if revision != info.sha:  # The ref moves last, so that an interrupted update leaves it on a complete snapshot.
        with suppress(OSError):  # The cache may be read-only.
            _write_atomically(snapshot.parent.parent / "refs" / revision, snapshot.name)
    return snapshot


def _reporting_to(advance: Callable[[float], object]) -> Any:
    """A tqdm class that forwards progress to `advance`, in place of the client's bar for each file."""

    class Reporter(tqdm):  # type: ignore[type-arg]
        def __init__(self, **options: Any) -> None:
            super().__init__(disable=True)
            advance(options.get("initial", 0))

        def update(self, n: float | None = 1) -> None:
            advance(n or 0)

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Without these two, a Xet download opens a second bar for the same bytes."""

        set_transfer_postfix_str = update_transfer

    return Reporter


def _explain(error: Exception, model: str, revision: str) -> str:
    match error:
        case BatonError():
            return str(error)
        case errors.GatedRepoError():
            return f"{model} is gated. Accept its terms on the hub, and set HF_TOKEN to a token of that account."
        case errors.RepositoryNotFoundError():
            advice = f"For the folder, write ./{model}" if os.path.isdir(model) else "If it is private, set HF_TOKEN."
            return f"The hub has no model {model}. {advice}"
        case errors.RevisionNotFoundError():
            return f"{model} has no revision {revision!r}"
        case errors.OfflineModeIsEnabled():
            cache = constants.HF_HUB_CACHE
            return f"HF_HUB_OFFLINE is set, and {cache} has no complete copy of {model} at revision {revision!r}"
        case OSError(filename=str()):
            return f"Cannot download {model}: {error.filename}: {error.strerror}. HF_HOME names the cache's folder."
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    return f"Cannot download {model} from the hub: {' '.join(str(cause).split()) or type(cause).__name__}"


def _is_complete(snapshot: Path) -> bool:
    try:
        listed = _listed_names(snapshot)
        names = listed or files.list_folder(snapshot)
        texts = [snapshot / name for name in files.text_names(names, str(snapshot))]
        if not all(path.exists() for path in texts + files.weight_paths(snapshot, names)):
            return False
        return bool(listed) or os.getenv(CHECKED_VARIABLE) == str(snapshot) or _is_whole_repository(snapshot, names)
    except (OSError, BatonError):
        return False


def _write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(uuid.uuid4().hex)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary.write_text(text)
    temporary.replace(path)


def _list_path(snapshot: Path, folder: str) -> Path:
    return snapshot.parent.parent / folder / f"{snapshot.name}.json"


def _listed_names(snapshot: Path) -> set[str]:
    for folder in (_OWN_LISTS, _CLIENT_LISTS):
        with suppress(BatonError):
            if isinstance(names := files.read_json(_list_path(snapshot, folder)).get("files"), list | dict):
                return set(map(str, names))
    return set()


def _is_whole_repository(snapshot: Path, present: Collection[str]) -> bool:
    """Every repository has a .gitattributes, which no loader asks for. An interrupted download leaves a blob."""
    return ".gitattributes" in present and not any(snapshot.parent.parent.glob("blobs/*.incomplete"))
