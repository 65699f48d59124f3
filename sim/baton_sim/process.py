"""What the parts of one simulated worker share."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from baton.core.hashing import page_key
from baton.core.layout import KVLayout
from baton.core.pace import Pace
from baton.engine.scheduler import Limits
from baton.transfer.messages import Identity
from baton_sim.clock import Action, Thread
from baton_sim.memory import Pool, WatchedPool
from baton_sim.model import Model
from baton_sim.network import Network
from baton_sim.profile import WorkerProfile
from baton_sim.timed import TimedModel

LINK_PORT, ROOM_PORT = 8000, 8998
FINGERPRINT = "simulated"


@dataclass(frozen=True, kw_only=True)
class Shape:
    """How a worker is set up."""

    layout: KVLayout
    pages: int
    limits: Limits
    pace: Pace
    overlap: bool = False
    prefix_cache: bool = True
    one_sided: bool = False  # a WRITE lands even while it is frozen, as over RDMA
    drain_seconds: float = 25.0
    measured: WorkerProfile | None = None  # It then takes the time that a real worker did, and no page is checked.

    @property
    def identity(self) -> Identity:
        return Identity(fingerprint=FINGERPRINT, transports=("simulated",), layout=self.layout)


@dataclass
class World:
    network: Network
    tally: Counter[str] = field(default_factory=Counter)  # of what has happened, to show that a run proves something
    before_write: Callable[[Any], None] = lambda write: None  # so that faults can be aimed


class Process:
    pool: Pool
    model: Model | TimedModel

    def __init__(self, world: World, machine: str, name: str, shape: Shape) -> None:
        self.world = world
        self.network = world.network
        self.clock = world.network.clock
        self.machine = machine
        self.name = name
        self.shape = shape
        self.front, self.rooms, self.engine = (Thread(self.clock, f"{name} {each}") for each in _THREADS)
        self.cache_changes: dict[int, bool] = {}  # since its last status
        if shape.measured:
            self.pool = Pool(shape.pages, shape.prefix_cache, self._note_page)
            self.model = TimedModel(shape.measured, shape.layout.layers, self.network.rng)
        else:
            self.pool = WatchedPool(shape.pages, shape.layout.layers, shape.prefix_cache)
            self.model = Model(self.pool, shape.layout, shape.pace)
        self.at_death: list[Callable[[bool], None]] = []  # each is told whether the machine lost power
        self.wake_engine: Callable[[], None] = lambda: None

    @property
    def alive(self) -> bool:
        return self.front.alive

    def from_engine(self, thread: Thread, action: Action, *arguments: Any) -> None:
        """Hand work to another thread, at the moment that the engine's step has reached."""
        thread.at(self.model.now, action, *arguments)

    def die(self, power_lost: bool = False) -> None:
        if self.alive:
            self.front.alive = self.rooms.alive = self.engine.alive = False
            self.network.end_process(self.machine, power_lost)
            for action in self.at_death:
                action(power_lost)

    def _note_page(self, name: bytes, cached: bool) -> None:
        self.cache_changes[page_key(name)] = cached


_THREADS = "front", "rooms", "engine"
