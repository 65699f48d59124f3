"""The real Dispatcher, in the place that `baton_router` gives it."""

from msgspec import msgpack

from baton.protocol.job import Event
from baton.protocol.wire import SILENT_SECONDS, CloseCall, Dispatch, Drained, EndChoice, WorkerStatus
from baton_router.dispatch.dispatcher import TICK_SECONDS, Dispatcher
from baton_router.dispatch.request import WorkerState
from baton_router.policy.disaggregation import RoutingPolicy
from baton_sim.clock import Thread
from baton_sim.network import Network, Socket
from baton_sim.workers.process import LINK_PORT

MACHINE = "router"

_dispatches = msgpack.Decoder(Dispatch)


class Router:
    def __init__(
        self, network: Network, machines: list[str], policy: RoutingPolicy, queue_timeout: float | None
    ) -> None:
        self.dispatcher = Dispatcher(policy, queue_timeout, lambda: network.rng.getrandbits(63))
        self.thread = Thread(network.clock, MACHINE)
        self.network = network
        self._links = [_Link(self, machine) for machine in machines]
        self.thread.after(0, self._tick)

    def _tick(self) -> None:
        now = self.network.clock.now
        for link in self._links:
            link.keep_up(now)
        self.dispatcher.tick(now)
        self.thread.after(TICK_SECONDS, self._tick)


class _Link:
    def __init__(self, router: Router, machine: str) -> None:
        self._router = router
        self._clock = router.network.clock
        self._machine = machine
        self._socket: Socket | None = None
        self._member: WorkerState | None = None
        self._heard = 0.0

    def keep_up(self, now: float) -> None:
        if not self._socket:
            self._socket, self._heard = Socket(self._router.network, MACHINE, self._router.thread), now
            self._socket.on_message, self._socket.on_end = self._read, lambda ending: self._lose()
            self._router.network.connect(self._socket, (self._machine, LINK_PORT))
        elif now - self._heard > SILENT_SECONDS:
            self._lose()

    def open(self, call: int, dispatch: Dispatch) -> None:
        assert self._socket
        self._socket.send((call, _dispatches.decode(msgpack.encode(dispatch))))

    def send(self, command: CloseCall | EndChoice | Drained) -> None:
        if self._socket:
            self._socket.send(command)

    def _read(self, news: WorkerStatus | list[tuple[int, Event]]) -> None:
        dispatcher = self._router.dispatcher
        now = self._heard = self._clock.now
        if isinstance(news, WorkerStatus):
            self._member = self._member or WorkerState(self, self._machine, news)
            dispatcher.report(self._member, news, now)
        elif member := self._member:
            member.heard = now
            for call, event in news:
                dispatcher.receive(member, call, event, now)

    def _lose(self) -> None:
        assert self._socket
        self._socket.close()
        member, self._member, self._socket = self._member, None, None
        if member:
            self._router.dispatcher.lose(member, self._clock.now)
