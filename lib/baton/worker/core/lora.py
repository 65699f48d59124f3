"""Keeps LoRA adapters in host memory: those that the adapters file lists, and those that a job still uses."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from baton.config.adapters_file import read_adapters
from baton.config.spec import AdapterSpec
from baton.protocol.job import Job
from baton.protocol.pool_state import adapter_key, is_commit
from baton.protocol.wire import AdapterStatus
from baton.store.weights import files
from baton.store.weights.source import commit_of, fetch_adapter, is_folder
from baton.utils.errors import BatonError

if TYPE_CHECKING:
    from baton.engine.lora.peft import LoRAWeights

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
RETRY_SECONDS = 30.0  # before an adapter that could not be fetched is tried again


class LoRARefCounter:
    """The engine's view of the adapters. A job keeps its adapter even if that leaves the list."""

    def __init__(self) -> None:
        self.available: dict[str, LoRAWeights] = {}  # by digest
        self._in_use: dict[str, LoRAWeights] = {}  # by job id

    def update(self, adapters: Iterable["LoRAWeights"]) -> None:
        """Any thread may call this, since the dictionary is replaced whole."""
        self.available = {each.digest: each for each in adapters}

    def acquire(self, job: Job) -> bool:
        if adapter := self.available.get(job.adapter):
            self._in_use[job.id] = adapter
        return adapter is not None

    def release(self, job_id: str) -> None:
        self._in_use.pop(job_id, None)

    def find(self, digest: str) -> "LoRAWeights":
        return next(each for each in self._in_use.values() if each.digest == digest)


class _Entry(NamedTuple):
    version: object  # changes whenever the adapter may have
    adapter: "LoRAWeights | None" = None
    status: AdapterStatus = AdapterStatus()
    retry_at: float = math.inf


class LoRARegistry:
    """Polls the adapters file on a thread of its own, and loads what it lists."""

    def __init__(
        self,
        path: Path,
        model_name: str,
        read: Callable[[Path, Iterable["LoRAWeights"]], "LoRAWeights"],
        manager: LoRARefCounter,
        report: Callable[[dict[str, AdapterStatus]], None],
    ) -> None:
        self._manager = manager
        self._path, self._model_name, self._read, self._report = path, model_name, read, report
        self._wanted: list[AdapterSpec] = []
        self._stamp: object = None
        self._entries: dict[str, _Entry] = {}
        self._versions: dict[str, object] = {}  # at the last poll

    def start(self) -> None:
        """Returns once the present list is loaded, so that a new worker never lacks an adapter."""
        self.refresh()
        threading.Thread(target=self._poll, name="adapters", daemon=True).start()

    def refresh(self) -> None:
        self._read_list()
        self._publish({each.name: self._entries.get(each.name, _Entry(None)) for each in self._wanted})
        before, self._versions = self._versions, {spec.name: _version(spec) for spec in self._wanted}
        for spec in self._wanted:
            entry, version = self._entries[spec.name], self._versions[spec.name]
            settled = version == before.get(spec.name, version)  # Otherwise its files may be half replaced.
            if settled and (entry.version != version or entry.retry_at < time.monotonic()):
                entry = self._load(spec, version, entry.status.refusal)
                if _version(spec) == version:
                    self._publish(self._entries | {spec.name: entry})

    def _poll(self) -> NoReturn:
        while True:
            time.sleep(POLL_SECONDS)
            self.refresh()

    def _read_list(self) -> None:
        if (stamp := _stamp(self._path)) != self._stamp:
            self._stamp = stamp
            try:
                self._wanted = read_adapters(self._path)
            except BatonError as error:
                log.error("The adapters stay as they were. %s", error)

    def _load(self, spec: AdapterSpec, version: object, last_refusal: str | None) -> _Entry:
        folder = None
        try:
            folder = fetch_adapter(spec.source, spec.revision)
            if spec.name == self._model_name:
                raise BatonError("It has the name of the model itself")
            adapter = self._read(folder, self._manager.available.values())
        except BatonError as error:
            if str(error) != last_refusal:
                log.error("Cannot serve the adapter %s: %s", spec.name, error)
            retry_at = math.inf if folder else time.monotonic() + RETRY_SECONDS
            return _Entry(version, None, AdapterStatus(refusal=str(error)[:1000]), retry_at)
        log.info("Loaded the adapter %s", spec.name)
        commit = None if is_commit(spec.revision) else commit_of(spec.source, folder)
        resolved = (adapter_key(spec), commit) if commit else None
        return _Entry(version, adapter, AdapterStatus(adapter.digest, resolved=resolved))

    def _publish(self, entries: dict[str, _Entry]) -> None:
        old = self._entries
        if entries.keys() == old.keys() and all(entries[name] is old[name] for name in old):
            return
        self._entries = entries
        self._manager.update(each.adapter for each in entries.values() if each.adapter)
        self._report({name: each.status for name, each in entries.items()})


def _version(spec: AdapterSpec) -> object:
    """A local adapter is read again when its files change, and one from the hub only when its entry does."""
    names = (files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS) if is_folder(spec.source) else ()
    return spec, [_stamp(fetch_adapter(spec.source, spec.revision) / name) for name in names]


def _stamp(path: Path) -> object:
    with suppress(OSError, ValueError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
