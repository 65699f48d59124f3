"""What the parts of one simulated worker share."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from baton.engine.lora.slots import LoRASlots
from baton.engine.scheduler.scheduler import SchedulerConfig
from baton.protocol.block_hash import block_key
from baton.protocol.job import Job
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.protocol.step_cost import StepCostModel
from baton.transfer.messages import PeerIdentity
from baton.worker.core.lora import LoRARefCounter
from baton_sim.clock import Action, Thread
from baton_sim.network import Network
from baton_sim.planner.profile import WorkerProfile
from baton_sim.planner.timed_model import TimedModel
from baton_sim.workers.memory import CheckedPool, Content, UncheckedPool
from baton_sim.workers.model import CheckedModel

LINK_PORT, ROOM_PORT = 8000, 8998
FINGERPRINT = "simulated"  # of the weights that a worker starts with

Transport = Literal["tcp", "nixl over tcp", "nixl over rdma"]


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    kv_spec: KVCacheSpec
    pages: int
    state_slots: int = 0
    limits: SchedulerConfig
    step_cost: StepCostModel
    overlap: bool = False
    prefix_cache: bool = True
    transport: Transport = "tcp"
    host_chunks: int = 0  # that its host tier holds
    shared_tier: bool = False
    chunk_pages: int = 1
    adapter_slots: int = 0
    drain_seconds: float = 25.0
    measured: WorkerProfile | None = None  # It then takes the time that a real worker did, and no page is checked.

    def identity(self, fingerprint: str = FINGERPRINT) -> PeerIdentity:
        return PeerIdentity(fingerprint=fingerprint, transports=(self.transport,), kv_spec=self.kv_spec)


@dataclass
class SharedSimState:
    network: Network
    tally: Counter[str] = field(default_factory=Counter)  # counts events, to show that a run covers them
    before_write: Callable[[Any], None] = lambda write: None  # lets a fault strike during a WRITE
    on_first_step: Callable[["WorkerProcessState", Job, int, int], None] = lambda *_: None  # its choice and position
    adapters: dict[str, str] = field(default_factory=dict)  # the pool's list: each name's digest
    stored_contents: list[Content] = field(default_factory=list)  # a tier's chunk holds indices of these
    shared_chunks: dict[bytes, memoryview] = field(default_factory=dict)  # in Redis, oldest first
    writes_in_flight: int = 0
    redis_down_until: float = 0.0


class WorkerProcessState:
    pool: UncheckedPool
    model: CheckedModel | TimedModel

    def __init__(self, world: SharedSimState, machine: str, name: str, config: WorkerConfig) -> None:
        self.world = world
        self.network = world.network
        self.clock = world.network.clock
        self.machine = machine
        self.name = name
        self.config = config
        # A port of its own stands for the new address of a pod whose node was lost.
        self.room_port = ROOM_PORT + sum(lost == machine for lost, _ in self.network.lost)
        self.frontend = Thread(self.clock, f"{name} frontend")
        self.rooms = Thread(self.clock, f"{name} rooms")
        self.engine = Thread(self.clock, f"{name} engine")
        self.cache_changes: dict[int, bool] = {}  # since its last status
        self.lora, self.lora_slots = LoRARefCounter(), LoRASlots(config.adapter_slots)
        pool = config.pages, config.state_slots, config.kv_spec, config.limits.batch_tokens, config.prefix_cache
        if config.measured:
            self.pool = UncheckedPool(*pool, self._record_cache_event)
            self.model = TimedModel(config.measured, config.kv_spec.layers, self.network.rng)
        else:
            self.pool = CheckedPool(*pool)
            parts = self.pool, config.kv_spec, config.step_cost, FINGERPRINT, self._fill_slots, world.tally
            self.model = CheckedModel(*parts, lambda *first: world.on_first_step(self, *first))
        self.at_death: list[Callable[[bool], None]] = []  # each is told whether the machine lost power

    @property
    def alive(self) -> bool:
        return self.frontend.alive

    def from_engine(self, thread: Thread, action: Action, *arguments: Any) -> None:
        """Hand work to another thread, at the moment that the engine's step has reached."""
        thread.at(self.model.now, action, *arguments)

    def die(self, power_lost: bool = False) -> None:
        if self.alive:
            self.frontend.alive = self.rooms.alive = self.engine.alive = False
            self.network.end_process(self.machine, power_lost)
            for action in self.at_death:
                action(power_lost)

    def lose_machine(self) -> None:
        """Its peers never learn that it has died."""
        if self.alive:
            self.network.lose((self.machine, self.room_port))
            self.die(power_lost=True)

    def _fill_slots(self, adapters: list[str]) -> None:
        for digest in self.lora_slots.take(adapters):
            self.lora.find(digest)
            self.world.tally["filled slots"] += 1

    def _record_cache_event(self, block_hash: bytes, cached: bool) -> None:
        self.cache_changes[block_key(block_hash)] = cached
