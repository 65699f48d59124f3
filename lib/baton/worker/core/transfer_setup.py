"""Opens a worker's KV transport, and starts the thread that speaks the room protocol."""

import asyncio
import logging
import os
import threading
from functools import partial
from pathlib import Path

import torch
import uvloop

from baton.config.settings import WorkerSettings
from baton.transfer.transports import rdma
from baton.transfer.transports.auto import LOOPBACK_DEVICE, AutoTransport, ucx_devices
from baton.transfer.transports.base import KVMemory, Transport
from baton.transfer.transports.nixl import SCRATCH_BYTES, NixlTransport, installed_variant
from baton.transfer.transports.tcp import TcpTransport
from baton.utils.errors import BatonError
from baton.utils.slow_paths import report_slow_path
from baton.utils.sockets import is_loopback, listen
from baton.worker.core.channel import crash
from baton.worker.core.kv_memory import TensorRegion, memory_of

log = logging.getLogger(__name__)


def start_room_loop() -> asyncio.AbstractEventLoop:
    loop = uvloop.new_event_loop()
    loop.set_exception_handler(lambda _, context: crash(context.get("exception") or context["message"]))
    threading.Thread(target=loop.run_forever, name="rooms", daemon=True).start()
    return loop


def open_transport(settings: WorkerSettings, pool: torch.Tensor, receives: bool) -> Transport:
    memory, on_gpu = memory_of(pool), _is_on_gpu(pool)
    tcp = TcpTransport(memory, lambda: listen(settings.host, 0))
    if settings.transport == "tcp":
        return tcp
    cuda = torch.version.cuda if on_gpu else None
    if not (variant := installed_variant(int(cuda.partition(".")[0]) if cuda else None)):
        if settings.transport != "auto":
            advice = "It comes with [cpu] and [cuda], on Linux."
            raise BatonError(f"transport is {settings.transport}, but NIXL is not installed. {advice}")
        _warn("NIXL is not installed, so KV crosses over plain TCP.", slow_path=on_gpu and bool(rdma.active_ports()))
        return tcp
    scratch = TensorRegion(torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device=pool.device)) if on_gpu else None
    open_nixl = partial(NixlTransport, memory, variant, settings.transfer_backend, receives, scratch)
    devices = _safe_devices(settings, _usable_ports(settings, memory, variant, on_gpu))
    if settings.transport == "nixl":
        nixl = open_nixl()
        for address in nixl.network_listeners:
            log.warning("NIXL listens on %s port %d and checks no secret: whoever reaches it can write here", *address)
        return nixl
    gpudirect_only = on_gpu and settings.transport == "rdma"
    if gpudirect_only and set(devices) <= {LOOPBACK_DEVICE}:
        raise BatonError(f"transport is rdma. {rdma.obstacle() or 'UCX_NET_DEVICES names no usable RDMA device.'}")
    if not devices:
        log.info("There is no RDMA device to use, so KV crosses over TCP")
        return tcp
    os.environ["UCX_NET_DEVICES"] = ",".join(devices)
    if (nixl := open_nixl(zero_copy=on_gpu)).network_listeners:  # a back end that does not read that variable
        detail = f"NIXL's {settings.transfer_backend} back end would take TCP with no secret, so it is not used."
        if gpudirect_only:
            raise BatonError(f"transport is rdma. {detail} It has found no provider for an RDMA device.")
        _warn(detail, slow_path=on_gpu)
        return tcp
    return nixl if gpudirect_only else AutoTransport(nixl, tcp, devices, on_gpu)


def _is_on_gpu(pool: torch.Tensor) -> bool:
    return pool.is_cuda


def _usable_ports(settings: WorkerSettings, memory: KVMemory, variant: str, on_gpu: bool) -> list[Path]:
    """The active RDMA ports that can reach the pool. If there are ports and none can, it says what is missing."""
    if not (active := rdma.active_ports()):
        return []
    lacks = {port: rdma.missing_provider(port, settings.transfer_backend, variant) for port in active}
    ports = [port for port in active if not lacks[port]]
    missing = (None if ports else lacks[active[0]]) or (rdma.missing_gpudirect(memory.gpu or 0) if on_gpu else None)
    if settings.transport == "rdma" and missing:
        raise BatonError(f"transport is rdma. {missing}")
    if missing := missing or rdma.locked_memory_advice(memory.size):
        _warn(f"KV cannot cross over RDMA. {missing}", slow_path=on_gpu)
    return ports if settings.transport == "rdma" or not missing else []


def _safe_devices(settings: WorkerSettings, ports: list[Path]) -> list[str]:
    """The devices with which NIXL takes no TCP from the network."""
    # A pod of a pool has no peer on its loopback, which a port-forward would still reach.
    local_peers = "KUBERNETES_SERVICE_HOST" not in os.environ or is_loopback(settings.host)
    return ucx_devices([rdma.ucx_name(port) for port in ports], os.environ.get("UCX_NET_DEVICES", ""), local_peers)


def _warn(detail: str, slow_path: bool) -> None:
    if slow_path:
        report_slow_path("transfer", detail)
    else:
        log.warning("%s", detail)
