"""The real KVReceiver on the simulated network, in place of `baton_decode.bootstrap_client`."""

import itertools
from collections.abc import Iterator

from baton.protocol.job import Failed, KVTransferred
from baton.transfer.messages import (
    HELLO_SECONDS,
    PING_SECONDS,
    Join,
    PeerIdentity,
    ReceiverMessage,
    Refused,
    SenderMessage,
    Welcome,
)
from baton.transfer.receiver import KVReceiver, ReceiverCallbacks
from baton_decode.connector import Address
from baton_sim.network import Ending, Socket
from baton_sim.workers.process import WorkerProcessState


class SimulatedBootstrapClient:
    def __init__(self, process: WorkerProcessState, callbacks: ReceiverCallbacks) -> None:
        def finish(join_id: int, outcome: KVTransferred | Failed) -> None:
            if isinstance(outcome, KVTransferred):
                process.pool.commit(join_id)
            process.world.tally["committed rooms" if isinstance(outcome, KVTransferred) else "failed rooms"] += 1
            callbacks.finish(join_id, outcome)

        def quarantine(join_id: int) -> None:
            process.world.tally["quarantined rooms"] += 1
            callbacks.quarantine(join_id)

        self._process = process
        self._callbacks = callbacks._replace(finish=finish, quarantine=quarantine)
        self._links: dict[Address, _Link] = {}
        self._attempts = itertools.count()
        self._identity = process.config.identity()
        process.rooms.after(process.network.rng.random() * PING_SECONDS, self._tick)

    def open_rooms(self) -> int:
        """Leaves out those whose sender will never answer."""
        return sum(
            len(link.receiver) for address, link in self._links.items() if address not in self._process.network.lost
        )

    def waits_for_a_lost_sender(self) -> bool:
        return any(len(link.receiver) for address, link in self._links.items() if address in self._process.network.lost)

    def disconnect(self) -> None:
        links, self._links = self._links, {}
        for link in links.values():
            link.close()

    def reconnect(self, fingerprint: str) -> None:
        self._identity = self._process.config.identity(fingerprint)

    def join(self, address: Address, join: Join) -> None:
        self._process.pool.lend(join)
        self._process.from_engine(self._process.rooms, self._join, address, join)

    def abort(self, address: Address, join_id: int) -> None:
        self._process.from_engine(self._process.rooms, self._abort, address, join_id)

    def _join(self, address: Address, join: Join) -> None:
        if address not in self._links:
            self._links[address] = _Link(self._process, address, self._attempts, self._identity, self._callbacks)
        self._links[address].receiver.join(join, self._process.rooms.active_time())
        self._links[address].connect_if_needed()

    def _abort(self, address: Address, join_id: int) -> None:
        if link := self._links.get(address):
            link.receiver.abort(join_id, self._process.rooms.active_time())

    def _tick(self) -> None:
        for address, link in list(self._links.items()):
            link.receiver.tick(self._process.rooms.active_time())
            link.connect_if_needed()
            if not link.socket and not len(link.receiver):
                del self._links[address]
        self._process.rooms.after(PING_SECONDS, self._tick)


class _Link:
    def __init__(
        self,
        process: WorkerProcessState,
        address: Address,
        attempts: Iterator[int],
        identity: PeerIdentity,
        callbacks: ReceiverCallbacks,
    ) -> None:
        self.receiver = KVReceiver(self.send, callbacks, retransmits=process.config.transport == "nixl over tcp")
        self.socket: Socket | None = None
        self._welcomed = False
        self._process = process
        self._now = process.rooms.active_time
        self._identity = identity
        self._address = address
        self._attempts = attempts

    def connect_if_needed(self) -> None:
        if not self.socket and self.receiver.needs_connection:
            process = self._process
            self.socket = Socket(process.network, process.machine, process.rooms)
            self.socket.on_message, self.socket.on_end = self._read, self._end
            process.network.connect(self.socket, self._address, (process, next(self._attempts), self._identity))
            process.rooms.after(HELLO_SECONDS, self._give_up, self.socket)

    def close(self) -> None:
        if self.socket:
            self.socket.close()
        self._welcomed, self.socket = False, None

    def send(self, message: ReceiverMessage) -> None:
        if self.socket and self._welcomed:
            self.socket.send(message)

    def _read(self, message: Welcome | Refused | SenderMessage) -> None:
        if isinstance(message, Welcome):
            self._welcomed = True
            self.receiver.connected(self._now())
        elif isinstance(message, Refused):
            self.close()
            self.receiver.sender_gone(self._now())
            self.receiver.unreachable(message.reason, message.lasting)
        else:
            self.receiver.received(message, self._now())

    def _give_up(self, socket: Socket) -> None:
        if socket is self.socket and not self._welcomed:
            self._end("reset")

    def _end(self, ending: Ending) -> None:
        welcomed = self._welcomed
        self.close()
        if welcomed:
            self.receiver.disconnected()
        if ending == ("closed" if welcomed else "refused"):
            self.receiver.sender_gone(self._now())
        if not welcomed:
            self.receiver.unreachable(ending)
