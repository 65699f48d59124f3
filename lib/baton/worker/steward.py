"""An administrator's errands, in the engine process. All but `Inspect` run between two steps."""

import logging
import math
from typing import TYPE_CHECKING, Protocol

from baton.core.admin import AdminState, Adopt, Errand, Flush, Inspect, Outcome, ReadWeight, Tag
from baton.core.card import ModelCard
from baton.core.errors import BatonError
from baton.core.settings import WorkerSettings
from baton.store.source import open_checkpoint, own_urls_of

if TYPE_CHECKING:
    from baton.engine.model.weights import Readers
    from baton.store.checkpoint import Checkpoint

log = logging.getLogger(__name__)

MAX_READ_VALUES = 1 << 20


class Holder(Protocol):
    """Whatever has a worker's weights and KV."""

    @property
    def idle(self) -> bool: ...

    @property
    def released(self) -> tuple[Tag, ...]: ...

    @property
    def readers(self) -> "Readers": ...

    def check_successor(self, checkpoint: "Checkpoint") -> None: ...

    def change(self, released: tuple[Tag, ...], checkpoint: "Checkpoint | None", source: str) -> None:
        """With a checkpoint, its weights replace any that are held. What cannot be had stays released."""

    def serve(self, fingerprint: str) -> bytes:
        """After a change, go on as these weights. Return the root of their pages' names."""

    def flush(self) -> int: ...


class Steward:
    def __init__(self, settings: WorkerSettings, holder: Holder, card: ModelCard) -> None:
        self._settings, self._holder, self._fingerprint = settings, holder, card.fingerprint
        self._revision = card.commit or settings.model_revision  # the branch may have moved since the worker loaded

    def do(self, errand: Errand) -> Outcome:
        try:
            match errand:
                case Inspect(source):
                    return Outcome(fingerprint=_fingerprint(self._open(source)))
                case Adopt(state):
                    return self._adopt(state) if self._holder.idle else Outcome(busy=True)
                case Flush():
                    return Outcome(flushed_pages=self._holder.flush())
                case ReadWeight(name, rows):
                    return self._read(name, rows)
            raise BatonError(f"{errand} is the front's to answer")
        except BatonError as error:
            return Outcome(refusal=str(error))

    def _open(self, source: str | None) -> "Checkpoint":
        settings = self._settings
        checkpoint = open_checkpoint(
            source or settings.model, self._revision, settings.config_overrides, False, own_urls_of(settings)
        )
        self._holder.check_successor(checkpoint)
        return checkpoint

    def _adopt(self, state: AdminState) -> Outcome:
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
        return Outcome(refusal=refusal, fingerprint=self._fingerprint, released=holder.released, root_hash=root)

    def _read(self, name: str, rows: int) -> Outcome:
        if "weights" in self._holder.released:
            return Outcome(refusal="The weights are released.", busy=True)
        if name not in (readers := self._holder.readers):
            raise BatonError(
                f"It holds no weight named {name!r:.200}. Linear layers' biases and experts cannot be read."
            )
        shape, read = readers[name]
        if (rows := min(rows, shape[0])) * math.prod(shape[1:]) > MAX_READ_VALUES:
            raise BatonError(f"{rows} rows of {name} are more than {MAX_READ_VALUES} values.")
        return Outcome(fingerprint=self._fingerprint, shape=shape, values=read(rows).float().tolist())


def _fingerprint(checkpoint: "Checkpoint") -> str:
    try:
        return checkpoint.fingerprint()
    except OSError as error:
        raise BatonError(f"Cannot read {error.filename}: {error.strerror}") from None


def _require(checkpoint: "Checkpoint", fingerprint: str) -> None:
    if _fingerprint(checkpoint) != fingerprint:
        raise BatonError(f"{checkpoint.folder} no longer has the weights that were asked for")
