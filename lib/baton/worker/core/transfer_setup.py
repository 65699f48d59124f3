"""Opens a worker's KV transport, and starts the thread that speaks the room protocol."""

import asyncio
import logging
import os
import threading
from functools import partial

import torch
import uvloop

from baton.config.settings import WorkerSettings
from baton.transfer.transports import rdma
from baton.transfer.transports.auto import AutoTransport, ucx_devices
from baton.transfer.transports.base import KVMemory, Transport
from baton.transfer.transports.nixl import NixlTransport, installed_variant
from baton.transfer.transports.tcp import TcpTransport
from baton.utils.errors import BatonError
from baton.utils.sockets import is_loopback, listen
from baton.worker.core.channel import crash
from baton.worker.core.memory import memory_of

log = logging.getLogger(__name__)


def start_room_loop() -> asyncio.AbstractEventLoop:
    loop = uvloop.new_event_loop()
    loop.set_exception_handler(lambda _, context: crash(context.get("exception") or context["message"]))
    threading.Thread(target=loop.run_forever, name="rooms", daemon=True).start()
    return loop


def open_transport(settings: WorkerSettings, pool: torch.Tensor, receives: bool) -> Transport:
    memory = memory_of(pool)
    tcp = TcpTransport(memory, lambda: listen(settings.host, 0))
    if settings.transport == "tcp":
        return tcp
    cuda = torch.version.cuda if pool.is_cuda else None
    if not (variant := installed_variant(int(cuda.partition(".")[0]) if cuda else None)):
        if settings.transport != "auto":
            advice = "It comes with [cpu] and [cuda], on Linux."
            raise BatonError(f"transport is {settings.transport}, but NIXL is not installed. {advice}")
        log.warning("NIXL is not installed, so KV crosses over plain TCP")
        return tcp
    open_nixl = partial(NixlTransport, memory, variant, settings.transfer_backend, receives)
    devices = _safe_devices(settings, memory)
    if settings.transport == "nixl":
        nixl = open_nixl()
        for address in nixl.network_listeners:
            log.warning("NIXL listens on %s port %d and checks no secret: whoever reaches it can write here", *address)
        return nixl
    if not devices:
        log.info("There is no RDMA device to use, so KV crosses over TCP")
        return tcp
    os.environ["UCX_NET_DEVICES"] = ",".join(devices)
    if (nixl := open_nixl()).network_listeners:  # a back end that does not read that variable
        log.warning("NIXL's %s back end would take TCP with no secret, so it is not used", settings.transfer_backend)
        return tcp
    return AutoTransport(nixl, tcp, devices)


def _safe_devices(settings: WorkerSettings, memory: KVMemory) -> list[str]:
    """The devices with which NIXL takes no TCP from the network."""
    ports = rdma.active_ports()
    if ports and (advice := rdma.locked_memory_advice(memory.size)):
        log.warning("%s", advice)
        ports = ports if settings.transport == "rdma" else []
    # A pod of a pool has no peer on its loopback, which a port-forward would still reach.
    local_peers = "KUBERNETES_SERVICE_HOST" not in os.environ or is_loopback(settings.host)
    return ucx_devices([rdma.ucx_name(port) for port in ports], os.environ.get("UCX_NET_DEVICES", ""), local_peers)
