"""A worker's life: load, serve, drain, stop."""

import logging
import socket

import uvloop
from prometheus_client import CollectorRegistry

from baton.api.admin.coordinator import AdminCoordinator
from baton.api.app import ENDPOINTS, create_app
from baton.api.http.auth import Authenticator
from baton.api.http.endpoint import build_routes
from baton.api.http.server import serve_until_stopped, wait_until
from baton.config.settings import WorkerSettings
from baton.config.spec import Role
from baton.telemetry.access_log import AccessLog
from baton.telemetry.request_metrics import RequestMetrics
from baton.telemetry.tracing import tracing
from baton.utils.sockets import url_of
from baton.worker.frontend.admin import FrontendAdmin
from baton.worker.frontend.chat_template import with_template_text
from baton.worker.frontend.engine_client import EngineClient
from baton.worker.frontend.frontend import Frontend
from baton.worker.frontend.metrics import WorkerMetrics
from baton.worker.frontend.routes import pool_routes
from baton.worker.frontend.sglang.routes import sglang_routes, with_rooms
from baton.worker.frontend.watchdog import watch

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
    front = Frontend(role, settings, engine, AccessLog(registry))
    meter = RequestMetrics(front.gaps, engine.tracer)
    registry.register(WorkerMetrics(front))
    token = settings.required_pool_token() if settings.pool_token else None
    access = Authenticator(settings, token)
    access.announce()
    custody = FrontendAdmin(front)
    app = create_app(front, registry, settings, access, AdminCoordinator(custody), meter)
    if token:
        # Routes are tried in order, so these stand in for those that refuse rooms.
        app.router.routes[:0] = build_routes([with_rooms(endpoint, front) for endpoint in ENDPOINTS], front)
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

    duties = [run_engine(), watch(front, drain), meter.flush_itl_forever(), access.follow_files()]
    await serve_until_stopped(app, listener, duties, drain)
