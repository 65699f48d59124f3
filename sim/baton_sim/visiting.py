"""The real RoomGuest, in the place that `baton_decode.room_client` gives it."""

import itertools
from collections.abc import Iterator

from baton.core.job import Failed, HandedOver
from baton.transfer.guest import RoomGuest
from baton.transfer.messages import HELLO_SECONDS, PING_SECONDS, GuestMessage, HostMessage, Join, Welcome
from baton_decode.rooms import Address, Callbacks
from baton_sim.network import Ending, Socket
from baton_sim.process import Process


class Visiting:
    def __init__(self, process: Process, callbacks: Callbacks) -> None:
        self._process = process
        self._callbacks = callbacks
        self._links: dict[Address, _Link] = {}
        self._attempts = itertools.count()
        process.rooms.after(process.network.rng.random() * PING_SECONDS, self._tick)

    def open_rooms(self) -> int:
        return sum(len(link.guest) for link in self._links.values())

    def join(self, address: Address, join: Join) -> None:
        self._process.pool.lend(join.pages, join.ticket)
        self._process.from_engine(self._process.rooms, self._join, address, join)

    def abort(self, address: Address, ticket: int) -> None:
        self._process.from_engine(self._process.rooms, self._abort, address, ticket)

    def _join(self, address: Address, join: Join) -> None:
        if address not in self._links:
            self._links[address] = _Link(self._process, address, self._attempts, self._callbacks)
        self._links[address].guest.join(join, self._process.clock.now)
        self._links[address].connect_if_needed()

    def _abort(self, address: Address, ticket: int) -> None:
        if link := self._links.get(address):
            link.guest.abort(ticket, self._process.clock.now)

    def _tick(self) -> None:
        for address, link in list(self._links.items()):
            link.guest.tick(self._process.clock.now)
            link.connect_if_needed()
            if not link.socket and not len(link.guest):
                del self._links[address]
        self._process.rooms.after(PING_SECONDS, self._tick)


class _Link:
    def __init__(self, process: Process, address: Address, attempts: Iterator[int], callbacks: Callbacks) -> None:
        self.guest = RoomGuest(self, False)
        self.socket: Socket | None = None
        self._welcomed = False
        self._process = process
        self._clock = process.clock
        self._address = address
        self._attempts = attempts
        self._callbacks = callbacks

    def connect_if_needed(self) -> None:
        if not self.socket and self.guest.needs_connection:
            process = self._process
            self.socket = Socket(process.network, process.machine, process.rooms)
            self.socket.on_message, self.socket.on_end = self._read, self._end
            process.network.connect(self.socket, self._address, (process, next(self._attempts)))
            process.rooms.after(HELLO_SECONDS, self._give_up, self.socket)

    def send(self, message: GuestMessage) -> None:
        if self.socket and self._welcomed:
            self.socket.send(message)

    def finish(self, ticket: int, outcome: HandedOver | Failed) -> None:
        if isinstance(outcome, HandedOver):
            self._process.pool.commit(ticket)
        self._process.world.tally["committed rooms" if isinstance(outcome, HandedOver) else "failed rooms"] += 1
        self._callbacks.finish(ticket, outcome)
        self._process.wake_engine()

    def quarantine(self, ticket: int) -> None:
        self._process.world.tally["quarantined rooms"] += 1
        self._callbacks.quarantine(ticket)
        self._process.wake_engine()

    def release(self, ticket: int) -> None:
        self._callbacks.release(ticket)
        self._process.wake_engine()

    def _read(self, message: Welcome | HostMessage) -> None:
        if isinstance(message, Welcome):
            self._welcomed = True
            self.guest.connected(self._clock.now)
        else:
            self.guest.received(message, self._clock.now)

    def _give_up(self, socket: Socket) -> None:
        if socket is self.socket and not self._welcomed:
            self._end("reset")

    def _end(self, ending: Ending) -> None:
        assert self.socket
        self.socket.close()
        welcomed, self._welcomed, self.socket = self._welcomed, False, None
        if welcomed:
            self.guest.disconnected()
        if ending == ("closed" if welcomed else "refused"):
            self.guest.host_gone(self._clock.now)
        if not welcomed:
            self.guest.unreachable(ending)
