"""The router process: builds its parts, serves HTTP, and drains on shutdown."""

import logging
import secrets
import socket
import time
from functools import partial
from typing import Any

import aiohttp
import uvloop
from fastapi import Request, Response
from prometheus_client import CollectorRegistry

from baton.api.admin.coordinator import AdminCoordinator
from baton.api.app import create_app
from baton.api.http.auth import Authenticator, PoolToken
from baton.api.http.server import serve_until_stopped, wait_until
from baton.api.http.streaming import json_response
from baton.config.settings import ROUTER_PROBE_PATH, RouterSettings
from baton.protocol.pool_state import STATE_PATH
from baton.protocol.router_report import REPORT_PATH, RouterReport
from baton.protocol.wire import SILENT_SECONDS
from baton.telemetry.access_log import AccessLog
from baton.telemetry.request_metrics import RequestMetrics
from baton.telemetry.tracing import Tracer, tracing
from baton.utils.errors import BatonError, RequestError
from baton.utils.sockets import url_of
from baton_router.admin.state_store import open_store
from baton_router.admin.state_sync import AdminStateSync
from baton_router.backend import RouterBackend
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.drain import DrainGate
from baton_router.policy.disaggregation import RoutingConfig
from baton_router.status.page import add_page, is_page_file
from baton_router.status.recent_requests import RecentRequests
from baton_router.status.reports import RouterMetrics, connected_workers, demand_of, describe_worker
from baton_router.workers.discovery import WorkerSource
from baton_router.workers.manager import WorkerManager

log = logging.getLogger(__name__)


def run_router(settings: RouterSettings, listener: socket.socket) -> None:
    if not settings.decode:
        raise BatonError("Bad setting: decode (BATON_DECODE): a router needs the address of a decode worker")
    sources = [WorkerSource.parse("prefill", address) for address in settings.prefill]
    sources += [WorkerSource.parse("decode", address) for address in settings.decode]
    with tracing("baton-router") as tracer:
        uvloop.run(_serve(settings, sources, listener, tracer))


async def _serve(
    settings: RouterSettings, sources: list[WorkerSource], listener: socket.socket, tracer: Tracer | None
) -> None:
    async with aiohttp.ClientSession(
        # aiohttp's defaults would allow only 100 connections, of five minutes each.
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=SILENT_SECONDS),
        headers={"Authorization": f"Bearer {settings.required_pool_token()}"},
        raise_for_status=True,
    ) as http:
        dispatcher = Dispatcher(_policy(settings), settings.queue_timeout_seconds, partial(secrets.randbits, 63))
        manager = WorkerManager(sources, http, dispatcher)
        metrics, recent = CollectorRegistry(), RecentRequests(settings.timelines)
        metrics.register(RouterMetrics(dispatcher, manager))
        auth = Authenticator(settings, is_open=_needs_no_api_key)
        auth.log_key_status()
        request_metrics = RequestMetrics(dispatcher.itl, tracer, recent)
        backend = RouterBackend(dispatcher, manager, AccessLog(metrics), recent)
        store = open_store(settings, lambda state: dispatcher.registry.set_admin_states(state.admin))
        admin = AdminCoordinator(state_sync := AdminStateSync(manager, dispatcher, store, settings.upgrading))
        app = create_app(backend, metrics, settings, auth, admin, request_metrics)
        app.include_router(recent.routes)
        app.include_router(store.routes)

        queue = None
        if settings.redis_url or settings.shared_queue:  # The Redis client is slow to import.
            from baton.store.redis import RedisServer
            from baton_router.redis_sessions import RedisSessions
            from baton_router.shared_queue.backend import SharedQueue

            redis = RedisServer.of_pool(settings.required_redis_url("shared_queue"))
            app.state.sessions = RedisSessions(redis, settings.pool_name)
            if settings.shared_queue:
                metrics.register(queue := SharedQueue(redis, settings.pool_name, dispatcher, backend))
                app.add_middleware(queue.middleware)

        gate, router_id = DrainGate(), secrets.token_hex(8)
        app.add_middleware(gate.middleware)
        add_page(app)

        @app.get("/workers")
        async def workers() -> list[dict[str, Any]]:
            return [describe_worker(connection) for _, connection in sorted(manager.connections.items())]

        @app.get(ROUTER_PROBE_PATH, include_in_schema=False)
        async def probe() -> Response:
            reaches_workers = dispatcher.registry.ready() or manager.all_connected()
            return Response(status_code=200 if gate.accepts_connections(reaches_workers) else 503)

        @app.get(REPORT_PATH, include_in_schema=False)
        async def report(request: Request) -> Response:
            if not PoolToken(settings.required_pool_token()).accepts(request.headers):
                raise RequestError("unauthorized", "This route is the operator's, and takes only the pool token.")
            in_redis = queue.waiting() if queue else []
            demand = demand_of(dispatcher.active_requests(), backend.arrivals, manager.waiting.total, in_redis)
            return json_response(RouterReport(id=router_id, demand=demand, workers=connected_workers(manager)))

        async def connect_to_workers() -> None:
            await store.wait_until_known()  # Otherwise a worker that has missed an admin change could serve.
            await manager.run()

        async def drain() -> None:
            backend.draining = True
            gate.close()
            await store.close()
            if queue:
                queue.drain()
            await wait_until(gate.is_idle, settings.drain_seconds)
            if queue:
                await queue.stop()
            manager.stop()
            dispatcher.stop(time.monotonic())

        log.info("Listening on %s", url_of(listener))
        background = [
            auth.watch_key_files(),
            connect_to_workers(),
            backend.tick_forever(),
            request_metrics.flush_itl_forever(),
            state_sync.run(admin.busy),
            *([queue.run()] if queue else []),
        ]
        await serve_until_stopped(app, listener, background, drain)


def _needs_no_api_key(path: str) -> bool:
    """The operator's routes take the pool token instead."""
    return is_page_file(path) or path in (REPORT_PATH, STATE_PATH, ROUTER_PROBE_PATH)


def _policy(settings: RouterSettings) -> RoutingConfig:
    ttft, itl = (ms and ms / 1000 for ms in (settings.first_token_ms, settings.inter_token_ms))
    always = settings.disaggregate == "always" and bool(settings.prefill)
    return RoutingConfig(always, ttft, itl, settings.wait_for_workers, settings.shared_queue)
