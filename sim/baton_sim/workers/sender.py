"""The real KVSender on the simulated network, in place of `baton_prefill.bootstrap_server`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from baton.engine.plan import Wait
from baton.transfer.copy_ranges import LayerCopy
from baton.transfer.messages import (
    PING_SECONDS,
    Abort,
    Join,
    PeerIdentity,
    ReceiverMessage,
    Refused,
    SenderMessage,
    Welcome,
    differences,
)
from baton.transfer.sender import KVSender, KVSource, SenderCallbacks
from baton_prefill.connector import BootstrapServerBase
from baton_sim.network import Socket
from baton_sim.workers.process import WorkerProcessState
from baton_sim.workers.writes import SimulatedWrite

SimulatedHello = tuple[WorkerProcessState, int, PeerIdentity]  # the receiver, its attempt and its identity


@dataclass
class _Link:
    socket: Socket
    receiver: WorkerProcessState
    attempt: int
    reading: bool = True
    writing: bool = False
    join_ids: dict[int, int] = field(default_factory=dict)  # by page
    successors: list[tuple[Socket, SimulatedHello]] = field(default_factory=list)


class SimulatedBootstrapServer(BootstrapServerBase):
    def __init__(self, process: WorkerProcessState, callbacks: SenderCallbacks) -> None:
        def quarantine(offer_id: int) -> None:
            process.world.tally["pinned rooms"] += 1
            callbacks.quarantine(offer_id)

        counted = callbacks._replace(quarantine=quarantine)
        sender = KVSender(process.config.identity(), process.pool.pages, self, counted, None, process.pool.slots)
        super().__init__(sender, partial(process.from_engine, process.rooms), process.rooms.active_time)
        self._identity: PeerIdentity | None = process.config.identity()  # None while it is disconnected
        self._process = process
        self._links: dict[str, _Link] = {}
        self._sends_until = 0.0
        process.network.listeners[process.machine, process.room_port] = process.rooms, self._accept
        process.rooms.after(process.network.rng.random() * PING_SECONDS, self._tick)

    def open_rooms(self) -> int:
        return len(self._sender)

    def disconnect(self) -> None:
        self._identity = None
        for link in list(self._links.values()):
            self._close(link)

    def reconnect(self, fingerprint: str) -> None:
        self._identity = self._process.config.identity(fingerprint)

    def send_layers(self, layers: range, final: Sequence[KVSource], written: Wait | None = None) -> None:
        for source in final:
            self._call_soon(self._send_layers, layers, source)

    def send(self, peer: str, message: SenderMessage) -> None:
        self._links[peer].socket.send(message)

    def write(self, peer: str, spans: list[LayerCopy]) -> None:
        link = self._links[peer]
        link.writing = True

        def written(landed: bool) -> None:
            link.writing = False
            if landed:
                self._sender.write_done(peer, self._now())
                self._close_if_idle(link)
            else:
                self._sender.write_failed(peer, "the connection broke")
                self._close(link)

        if measured := self._process.config.measured:
            # All of a worker's WRITEs share its outbound bandwidth.
            size = sum(span.length for span in spans)
            self._sends_until = max(self._sends_until, self._process.clock.now)
            self._sends_until += size / measured.write_bytes_per_second
            self._process.rooms.at(self._sends_until + measured.write_seconds, written, True)
        else:
            SimulatedWrite(self._process, link.receiver, link.socket, spans, link.join_ids).start(written)

    def _send_layers(self, layers: range, source: KVSource) -> None:
        self._sender.send_layers(layers, source, self._now())

    def _tick(self) -> None:
        self._sender.tick(self._now())
        self._process.rooms.after(PING_SECONDS, self._tick)

    def _accept(self, socket: Socket, hello: SimulatedHello) -> None:
        receiver, attempt, identity = hello
        other = self._links.get(receiver.name)
        if not socket.open or (other and other.attempt > attempt):
            socket.close()
        elif not self._identity:
            self._refuse(socket, Refused("its memory is released", lasting=False))
        elif mismatches := differences(self._identity, identity):
            self._refuse(socket, Refused("; ".join(mismatches)))
        elif other:
            socket.on_end = lambda ending: socket.close()
            other.successors.append((socket, hello))
            self._close(other)
        else:
            link = self._links[receiver.name] = _Link(socket, receiver, attempt)
            socket.on_message, socket.on_end = partial(self._read, link), lambda ending: self._close(link)
            self._sender.connected(receiver.name, receiver.pool.pages, identity.transports[0], receiver.pool.slots)
            socket.send(Welcome())

    def _refuse(self, socket: Socket, refusal: Refused) -> None:
        self._process.world.tally["refused peers"] += 1
        socket.send(refusal)
        socket.close()

    def _read(self, link: _Link, message: ReceiverMessage) -> None:
        if link.reading and isinstance(message, Join):
            link.join_ids |= dict.fromkeys(link.receiver.pool.targets_of(message), message.join_id)
            self._sender.join(link.receiver.name, message, self._now())
        elif link.reading and isinstance(message, Abort):
            self._sender.abort(link.receiver.name, message.join_id)

    def _close(self, link: _Link) -> None:
        if link.reading:
            link.reading = False
            self._sender.disconnected(link.receiver.name)
        self._close_if_idle(link)

    def _close_if_idle(self, link: _Link) -> None:
        if not link.reading and not link.writing:
            self._sender.forget(link.receiver.name)
            del self._links[link.receiver.name]
            link.socket.close()
            for successor in link.successors:
                self._accept(*successor)
