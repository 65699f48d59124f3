"""Measures each request as its client meets it: latency, refusals, tokens, and the first of its spans."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.api.errors import STATUS
from baton.telemetry.histogram import Histogram, bucket_bounds
from baton.telemetry.request_context import ITLSamples, RequestContext, Span
from baton.telemetry.tracing import Tracer
from baton.utils.errors import ErrorCode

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


class RequestObserver(Protocol):
    """What else a server does with its measurements. Samples come least first."""

    def submitted(self, context: RequestContext) -> None: ...

    def ended(self, context: RequestContext) -> None: ...

    def first_token(self, tenant: str, seconds: float) -> None: ...

    def gaps(self, tenant: str, seconds: Sequence[float]) -> None: ...


class RequestMetrics(Collector):
    def __init__(self, gaps: ITLSamples, tracer: Tracer | None = None, audience: RequestObserver | None = None) -> None:
        self._gaps, self._tracer, self._audience = gaps, tracer, audience
        self._first_token = Histogram(
            "baton_first_token_seconds", "From arrival to first token", bucket_bounds(0.005, 300)
        )
        self._inter_token = Histogram(
            "baton_inter_token_seconds", "Between a choice's chunks", bucket_bounds(0.001, 30)
        )
        self._queue = Histogram("baton_queue_seconds", "From being tokenised to admission", bucket_bounds(0.001, 300))
        self._request = Histogram("baton_request_seconds", "From arrival to the end", bucket_bounds(0.01, 3000))
        self._refusals: dict[str, int] = dict.fromkeys(REFUSALS, 0)
        self._input_tokens = self._output_tokens = 0

    def open(self, context: RequestContext) -> None:
        context.watcher = self
        if self._tracer:
            context.span = self._tracer.start(f"POST {context.path}", context.label, context.arrived, "server")
            context.label = context.span.label

    def submitted(self, context: RequestContext) -> None:
        if self._audience:
            self._audience.submitted(context)

    def admitted(self, waited: float) -> None:
        self._queue.add([waited])

    def answered(self, context: RequestContext, waited: float) -> None:
        self._first_token.add([waited])
        if self._audience:
            self._audience.first_token(context.owner, waited)

    def close(self, context: RequestContext) -> None:
        ended = self.close_unmetered(context)
        self._input_tokens += context.prompt_tokens
        self._output_tokens += context.output_tokens
        if context.admitted is not None:
            self._request.add([ended - context.arrived])
        if context.first_token is None and context.outcome in self._refusals:
            self._refusals[context.outcome] += 1
            log.debug("Refused a request to %s: %s", context.path, context.outcome)
        if context.span and context.span.sampled:
            _end_span(context, context.span, ended)
        context.span = None  # A timeline may keep the course.

    def close_unmetered(self, context: RequestContext) -> float:
        """For a POST that no metric counts, such as one to an unknown path. It returns the time."""
        context.ended = time.monotonic()
        if self._audience:
            self._audience.ended(context)
        return context.ended

    async def flush_itl_forever(self) -> None:
        """A server's duty: it never returns."""
        while True:
            await asyncio.sleep(COUNT_SECONDS)
            self.flush_itl()

    def flush_itl(self) -> None:
        for tenant, gaps in self._gaps.take().items():
            self._inter_token.add(gaps)
            if self._audience:
                self._audience.gaps(tenant, gaps)

    def collect(self) -> Iterator[Metric]:
        self.flush_itl()
        yield from (each.family() for each in (self._first_token, self._inter_token, self._queue, self._request))
        yield CounterMetricFamily("baton_input_tokens", "Tokens of admitted prompts", self._input_tokens)
        yield CounterMetricFamily("baton_output_tokens", "Tokens of answers", self._output_tokens)
        refusals = CounterMetricFamily("baton_refusals", "Requests that were turned away", labels=["code"])
        for code, count in self._refusals.items():
            refusals.add_metric([code], count)
        yield refusals


def _end_span(context: RequestContext, span: Span, ended: float) -> None:
    def since(moment: float | None, start: float | None) -> float | None:
        return None if moment is None or start is None else moment - start

    attributes = {
        "http.request.method": "POST",
        "http.route": context.path,
        "baton.request_id": context.label.request_id,
        "baton.outcome": None if context.outcome == "closed" and not context.submitted else context.outcome,
        "baton.queue_seconds": since(context.admitted, context.submitted),
        "baton.first_token_seconds": since(context.first_token, context.arrived),
        "baton.cached_tokens": context.cached_tokens,
        "gen_ai.usage.input_tokens": context.prompt_tokens,
        "gen_ai.usage.output_tokens": context.output_tokens,
    }
    span.end(ended, attributes, context.outcome if context.outcome in _OUR_FAULTS else None)
