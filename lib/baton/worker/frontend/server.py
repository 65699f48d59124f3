"""Runs a worker: it starts the engine process, serves HTTP, watches the engine's health, and drains."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable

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
from baton.utils.errors import BatonError
from baton.utils.sockets import url_of
from baton.worker.frontend.admin import FrontendAdmin
from baton.worker.frontend.chat_template import with_template_text
from baton.worker.frontend.engine_client import EngineClient
from baton.worker.frontend.frontend import Frontend
from baton.worker.frontend.health import MAX_CHANGE_SECONDS, HealthMonitor
from baton.worker.frontend.metrics import WorkerMetrics
from baton.worker.frontend.routes import pool_routes
from baton.worker.frontend.sglang.routes import sglang_routes, with_rooms
from baton.worker.hub_revision_pins import FILE_LAG_SECONDS, commit_in_file, state_in_file

log = logging.getLogger(__name__)


def run_worker(role: Role, engine_module: str, settings: WorkerSettings, listener: socket.socket) -> None:
    """Without a pool token, the worker is a colocated server that no router can use."""
    settings = with_template_text(settings)
    with tracing(f"baton-{role}" if settings.pool_token else "baton-serve") as tracer:
        engine = EngineClient(engine_module, settings, tracer)
        try:
            uvloop.run(_serve(role, engine, settings, listener))
        finally:
            engine.stop()


async def _serve(role: Role, engine: EngineClient, settings: WorkerSettings, listener: socket.socket) -> None:
    registry = CollectorRegistry()
    frontend = Frontend(role, settings, engine, AccessLog(registry))
    request_metrics = RequestMetrics(frontend.itl_samples, engine.tracer)
    registry.register(WorkerMetrics(frontend))
    token = settings.required_pool_token() if settings.pool_token else None
    auth = Authenticator(settings, token)
    auth.log_key_status()
    admin = FrontendAdmin(frontend)
    app = create_app(frontend, registry, settings, auth, AdminCoordinator(admin), request_metrics)
    if token:
        # Routes are tried in order, so these stand in for those that refuse rooms.
        app.router.routes[:0] = build_routes([with_rooms(endpoint, frontend) for endpoint in ENDPOINTS], frontend)
        app.include_router(pool_routes(frontend, admin))
        app.include_router(sglang_routes(frontend))

    async def run_engine() -> None:
        try:
            started = await frontend.load()
            transport = f", with KV over {started.transport}" if started.transport else ""
            log.info("Ready on %s%s", url_of(listener), transport)
            for detail in engine.slow_paths.values():
                log.warning("Ready, but degraded. %s", detail)
            await engine.relay_outputs(frontend.notify_changed)
        finally:
            frontend.stop()

    async def drain() -> None:
        frontend.drain()
        # A job's pages stay in use until its transfer is acknowledged.
        await wait_until(lambda: not engine.jobs and not engine.load.pages.in_use, settings.drain_seconds)

    tasks = [run_engine(), _watchdog(frontend, drain), request_metrics.flush_itl_forever(), auth.watch_key_files()]
    await serve_until_stopped(app, listener, tasks, drain)


async def _watchdog(frontend: Frontend, drain: Callable[[], Awaitable[None]]) -> None:
    """Raises when the worker cannot recover by itself, so that a new process takes its place."""
    engine, health, changing_seconds, age_seconds = frontend.engine, HealthMonitor(), 0, 0
    while not health.quarantine_exceeded:
        await asyncio.sleep(1)
        pages = engine.load.pages
        changing_seconds = changing_seconds + 1 if frontend.changing else 0
        if changing_seconds > MAX_CHANGE_SECONDS:
            raise BatonError(f"The engine has been changing its weights or memory for {MAX_CHANGE_SECONDS} s")
        if frontend.changing:
            engine.missed_probes = 0
        health.observe(engine.missed_probes, pages, change_waits=frontend.paused and not engine.jobs)
        if health.must_exit:
            raise BatonError(f"The engine has been stuck for {engine.missed_probes} s")
        if frontend.stuck != health.stuck:
            frontend.stuck = health.stuck
            log.warning("The engine is stuck" if frontend.stuck else "The engine runs again")
            frontend.notify_changed()
        if frontend.started and not frontend.changing:
            engine.probe()
        age_seconds += 1
        if age_seconds > FILE_LAG_SECONDS and frontend.pins.version == 0:  # No router has sent the state.
            frontend.sync_pool_state(await asyncio.to_thread(state_in_file, frontend.settings))
        # Wait until the state file has the commit, since the next process reads it from there.
        pinned = frontend.pins.overruled_by
        if pinned and pinned == await asyncio.to_thread(commit_in_file, frontend.settings):
            await drain()
            loaded = frontend.loaded().card.commit
            raise BatonError(f"This worker has commit {loaded}, and its pool has pinned {pinned}")
    await drain()
    await wait_until(lambda: not frontend.paused, 1)  # so that a pending change hears of the exit
    raise BatonError(f"{pages.quarantined} of {pages.total} KV pages are quarantined for a peer that is silent")
