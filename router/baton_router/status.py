"""What a router remembers of its latest requests, and the routes by which its status page reads that."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice

from fastapi import APIRouter, Response

from baton.api.access import ADMIN_PREFIX
from baton.api.errors import error_response, invalid
from baton.api.streaming import json_response
from baton.core.course import Course, current_course
from baton_router.drawing import is_pooling_request, key_of, summary_of, timeline_of
from baton_router.itinerary import Itinerary
from baton_router.latency import STEP_SECONDS, Window
from baton_router.timeline import LATENCY_PATH, MAX_LISTED, REQUESTS_PATH, TIMELINE_PATH, Latency, Summary, Timeline

_MAX_TEXT = 200  # characters of a refused request's path and field
_STRANGERS = ("unauthorized", "forbidden")


@dataclass
class _TenantStats:
    numbers: Iterator[int] = field(default_factory=count)  # of its timelines
    first_token: Window = field(default_factory=Window)
    inter_token: Window = field(default_factory=Window)
    result: Window = field(default_factory=Window)


class RecentRequests:
    """It is the Meter's audience. It keeps API keys apart, with one _TenantStats for each that has been accepted."""

    def __init__(self, timelines: int) -> None:
        self._most, self._kept = timelines, 0
        self._tenants: defaultdict[str, _TenantStats] = defaultdict(_TenantStats)
        self._itineraries: dict[str, OrderedDict[Course, Itinerary]] = {}  # by tenant, oldest first. None is empty.

    def submitted(self, course: Course) -> None:
        """Beyond the bound, the key with the most timelines loses its oldest."""
        owner, kept = course.owner, self._itineraries
        kept.setdefault(owner, OrderedDict())[course] = Itinerary(course, next(self._tenants[owner].numbers))
        self._kept += 1
        if self._kept > self._most:
            if 2 * len(kept[owner]) <= self._kept:
                owner = max(kept, key=lambda each: len(kept[each]))
            kept[owner].popitem(last=False)
            self._kept -= 1
            if not kept[owner]:
                del kept[owner]

    def ended(self, course: Course) -> None:
        assert course.ended is not None
        if is_pooling_request(course):
            self._tenants[course.owner].result.add([course.ended - course.arrived], course.ended)
        refused = course.status and course.submitted is None
        if refused and course.outcome not in _STRANGERS and not course.path.startswith(ADMIN_PREFIX):
            course.path, course.param = course.path[:_MAX_TEXT], course.param and course.param[:_MAX_TEXT]
            self.submitted(course)

    def first_token(self, tenant: str, seconds: float) -> None:
        self._tenants[tenant].first_token.add([seconds], time.monotonic())

    def gaps(self, tenant: str, seconds: Sequence[float]) -> None:
        self._tenants[tenant].inter_token.add(seconds, time.monotonic())

    def itinerary_of(self, course: Course) -> Itinerary:
        own = self._itineraries.get(course.owner)
        return (own and own.get(course)) or Itinerary(course)

    def requests(self, owner: str) -> list[Summary]:
        return [summary_of(each, time.monotonic()) for each in islice(self._newest_first(owner), MAX_LISTED)]

    def timeline(self, owner: str, name: str) -> Timeline | None:
        """Of the request with this key, or of the newest with this id."""
        named = (each for each in self._newest_first(owner) if name in (each.course.label.request_id, key_of(each)))
        return next((timeline_of(each, time.monotonic()) for each in named), None)

    def latency(self, owner: str) -> Latency:
        own, now = self._tenants[owner], time.monotonic()
        windows = own.first_token, own.inter_token, own.result
        return Latency(STEP_SECONDS, *(each.distribution(now) for each in windows))

    def _newest_first(self, owner: str) -> Iterator[Itinerary]:
        return reversed(self._itineraries.get(owner, OrderedDict()).values())


def status_routes(recent: RecentRequests) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.get(REQUESTS_PATH)
    async def requests() -> Response:
        return _reply(recent.requests(current_course().owner))

    @routes.get(TIMELINE_PATH)
    async def timeline(id: str) -> Response:
        if found := recent.timeline(current_course().owner, id):
            return _reply(found)
        return error_response(invalid("id", "this router keeps no such request of this API key"), TIMELINE_PATH, 404)

    @routes.get(LATENCY_PATH)
    async def latency() -> Response:
        return _reply(recent.latency(current_course().owner))

    return routes


def _reply(value: object) -> Response:
    return json_response(value, {"cache-control": "no-store"})
