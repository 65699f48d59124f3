"""A simulated worker's weights and KV pool, behind the real AdminHandler."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from baton.config.settings import WorkerSettings
from baton.protocol.admin import MemoryTag, sorted_tags
from baton.worker.core.admin import AdminHandler
from baton_sim.workers.memory import CheckedPool
from baton_sim.workers.model import CheckedModel
from baton_sim.workers.process import FINGERPRINT

if TYPE_CHECKING:
    from baton.store.weights.checkpoint import Checkpoint

SETTINGS = WorkerSettings.model_construct(model=FINGERPRINT)


@dataclass(frozen=True)
class FakeWeights:
    """An adapter or a checkpoint. It is nothing but its digest."""

    digest: str

    def fingerprint(self) -> str:
        return self.digest


class SimulatedMemory:
    def __init__(self, pool: CheckedPool, model: CheckedModel) -> None:
        self._pool, self._model = pool, model
        self.readers: dict[str, Any] = {}

    @property
    def released(self) -> tuple[MemoryTag, ...]:
        gone: dict[MemoryTag, bool] = {"weights": self._model.weights is None, "kv_cache": self._pool.released}
        return sorted_tags([tag for tag in gone if gone[tag]])

    def check_successor(self, checkpoint: "Checkpoint") -> None:
        """All weights fit."""

    def change(self, released: tuple[MemoryTag, ...], checkpoint: "Checkpoint | None", source: str) -> None:
        self._pool.set_released("kv_cache" in released)
        if checkpoint or "weights" in released:
            self._model.weights = checkpoint.fingerprint() if checkpoint else None


class SimulatedAdminHandler(AdminHandler):
    """A source of weights is their fingerprint."""

    def _open(self, source: str | None) -> "Checkpoint":
        return cast("Checkpoint", FakeWeights(source or FINGERPRINT))
