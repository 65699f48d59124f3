"""Finds whether a WRITE took RDMA, shared memory or TCP. NIXL does not say, so this compares the kernel's counters."""

import socket
import struct
from collections.abc import Container
from dataclasses import dataclass

from baton.protocol.job import PATHS_SLOWEST_FIRST, TransferPath
from baton.transfer.transports import procfs, rdma

_BYTES_ACKED = struct.Struct("=120xQ")  # of struct tcp_info
_PROBE_EVERY = 1024  # WRITEs


@dataclass(frozen=True)
class TrafficCounters:
    tcp: dict[int, int]  # bytes sent, by the descriptor of each of NIXL's sockets
    rdma: int | None  # None without a device

    @classmethod
    def read(cls, own_ports: Container[int], peer_ports: Container[int]) -> "TrafficCounters":
        """NIXL's sockets are those with one of its listening ports at either end. Others go to Redis, for example."""

        def bytes_sent(connection: socket.socket) -> int | None:
            if connection.getsockname()[1] not in own_ports and connection.getpeername()[1] not in peer_ports:
                return None
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
            return int(_BYTES_ACKED.unpack(info)[0])

        ports = rdma.active_ports()
        return cls(procfs.map_tcp_sockets(bytes_sent), rdma.bytes_sent(ports) if ports else None)


def is_due(writes: int) -> bool:
    """A probe costs more than a small WRITE, so it runs at a link's 1st, 2nd, 4th and so on, and then rarely."""
    return writes.bit_count() == 1 or writes % _PROBE_EVERY == 0


def path_taken(size: int, before: TrafficCounters, after: TrafficCounters, same_machine: bool) -> TransferPath | None:
    if sum(max(0, sent - before.tcp.get(each, 0)) for each, sent in after.tcp.items()) >= size:
        return "tcp"
    if before.rdma is not None and after.rdma is not None and (not same_machine or after.rdma - before.rdma >= size):
        return "rdma"
    return "shared-memory" if same_machine else None


def slowest(paths: list[TransferPath | None]) -> TransferPath | None:
    return min(filter(None, paths), key=PATHS_SLOWEST_FIRST.index, default=None)
