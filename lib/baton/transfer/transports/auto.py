"""`transport: auto`: NIXL to a peer on this machine or over RDMA, and the keyed TCP transport to any other.

UCX's own TCP writes to an address that it takes from the wire, and checks no secret. So it is given only loopback.
On a GPU, NIXL is opened for zero-copy WRITEs only. A peer that would need UCX's emulation gets TCP too.
"""

import logging
from collections.abc import Sequence

import msgspec

from baton.transfer.transports import procfs
from baton.transfer.transports.base import KVMemory, RankToRankWriter, TransferError, Transport
from baton.utils.slow_paths import report_slow_path

log = logging.getLogger(__name__)

LOOPBACK_DEVICE = "lo"


def ucx_devices(rdma_devices: Sequence[str], requested: str, local_peers: bool) -> list[str]:
    """The network devices that UCX may use. `requested` is the user's UCX_NET_DEVICES, which only narrows them."""
    names = {name.strip() for name in requested.removeprefix("^").split(",")}

    def allowed(device: str) -> bool:
        named = not names.isdisjoint([device, device.partition(":")[0], "all"])
        return not requested or named != requested.startswith("^")

    return [*filter(allowed, rdma_devices), *[LOOPBACK_DEVICE] * local_peers]


class NixlReachability(msgspec.Struct):
    """Where a worker's NIXL can be reached from."""

    namespaces: str = ""  # A peer with the same can share memory with it. Empty if UCX has no loopback.
    rdma: bool = False
    on_gpu: bool = False

    def prefers_nixl(self, other: "NixlReachability", splits_pages: bool) -> bool:
        if self.on_gpu != other.on_gpu:
            return False
        if self.namespaces and self.namespaces == other.namespaces:
            return not (self.on_gpu and splits_pages)  # CUDA IPC launches a copy for each range, so staging is faster.
        return self.rdma and other.rdma


class _Endpoint(msgspec.Struct):
    """These fields share one map with both transports' endpoints, so a peer with only one transport can read it."""

    reach: NixlReachability = msgspec.field(default_factory=NixlReachability)
    key: bytes = b""  # the TCP transport's


class AutoTransport:
    retransmits = False

    def __init__(self, nixl: Transport, tcp: Transport, devices: Sequence[str], on_gpu: bool = False) -> None:
        """`devices` are those that `nixl` was opened with."""
        self.names = (*nixl.names, *tcp.names)
        self._nixl, self._tcp = nixl, tcp
        local = procfs.namespaces() if LOOPBACK_DEVICE in devices else ""
        self._reach = NixlReachability(local, any(device != LOOPBACK_DEVICE for device in devices), on_gpu)

    def attach(self, memory: KVMemory) -> None:
        self._nixl.attach(memory)
        self._tcp.attach(memory)

    def detach(self) -> None:
        self._nixl.detach()
        self._tcp.detach()

    def endpoint(self) -> bytes:
        nixl, tcp = (msgspec.msgpack.decode(each.endpoint()) for each in (self._nixl, self._tcp))
        return msgspec.msgpack.encode(nixl | tcp | {"reach": self._reach})

    def connect(self, host: str, endpoint: bytes, link: str = "", splits_pages: bool = False) -> RankToRankWriter:
        try:
            target = msgspec.msgpack.decode(endpoint, type=_Endpoint)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise TransferError(str(error)) from error
        if not target.key:
            return self._nixl.connect(host, endpoint, link)
        if not self._reach.prefers_nixl(target.reach, splits_pages):
            return self._tcp.connect(host, endpoint, link)
        try:
            return self._nixl.connect(host, endpoint, link)
        except TransferError as error:
            detail = f"NIXL cannot reach the worker at {host}, so KV goes to it over TCP: {error}."
        writer = self._tcp.connect(host, endpoint, link)  # first, since a peer that has died is no slow path
        if self._reach.on_gpu and self._reach.rdma:
            report_slow_path("transfer", detail)
        else:
            log.warning("%s", detail)
        return writer

    def disconnect(self, link: str) -> None:
        self._tcp.disconnect(link)
