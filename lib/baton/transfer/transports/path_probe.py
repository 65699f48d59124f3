"""Finds what NIXL listens on, and the path that a WRITE really took. NIXL does not say, so this asks Linux."""

import os
import socket
import struct
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from baton.protocol.job import TransferPath
from baton.transfer.transports import rdma

_BYTES_ACKED = struct.Struct("=120xQ")  # of struct tcp_info
_LOOK_EVERY = 1024  # WRITEs

_Fact = TypeVar("_Fact")


@dataclass(frozen=True)
class Counters:
    tcp: dict[int, int]  # bytes sent, by the descriptor of each of NIXL's sockets
    rdma: int | None  # None without a device

    @classmethod
    def read(cls, own_ports: Container[int], peer_ports: Container[int]) -> "Counters":
        """NIXL's sockets are those with one of its listening ports at either end. Others go to Redis, for example."""

        def bytes_sent(connection: socket.socket) -> int | None:
            if connection.getsockname()[1] not in own_ports and connection.getpeername()[1] not in peer_ports:
                return None
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
            return int(_BYTES_ACKED.unpack(info)[0])

        ports = rdma.active_ports()
        return cls(_of_tcp_sockets(bytes_sent), rdma.bytes_sent(ports) if ports else None)


def listeners() -> set[tuple[str, int]]:
    """The address and port of each of this process's listening TCP sockets."""

    def address(each: socket.socket) -> tuple[str, int] | None:
        return each.getsockname()[:2] if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) else None

    return set(_of_tcp_sockets(address).values())


def machine() -> str:
    """The same in every container on one kernel."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def namespaces() -> str:
    """The same in processes that share a loopback and can see each other, as UCX's shared memory needs."""
    return " ".join([machine(), *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid"))])


def is_due(writes: int) -> bool:
    """A look costs more than a small WRITE, so it is taken at a link's 1st, 2nd, 4th and so on, and then rarely."""
    return writes.bit_count() == 1 or writes % _LOOK_EVERY == 0


def path_taken(size: int, before: Counters, after: Counters, same_machine: bool) -> TransferPath | None:
    if sum(max(0, sent - before.tcp.get(each, 0)) for each, sent in after.tcp.items()) >= size:
        return "tcp"
    if before.rdma is not None and after.rdma is not None and (not same_machine or after.rdma - before.rdma >= size):
        return "rdma"
    return "shared-memory" if same_machine else None


def _of_tcp_sockets(read: Callable[[socket.socket], _Fact | None]) -> dict[int, _Fact]:
    """What `read` gives for each of this process's TCP sockets, by descriptor."""
    facts = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError, struct.error):  # it is no socket, or has just been closed
            borrowed = socket.socket(fileno=descriptor)
            try:
                if borrowed.proto == socket.IPPROTO_TCP and (fact := read(borrowed)) is not None:
                    facts[descriptor] = fact
            finally:
                borrowed.detach()
    return facts
