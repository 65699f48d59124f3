"""Request metrics as the client sees them: TTFT, ITL, queue time, rejections and tokens. It also owns the root span."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Protocol, get_args

from opentelemetry.trace import SpanKind
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.telemetry.histogram import Histogram, bucket_bounds
from baton.telemetry.request_context import ITLSamples, RequestContext
from baton.telemetry.tracing import Span, Tracer
from baton.utils.errors import ErrorCode

log = logging.getLogger(__name__)

ITL_FLUSH_SECONDS = 0.5  # how often buffered ITL samples are added to the histogram
_FAILURES = "internal_error", "transfer_failed", "worker_lost"  # every other error code is a rejection
_SERVER_ERRORS = *_FAILURES, "overloaded", "unavailable"  # these mark a span as failed


class RequestObserver(Protocol):
    """Also receives the measurements, as the router's status page does. ITL samples are in ascending order."""

    def submitted(self, context: RequestContext) -> None: ...

    def ended(self, context: RequestContext) -> None: ...

    def first_token(self, tenant: str, seconds: float) -> None: ...

    def itl_samples(self, tenant: str, seconds: Sequence[float]) -> None: ...


class RequestMetrics(Collector):
    def __init__(self, itl: ITLSamples, tracer: Tracer | None = None, observer: RequestObserver | None = None) -> None:
        self._itl_samples, self._tracer, self._observer = itl, tracer, observer
        self._ttft = Histogram("baton_first_token_seconds", "Time to first token (TTFT)", bucket_bounds(0.005, 300))
        self._itl = Histogram("baton_inter_token_seconds", "Inter-token latency (ITL)", bucket_bounds(0.001, 30))
        self._queue = Histogram("baton_queue_seconds", "Time in the queue", bucket_bounds(0.001, 300))
        self._request = Histogram("baton_request_seconds", "End-to-end request latency", bucket_bounds(0.01, 3000))
        self._rejections = {code: 0 for code in get_args(ErrorCode) if code not in _FAILURES}
        self._input_tokens = self._output_tokens = 0

    def open(self, context: RequestContext) -> None:
        context.metrics = self
        if self._tracer:
            context.span = self._tracer.start(f"POST {context.path}", context.label, context.arrived, SpanKind.SERVER)
            context.label = context.span.label

    def submitted(self, context: RequestContext) -> None:
        if self._observer:
            self._observer.submitted(context)

    def admitted(self, waited: float) -> None:
        self._queue.observe(waited)

    def answered(self, context: RequestContext, waited: float) -> None:
        self._ttft.observe(waited)
        if self._observer:
            self._observer.first_token(context.tenant, waited)

    def close(self, context: RequestContext) -> None:
        ended = self.close_unmeasured(context)
        self._input_tokens += context.prompt_tokens
        self._output_tokens += context.output_tokens
        if context.admitted is not None:
            self._request.observe(ended - context.arrived)
        if context.first_token is None and context.outcome in self._rejections:
            self._rejections[context.outcome] += 1
            log.debug("Rejected a request to %s: %s", context.path, context.outcome)
        if context.span and context.span.sampled:
            _end_span(context, context.span, ended)
        context.span = None  # a timeline may keep the context alive

    def close_unmeasured(self, context: RequestContext) -> float:
        """End a POST that no metric counts, such as one to an unknown path. Return the end time."""
        context.ended = time.monotonic()
        if self._observer:
            self._observer.ended(context)
        return context.ended

    async def flush_itl_forever(self) -> None:
        """A background task that never returns."""
        while True:
            await asyncio.sleep(ITL_FLUSH_SECONDS)
            self.flush_itl()

    def flush_itl(self) -> None:
        for tenant, samples in self._itl_samples.take().items():
            self._itl.add(samples)
            if self._observer:
                self._observer.itl_samples(tenant, samples)

    def collect(self) -> Iterator[Metric]:
        self.flush_itl()
        yield from (each.family() for each in (self._ttft, self._itl, self._queue, self._request))
        yield CounterMetricFamily("baton_input_tokens", "Prompt tokens of admitted requests", self._input_tokens)
        yield CounterMetricFamily("baton_output_tokens", "Generated tokens", self._output_tokens)
        rejections = CounterMetricFamily("baton_refusals", "Rejected requests", labels=["code"])
        for code, count in self._rejections.items():
            rejections.add_metric([code], count)
        yield rejections


def _end_span(context: RequestContext, span: Span, ended: float) -> None:
    def since(end: float | None, start: float | None) -> float | None:
        return None if end is None or start is None else end - start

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
    span.end(ended, attributes, context.outcome if context.outcome in _SERVER_ERRORS else None)
