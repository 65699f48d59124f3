"""A worker's life: load, serve, drain, stop."""

import asyncio
import logging
import socket
from functools import partial

import uvloop
from prometheus_client import CollectorRegistry

from baton.api.app import create_app
from baton.api.lifecycle import serve_until_stopped, wait_until
from baton.core.errors import BatonError
from baton.core.settings import WorkerSettings
from baton.core.sockets import url_of
from baton.core.spec import Role
from baton.worker.engine_client import EngineClient
from baton.worker.front import Front
from baton.worker.metrics import WorkerMetrics
from baton.worker.routes import pool_routes

log = logging.getLogger(__name__)

MAX_QUARANTINED_SHARE = 0.5
QUARANTINE_PATIENCE_SECONDS = 15  # well over what a plain crash of a peer takes to settle


def run_worker(role: Role, engine_module: str, settings: WorkerSettings, listener: socket.socket) -> None:
    """Without a pool token, the worker is a colocated server that no router can use."""
    engine = EngineClient(engine_module, settings)
    try:
        uvloop.run(_serve(Front(role, settings.revision, engine), settings, listener))
    finally:
        engine.stop()


async def _serve(front: Front, settings: WorkerSettings, listener: socket.socket) -> None:
    registry = CollectorRegistry()
    registry.register(WorkerMetrics(front))
    token = settings.required_pool_token() if settings.pool_token else None
    app = create_app(front, registry, token)
    if token:
        app.include_router(pool_routes(front))

    async def run_engine() -> None:
        try:
            started = await front.load()
            log.info("Ready on %s%s", url_of(listener), f", with KV over {started.transport}" if token else "")
            await front.engine.relay(front.announce)
        finally:
            front.stop()

    drain = partial(_drain, front)
    await serve_until_stopped(app, listener, [run_engine(), _watch_quarantine(front)], drain)


async def _drain(front: Front) -> None:
    front.drain()
    await wait_until(lambda: not front.engine.jobs)


async def _watch_quarantine(front: Front) -> None:
    """Pages that a silent peer may still write to cannot be freed, but a new process has new pages."""
    seconds_over = 0
    while seconds_over < QUARANTINE_PATIENCE_SECONDS:
        await asyncio.sleep(1)
        pages = front.engine.load.pages
        seconds_over = seconds_over + 1 if pages.quarantined > MAX_QUARANTINED_SHARE * pages.total else 0
    await _drain(front)
    raise BatonError(
        f"{pages.quarantined} of {pages.total} KV pages are quarantined for a prefill worker that is silent"
    )
