"""Injects faults into a trial. Faults come in incidents: a few in a row, around one pair of workers."""

import random
from dataclasses import dataclass, replace
from typing import Literal, get_args

from baton_sim.cluster import ROUTER, Cluster
from baton_sim.workers.process import WorkerProcessState
from baton_sim.workers.writes import ORPHAN_SECONDS, SimulatedWrite

Kind = Literal[
    "kill",
    "power loss",
    "lose a machine",
    "drain",
    "freeze",
    "freeze the engine process",
    "hang the engine",
    "cut the pair",
    "cut the data path",
    "cut from the router",
    "cut off",
    "reset a connection",
    "fail a write",
    "hold back a write, and kill its writer",
    "stop Redis",
]
KINDS: tuple[Kind, ...] = get_args(Kind)
_MOVE_SECONDS = 0.2  # about as long as a move takes


@dataclass(frozen=True)
class Fault:
    kind: Kind
    on_prefill: bool
    delay: float  # from the start of its incident
    seconds: float  # that it lasts, if it is of a kind that does


@dataclass(frozen=True)
class Incident:
    at: float
    during_write: bool  # it waits for the next WRITE, since few moments picked at random would fall in one
    faults: list[Fault]
    during_move: bool = False  # It waits for the next move, and then perhaps for a WRITE.


class FaultInjector:
    def __init__(self, cluster: Cluster, incidents: list[Incident], rng: random.Random) -> None:
        self.injected = 0
        self.over_at = 0.0  # when every fault that has been set will have ended
        self._cluster = cluster
        self._network = cluster.network
        self._rng = rng
        self._armed: list[Incident] = []
        self._awaiting_move: list[Incident] = []
        self._stopped = False
        cluster.world.before_write = self._on_write
        for incident in incidents:
            self._network.kernel.at(incident.at, self._begin, incident)

    def stop(self) -> None:
        """Begin no more incidents."""
        self._stopped = True

    def on_copy(self, source: str, target: str) -> None:
        """The router has asked for a stream's KV to be copied between these machines."""
        if self._awaiting_move:
            incident = replace(self._awaiting_move.pop(), during_move=False)
            if incident.during_write:
                self._armed.append(incident)
            else:
                self._network.kernel.after(self._rng.random() * _MOVE_SECONDS, self._schedule, incident, source, target)

    def _begin(self, incident: Incident) -> None:
        if incident.during_move:
            self._awaiting_move.append(incident)
            return
        if incident.during_write:
            self._armed.append(incident)
            return
        workers = list(self._cluster.workers.values())
        decode = self._rng.choice([each for each in workers if each.role == "decode"])
        prefill = self._rng.choice([each for each in workers if each.role == "prefill"] or workers)
        self._schedule(incident, prefill.process.machine, decode.process.machine, None)

    def _on_write(self, write: SimulatedWrite) -> None:
        if self._armed:
            self._schedule(self._armed.pop(), write.source.machine, write.target.machine, write)

    def _schedule(self, incident: Incident, prefill: str, decode: str, write: SimulatedWrite | None = None) -> None:
        for fault in [] if self._stopped else incident.faults:
            self.over_at = max(self.over_at, self._cluster.clock.now + fault.delay + fault.seconds)
            machine, partner = (prefill, decode) if fault.on_prefill else (decode, prefill)
            self._network.kernel.after(fault.delay, self._inject, fault, machine, partner, write)

    def _inject(self, fault: Fault, machine: str, partner: str, write: SimulatedWrite | None) -> None:
        self.injected += 1
        self._cluster.world.tally[f"fault: {fault.kind}"] += 1
        worker, network = self._cluster.workers[machine], self._network
        process = worker.process
        connected = self._cluster.router.dispatcher.registry.workers
        moving = any(each.copies and each.status.id == process.name for each in connected)
        self._cluster.world.tally[f"faults in mid-move: {worker.role}"] += moving
        match fault.kind:
            case "kill":
                process.die()
            case "lose a machine" if worker.role == "prefill":
                process.lose_machine()
            case "power loss" | "lose a machine":
                network.cut({machine}, fault.seconds)
                process.die(power_lost=True)
            case "drain":
                process.frontend.after(0, worker.drain)
            case "freeze" | "freeze the engine process" | "hang the engine":
                self._freeze(process, fault)
            case "cut the pair" | "cut the data path":
                network.cut({machine, partner}, fault.seconds, data_only=fault.kind == "cut the data path")
            case "cut from the router":
                network.cut({machine, ROUTER}, fault.seconds)
            case "cut off":
                network.cut({machine}, fault.seconds)
            case "reset a connection" if write:
                write.socket.reset()
            case "reset a connection" if network.sockets[machine]:
                self._rng.choice(network.sockets[machine]).reset()
            case "fail a write" if write:
                write.fail(lands_after=self._rng.random() ** 4 * ORPHAN_SECONDS)
            case "hold back a write, and kill its writer" if write:
                write.hold_back(self._rng.random() ** 3 * ORPHAN_SECONDS)
                write.source.die()
            case "stop Redis":
                self._cluster.world.redis_down_until = self._cluster.clock.now + fault.seconds

    def _freeze(self, process: WorkerProcessState, fault: Fault) -> None:
        count = {"hang the engine": 1, "freeze the engine process": 2}.get(fault.kind, 3)
        for thread in [process.engine, process.rooms, process.frontend][:count]:
            thread.freeze()
            self._network.kernel.after(fault.seconds, thread.thaw)
