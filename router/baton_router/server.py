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

from baton.api.access import Access, PoolToken
from baton.api.admin.administrator import Administrator
from baton.api.app import create_app
from baton.api.journal import Journal
from baton.api.lifecycle import serve_until_stopped, wait_until
from baton.api.meter import Meter
from baton.api.streaming import json_response
from baton.api.tracing import Tracer, tracing
from baton.core.errors import BatonError, RequestError
from baton.core.pool_state import STATE_PATH
from baton.core.report import REPORT_PATH, RouterReport
from baton.core.settings import ROUTER_PROBE_PATH, RouterSettings
from baton.core.sockets import url_of
from baton.core.wire import SILENT_SECONDS
from baton_router.crew import PoolCrew, apply_newer_states
from baton_router.demand import demand_of
from baton_router.discovery import Source
from baton_router.dispatcher import Dispatcher
from baton_router.door import Door
from baton_router.fleet import Fleet
from baton_router.listing import describe, linked_workers
from baton_router.metrics import RouterMetrics
from baton_router.page import add_page, is_page_file
from baton_router.placement import Policy
from baton_router.relay import Relay
from baton_router.state_store import open_store
from baton_router.status import RecentRequests, status_routes

log = logging.getLogger(__name__)


def run_router(settings: RouterSettings, listener: socket.socket) -> None:
    if not settings.decode:
        raise BatonError("Bad setting: decode (BATON_DECODE): a router needs the address of a decode worker")
    sources = [Source.parse("prefill", address) for address in settings.prefill]
    sources += [Source.parse("decode", address) for address in settings.decode]
    with tracing("baton-router") as tracer:
        uvloop.run(_serve(settings, sources, listener, tracer))


async def _serve(
    settings: RouterSettings, sources: list[Source], listener: socket.socket, tracer: Tracer | None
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
        fleet = Fleet(sources, http, dispatcher)
        registry.register(RouterMetrics(dispatcher, fleet))
        access = Access(settings, is_open=_needs_no_api_key)
        access.announce()
        recent = RecentRequests(settings.timelines)
        meter = Meter(dispatcher.gaps, tracer, recent)
        relay = Relay(dispatcher, fleet, Journal(registry), recent, settings)
        store = open_store(settings, partial(apply_newer_states, dispatcher))
        administrator = Administrator(crew := PoolCrew(fleet, dispatcher, store, settings.upgrading))
        app = create_app(relay, registry, settings, access, administrator, meter)
        app.include_router(status_routes(recent))
        app.include_router(store.routes)

        queue = None
        if settings.redis_url or settings.shared_queue:
            from baton_router.sharing import share

            queue = share(settings, app, registry, dispatcher, relay)

        door, name = Door(), secrets.token_hex(8)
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
            meter.keep_counting(),
            crew.keep_in_step(administrator.busy),
            *([queue.run()] if queue else []),
        ]
        await serve_until_stopped(app, listener, duties, drain)


def _needs_no_api_key(path: str) -> bool:
    """The report takes the pool token instead."""
    return is_page_file(path) or path in (REPORT_PATH, STATE_PATH, ROUTER_PROBE_PATH)


def _policy(settings: RouterSettings) -> Policy:
    first, inter = (ms and ms / 1000 for ms in (settings.first_token_ms, settings.inter_token_ms))
    always = settings.disaggregate == "always" and bool(settings.prefill)
    return Policy(always, first, inter, settings.wait_for_workers, settings.shared_queue)
