"""Handles admin requests in the engine process. All but `InspectWeights` run between two steps."""

import logging
import math
from typing import TYPE_CHECKING, Protocol

from baton.config.settings import WorkerSettings
from baton.protocol.admin import (
    AdminRequest,
    AdminResult,
    AdminState,
    ApplyAdminState,
    FlushCache,
    InspectWeights,
    MemoryTag,
    ReadWeight,
)
from baton.protocol.model_card import ModelCard
from baton.store.weights.source import open_for_worker
from baton.utils.errors import BatonError

if TYPE_CHECKING:
    from baton.layers.weights import WeightReaders
    from baton.store.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

MAX_READ_VALUES = 1 << 20


class AdminEngine(Protocol):
    @property
    def idle(self) -> bool: ...

    def flush_cache(self) -> int: ...

    def disconnect(self) -> None:
        """Closes its peers' connections, so that none keeps the address of a KV pool that is about to be freed."""

    def resume(self, fingerprint: str, reconnect: bool) -> bytes:
        """Goes on with these weights after a change. Returns the root of their block hashes."""


class ModelMemory(Protocol):
    """A worker's weights and KV pool."""

    @property
    def released(self) -> tuple[MemoryTag, ...]: ...

    @property
    def readers(self) -> "WeightReaders":
        """Only while the weights are loaded."""

    def check_successor(self, checkpoint: "Checkpoint") -> None: ...

    def change(self, released: tuple[MemoryTag, ...], checkpoint: "Checkpoint | None", source: str) -> None:
        """A checkpoint's weights replace any that are loaded. What cannot be allocated stays released."""


class AdminHandler:
    def __init__(self, settings: WorkerSettings, card: ModelCard, engine: AdminEngine, memory: ModelMemory) -> None:
        self._settings, self._fingerprint, self._engine, self._memory = settings, card.fingerprint, engine, memory
        self._revision = card.commit or settings.model_revision  # the branch may have moved since the worker loaded

    def handle(self, request: AdminRequest) -> AdminResult:
        try:
            match request:
                case InspectWeights(source):
                    return AdminResult(fingerprint=_fingerprint(self._open(source)))
                case ApplyAdminState(state):
                    return self._apply(state) if self._engine.idle else AdminResult(busy=True)
                case FlushCache():
                    return AdminResult(flushed_pages=self._engine.flush_cache())
                case ReadWeight(name, rows):
                    return self._read(name, rows)
            raise BatonError(f"The frontend should have handled {request}")
        except BatonError as error:
            return AdminResult(refusal=str(error))

    def _open(self, source: str | None) -> "Checkpoint":
        checkpoint = open_for_worker(self._settings, source, self._revision, tokenizer=False)
        self._memory.check_successor(checkpoint)
        return checkpoint

    def _apply(self, state: AdminState) -> AdminResult:
        """Disconnects from peers, flushes the KV cache, changes the memory, and reconnects."""
        memory, refusal, checkpoint = self._memory, None, None
        source, wanted = state.source, state.fingerprint
        if "weights" not in state.released and (wanted != self._fingerprint or "weights" in memory.released):
            _require(checkpoint := self._open(source), wanted)
        self._engine.disconnect()
        if "kv_cache" in state.released:
            self._engine.flush_cache()
        try:
            memory.change(state.released, checkpoint, source or self._settings.model)
            if checkpoint:
                _require(checkpoint, wanted)  # again, since a trainer may have been writing to it
        except BatonError as error:
            if checkpoint:
                memory.change(("weights", *memory.released), None, "")
            refusal = f"{str(error).rstrip('.')}. The memory of {' and '.join(memory.released)} is released."
        else:
            self._fingerprint = wanted
        root = self._engine.resume(self._fingerprint, reconnect=not memory.released)
        log.info("Weights %.16s. Released: %s", self._fingerprint, ", ".join(memory.released) or "nothing")
        return AdminResult(refusal=refusal, fingerprint=self._fingerprint, released=memory.released, root_hash=root)

    def _read(self, name: str, rows: int) -> AdminResult:
        if "weights" in self._memory.released:
            return AdminResult(refusal="The weights are released.", busy=True)
        if name not in (readers := self._memory.readers):
            raise BatonError(f"It holds no weight named {name!r:.200}. Linear biases and experts cannot be read.")
        shape, read = readers[name]
        if (rows := min(rows, shape[0])) * math.prod(shape[1:]) > MAX_READ_VALUES:
            raise BatonError(f"{rows} rows of {name} are more than {MAX_READ_VALUES} values.")
        return AdminResult(fingerprint=self._fingerprint, shape=shape, values=read(rows).float().tolist())


def _fingerprint(checkpoint: "Checkpoint") -> str:
    try:
        return checkpoint.fingerprint()
    except OSError as error:
        raise BatonError(f"Cannot read {error.filename}: {error.strerror}") from None


def _require(checkpoint: "Checkpoint", fingerprint: str) -> None:
    if _fingerprint(checkpoint) != fingerprint:
        raise BatonError(f"{checkpoint.folder} no longer has the weights that were asked for")
