"""Machines, and connections between them that behave as TCP's do: a cut holds bytes back, and loses none."""

import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from baton_sim.clock import Clock, Thread

Ending = Literal["closed", "reset", "refused"]
Accept = Callable[["Socket", Any], None]

LATENCY_SECONDS = 0.0001, 0.003
LONGEST_BACKOFF_SECONDS = 30.0


@dataclass(frozen=True)
class _Partition:
    machines: frozenset[str]  # one that is cut off from all, or two from each other
    until: float
    data_only: bool


class Network:
    def __init__(self, clock: Clock, rng: random.Random, latency: tuple[float, float] = LATENCY_SECONDS) -> None:
        self.clock = clock
        self.rng = rng
        self._latency = latency
        self.kernel = Thread(clock, "kernel")  # of every machine. It outlives processes, and is never frozen.
        self.listeners: dict[tuple[str, int], tuple[Thread, Accept]] = {}
        self.sockets: dict[str, list[Socket]] = defaultdict(list)  # the open ones, by machine
        self.lost: set[tuple[str, int]] = set()  # addresses that never answer again
        self._cuts: list[_Partition] = []

    def cut(self, machines: set[str], seconds: float, data_only: bool = False) -> None:
        self._cuts.append(_Partition(frozenset(machines), self.clock.now + seconds, data_only))

    def arrival(self, source: str, target: str, sent: float, data: bool = False) -> float:
        """When bytes get there. Each sender backs off by itself, so a heal frees connections in any order."""
        arrives = sent + self.rng.uniform(*self._latency)
        for cut in self._cuts:
            if arrives < cut.until and cut.machines <= {source, target} and (data or not cut.data_only):
                arrives = cut.until + self.rng.random() ** 2 * min(cut.until - sent, LONGEST_BACKOFF_SECONDS)
        return arrives

    def connect(self, socket: "Socket", address: tuple[str, int], hello: Any = None) -> None:
        socket.peer = Socket(self, address[0], self.kernel)
        socket.peer.peer = socket
        self.kernel.at(socket.next_arrival(), self._accept, socket.peer, address, hello)

    def end_process(self, machine: str, power_lost: bool) -> None:
        self.listeners = {address: each for address, each in self.listeners.items() if address[0] != machine}
        for socket in list(self.sockets[machine]):
            if socket.thread is self.kernel:
                continue  # It has yet to be accepted, perhaps by the next process.
            if power_lost:
                socket.reset()
            else:  # A kernel resets a dead process's connection if that had left something unread.
                socket.close("closed" if self.rng.random() < 0.7 else "reset")

    def lose(self, address: tuple[str, int]) -> None:
        """The machine's connections go silent for good, and so do new ones to this address."""
        self.lost.add(address)
        for socket in [each for each in self.sockets[address[0]] if each.thread is not self.kernel]:
            socket.shut()

    def _accept(self, socket: "Socket", address: tuple[str, int], hello: Any) -> None:
        if address in self.lost:
            socket.shut()
        elif listener := self.listeners.get(address):
            socket.thread = listener[0]
            socket.thread.after(0, listener[1], socket, hello)
        else:
            socket.close("refused")


class Socket:
    """One end of a connection. Its owner sets `on_message` and `on_end`."""

    peer: "Socket"

    def __init__(self, network: Network, machine: str, thread: Thread) -> None:
        self.machine = machine
        self.thread = thread
        self.on_message: Callable[[Any], None] = lambda message: None
        self.on_end: Callable[[Ending], None] = lambda ending: None
        self.open = True
        self.arrives = network.clock.now  # when the last message that it sent arrives
        self._network = network
        self._losing = False
        network.sockets[machine].append(self)

    def next_arrival(self) -> float:
        now = self._network.clock.now
        self.arrives = max(self.arrives, self._network.arrival(self.machine, self.peer.machine, now))
        return self.arrives

    def send(self, message: Any) -> None:
        if self.open:
            self.peer.thread.at(self.next_arrival(), self.peer._receive, message)

    def close(self, ending: Ending = "closed") -> None:
        if self.shut():
            self._network.kernel.at(self.next_arrival(), self.peer._peer_ended, ending)

    def reset(self) -> None:
        """Both ends get an error, and what is on its way between them is lost."""
        for end in self, self.peer:
            end._losing = True
            self._network.kernel.at(end.next_arrival(), end.peer._peer_ended, "reset")

    def shut(self) -> bool:
        """Closes it without telling its peer. Returns whether it was open."""
        was_open, self.open = self.open, False
        if was_open:
            self._network.sockets[self.machine].remove(self)
        return was_open

    def _receive(self, message: Any) -> None:
        if self.open and not self._losing:
            self.on_message(message)

    def _peer_ended(self, ending: Ending) -> None:
        if self.thread.alive:
            self.thread.after(0, self._end, "reset" if self._losing else ending)
        else:
            self.shut()

    def _end(self, ending: Ending) -> None:
        if self.open:
            self.on_end(ending)
