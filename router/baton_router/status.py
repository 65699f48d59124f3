"""What a router remembers of its latest requests, and the routes by which its status page reads that."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice

from fastapi import APIRouter, Response

from baton.api.errors import error_response, invalid
from baton.api.streaming import json_response
from baton.core.course import Course, current_course
from baton_router.drawing import summary_of, timeline_of
from baton_router.itinerary import Itinerary
from baton_router.latency import STEP_SECONDS, Window
from baton_router.timeline import LATENCY_PATH, MAX_LISTED, REQUESTS_PATH, TIMELINE_PATH, Latency, Summary, Timeline


class Recent:
    """It is the Meter's audience."""

    def __init__(self, timelines: int) -> None:
        self._most = timelines
        self._itineraries: OrderedDict[tuple[str, str], Itinerary] = OrderedDict()  # by owner and id, the oldest first
        self._first_token, self._inter_token = Window(), Window()

    def submitted(self, course: Course) -> None:
        self._itineraries.pop(key := (course.owner, course.label.request_id), None)
        self._itineraries[key] = Itinerary(course, kept=True)
        if len(self._itineraries) > self._most:
            self._itineraries.popitem(last=False)

    def first_tokens(self, seconds: Sequence[float]) -> None:
        self._first_token.add(seconds, time.monotonic())

    def gaps(self, seconds: Sequence[float]) -> None:
        self._inter_token.add(seconds, time.monotonic())

    def itinerary_of(self, course: Course) -> Itinerary:
        kept = self._itineraries.get((course.owner, course.label.request_id))
        return kept if kept and kept.course is course else Itinerary(course)

    def requests(self, owner: str) -> list[Summary]:
        own = (each for each in reversed(self._itineraries.values()) if each.course.owner == owner)
        return [summary_of(each, time.monotonic()) for each in islice(own, MAX_LISTED)]

    def timeline(self, owner: str, request_id: str) -> Timeline | None:
        kept = self._itineraries.get((owner, request_id))
        return timeline_of(kept, time.monotonic()) if kept else None

    def latency(self) -> Latency:
        now = time.monotonic()
        return Latency(STEP_SECONDS, self._first_token.distribution(now), self._inter_token.distribution(now))


def status_routes(recent: Recent) -> APIRouter:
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
        return _reply(recent.latency())

    return routes


def _reply(value: object) -> Response:
    return json_response(value, {"cache-control": "no-store"})
