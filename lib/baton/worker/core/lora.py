"""Keeps the listed adapters in memory, and one that has left the list for as long as a job uses it."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from baton.config.adapters_file import read_adapters
from baton.config.spec import AdapterSpec
from baton.engine.loop import Engine
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.job import Failed
from baton.protocol.pool_state import adapter_key, is_commit
from baton.protocol.wire import AdapterStatus, Dispatch
from baton.store.weights import files
from baton.store.weights.source import commit_of, fetch_adapter, is_folder
from baton.utils.errors import BatonError
from baton.worker.core.connector import Role, WrappedRole

if TYPE_CHECKING:
    from baton.engine.lora.peft import Adapter

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
RETRY_SECONDS = 30.0  # of one that could not be fetched


@dataclass(frozen=True)
class _Entry:
    origin: object  # which changes when the adapter may have
    adapter: "Adapter | None" = None
    refusal: str | None = None
    retry_at: float = math.inf
    resolved: tuple[str, str] | None = None  # as in AdapterStatus

    def listed(self) -> AdapterStatus:
        return AdapterStatus(self.adapter.digest if self.adapter else "", self.refusal, self.resolved)


class LoRARegistry:
    """One thread calls `refresh`. The engine's only reads `by_digest`, which is replaced whole."""

    def __init__(
        self,
        path: Path,
        model_name: str,
        read: Callable[[Path, Iterable["Adapter"]], "Adapter"],
        report: Callable[[dict[str, AdapterStatus]], None],
    ) -> None:
        self.by_digest: dict[str, Adapter] = {}
        self._path, self._model_name, self._read, self._report = path, model_name, read, report
        self._wanted: list[AdapterSpec] = []
        self._stamp: object = None
        self._entries: dict[str, _Entry] = {}
        self._origins: dict[str, object] = {}  # at the last look

    def start(self) -> None:
        """It returns once the present list is loaded, so that a new worker never lacks an adapter."""
        self.refresh()
        threading.Thread(target=self._follow, name="adapters", daemon=True).start()

    def refresh(self) -> None:
        self._read_list()
        self._publish({each.name: self._entries.get(each.name, _Entry(None)) for each in self._wanted})
        before, self._origins = self._origins, {spec.name: _origin(spec) for spec in self._wanted}
        for spec in self._wanted:
            entry, origin = self._entries[spec.name], self._origins[spec.name]
            settled = origin == before.get(spec.name, origin)  # else its files may be half replaced
            if settled and (entry.origin != origin or entry.retry_at < time.monotonic()):
                entry = self._load(spec, origin, entry.refusal)
                if _origin(spec) == origin:
                    self._publish(self._entries | {spec.name: entry})

    def _follow(self) -> NoReturn:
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

    def _load(self, spec: AdapterSpec, origin: object, last_refusal: str | None) -> _Entry:
        folder = None
        try:
            folder = fetch_adapter(spec.source, spec.revision)
            if spec.name == self._model_name:
                raise BatonError("It has the name of the model itself")
            adapter = self._read(folder, self.by_digest.values())
        except BatonError as error:
            if str(error) != last_refusal:
                log.error("Cannot serve the adapter %s: %s", spec.name, error)
            return _Entry(origin, None, str(error)[:1000], math.inf if folder else time.monotonic() + RETRY_SECONDS)
        log.info("Loaded the adapter %s", spec.name)
        commit = None if is_commit(spec.revision) else commit_of(spec.source, folder)
        return _Entry(origin, adapter, resolved=(adapter_key(spec), commit) if commit else None)

    def _publish(self, entries: dict[str, _Entry]) -> None:
        if entries.keys() == self._entries.keys() and all(
            entries[name] is each for name, each in self._entries.items()
        ):
            return
        self._entries = entries
        self.by_digest = {each.adapter.digest: each.adapter for each in entries.values() if each.adapter}
        self._report({name: each.listed() for name, each in entries.items()})


class AdaptedRole(WrappedRole):
    """Either role, whose jobs hold on to their adapters."""

    def __init__(self, role: Role, engine: Engine, library: LoRARegistry | None) -> None:
        super().__init__(role)
        self._scheduler, self._library = engine.scheduler, library
        self._held: dict[str, Adapter] = {}  # by job id

    def find(self, digest: str) -> "Adapter":
        return next(each for each in self._held.values() if each.digest == digest)

    def submit(self, dispatch: Dispatch) -> Sequence:
        job, sequence = dispatch.job, self._role.submit(dispatch)
        if self._library and (adapter := self._library.by_digest.get(job.adapter)):
            self._held[job.id] = adapter
        elif job.adapter:
            self._scheduler.fail(sequence, Failed("unavailable", "This worker does not have the request's adapter."))
        return sequence

    def close(self, job_id: str) -> None:
        self._role.close(job_id)
        self._held.pop(job_id, None)


def _origin(spec: AdapterSpec) -> object:
    """A folder is read again when its files change, and the hub only when the list does."""
    names = (files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS) if is_folder(spec.source) else ()
    return spec, [_stamp(fetch_adapter(spec.source, spec.revision) / name) for name in names]


def _stamp(path: Path) -> object:
    with suppress(OSError, ValueError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
