"""A worker's life: load, serve, drain, stop."""

import logging
import socket

import uvloop
from prometheus_client import CollectorRegistry

from baton.api.access import Access
from baton.api.admin.administrator import Administrator
from baton.api.app import ENDPOINTS, create_app
from baton.api.endpoint import routes_of
from baton.api.journal import Journal
from baton.api.lifecycle import serve_until_stopped, wait_until
from baton.api.meter import Meter
from baton.api.tracing import tracing
from baton.core.settings import WorkerSettings
from baton.core.sockets import url_of
from baton.core.spec import Role
from baton.worker.chat_template import with_template_text
from baton.worker.custody import Custody
from baton.worker.engine_client import EngineClient
from baton.worker.front import Front
from baton.worker.metrics import WorkerMetrics
from baton.worker.routes import pool_routes
from baton.worker.sglang.routes import sglang_routes, with_rooms
from baton.worker.watchdog import watch

log = logging.getLogger(__name__)


def run_worker(role: Role, engine_module: str, settings: WorkerSettings, listener: socket.socket) -> None:
    """Without a pool token, the worker is a colocated server that no router can use."""
    settings = with_template_text(settings)
    engine = EngineClient(engine_module, settings)
    try:
        with tracing(f"baton-{role}" if settings.pool_token else "baton-serve") as engine.tracer:
            uvloop.run(_serve(role, engine, settings, listener))
    finally:
        engine.stop()


async def _serve(role: Role, engine: EngineClient, settings: WorkerSettings, listener: socket.socket) -> None:
    registry = CollectorRegistry()
    front = Front(role, settings, engine, Journal(registry))
    meter = Meter(front.gaps, engine.tracer)
    registry.register(WorkerMetrics(front))
    token = settings.required_pool_token() if settings.pool_token else None
    access = Access(settings, token)
    access.announce()
    custody = Custody(front)
    app = create_app(front, registry, settings, access, Administrator(custody), meter)
    if token:
        # Routes are tried in order, so these stand in for those that refuse rooms.
        app.router.routes[:0] = routes_of([with_rooms(endpoint, front) for endpoint in ENDPOINTS], front)
        app.include_router(pool_routes(front, custody))
        app.include_router(sglang_routes(front))

    async def run_engine() -> None:
        try:
            started = await front.load()
            log.info(
                "Ready on %s%s", url_of(listener), f", with KV over {started.transport}" if started.transport else ""
            )
            await front.engine.relay(front.announce)
        finally:
            front.stop()

    async def drain() -> None:
        front.drain()
        # Pages outlast their jobs for as long as a room is being settled.
        await wait_until(lambda: not front.engine.jobs and not front.engine.load.pages.in_use, settings.drain_seconds)

    duties = [run_engine(), watch(front, drain), meter.keep_counting(), access.follow_files()]
    await serve_until_stopped(app, listener, duties, drain)
