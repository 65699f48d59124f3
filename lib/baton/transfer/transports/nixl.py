"""The NIXL transport: one-sided WRITEs, over RDMA, shared memory or TCP as NIXL's back end sees fit.

Where it has neither GPUDirect nor CUDA IPC, UCX emulates a WRITE between GPUs with messages of 8 KB, and does not say
so. An agent can be told to fail such a WRITE instead. So each new peer on a GPU gets a test WRITE from such an agent,
into a scratch region, before any KV is sent.
"""

import importlib.util
from collections.abc import Callable
from typing import Annotated

import msgspec
import numpy as np

from baton.protocol.job import TransferPath
from baton.transfer.descriptors import Descriptors
from baton.transfer.messages import HELLO_SECONDS
from baton.transfer.transports import path_probe, procfs, rdma
from baton.transfer.transports.base import Region, TransferError
from baton.transfer.transports.nixl_agent import BaseAddress, NixlAgent
from baton.utils.clock import active_time
from baton.utils.errors import BatonError
from baton.utils.slow_paths import report_slow_path
from baton.utils.sockets import is_loopback

SCRATCH_BYTES = 64 << 10
TEST_WRITE_SECONDS = 0.4 * HELLO_SECONDS  # which leaves the TCP transport its time to connect

_ZERO_COPY_NEEDS = "That needs GPUDirect RDMA and a route, or CUDA IPC within one PID namespace"

_Address = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


def installed_variant(cuda_major: int | None) -> str | None:
    """NIXL has one package for each CUDA version. Host memory works with either."""
    names = [f"nixl_cu{major}" for major in ([cuda_major] if cuda_major else [13, 12])]
    return next((name for name in names if importlib.util.find_spec(name)), None)


class _Endpoint(msgspec.Struct):
    metadata: bytes
    address: _Address
    gpu: Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)] | None
    machine: str
    ports: list[int]  # on which it listens for TCP
    scratch: _Address | None = None


