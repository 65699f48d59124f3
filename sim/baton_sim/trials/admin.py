"""Simulates admin changes, and applies them to workers as the router's `AdminStateSync` does."""

from dataclasses import dataclass
from typing import Literal

from msgspec import structs

from baton.protocol.admin import AdminState, MemoryTag
from baton_sim.cluster import ROUTER, Cluster
from baton_sim.workers.process import FINGERPRINT

_POLL_SECONDS = 0.5
_ADAPTER_POLL_SECONDS = 2.0  # within which every worker reads an edited list


@dataclass(frozen=True)
class AdminChange:
    at: float
    kind: Literal["release", "resume", "update weights", "replace an adapter"]
    tags: tuple[MemoryTag, ...] = ()  # to release
    name: str = ""  # of the adapter
    digest: str = ""  # of the new weights or adapter


class SimulatedAdmin:
    def __init__(self, cluster: Cluster, changes: list[AdminChange]) -> None:
        self.state = AdminState(fingerprint=FINGERPRINT)
        self.over_at = max((change.at for change in changes), default=0.0)
        self.replaced_adapters = 0
        self._cluster, self._network, self._thread = cluster, cluster.network, cluster.router.thread
        self._dispatcher = cluster.router.dispatcher
        for change in changes:
            self._thread.at(change.at, self._apply, change)

    def _apply(self, change: AdminChange) -> None:
        self._cluster.world.tally[f"change: {change.kind}"] += 1
        if change.kind == "replace an adapter":
            self._replace_adapter(change)
            return
        if not self.state.generation:
            self._thread.after(0, self._poll)
        state = structs.replace(self.state, generation=self.state.generation + 1)
        if change.kind == "update weights":
            self.state = structs.replace(state, source=change.digest, fingerprint=change.digest)
        else:
            self.state = structs.replace(state, released=change.tags)
        self._dispatcher.registry.set_admin_states({"": self.state})
        self._send_state()

    def _replace_adapter(self, change: AdminChange) -> None:
        self.replaced_adapters += 1
        self._cluster.world.adapters[change.name] = change.digest
        for worker in self._cluster.workers.values():
            worker.process.rooms.after(self._network.rng.random() ** 4 * _ADAPTER_POLL_SECONDS, worker.refresh_adapters)

    def _send_state(self) -> None:
        for connected in self._dispatcher.registry.workers:
            if connected.status.given.generation < self.state.generation:
                worker = self._cluster.workers[connected.address]
                arrives = self._network.arrival(ROUTER, connected.address, self._network.clock.now)
                worker.process.frontend.at(arrives, worker.adopt, self.state)

    def _poll(self) -> None:
        self._send_state()
        self._dispatcher.release_paused_workers(self._network.clock.now)
        self._thread.after(_POLL_SECONDS, self._poll)
