"""The router's process."""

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
from baton_router.admin.state_sync import AdminStateSync, apply_newer_states
from baton_router.backend import RouterBackend
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.drain import DrainGate
from baton_router.policy.disaggregation import RoutingPolicy
from baton_router.status.metrics import RouterMetrics
from baton_router.status.page import add_page, is_page_file
from baton_router.status.recent_requests import RecentRequests, status_routes
from baton_router.status.reports import demand_of, describe, linked_workers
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
        # The library's defaults would cap links at 100, and at five minutes each.
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=SILENT_SECONDS),
        headers={"Authorization": f"Bearer {settings.required_pool_token()}"},
        raise_for_status=True,
    ) as http:
        registry = CollectorRegistry()
        dispatcher = Dispatcher(_policy(settings), settings.queue_timeout_seconds, partial(secrets.randbits, 63))
        fleet = WorkerManager(sources, http, dispatcher)
        registry.register(RouterMetrics(dispatcher, fleet))
        access = Authenticator(settings, is_open=_needs_no_api_key)
        access.announce()
        recent = RecentRequests(settings.timelines)
        meter = RequestMetrics(dispatcher.gaps, tracer, recent)
        relay = RouterBackend(dispatcher, fleet, AccessLog(registry), recent, settings)
        store = open_store(settings, partial(apply_newer_states, dispatcher))
        administrator = AdminCoordinator(crew := AdminStateSync(fleet, dispatcher, store, settings.upgrading))
        app = create_app(relay, registry, settings, access, administrator, meter)
        app.include_router(status_routes(recent))
        app.include_router(store.routes)

        queue = None
        if settings.redis_url or settings.shared_queue:
            from baton_router.redis_setup import share

            queue = share(settings, app, registry, dispatcher, relay)

        door, name = DrainGate(), secrets.token_hex(8)
        app.add_middleware(door.before)
        add_page(app)

        @app.get("/workers")
        async def workers() -> list[dict[str, Any]]:
            return [describe(worker) for _, worker in sorted(fleet.workers.items())]

        @app.get(ROUTER_PROBE_PATH, include_in_schema=False)
        async def probe() -> Response:
            linked = {url for url, worker in fleet.workers.items() if worker.member}
            reaches_workers = dispatcher.ready() or all(each.resolved and each.urls <= linked for each in sources)
            return Response(status_code=200 if door.accepts_connections(reaches_workers) else 503)

        @app.get(REPORT_PATH, include_in_schema=False)
        async def report(request: Request) -> Response:
            if not PoolToken(settings.required_pool_token()).admits(request.headers):
                raise RequestError("unauthorized", "This route is the operator's, and takes only the pool token.")
            demand = demand_of(dispatcher.requests(), relay.arrivals, fleet.waiting, queue.waiting() if queue else [])
            linked = linked_workers(fleet.workers.values())
            return json_response(RouterReport(id=name, demand=demand, workers=linked))

        async def follow_workers() -> None:
            await store.wait_until_known()  # or a worker that has missed a change could serve
            await fleet.run()

        async def drain() -> None:
            relay.drain()
            door.close()
            await store.close()
            if queue:
                queue.drain()
            await wait_until(door.is_deserted, settings.drain_seconds)
            if queue:
                await queue.stop()
            fleet.stop()
            dispatcher.stop(time.monotonic())

        log.info("Listening on %s", url_of(listener))
        duties = [
            access.follow_files(),
            follow_workers(),
            relay.keep_time(),
            meter.flush_itl_forever(),
            crew.keep_in_step(administrator.busy),
            *([queue.run()] if queue else []),
        ]
        await serve_until_stopped(app, listener, duties, drain)


def _needs_no_api_key(path: str) -> bool:
    """The report takes the pool token instead."""
    return is_page_file(path) or path in (REPORT_PATH, STATE_PATH, ROUTER_PROBE_PATH)


def _policy(settings: RouterSettings) -> RoutingPolicy:
    first, inter = (ms and ms / 1000 for ms in (settings.first_token_ms, settings.inter_token_ms))
    always = settings.disaggregate == "always" and bool(settings.prefill)
    return RoutingPolicy(always, first, inter, settings.wait_for_workers, settings.shared_queue)
