"""What a router remembers of its latest requests, and the routes by which its status page reads that."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice

from fastapi import APIRouter, Response

from baton.api.errors import error_response, invalid
from baton.api.http.auth import ADMIN_PREFIX
from baton.api.http.streaming import json_response
from baton.telemetry.request_context import RequestContext, current_context
from baton_router.status.latency import STEP_SECONDS, LatencyWindow
from baton_router.status.schema import (
    LATENCY_PATH,
    MAX_LISTED,
    REQUESTS_PATH,
    TIMELINE_PATH,
    Latency,
    RequestSummary,
    Timeline,
)
from baton_router.status.timeline import is_pooling_request, key_of, summary_of, timeline_of
from baton_router.status.trace import RequestTrace

_MAX_TEXT = 200  # characters of a refused request's path and field
_STRANGERS = ("unauthorized", "forbidden")


@dataclass
class _TenantStats:
    numbers: Iterator[int] = field(default_factory=count)  # of its timelines
    first_token: LatencyWindow = field(default_factory=LatencyWindow)
    inter_token: LatencyWindow = field(default_factory=LatencyWindow)
    result: LatencyWindow = field(default_factory=LatencyWindow)


class RecentRequests:
    """It is the Meter's audience. It keeps API keys apart, with one _TenantStats for each that has been accepted."""

    def __init__(self, timelines: int) -> None:
        self._most, self._kept = timelines, 0
        self._tenants: defaultdict[str, _TenantStats] = defaultdict(_TenantStats)
        self._itineraries: dict[
            str, OrderedDict[RequestContext, RequestTrace]
        ] = {}  # by tenant, oldest first. None is empty.

    def submitted(self, context: RequestContext) -> None:
        """Beyond the bound, the key with the most timelines loses its oldest."""
        owner, kept = context.owner, self._itineraries
        kept.setdefault(owner, OrderedDict())[context] = RequestTrace(context, next(self._tenants[owner].numbers))
        self._kept += 1
        if self._kept > self._most:
            if 2 * len(kept[owner]) <= self._kept:
                owner = max(kept, key=lambda each: len(kept[each]))
            kept[owner].popitem(last=False)
            self._kept -= 1
            if not kept[owner]:
                del kept[owner]

    def ended(self, context: RequestContext) -> None:
        assert context.ended is not None
        if is_pooling_request(context):
            self._tenants[context.owner].result.add([context.ended - context.arrived], context.ended)
        refused = context.status and context.submitted is None
        if refused and context.outcome not in _STRANGERS and not context.path.startswith(ADMIN_PREFIX):
            context.path, context.param = context.path[:_MAX_TEXT], context.param and context.param[:_MAX_TEXT]
            self.submitted(context)

    def first_token(self, tenant: str, seconds: float) -> None:
        self._tenants[tenant].first_token.add([seconds], time.monotonic())

    def gaps(self, tenant: str, seconds: Sequence[float]) -> None:
        self._tenants[tenant].inter_token.add(seconds, time.monotonic())

    def itinerary_of(self, context: RequestContext) -> RequestTrace:
        own = self._itineraries.get(context.owner)
        return (own and own.get(context)) or RequestTrace(context)

    def requests(self, owner: str) -> list[RequestSummary]:
        return [summary_of(each, time.monotonic()) for each in islice(self._newest_first(owner), MAX_LISTED)]

    def timeline(self, owner: str, name: str) -> Timeline | None:
        """Of the request with this key, or of the newest with this id."""
        named = (each for each in self._newest_first(owner) if name in (each.context.label.request_id, key_of(each)))
        return next((timeline_of(each, time.monotonic()) for each in named), None)

    def latency(self, owner: str) -> Latency:
        own, now = self._tenants[owner], time.monotonic()
        windows = own.first_token, own.inter_token, own.result
        return Latency(STEP_SECONDS, *(each.distribution(now) for each in windows))

    def _newest_first(self, owner: str) -> Iterator[RequestTrace]:
        return reversed(self._itineraries.get(owner, OrderedDict()).values())


def status_routes(recent: RecentRequests) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.get(REQUESTS_PATH)
    async def requests() -> Response:
        return _reply(recent.requests(current_context().owner))

    @routes.get(TIMELINE_PATH)
    async def timeline(id: str) -> Response:
        if found := recent.timeline(current_context().owner, id):
            return _reply(found)
        return error_response(invalid("id", "this router keeps no such request of this API key"), TIMELINE_PATH, 404)

    @routes.get(LATENCY_PATH)
    async def latency() -> Response:
        return _reply(recent.latency(current_context().owner))

    return routes


def _reply(value: object) -> Response:
    return json_response(value, {"cache-control": "no-store"})
