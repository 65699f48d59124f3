"""Measures each request as its client meets it: latency, refusals, tokens, and the first of its spans."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.api.errors import STATUS
from baton.api.histogram import Histogram, bounds
from baton.api.tracing import Tracer
from baton.core.course import Course, Span
from baton.core.errors import ErrorCode
from baton.core.gaps import Gaps

log = logging.getLogger(__name__)

COUNT_SECONDS = 0.5  # between two countings of the gaps
REFUSALS: tuple[ErrorCode, ...] = (
    "overloaded",
    "unavailable",
    "invalid_request",
    "context_length_exceeded",
    "request_too_large",
    "unauthorized",
    "forbidden",
    "model_not_found",
    "conflict",
)
_OUR_FAULTS = {code for code, status in STATUS.items() if status >= 429}


class Audience(Protocol):
    """What else a server does with its measurements. Samples come least first."""

    def submitted(self, course: Course) -> None: ...

    def ended(self, course: Course) -> None: ...

    def first_token(self, tenant: str, seconds: float) -> None: ...

    def gaps(self, tenant: str, seconds: Sequence[float]) -> None: ...


class Meter(Collector):
    def __init__(self, gaps: Gaps, tracer: Tracer | None = None, audience: Audience | None = None) -> None:
        self._gaps, self._tracer, self._audience = gaps, tracer, audience
        self._first_token = Histogram("baton_first_token_seconds", "From arrival to first token", bounds(0.005, 300))
        self._inter_token = Histogram("baton_inter_token_seconds", "Between a choice's chunks", bounds(0.001, 30))
        self._queue = Histogram("baton_queue_seconds", "From being tokenised to admission", bounds(0.001, 300))
        self._request = Histogram("baton_request_seconds", "From arrival to the end", bounds(0.01, 3000))
        self._refusals: dict[str, int] = dict.fromkeys(REFUSALS, 0)
        self._input_tokens = self._output_tokens = 0

    def open(self, course: Course) -> None:
        course.watcher = self
        if self._tracer:
            course.span = self._tracer.start(f"POST {course.path}", course.label, course.arrived, "server")
            course.label = course.span.label

    def submitted(self, course: Course) -> None:
        if self._audience:
            self._audience.submitted(course)

    def admitted(self, waited: float) -> None:
        self._queue.add([waited])

    def answered(self, course: Course, waited: float) -> None:
        self._first_token.add([waited])
        if self._audience:
            self._audience.first_token(course.owner, waited)

    def close(self, course: Course) -> None:
        ended = self.close_unmetered(course)
        self._input_tokens += course.prompt_tokens
        self._output_tokens += course.output_tokens
        if course.admitted is not None:
            self._request.add([ended - course.arrived])
        if course.first_token is None and course.outcome in self._refusals:
            self._refusals[course.outcome] += 1
            log.debug("Refused a request to %s: %s", course.path, course.outcome)
        if course.span and course.span.sampled:
            _end_span(course, course.span, ended)
        course.span = None  # A timeline may keep the course.

    def close_unmetered(self, course: Course) -> float:
        """For a POST that no metric counts, such as one to an unknown path. It returns the time."""
        course.ended = time.monotonic()
        if self._audience:
            self._audience.ended(course)
        return course.ended

    async def keep_counting(self) -> None:
        """A server's duty: it never returns."""
        while True:
            await asyncio.sleep(COUNT_SECONDS)
            self.count_gaps()

    def count_gaps(self) -> None:
        for tenant, gaps in self._gaps.take().items():
            self._inter_token.add(gaps)
            if self._audience:
                self._audience.gaps(tenant, gaps)

    def collect(self) -> Iterator[Metric]:
        self.count_gaps()
        yield from (each.family() for each in (self._first_token, self._inter_token, self._queue, self._request))
        yield CounterMetricFamily("baton_input_tokens", "Tokens of admitted prompts", self._input_tokens)
        yield CounterMetricFamily("baton_output_tokens", "Tokens of answers", self._output_tokens)
        refusals = CounterMetricFamily("baton_refusals", "Requests that were turned away", labels=["code"])
        for code, count in self._refusals.items():
            refusals.add_metric([code], count)
        yield refusals


def _end_span(course: Course, span: Span, ended: float) -> None:
    def since(moment: float | None, start: float | None) -> float | None:
        return None if moment is None or start is None else moment - start

    attributes = {
        "http.request.method": "POST",
        "http.route": course.path,
        "baton.request_id": course.label.request_id,
        "baton.outcome": None if course.outcome == "closed" and not course.submitted else course.outcome,
        "baton.queue_seconds": since(course.admitted, course.submitted),
        "baton.first_token_seconds": since(course.first_token, course.arrived),
        "baton.cached_tokens": course.cached_tokens,
        "gen_ai.usage.input_tokens": course.prompt_tokens,
        "gen_ai.usage.output_tokens": course.output_tokens,
    }
    span.end(ended, attributes, course.outcome if course.outcome in _OUR_FAULTS else None)
