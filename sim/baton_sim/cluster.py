"""A router and its workers, each on a machine of its own. A worker that dies is started again."""

import itertools
import random
from collections.abc import Callable

from msgspec import msgpack

from baton.config.spec import Role
from baton.protocol.job import Event
from baton.protocol.wire import SILENT_SECONDS, CloseCall, Drained, EndChoice, JobDispatch, WorkerStatus
from baton_router.dispatch.dispatcher import TICK_SECONDS, Dispatcher
from baton_router.policy.disaggregation import RoutingConfig
from baton_router.workers.state import WorkerState
from baton_sim.clock import Clock, Thread
from baton_sim.network import LATENCY_SECONDS, Network, Socket
from baton_sim.workers.process import LINK_PORT, SharedSimState, WorkerConfig, WorkerProcessState
from baton_sim.workers.worker import SimulatedWorker

RESTART_SECONDS = 0.05, 3.0
ROUTER = "router"  # the name of its machine

_dispatches = msgpack.Decoder(JobDispatch)


class Cluster:
    def __init__(
        self,
        configs: dict[Role, list[WorkerConfig]],
        policy: RoutingConfig,
        queue_timeout: float | None,
        rng: random.Random,
        trace: Callable[[str], None] | None = None,
        latency: tuple[float, float] = LATENCY_SECONDS,
        adapters: dict[str, str] | None = None,
    ) -> None:
        self.clock = Clock(trace)
        self.network = Network(self.clock, rng, latency)
        self.world = SharedSimState(self.network, adapters=dict(adapters or {}))
        self.workers: dict[str, SimulatedWorker] = {}  # the latest on each machine
        self._lives = itertools.count(1)
        for role, of_role in configs.items():
            for number, config in enumerate(of_role):
                self._start(f"{role}{number}", role, config)
        self.router = Router(self.network, list(self.workers), policy, queue_timeout)

    def _start(self, machine: str, role: Role, config: WorkerConfig) -> None:
        def restart(power_lost: bool) -> None:
            self.network.kernel.after(self.network.rng.uniform(*RESTART_SECONDS), self._start, machine, role, config)

        process = WorkerProcessState(self.world, machine, f"{machine}.{next(self._lives)}", config)
        process.at_death.append(restart)
        self.workers[machine] = SimulatedWorker(process, role)


class Router:
    """Runs the real Dispatcher on the simulated clock and network."""

    def __init__(
        self, network: Network, machines: list[str], policy: RoutingConfig, queue_timeout: float | None
    ) -> None:
        self.dispatcher = Dispatcher(policy, queue_timeout, lambda: network.rng.getrandbits(63))
        self.thread = Thread(network.clock, ROUTER)
        self.network = network
        self.on_dispatch: Callable[[WorkerState, JobDispatch], None] = lambda worker, dispatch: None
        self._connections = [_Connection(self, machine) for machine in machines]
        self.thread.after(0, self._tick)

    def _tick(self) -> None:
        now = self.network.clock.now
        for connection in self._connections:
            connection.check(now)
        self.dispatcher.tick(now)
        self.thread.after(TICK_SECONDS, self._tick)


class _Connection:
    def __init__(self, router: Router, machine: str) -> None:
        self._router = router
        self._clock = router.network.clock
        self._machine = machine
        self._socket: Socket | None = None
        self._worker: WorkerState | None = None
        self._last_message_at = 0.0

    def check(self, now: float) -> None:
        if not self._socket:
            self._socket, self._last_message_at = Socket(self._router.network, ROUTER, self._router.thread), now
            self._socket.on_message, self._socket.on_end = self._receive, lambda ending: self._disconnect()
            self._router.network.connect(self._socket, (self._machine, LINK_PORT))
        elif now - self._last_message_at > SILENT_SECONDS:
            self._disconnect()

    def open(self, call: int, dispatch: JobDispatch) -> None:
        assert self._socket and self._worker
        self._router.on_dispatch(self._worker, dispatch)
        self._socket.send((call, _dispatches.decode(msgpack.encode(dispatch))))

    def send(self, command: CloseCall | EndChoice | Drained) -> None:
        if self._socket:
            self._socket.send(command)

    def _receive(self, message: WorkerStatus | list[tuple[int, Event]]) -> None:
        dispatcher = self._router.dispatcher
        now = self._last_message_at = self._clock.now
        if isinstance(message, WorkerStatus):
            self._worker = self._worker or WorkerState(self, self._machine, message)
            dispatcher.on_status(self._worker, message, now)
        elif worker := self._worker:
            worker.last_message_at = now
            for call, event in message:
                dispatcher.on_event(worker, call, event, now)

    def _disconnect(self) -> None:
        assert self._socket
        self._socket.close()
        worker, self._worker, self._socket = self._worker, None, None
        if worker:
            self._router.dispatcher.on_disconnect(worker, self._clock.now)
