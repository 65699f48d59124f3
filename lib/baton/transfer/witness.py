"""Finds the path that a WRITE really took. NIXL does not say, so this asks the kernel's counters. Linux only."""

import os
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from baton.core.job import TransferPath
from baton.transfer import rdma

_BYTES_ACKED = struct.Struct("=120xQ")  # of struct tcp_info
_LOOK_EVERY = 1024  # WRITEs


@dataclass(frozen=True)
class Counters:
    tcp: dict[int, int]  # bytes sent, by the descriptor of each of this process's sockets
    rdma: int | None  # None without a device

    @classmethod
    def read(cls) -> "Counters":
        ports = rdma.active_ports()
        return cls(_tcp_bytes_sent(), rdma.bytes_sent(ports) if ports else None)


def machine() -> str:
    """The same in every container on one kernel."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def is_due(writes: int) -> bool:
    """A look costs more than a small WRITE, so it is taken at a link's 1st, 2nd, 4th and so on, and then rarely."""
    return writes.bit_count() == 1 or writes % _LOOK_EVERY == 0


def path_taken(size: int, before: Counters, after: Counters, same_machine: bool) -> TransferPath | None:
    if sum(max(0, sent - before.tcp.get(each, 0)) for each, sent in after.tcp.items()) >= size:
        return "tcp"
    if before.rdma is not None and after.rdma is not None and (not same_machine or after.rdma - before.rdma >= size):
        return "rdma"
    return "shared-memory" if same_machine else None


def _tcp_bytes_sent() -> dict[int, int]:
    sent = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError, struct.error):  # it is no TCP socket, or has just been closed
            borrowed = socket.socket(fileno=descriptor)
            try:
                (sent[descriptor],) = _BYTES_ACKED.unpack(
                    borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
                )
            finally:
                borrowed.detach()
    return sent
