"""Exports spans with the OpenTelemetry SDK. Its thread sends them from a bounded queue, and drops any overflow."""

import logging
import threading
import time
from importlib.metadata import version

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.protocol.job import RequestLabel
from baton.telemetry.request_context import Attributes, SpanKind
from baton.utils.errors import BatonError

SHUTDOWN_SECONDS = 1.0  # the longest that an unreachable collector may delay the process's exit

_KINDS = {"server": trace.SpanKind.SERVER, "client": trace.SpanKind.CLIENT, "internal": trace.SpanKind.INTERNAL}
_propagator = TraceContextTextMapPropagator()


class OtlpTracer:
    def __init__(self, service: str) -> None:
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it would quote a client's tracestate
        resource = Resource.create({SERVICE_NAME: service, SERVICE_VERSION: version("baton-serving")})
        try:
            resource = resource.merge(OTELResourceDetector().detect())
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        except (ValueError, OSError) as error:
            raise BatonError(f"Bad setting: an OTEL_* variable: {error}") from None
        self._tracer = self._provider.get_tracer("baton")

    def start(self, name: str, parent: RequestLabel, at: float, kind: SpanKind) -> "_Span":
        carrier = {"traceparent": parent.traceparent} | ({"tracestate": parent.tracestate} if parent.tracestate else {})
        epoch = time.time_ns() - time.monotonic_ns()
        return _Span(self._tracer, _propagator.extract(carrier), parent.request_id, epoch, name, at, kind)

    def close(self) -> None:
        closing = threading.Thread(target=self._provider.shutdown, name="last spans", daemon=True)
        closing.start()
        closing.join(SHUTDOWN_SECONDS)


class _Span:
    def __init__(
        self, tracer: trace.Tracer, parent: Context, request_id: str, epoch: int, name: str, at: float, kind: SpanKind
    ) -> None:
        """`epoch` is the wall clock minus `time.monotonic`, in nanoseconds. Child spans use the same value."""
        self._tracer, self._request_id, self._epoch = tracer, request_id, epoch
        self._span = tracer.start_span(name, parent, _KINDS[kind], start_time=epoch + int(at * 1e9))
        self._context = trace.set_span_in_context(self._span, parent)
        self.sampled = self._span.is_recording()

    @property
    def label(self) -> RequestLabel:
        carrier: dict[str, str] = {}
        _propagator.inject(carrier, self._context)
        return RequestLabel(self._request_id, carrier.get("traceparent", ""), carrier.get("tracestate", ""))

    def child(self, name: str, at: float, kind: SpanKind = "internal") -> "_Span":
        return _Span(self._tracer, self._context, self._request_id, self._epoch, name, at, kind)

    def end(self, at: float, attributes: Attributes, error: str | None = None) -> None:
        self._span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if error:
            self._span.set_attribute("error.type", error)
            self._span.set_status(trace.StatusCode.ERROR, error)
        self._span.end(self._epoch + int(at * 1e9))
