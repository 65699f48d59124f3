"""The real KVSender, in the place that `baton_prefill.room_server` gives it."""

from dataclasses import dataclass, field
from functools import partial

from baton.engine.plan import Wait
from baton.protocol.job import Failed, KVTransferred, LogprobEntry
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
from baton.transfer.sender import KVSender, Offer
from baton.transfer.spans import Span
from baton_prefill.rooms import Callbacks, Pages
from baton_sim.network import Socket
from baton_sim.workers.process import Process
from baton_sim.workers.writes import Write

Greeting = tuple[Process, int, PeerIdentity]  # the guest, the number of its attempt, and what its Hello says


@dataclass
class _Link:
    socket: Socket
    guest: Process
    attempt: int
    reading: bool = True
    writing: bool = False
    tickets: dict[int, int] = field(default_factory=dict)  # by page
    successors: list[tuple[Socket, Greeting]] = field(default_factory=list)


class SimulatedRoomServer:
    def __init__(self, process: Process, callbacks: Callbacks) -> None:
        self._host = KVSender(process.shape.identity(), process.pool.pages, self)
        self._identity: PeerIdentity | None = process.shape.identity()  # None while it has left
        self._process = process
        self._now = process.rooms.active_time
        self._callbacks = callbacks
        self._links: dict[str, _Link] = {}
        self._sends_until = 0.0
        self._on_room_loop = partial(process.from_engine, process.rooms)
        process.network.listeners[process.machine, process.room_port] = process.rooms, self._greet
        process.rooms.after(process.network.rng.random() * PING_SECONDS, self._tick)

    def open_rooms(self) -> int:
        return len(self._host)

    def leave(self) -> None:
        self._identity = None
        for link in list(self._links.values()):
            self._hang_up(link)

    def rejoin(self, fingerprint: str) -> None:
        self._identity = self._process.shape.identity(fingerprint)

    # What the role asks

    def offer(self, offer: Offer, wait_seconds: float) -> None:
        self._on_room_loop(self._host.offer, offer, self._now() + wait_seconds)

    def withdraw(self, key: int) -> None:
        self._on_room_loop(self._host.withdraw, key)

    def close(self, rooms: list[int], failure: Failed, wait_seconds: float) -> None:
        self._on_room_loop(self._host.close, rooms, failure, self._now() + wait_seconds)

    def score(self, key: int, scores: list[LogprobEntry]) -> None:
        self._on_room_loop(self._host.score, key, scores)

    def produce(self, layers: range, final: list[Pages], written: Wait | None = None) -> None:
        for pages in final:
            self._on_room_loop(self._produce, layers, pages)

    # What the host does

    def send(self, peer: str, message: SenderMessage) -> None:
        self._links[peer].socket.send(message)

    def write(self, peer: str, spans: list[Span]) -> None:
        link = self._links[peer]
        link.writing = True

        def written(landed: bool) -> None:
            link.writing = False
            if landed:
                self._host.landed(peer, self._now())
                self._close_if_settled(link)
            else:
                self._host.write_failed(peer, "the connection broke")
                self._hang_up(link)

        if measured := self._process.shape.measured:
            # All of a worker's WRITEs share its one way out.
            size = sum(span.length for span in spans)
            self._sends_until = max(self._sends_until, self._process.clock.now)
            self._sends_until += size / measured.write_bytes_per_second
            self._process.rooms.at(self._sends_until + measured.write_seconds, written, True)
        else:
            Write(self._process, link.guest, link.socket, spans, link.tickets).start(written)

    def start(self, key: int, first_page: int) -> None:
        self._callbacks.start(key, first_page)
        self._process.wake_engine()

    def finish(self, key: int, outcome: KVTransferred | Failed) -> None:
        self._callbacks.finish(key, outcome)
        self._process.wake_engine()

    def quarantine(self, key: int) -> None:
        self._process.world.tally["pinned rooms"] += 1
        self._callbacks.quarantine(key)
        self._process.wake_engine()

    def release(self, key: int) -> None:
        self._callbacks.release(key)
        self._process.wake_engine()

    # The connections

    def _produce(self, layers: range, pages: Pages) -> None:
        self._host.produce(pages.key, layers, pages.first, pages.sources, self._now())

    def _tick(self) -> None:
        self._host.tick(self._now())
        self._process.rooms.after(PING_SECONDS, self._tick)

    def _greet(self, socket: Socket, greeting: Greeting) -> None:
        guest, attempt, identity = greeting
        other = self._links.get(guest.name)
        if not socket.open or (other and other.attempt > attempt):
            socket.close()
        elif not self._identity:
            self._refuse(socket, Refused("its memory is released", lasting=False))
        elif unlike := differences(self._identity, identity):
            self._refuse(socket, Refused("; ".join(unlike)))
        elif other:
            socket.on_end = lambda ending: socket.close()
            other.successors.append((socket, greeting))
            self._hang_up(other)
        else:
            link = self._links[guest.name] = _Link(socket, guest, attempt)
            socket.on_message, socket.on_end = partial(self._read, link), lambda ending: self._hang_up(link)
            self._host.connected(guest.name, guest.pool.pages, identity.transports[0])
            socket.send(Welcome())

    def _refuse(self, socket: Socket, refusal: Refused) -> None:
        self._process.world.tally["refused guests"] += 1
        socket.send(refusal)
        socket.close()

    def _read(self, link: _Link, message: ReceiverMessage) -> None:
        if link.reading and isinstance(message, Join):
            link.tickets |= dict.fromkeys(message.pages, message.ticket)
            self._host.join(link.guest.name, message, self._now())
        elif link.reading and isinstance(message, Abort):
            self._host.abort(link.guest.name, message.ticket)

    def _hang_up(self, link: _Link) -> None:
        if link.reading:
            link.reading = False
            self._host.disconnected(link.guest.name)
        self._close_if_settled(link)

    def _close_if_settled(self, link: _Link) -> None:
        if not link.reading and not link.writing:
            self._host.forget(link.guest.name)
            del self._links[link.guest.name]
            link.socket.close()
            for successor in link.successors:
                self._greet(*successor)
