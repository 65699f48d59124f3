"""A worker's weights, KV pool and adapters, behind the real Steward, PagedHolder, AdaptedRole and slots."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from baton.core.admin import Tag, in_order
from baton.core.card import ModelCard
from baton.core.settings import WorkerSettings
from baton.core.wire import Listed
from baton.engine.adapters.slots import SlotGate, Slots
from baton.engine.loop import Engine
from baton.worker.adapters import AdaptedRole, Library
from baton.worker.paged_holder import PagedHolder
from baton.worker.role import Role
from baton.worker.steward import Steward
from baton_sim.hosting import Hosting
from baton_sim.memory import WatchedPool
from baton_sim.model import Model
from baton_sim.process import FINGERPRINT, Process
from baton_sim.visiting import Visiting

if TYPE_CHECKING:
    from baton.store.checkpoint import Checkpoint

_SETTINGS = WorkerSettings.model_construct(model=FINGERPRINT)


@dataclass(frozen=True)
class _FakeWeights:
    """An adapter or a checkpoint. It is nothing but its digest."""

    digest: str

    def fingerprint(self) -> str:
        return self.digest


class SimulatedHolder(PagedHolder):
    def __init__(self, process: Process, engine: Engine, rooms: Hosting | Visiting) -> None:
        assert isinstance(process.pool, WatchedPool) and isinstance(process.model, Model)
        self._engine, self._layout = engine, process.shape.layout
        self._pool, self._model, self._rooms = process.pool, process.model, rooms

    @property
    def released(self) -> tuple[Tag, ...]:
        gone: dict[Tag, bool] = {"weights": self._model.weights is None, "kv_cache": self._pool.released}
        return in_order([tag for tag in gone if gone[tag]])

    @property
    def readers(self) -> dict[str, Any]:
        return {}

    def check_successor(self, checkpoint: "Checkpoint") -> None:
        """All weights fit."""

    def _leave_peers(self) -> None:
        self._rooms.leave()

    def _rejoin_peers(self, fingerprint: str) -> None:
        self._rooms.rejoin(fingerprint)

    def _change_memory(self, released: tuple[Tag, ...], checkpoint: "Checkpoint | None", source: str) -> None:
        self._pool.set_released("kv_cache" in released)
        if checkpoint or "weights" in released:
            self._model.weights = checkpoint.fingerprint() if checkpoint else None


class SimulatedSteward(Steward):
    """A source of weights is their fingerprint."""

    def __init__(self, holder: SimulatedHolder, card: ModelCard) -> None:
        super().__init__(_SETTINGS, holder, card)

    def _open(self, source: str | None) -> "Checkpoint":
        return cast("Checkpoint", _FakeWeights(source or FINGERPRINT))


class Adapters:
    """In the place of a Library."""

    def __init__(self, process: Process) -> None:
        self.listed: dict[str, Listed] = {}
        self.by_digest: dict[str, _FakeWeights] = {}
        self.slots = Slots(process.shape.adapter_slots)
        self._process = process
        self.refresh()

    def refresh(self) -> None:
        digests = self._process.world.adapters
        self.listed = {name: Listed(digest) for name, digest in digests.items()}
        self.by_digest = {digest: _FakeWeights(digest) for digest in digests.values()}

    def wrap(self, role: Role, engine: Engine, model: Model) -> Role:
        def fill_slots(adapters: list[str]) -> None:
            for digest in self.slots.take(adapters):
                adapted.find(digest)
                self._process.world.tally["filled slots"] += 1

        adapted, model.fill_slots = AdaptedRole(role, engine, cast(Library, self)), fill_slots
        engine.scheduler.gates.insert(0, partial(SlotGate, self.slots.count))
        return adapted
