"""The router's process."""

import logging
import socket
from typing import Any

import aiohttp
import uvloop
from msgspec import structs
from prometheus_client import CollectorRegistry

from baton.api.app import create_app
from baton.api.lifecycle import serve_until_stopped, wait_until
from baton.core.errors import BatonError
from baton.core.settings import RouterSettings
from baton.core.sockets import url_of
from baton.core.wire import Load
from baton_router.discovery import Source
from baton_router.fleet import Fleet
from baton_router.journal import Journal
from baton_router.placement import Policy
from baton_router.relay import Relay
from baton_router.worker import SILENT_SECONDS, Worker

log = logging.getLogger(__name__)


def run_router(settings: RouterSettings, listener: socket.socket) -> None:
    if not settings.decode:
        raise BatonError("Bad setting: decode (BATON_DECODE): a router needs the address of a decode worker")
    sources = [Source.parse("prefill", address) for address in settings.prefill]
    sources += [Source.parse("decode", address) for address in settings.decode]
    uvloop.run(_serve(settings, sources, listener))


async def _serve(settings: RouterSettings, sources: list[Source], listener: socket.socket) -> None:
    async with aiohttp.ClientSession(
        # The library's defaults would cap links at 100, and at five minutes each.
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=SILENT_SECONDS),
        headers={"Authorization": f"Bearer {settings.required_pool_token()}"},
        raise_for_status=True,
    ) as http:
        registry = CollectorRegistry()
        fleet = Fleet(sources, http)
        journal = Journal(registry)
        relay = Relay(fleet, journal, _policy(settings), settings.queue_timeout_seconds)
        app = create_app(relay, registry)

        @app.get("/workers")
        async def workers() -> list[dict[str, Any]]:
            return [_describe(worker) for _, worker in sorted(fleet.workers.items())]

        async def drain() -> None:
            relay.draining = True
            await wait_until(lambda: not journal.open_requests)

        log.info("Listening on %s", url_of(listener))
        await serve_until_stopped(app, listener, [fleet.run()], drain)


def _policy(settings: RouterSettings) -> Policy:
    seconds = (ms and ms / 1000 for ms in (settings.first_token_ms, settings.inter_token_ms))
    return Policy(settings.disaggregate == "always" and bool(settings.prefill), *seconds)


def _describe(worker: Worker) -> dict[str, Any]:
    status = worker.status
    load = status.load if status else Load()
    return {
        "id": status.id if status else None,
        "role": worker.role,
        "url": worker.url,
        "ready": worker.ready,
        "revision": status.revision if status else None,
        "running": load.running,
        "waiting": load.waiting,
    } | {f"pages_{state}": count for state, count in structs.asdict(load.pages).items()}
