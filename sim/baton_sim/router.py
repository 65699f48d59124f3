"""Runs the real Dispatcher on the simulated clock and network."""

from msgspec import msgpack

from baton.protocol.job import Event
from baton.protocol.wire import SILENT_SECONDS, CloseCall, Dispatch, Drained, EndChoice, WorkerStatus
from baton_router.dispatch.dispatcher import TICK_SECONDS, Dispatcher
from baton_router.policy.disaggregation import RoutingConfig
from baton_router.workers.state import WorkerState
from baton_sim.clock import Thread
from baton_sim.network import Network, Socket
from baton_sim.workers.process import LINK_PORT

MACHINE = "router"

_dispatches = msgpack.Decoder(Dispatch)


class Router:
    def __init__(
        self, network: Network, machines: list[str], policy: RoutingConfig, queue_timeout: float | None
    ) -> None:
        self.dispatcher = Dispatcher(policy, queue_timeout, lambda: network.rng.getrandbits(63))
        self.thread = Thread(network.clock, MACHINE)
        self.network = network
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
            self._socket, self._last_message_at = Socket(self._router.network, MACHINE, self._router.thread), now
            self._socket.on_message, self._socket.on_end = self._receive, lambda ending: self._disconnect()
            self._router.network.connect(self._socket, (self._machine, LINK_PORT))
        elif now - self._last_message_at > SILENT_SECONDS:
            self._disconnect()

    def open(self, call: int, dispatch: Dispatch) -> None:
        assert self._socket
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
