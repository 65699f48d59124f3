"""What Linux shows of this process: its machine, its namespaces and its TCP sockets."""

import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

_Value = TypeVar("_Value")


def machine_id() -> str:
    """The same in every container on one kernel."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def namespaces() -> str:
    """The same in processes that share a loopback and can see each other, as UCX's shared memory needs."""
    return " ".join([machine_id(), *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid"))])


def listeners() -> set[tuple[str, int]]:
    """The address and port of each of this process's listening TCP sockets."""

    def address(each: socket.socket) -> tuple[str, int] | None:
        return each.getsockname()[:2] if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) else None

    return set(map_tcp_sockets(address).values())


def map_tcp_sockets(read: Callable[[socket.socket], _Value | None]) -> dict[int, _Value]:
    """What `read` returns for each of this process's TCP sockets, by file descriptor."""
    values = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError, struct.error):  # It is not a socket, or has just been closed.
            borrowed = socket.socket(fileno=descriptor)
            try:
                if borrowed.proto == socket.IPPROTO_TCP and (value := read(borrowed)) is not None:
                    values[descriptor] = value
            finally:
                borrowed.detach()
    return values
