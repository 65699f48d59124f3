"""Makes an engine a member of a pool: its transport, and the thread that speaks the room protocol."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import torch
import uvloop

from baton.core.card import ModelCard
from baton.core.errors import BatonError
from baton.core.settings import WorkerSettings
from baton.core.sockets import listen
from baton.engine.runner import Runner
from baton.transfer import rdma
from baton.transfer.messages import Identity
from baton.transfer.nixl import NixlTransport, installed_variant
from baton.transfer.tcp import TcpTransport
from baton.transfer.transport import Transport
from baton.worker.pool_memory import memory_of
from baton.worker.ranks.leader import Ranks
from baton.worker.role import Membership

log = logging.getLogger(__name__)


def join_pool(
    settings: WorkerSettings,
    token: str,
    card: ModelCard,
    runner: Runner,
    ranks: Ranks,
    receives: bool,
    crash: Callable[[Any], None],
) -> Membership:
    transport = open_transport(settings, runner.pool, receives)
    loop = uvloop.new_event_loop()
    loop.set_exception_handler(lambda _, context: crash(context.get("exception") or context["message"]))
    threading.Thread(target=loop.run_forever, name="rooms", daemon=True).start()
    identity = Identity(fingerprint=card.fingerprint, transport=transport.name, layout=runner.layout)
    return Membership(token, identity, runner.pool.shape[1], transport, loop, ranks)


def open_transport(settings: WorkerSettings, pool: torch.Tensor, receives: bool) -> Transport:
    memory = memory_of(pool)
    if settings.transport != "tcp":
        cuda = torch.version.cuda if pool.is_cuda else None
        if variant := installed_variant(int(cuda.partition(".")[0]) if cuda else None):
            if rdma.active_ports() and (advice := rdma.locked_memory_advice(memory.size)):
                log.warning("%s", advice)
            return NixlTransport(memory, variant, settings.transfer_backend, receives)
        if settings.transport != "auto":
            advice = "It comes with [cpu] and [cuda], on Linux."
            raise BatonError(f"transport is {settings.transport}, but NIXL is not installed. {advice}")
        log.warning("NIXL is not installed, so KV crosses over plain TCP")
    return TcpTransport(memory, lambda: listen(settings.host, 0))
