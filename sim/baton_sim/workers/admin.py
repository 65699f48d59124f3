"""A worker's weights, KV pool and adapters, behind the real AdminHandler, PagedAdminTarget, AdaptedRole and slots."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from baton.config.settings import WorkerSettings
from baton.engine.loop import Engine
from baton.engine.lora.slots import LoRASlotGate, LoRASlots
from baton.protocol.admin import MemoryTag, sorted_tags
from baton.protocol.model_card import ModelCard
from baton.protocol.wire import AdapterStatus
from baton.worker.core.admin import AdminHandler
from baton.worker.core.connector import Role
from baton.worker.core.lora import AdaptedRole, LoRARegistry
from baton.worker.core.paged_holder import PagedAdminTarget
from baton_sim.workers.memory import CheckedPool
from baton_sim.workers.model import CheckedModel
from baton_sim.workers.process import FINGERPRINT, Process
from baton_sim.workers.receiver import SimulatedRoomClient
from baton_sim.workers.sender import SimulatedRoomServer

if TYPE_CHECKING:
    from baton.store.weights.checkpoint import Checkpoint

_SETTINGS = WorkerSettings.model_construct(model=FINGERPRINT)


@dataclass(frozen=True)
class _FakeWeights:
    """An adapter or a checkpoint. It is nothing but its digest."""

    digest: str

    def fingerprint(self) -> str:
        return self.digest


class SimulatedAdminTarget(PagedAdminTarget):
    def __init__(self, process: Process, engine: Engine, rooms: SimulatedRoomServer | SimulatedRoomClient) -> None:
        assert isinstance(process.pool, CheckedPool) and isinstance(process.model, CheckedModel)
        self._engine, self._layout = engine, process.shape.layout
        self._pool, self._model, self._rooms = process.pool, process.model, rooms

    @property
    def released(self) -> tuple[MemoryTag, ...]:
        gone: dict[MemoryTag, bool] = {"weights": self._model.weights is None, "kv_cache": self._pool.released}
        return sorted_tags([tag for tag in gone if gone[tag]])

    @property
    def readers(self) -> dict[str, Any]:
        return {}

    def check_successor(self, checkpoint: "Checkpoint") -> None:
        """All weights fit."""

    def _leave_peers(self) -> None:
        self._rooms.leave()

    def _rejoin_peers(self, fingerprint: str) -> None:
        self._rooms.rejoin(fingerprint)

    def _change_memory(self, released: tuple[MemoryTag, ...], checkpoint: "Checkpoint | None", source: str) -> None:
        self._pool.set_released("kv_cache" in released)
        if checkpoint or "weights" in released:
            self._model.weights = checkpoint.fingerprint() if checkpoint else None


class SimulatedAdminHandler(AdminHandler):
    """A source of weights is their fingerprint."""

    def __init__(self, holder: SimulatedAdminTarget, card: ModelCard) -> None:
        super().__init__(_SETTINGS, holder, card)

    def _open(self, source: str | None) -> "Checkpoint":
        return cast("Checkpoint", _FakeWeights(source or FINGERPRINT))


class SimulatedLoRARegistry:
    """In the place of a LoRARegistry."""

    def __init__(self, process: Process) -> None:
        self.listed: dict[str, AdapterStatus] = {}
        self.by_digest: dict[str, _FakeWeights] = {}
        self.slots = LoRASlots(process.shape.adapter_slots)
        self._process = process
        self.refresh()

    def refresh(self) -> None:
        digests = self._process.world.adapters
        self.listed = {name: AdapterStatus(digest) for name, digest in digests.items()}
        self.by_digest = {digest: _FakeWeights(digest) for digest in digests.values()}

    def wrap(self, role: Role, engine: Engine, model: CheckedModel) -> Role:
        def fill_slots(adapters: list[str]) -> None:
            for digest in self.slots.take(adapters):
                adapted.find(digest)
                self._process.world.tally["filled slots"] += 1

        adapted, model.fill_slots = AdaptedRole(role, engine, cast(LoRARegistry, self)), fill_slots
        engine.scheduler.gates.insert(0, partial(LoRASlotGate, self.slots.count))
        return adapted