class NixlTransport:
    names: tuple[str, ...] = ("nixl",)

    def __init__(
        self,
        memory: Region,
        variant: str,
        backend: str,
        receives: bool,
        scratch: Region | None = None,
        zero_copy: bool = False,
    ) -> None:
        """`scratch` is SCRATCH_BYTES on the pool's device, for test WRITEs. A late one may land after `detach`.

        With `zero_copy`, a peer that UCX could reach only by emulation is refused. Without it, that is reported.
        """
        others, self._scratch, self._zero_copy = procfs.listeners(), scratch, zero_copy
        self._zero_copy_tester: NixlAgent | None = None
        try:
            self.agent = NixlAgent(variant, backend, receives, zero_copy)
            self.attach(memory)
            if scratch:
                self.agent.register(scratch)
            if scratch and backend == "ucx" and not (zero_copy or receives):
                self._zero_copy_tester = NixlAgent(variant, backend, receives, zero_copy=True)
                self._zero_copy_tester.register(scratch)
        except TransferError as error:
            advice = rdma.missing_library(backend) or (rdma.active_ports() and rdma.locked_memory_advice(memory.size))
            raise BatonError(f"NIXL cannot use its {backend} back end here: {error} {advice or ''}".strip()) from None
        self.writing: set[_NixlWriter] = set()  # This and the next tell a writer whether it wrote alone.
        self.latest_writer: _NixlWriter | None = None
        listeners = procfs.listeners() - others
        self.ports = [port for _, port in listeners]
        self.network_listeners = sorted(each for each in listeners if not is_loopback(each[0]))
        self.retransmits = bool(self.network_listeners)

    def attach(self, memory: Region) -> None:
        self.agent.register(memory)
        self.memory = memory  # registered, so it must not be collected

    def detach(self) -> None:
        self.agent.deregister(self.memory)
        del self.memory

    def endpoint(self) -> bytes:
        memory, scratch = self.memory, self._scratch.address if self._scratch else None
        return msgspec.msgpack.encode(
            _Endpoint(self.agent.metadata(), memory.address, memory.gpu, procfs.machine_id(), self.ports, scratch)
        )

    def connect(self, host: str, endpoint: bytes, link: str = "", splits_pages: bool = False) -> "_NixlWriter":
        try:
            target = msgspec.msgpack.decode(endpoint, type=_Endpoint)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise TransferError(str(error)) from error
        peer = self.agent.add_peer(target.metadata)
        if failure := self._test_write(self.agent, peer, target):
            self.agent.remove_peer(peer)
            kind, advice = ("zero-copy test", f". {_ZERO_COPY_NEEDS}") if self._zero_copy else ("test", "")
            raise TransferError(f"a {kind} WRITE failed ({failure}){advice}")
        if emulated := self._is_emulated(target):
            report_slow_path(
                "transfer",
                f"UCX emulates the WRITEs to the worker at {host} in small pieces, since it has no zero-copy path. "
                f"{_ZERO_COPY_NEEDS}. Without those, transport: auto is faster.",
            )
        return _NixlWriter(self, target, peer, emulated)

    def _is_emulated(self, target: _Endpoint) -> bool:
        """Whether UCX emulates WRITEs to this peer. Call it after a test WRITE from `self.agent` has landed."""
        if not (tester := self._zero_copy_tester):
            return False
        peer = tester.add_peer(target.metadata)
        try:
            return self._test_write(tester, peer, target) is not None
        finally:
            tester.remove_peer(peer)

    def _test_write(self, agent: NixlAgent, peer: bytes, target: _Endpoint) -> TransferError | None:
        if not self._scratch or target.scratch is None:
            return None
        ours, theirs = BaseAddress(self._scratch.address, self._scratch.gpu), BaseAddress(target.scratch, target.gpu)
        try:
            agent.post(ours, theirs, np.array([[0], [0], [SCRATCH_BYTES]]), peer, active_time() + TEST_WRITE_SECONDS)()
        except TransferError as error:
            return error
        return None

    def disconnect(self, link: str) -> None:
        """A NIXL WRITE is one-sided, so its target cannot stop it."""


class _NixlWriter:
    transport = "nixl"

    def __init__(self, source: NixlTransport, target: _Endpoint, peer: bytes, emulated: bool) -> None:
        self.path: TransferPath | None = None
        self._source, self._target, self._peer, self._emulated = source, target, peer, emulated
        self._writes = 0

    def write(self, descriptors: Descriptors) -> None:
        self.post(descriptors)()

    def post(self, descriptors: Descriptors) -> Callable[[], None]:
        self._writes += 1
        source, ports = self._source, (self._source.ports, self._target.ports)
        source.writing.add(self)
        source.latest_writer, alone = self, len(source.writing) == 1
        before = path_probe.TrafficCounters.read(*ports) if path_probe.is_due(self._writes) else None
        try:
            landed = self._post(descriptors)
        except TransferError:
            source.writing.discard(self)
            raise

        def wait() -> None:
            try:
                landed()
                if before:
                    size, same_machine = int(descriptors[2].sum()), self._target.machine == procfs.machine_id()
                    path = path_probe.path_taken(size, before, path_probe.TrafficCounters.read(*ports), same_machine)
                    # The bytes on TCP may have been another peer's.
                    if path != "tcp" or not self.path or (alone and source.latest_writer is self):
                        self.path = None if path == "rdma" and self._emulated else path
            finally:
                source.writing.discard(self)

        return wait

    def _post(self, descriptors: Descriptors) -> Callable[[], None]:
        ours, theirs = self._source.memory, self._target
        return self._source.agent.post(
            BaseAddress(ours.address, ours.gpu), BaseAddress(theirs.address, theirs.gpu), descriptors, self._peer
        )

    def close(self) -> None:
        self._source.agent.remove_peer(self._peer)
