"""Downloads models from the Hugging Face hub into the cache that its other clients share.

transformers leaves only the files that it needed in that cache, and most of a checkpoint's text files are optional.
So a snapshot counts as complete only with the commit's list of files, or if the whole repository was downloaded.
"""

import json
import logging
import os
import sys
import uuid
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub  # which imports its API client on first use, so a start from the cache does without
from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    validate_repo_id,
)
from tqdm import tqdm

from baton.protocol.pool_state import is_commit
from baton.store.weights import files
from baton.store.weights.headers import TensorHeader, read_header
from baton.utils.errors import BatonError

# How long the hub may take to say which commit a revision is. A complete copy in the cache makes waiting pointless.
TIMEOUT_SECONDS = 30
CACHED_TIMEOUT_SECONDS = 2
HEADERS_AT_ONCE = 32
# If the cache is read-only, this environment variable names the verified snapshot, for a process and its children.
CHECKED_VARIABLE = "BATON_WHOLE_SNAPSHOT"
_OWN_LISTS, _CLIENT_LISTS = "baton", "trees"  # folders of file lists. `hf download` fills the second.

log = logging.getLogger(__name__)


class HubModel:
    """One commit of a model. The constructor downloads its text files and its index, and no weights.

    If the hub fails at any step and the cache has a complete copy of the revision, that copy takes its place.
    """

    folder: Path  # the snapshot in the cache. Its name is the commit.

    def __init__(self, model: str, revision: str) -> None:
        try:
            validate_repo_id(model)
        except errors.HFValidationError:
            raise BatonError(
                f"The model {model!r} is not a hub id (owner/name), /folder, ./folder or redis://"
            ) from None
        self._model, self._revision = model, revision
        self.missing: list[str] = []  # the weight files that the cache lacks
        self._found = _cached_snapshot(model, revision)
        self._cached = self._found if self._found and _is_complete(self._found) else None
        if self._cached and (constants.HF_HUB_OFFLINE or is_commit(revision)):
            self.folder = self._cached
            return
        with self._or_cached():
            self._fetch_texts(CACHED_TIMEOUT_SECONDS if self._cached else TIMEOUT_SECONDS)

    def headers(self) -> dict[str, dict[str, TensorHeader]]:
        """The header of each missing weight file, by range requests."""
        with self._or_cached(), ThreadPoolExecutor(HEADERS_AT_ONCE) as threads:
            return dict(zip(self.missing, threads.map(self._header, self.missing), strict=True))
        return {}

    def download(self, progress: bool) -> Path:
        """Weights come last, so that a snapshot that has them all lacks no optional file either."""
        if self.missing:
            with self._or_cached():
                self._fetch_weights(progress)
        return self.folder

    def _fetch_texts(self, timeout: float) -> None:
        info = huggingface_hub.HfApi().model_info(self._model, revision=self._revision, timeout=timeout)
        self._commit, names = info.sha, {file.rfilename for file in info.siblings or []}
        sharded = files.is_sharded(names, self._model)
        texts = files.text_names(names, self._model)
        self._names, self.folder = names, self._fetch(files.CONFIG).parent
        weights = files.shard_names(self._fetch(files.WEIGHTS_INDEX)) if sharded else [files.WEIGHTS]
        if absent := [name for name in weights if name not in names]:
            raise BatonError(f"{self._model} has no {absent[0]}, which its {files.WEIGHTS_INDEX} lists")
        for name in texts:
            if not (self.folder / name).exists():
                self._fetch(name)
        self.missing = [name for name in weights if not (self.folder / name).exists()]
        if not self.missing:
            self._record_complete()

    def _fetch_weights(self, progress: bool) -> None:
        model, shown = self._model, self.missing if progress else []
        total = sum(hf_hub_download(model, name, revision=self._commit, dry_run=True).file_size or 0 for name in shown)
        with tqdm(desc=model, total=total, unit="B", unit_scale=True, file=sys.stderr, disable=not shown) as bar:
            for name in self.missing:
                self._fetch(name, bar.update)
        self.missing = []
        self._record_complete()

    def _fetch(self, name: str, advance: Callable[[float], object] = lambda _: None) -> Path:
        return Path(hf_hub_download(self._model, name, revision=self._commit, tqdm_class=_reporting_to(advance)))

    def _header(self, name: str) -> dict[str, TensorHeader]:
        url = huggingface_hub.hf_hub_url(self._model, name, revision=self._commit)
        return read_header(partial(_read_range, url), f"{self._model}/{name}")

    def _record_complete(self) -> None:
        try:
            _write_atomically(_list_path(self.folder, _OWN_LISTS), json.dumps({"files": sorted(self._names)}))
        except OSError:
            os.environ[CHECKED_VARIABLE] = str(self.folder)
        # The ref moves last, so that an interrupted update leaves it on a complete snapshot.
        if self._revision != self._commit:
            with suppress(OSError):  # The cache may be read-only.
                _write_atomically(self.folder.parent.parent / "refs" / self._revision, self.folder.name)

    @contextmanager
    def _or_cached(self) -> Iterator[None]:
        model, revision = self._model, self._revision
        try:
            yield
            return
        except Exception as error:  # the client's HTTP library and its downloader share no narrower class
            reason = _explain(error, model, revision)
        if self._found and not self._cached:
            raise BatonError(
                f"{reason.rstrip('.')}. The copy in {self._found} is not known to have every file. Where the hub can "
                f"be reached, start Baton on this cache once or run `hf download {model} --revision {revision}`."
            )
        if not self._cached:
            raise BatonError(reason)
        log.warning("Using the cached copy of %s. %s", model, reason)
        self.folder, self.missing = self._cached, []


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


def _read_range(url: str, span: range) -> tuple[bytes, int | None]:
    """A mirror may ignore the range and send the whole file. Its connection is then closed after the range."""
    headers = build_hf_headers() | {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
    with http_stream_backoff("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return b"", None
        hf_raise_for_status(response)
        whole, content = response.status_code != HTTPStatus.PARTIAL_CONTENT, bytearray()
        size = response.headers.get("Content-Length" if whole else "Content-Range", "").rpartition("/")[2]
        first = span.start if whole else 0
        for chunk in response.iter_bytes():
            content += chunk
            # A connection can be used again only if its response was read to the end.
            if len(content) > first + len(span):
                break
    return bytes(content[first : first + len(span)]), int(size) if size.isdecimal() else None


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
