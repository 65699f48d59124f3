"""Spans, by way of OpenTelemetry's SDK. Its thread exports them from a bounded queue, and drops what does not fit."""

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

LAST_EXPORT_SECONDS = 1.0  # for which a dead collector may hold up the end of a process

_KINDS = {"server": trace.SpanKind.SERVER, "client": trace.SpanKind.CLIENT, "internal": trace.SpanKind.INTERNAL}
_headers = TraceContextTextMapPropagator()


class OtlpTracer:
    def __init__(self, service: str) -> None:
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it would quote a client's tracestate
        ours = Resource.create({SERVICE_NAME: service, SERVICE_VERSION: version("baton-serving")})
        try:
            self._provider = TracerProvider(
                resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
            )
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        except (ValueError, OSError) as error:
            raise BatonError(f"Bad setting: an OTEL_* variable: {error}") from None
        self._tracer = self._provider.get_tracer("baton")

    def start(self, name: str, parent: RequestLabel, at: float, kind: SpanKind) -> "_Span":
        carried = {"traceparent": parent.traceparent} | ({"tracestate": parent.tracestate} if parent.tracestate else {})
        epoch = time.time_ns() - time.monotonic_ns()
        return _Span(self._tracer, _headers.extract(carried), parent.request_id, epoch, name, at, kind)

    def close(self) -> None:
        closing = threading.Thread(target=self._provider.shutdown, name="last spans", daemon=True)
        closing.start()
        closing.join(LAST_EXPORT_SECONDS)


class _Span:
    def __init__(
        self, tracer: trace.Tracer, parent: Context, request_id: str, epoch: int, name: str, at: float, kind: SpanKind
    ) -> None:
        """`epoch` is the wall clock's lead over `time.monotonic`, which a span's children keep."""
        self._tracer, self._request_id, self._epoch = tracer, request_id, epoch
        self._span = tracer.start_span(name, parent, _KINDS[kind], start_time=epoch + int(at * 1e9))
        self._context = trace.set_span_in_context(self._span, parent)
        self.sampled = self._span.is_recording()

    @property
    def label(self) -> RequestLabel:
        carried: dict[str, str] = {}
        _headers.inject(carried, self._context)
        return RequestLabel(self._request_id, carried.get("traceparent", ""), carried.get("tracestate", ""))

    def child(self, name: str, at: float, kind: SpanKind = "internal") -> "_Span":
        return _Span(self._tracer, self._context, self._request_id, self._epoch, name, at, kind)

    def end(self, at: float, attributes: Attributes, error: str | None = None) -> None:
        self._span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if error:
            self._span.set_attribute("error.type", error)
            self._span.set_status(trace.StatusCode.ERROR, error)
        self._span.end(self._epoch + int(at * 1e9))
