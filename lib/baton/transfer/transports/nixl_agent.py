"""One NIXL agent, with its errors as TransferError."""

import importlib
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from baton.transfer.descriptors import Descriptors
from baton.transfer.transports.base import Region, TransferError
from baton.utils.clock import active_time

# The first request is under way while the next is built, and lists this small are built without page faults.
MAX_REQUEST_DESCRIPTORS = 4096

_IDLE_PROGRESS_MICROSECONDS = 100_000
_FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 50e-6, 1e-3
_POLL_GROWTH = 1.05  # so that the end of a long write is noticed at most a twentieth late
_EMULATION = "UCX_PROTO_EMULATION_ENABLE"


class BaseAddress(NamedTuple):
    """The address and the device from which one side's offsets count."""

    address: int
    gpu: int | None


class NixlAgent:
    def __init__(self, variant: str, backend: str, receives: bool, zero_copy: bool) -> None:
        """With `zero_copy`, UCX fails a WRITE that it would otherwise emulate with messages."""
        # UCX would wait minutes for a peer that is out of reach, holding the lock that every other peer's WRITEs need.
        os.environ.setdefault("UCX_TCP_CONN_NB", "y")
        # NIXL's Python wrapper fixes the progress thread's delay at 0, which spins a whole core when idle.
        self.bindings = nixl = importlib.import_module(f"{variant}._bindings")
        config = nixl.nixlAgentConfig()
        # A sender makes progress as it polls. A thread beside it would only contend, which over TCP costs a third.
        config.useProgThread = receives
        config.pthrDelay = _IDLE_PROGRESS_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT  # the default is not thread-safe
        with _as_transfer_error(), _without_emulation() if zero_copy else nullcontext():
            # NIXL refuses a restarted peer under its old name.
            self._agent = nixl.nixlAgent(f"baton-{secrets.token_hex(8)}", config)
            self._agent.createBackend(backend.upper(), {})

    def register(self, region: Region) -> None:
        with _as_transfer_error():
            self._agent.registerMem(self._registration(region))

    def deregister(self, region: Region) -> None:
        with _as_transfer_error():
            self._agent.deregisterMem(self._registration(region))

    def _registration(self, region: Region) -> Any:
        entry = (region.address, region.size, region.gpu or 0, "")
        return self.bindings.nixlRegDList(_segment(self.bindings, region.gpu), [entry])

    def metadata(self) -> bytes:
        return bytes(self._agent.getLocalMD())

    def add_peer(self, metadata: bytes) -> bytes:
        """Returns its name."""
        with _as_transfer_error():
            return bytes(self._agent.loadRemoteMD(metadata))

    def remove_peer(self, peer: bytes) -> None:
        # NIXL may have dropped a dead peer already.
        with suppress(TransferError), _as_transfer_error():
            self._agent.invalidateRemoteMD(peer)

    def post(
        self,
        source: BaseAddress,
        target: BaseAddress,
        descriptors: Descriptors,
        peer: bytes,
        deadline: float = math.inf,
    ) -> Callable[[], None]:
        """Returns a call that waits for the WRITE. If that gives up at `deadline`, the bytes may still land.

        If one of its requests fails, the others have ended before either call raises.
        """
        requests = descriptor_lists(self.bindings, source, target, descriptors)
        if 0 < descriptors.shape[1] <= MAX_REQUEST_DESCRIPTORS:
            return self._post_request(*next(requests), peer, deadline)
        with ExitStack() as waits:
            for sources, targets in requests:
                waits.callback(self._post_request(sources, targets, peer, deadline))
            return waits.pop_all().close

    def _post_request(self, sources: Any, targets: Any, peer: bytes, deadline: float) -> Callable[[], None]:
        with _as_transfer_error():
            # Never READ: over TCP, a reader's death can crash the process that it reads from.
            request = self._agent.createXferReq(self.bindings.NIXL_WRITE, sources, targets, peer)
            try:
                return partial(self._wait, request, self._agent.postXferReq(request), deadline)
            except Exception:
                self._agent.releaseXferReq(request)
                raise

    def _wait(self, request: int, status: Any, deadline: float) -> None:
        nixl, agent, pause = self.bindings, self._agent, _FIRST_POLL_SECONDS
        with _as_transfer_error():
            try:
                while status == nixl.NIXL_IN_PROG and active_time() < deadline:
                    time.sleep(pause)
                    status, pause = agent.getXferStatus(request), min(_POLL_GROWTH * pause, _SLOWEST_POLL_SECONDS)
            finally:
                agent.releaseXferReq(request)
        if status != nixl.NIXL_SUCCESS:
            raise TransferError("timed out" if status == nixl.NIXL_IN_PROG else str(status))


def descriptor_lists(
    nixl: Any, source: BaseAddress, target: BaseAddress, descriptors: Descriptors
) -> Iterator[tuple[Any, Any]]:
    """The two sides of each of a WRITE's requests, in NIXL's form. `nixl` is its bindings."""
    for first in range(0, descriptors.shape[1], MAX_REQUEST_DESCRIPTORS):
        part = descriptors[:, first : first + MAX_REQUEST_DESCRIPTORS]
        rows, lists = np.empty((part.shape[1], 3), np.int64), []
        rows[:, 1] = part[2]
        for side, base in enumerate((source, target)):
            np.add(part[side], base.address, out=rows[:, 0])
            rows[:, 2] = base.gpu or 0
            lists.append(nixl.nixlXferDList(_segment(nixl, base.gpu), rows))  # which copies them
        yield lists[0], lists[1]


def _segment(nixl: Any, gpu: int | None) -> Any:
    return nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG


@contextmanager
def _without_emulation() -> Iterator[None]:
    """UCX reads its variables once for each agent."""
    before, os.environ[_EMULATION] = os.environ.get(_EMULATION), "n"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_EMULATION]
        else:
            os.environ[_EMULATION] = before


@contextmanager
def _as_transfer_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors have no other common base
        raise TransferError(str(error)) from error
