"""An administrator's errands, in the engine process. All but `InspectWeights` run between two steps."""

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
from baton.store.weights.source import open_checkpoint, own_urls_of
from baton.utils.errors import BatonError

if TYPE_CHECKING:
    from baton.layers.weights import Readers
    from baton.store.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

MAX_READ_VALUES = 1 << 20


class AdminTarget(Protocol):
    """Whatever has a worker's weights and KV."""

    @property
    def idle(self) -> bool: ...

    @property
    def released(self) -> tuple[MemoryTag, ...]: ...

    @property
    def readers(self) -> "Readers": ...

    def check_successor(self, checkpoint: "Checkpoint") -> None: ...

    def change(self, released: tuple[MemoryTag, ...], checkpoint: "Checkpoint | None", source: str) -> None:
        """With a checkpoint, its weights replace any that are held. What cannot be had stays released."""

    def serve(self, fingerprint: str) -> bytes:
        """After a change, go on as these weights. Return the root of their pages' names."""

    def flush(self) -> int: ...


class AdminHandler:
    def __init__(self, settings: WorkerSettings, holder: AdminTarget, card: ModelCard) -> None:
        self._settings, self._holder, self._fingerprint = settings, holder, card.fingerprint
        self._revision = card.commit or settings.model_revision  # the branch may have moved since the worker loaded

    def do(self, errand: AdminRequest) -> AdminResult:
        try:
            match errand:
                case InspectWeights(source):
                    return AdminResult(fingerprint=_fingerprint(self._open(source)))
                case ApplyAdminState(state):
                    return self._adopt(state) if self._holder.idle else AdminResult(busy=True)
                case FlushCache():
                    return AdminResult(flushed_pages=self._holder.flush())
                case ReadWeight(name, rows):
                    return self._read(name, rows)
            raise BatonError(f"{errand} is the front's to answer")
        except BatonError as error:
            return AdminResult(refusal=str(error))

    def _open(self, source: str | None) -> "Checkpoint":
        settings = self._settings
        checkpoint = open_checkpoint(
            source or settings.model, self._revision, settings.config_overrides, False, own_urls_of(settings)
        )
        self._holder.check_successor(checkpoint)
        return checkpoint

    def _adopt(self, state: AdminState) -> AdminResult:
        holder, refusal, checkpoint = self._holder, None, None
        source, wanted = state.source, state.fingerprint
        if "weights" not in state.released and (wanted != self._fingerprint or "weights" in holder.released):
            _require(checkpoint := self._open(source), wanted)
        try:
            holder.change(state.released, checkpoint, source or self._settings.model)
            if checkpoint:
                _require(checkpoint, wanted)  # again, since a trainer may have been writing to it
        except BatonError as error:
            if checkpoint:
                holder.change(("weights", *holder.released), None, "")
            refusal = f"{str(error).rstrip('.')}. The memory of {' and '.join(holder.released)} is released."
        else:
            self._fingerprint = wanted
        root = holder.serve(self._fingerprint)
        log.info("Weights %.16s. Released: %s", self._fingerprint, ", ".join(holder.released) or "nothing")
        return AdminResult(refusal=refusal, fingerprint=self._fingerprint, released=holder.released, root_hash=root)

    def _read(self, name: str, rows: int) -> AdminResult:
        if "weights" in self._holder.released:
            return AdminResult(refusal="The weights are released.", busy=True)
        if name not in (readers := self._holder.readers):
            raise BatonError(
                f"It holds no weight named {name!r:.200}. Linear layers' biases and experts cannot be read."
            )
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
