"""The traces and latencies of a router's latest requests, and the routes that serve them to the status page."""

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
from baton_router.status.schema import LATENCY_PATH, REQUESTS_PATH, TIMELINE_PATH, LatencyReport
from baton_router.status.timeline import is_pooling_request, key_of, summary_of, timeline_of
from baton_router.status.trace import RequestTrace

_MAX_LISTED = 50
_MAX_CHARACTERS = 200  # of a refused request's path and field
_AUTH_FAILURES = ("unauthorized", "forbidden")


@dataclass
class _TenantStats:
    numbers: Iterator[int] = field(default_factory=count)  # of its timelines
    ttft: LatencyWindow = field(default_factory=LatencyWindow)
    itl: LatencyWindow = field(default_factory=LatencyWindow)
    pooling: LatencyWindow = field(default_factory=LatencyWindow)


class RecentRequests:
    """The router's `RequestObserver`. Each API key sees only its own requests."""

    def __init__(self, timelines: int) -> None:
        self._capacity, self._size = timelines, 0
        self._tenants: defaultdict[str, _TenantStats] = defaultdict(_TenantStats)
        self._traces: dict[str, OrderedDict[RequestContext, RequestTrace]] = {}  # by tenant, oldest first
        self.routes = APIRouter(include_in_schema=False)
        self.routes.add_api_route(REQUESTS_PATH, self._requests)
        self.routes.add_api_route(TIMELINE_PATH, self._timeline)
        self.routes.add_api_route(LATENCY_PATH, self._latency)

    def submitted(self, context: RequestContext) -> None:
        """When the store is full, the tenant with the most traces loses its oldest."""
        tenant, kept = context.tenant, self._traces
        kept.setdefault(tenant, OrderedDict())[context] = RequestTrace(context, next(self._tenants[tenant].numbers))
        self._size += 1
        if self._size > self._capacity:
            if 2 * len(kept[tenant]) <= self._size:
                tenant = max(kept, key=lambda each: len(kept[each]))
            kept[tenant].popitem(last=False)
            self._size -= 1
            if not kept[tenant]:
                del kept[tenant]

    def ended(self, context: RequestContext) -> None:
        assert context.ended is not None
        if is_pooling_request(context):
            self._tenants[context.tenant].pooling.add([context.ended - context.arrived], context.ended)
        refused = context.status and context.submitted is None
        if refused and context.outcome not in _AUTH_FAILURES and not context.path.startswith(ADMIN_PREFIX):
            context.path = context.path[:_MAX_CHARACTERS]
            context.param = context.param and context.param[:_MAX_CHARACTERS]
            self.submitted(context)

    def first_token(self, tenant: str, seconds: float) -> None:
        self._tenants[tenant].ttft.add([seconds], time.monotonic())

    def itl_samples(self, tenant: str, seconds: Sequence[float]) -> None:
        self._tenants[tenant].itl.add(seconds, time.monotonic())

    def trace_of(self, context: RequestContext) -> RequestTrace:
        own = self._traces.get(context.tenant)
        return (own and own.get(context)) or RequestTrace(context)

    async def _requests(self) -> Response:
        return _reply([summary_of(each, time.monotonic()) for each in islice(self._callers_traces(), _MAX_LISTED)])

    async def _timeline(self, id: str) -> Response:
        """The timeline of the request with this key, or of the newest request with this id."""
        for trace in self._callers_traces():
            if id in (trace.context.label.request_id, key_of(trace)):
                return _reply(timeline_of(trace, time.monotonic()))
        return error_response(invalid("id", "this router keeps no such request of this API key"), TIMELINE_PATH, 404)

    async def _latency(self) -> Response:
        own, now = self._tenants[current_context().tenant], time.monotonic()
        distributions = (each.distribution(now) for each in (own.ttft, own.itl, own.pooling))
        return _reply(LatencyReport(STEP_SECONDS, *distributions))

    def _callers_traces(self) -> Iterator[RequestTrace]:
        """The traces of the calling API key, the newest first."""
        return reversed(self._traces.get(current_context().tenant, OrderedDict()).values())


def _reply(value: object) -> Response:
    return json_response(value, {"cache-control": "no-store"})
