"""The NIXL transport: one-sided WRITEs, over RDMA, shared memory or TCP as NIXL's back end sees fit."""

import importlib
import importlib.util
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from baton.protocol.job import TransferPath
from baton.transfer.copy_ranges import CopyRange
from baton.transfer.transports import path_probe, procfs, rdma
from baton.transfer.transports.base import KVMemory, TransferError
from baton.utils.errors import BatonError
from baton.utils.sockets import is_loopback

_IDLE_PROGRESS_MICROSECONDS = 100_000
_FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 50e-6, 1e-3
_POLL_GROWTH = 1.05  # so that the end of a long write is noticed at most a twentieth late


def installed_variant(cuda_major: int | None) -> str | None:
    """NIXL has one package for each CUDA version. Host memory works with either."""
    names = [f"nixl_cu{major}" for major in ([cuda_major] if cuda_major else [13, 12])]
    return next((name for name in names if importlib.util.find_spec(name)), None)


class _Endpoint(msgspec.Struct):
    metadata: bytes
    address: int
    gpu: int | None
    machine: str
    ports: list[int]  # on which it listens for TCP


class NixlTransport:
    names: tuple[str, ...] = ("nixl",)

    def __init__(self, memory: KVMemory, variant: str, backend: str, receives: bool) -> None:
        # UCX would wait minutes for a peer that is out of reach, holding the lock that every other peer's WRITEs need.
        os.environ.setdefault("UCX_TCP_CONN_NB", "y")
        # NIXL's Python wrapper fixes the progress thread's delay at 0, which spins a whole core when idle.
        self.bindings = nixl = importlib.import_module(f"{variant}._bindings")
        config = nixl.nixlAgentConfig()
        # A sender makes progress as it polls. A thread beside it would only contend, which over TCP costs a third.
        config.useProgThread = receives
        config.pthrDelay = _IDLE_PROGRESS_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT  # the default is not thread-safe
        others = procfs.listeners()
        try:
            with _as_transfer_error():
                # NIXL refuses a restarted peer under its old name.
                self.agent = nixl.nixlAgent(f"baton-{secrets.token_hex(8)}", config)
                self.agent.createBackend(backend.upper(), {})
            self.attach(memory)
        except TransferError as error:
            advice = (rdma.active_ports() and rdma.locked_memory_advice(memory.size)) or ""
            raise BatonError(f"NIXL cannot use its {backend} back end here: {error} {advice}".strip()) from None
        self.writing: set[_NixlWriter] = set()  # This and the next tell a writer whether it wrote alone.
        self.latest_writer: _NixlWriter | None = None
        listeners = procfs.listeners() - others
        self.ports = [port for _, port in listeners]
        self.network_listeners = sorted(each for each in listeners if not is_loopback(each[0]))
        self.retransmits = bool(self.network_listeners)

    def attach(self, memory: KVMemory) -> None:
        with _as_transfer_error():
            self.agent.registerMem(self._region(memory))
        self.memory = memory  # registered, so it must not be collected

    def detach(self) -> None:
        with _as_transfer_error():
            self.agent.deregisterMem(self._region(self.memory))
        del self.memory

    def _region(self, memory: KVMemory) -> Any:
        region = (memory.address, memory.size, memory.gpu or 0, "")
        return self.bindings.nixlRegDList(_segment(self.bindings, memory.gpu), [region])

    def endpoint(self) -> bytes:
        memory = self.memory
        return msgspec.msgpack.encode(
            _Endpoint(self.agent.getLocalMD(), memory.address, memory.gpu, procfs.machine_id(), self.ports)
        )

    def connect(self, host: str, endpoint: bytes, link: str = "") -> "_NixlWriter":
        with _as_transfer_error():
            target = msgspec.msgpack.decode(endpoint, type=_Endpoint)
            return _NixlWriter(self, target)

    def disconnect(self, link: str) -> None:
        """A NIXL WRITE is one-sided, so its target cannot stop it."""


class _NixlWriter:
    transport = "nixl"

    def __init__(self, source: NixlTransport, target: _Endpoint) -> None:
        self.path: TransferPath | None = None
        self._source, self._target = source, target
        self._peer = source.agent.loadRemoteMD(target.metadata)
        self._writes = 0

    def write(self, spans: list[CopyRange]) -> None:
        self._writes += 1
        source, ports = self._source, (self._source.ports, self._target.ports)
        source.writing.add(self)
        source.latest_writer, alone = self, len(source.writing) == 1
        try:
            before = path_probe.TrafficCounters.read(*ports) if path_probe.is_due(self._writes) else None
            self._post(spans)
            if before:
                size, same_machine = sum(span.length for span in spans), self._target.machine == procfs.machine_id()
                path = path_probe.path_taken(size, before, path_probe.TrafficCounters.read(*ports), same_machine)
                # The bytes on TCP may have been another peer's.
                if path != "tcp" or not self.path or (alone and source.latest_writer is self):
                    self.path = path
        finally:
            source.writing.discard(self)

    def _post(self, spans: list[CopyRange]) -> None:
        nixl, agent = self._source.bindings, self._source.agent
        with _as_transfer_error():
            sources, targets = self._descriptors(spans)
            # Never READ: over TCP, a reader's death can crash the process that it reads from.
            request = agent.createXferReq(nixl.NIXL_WRITE, sources, targets, self._peer)
            try:
                status, pause = agent.postXferReq(request), _FIRST_POLL_SECONDS
                while status == nixl.NIXL_IN_PROG:
                    time.sleep(pause)
                    status, pause = agent.getXferStatus(request), min(_POLL_GROWTH * pause, _SLOWEST_POLL_SECONDS)
            finally:
                agent.releaseXferReq(request)
        if status != nixl.NIXL_SUCCESS:
            raise TransferError(str(status))

    def close(self) -> None:
        # NIXL may have dropped a dead peer already.
        with suppress(TransferError), _as_transfer_error():
            self._source.agent.invalidateRemoteMD(self._peer)

    def _descriptors(self, spans: list[CopyRange]) -> tuple[Any, Any]:
        nixl, ours, theirs = self._source.bindings, self._source.memory, self._target
        sources = [(ours.address + span.source, span.length, ours.gpu or 0) for span in spans]
        targets = [(theirs.address + span.target, span.length, theirs.gpu or 0) for span in spans]
        listed = nixl.nixlXferDList
        return listed(_segment(nixl, ours.gpu), sources), listed(_segment(nixl, theirs.gpu), targets)


def _segment(nixl: Any, gpu: int | None) -> Any:
    return nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG


@contextmanager
def _as_transfer_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors have no other common base
        raise TransferError(str(error)) from error
