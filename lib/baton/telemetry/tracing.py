"""Trace context headers, and spans. The OpenTelemetry SDK is imported only if this process exports spans."""

import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.protocol.job import RequestLabel
from baton.utils.errors import BatonError

SHUTDOWN_SECONDS = 1.0  # the longest that an unreachable collector may delay the process's exit
MAX_TRACESTATE_BYTES = 512
_PROTOCOL = "http/protobuf"
_TRACEPARENT = re.compile(rb"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")
_TRACESTATE = re.compile(rb"[\x20-\x7e]{0,%d}" % MAX_TRACESTATE_BYTES)
_propagator = TraceContextTextMapPropagator()

Attributes = Mapping[str, str | int | float | None]  # An attribute that is None is left out.


class Span:
    """A span of a trace. Times are from `time.monotonic`, and no method blocks."""

    def __init__(
        self, tracer: trace.Tracer, parent: Context, request_id: str, epoch: int, name: str, at: float, kind: SpanKind
    ) -> None:
        """`epoch` is the wall clock minus `time.monotonic`, in nanoseconds. Child spans use the same value."""
        self._tracer, self._request_id, self._epoch = tracer, request_id, epoch
        self._span = tracer.start_span(name, parent, kind, start_time=epoch + int(at * 1e9))
        self._context = trace.set_span_in_context(self._span, parent)
        self.sampled = self._span.is_recording()

    @property
    def label(self) -> RequestLabel:
        """The label that makes another process's work a child of this span."""
        carrier: dict[str, str] = {}
        _propagator.inject(carrier, self._context)
        return RequestLabel(self._request_id, carrier.get("traceparent", ""), carrier.get("tracestate", ""))

    def child(self, name: str, at: float, kind: SpanKind = SpanKind.INTERNAL) -> "Span":
        return Span(self._tracer, self._context, self._request_id, self._epoch, name, at, kind)

    def end(self, at: float, attributes: Attributes, error: str | None = None) -> None:
        self._span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if error:
            self._span.set_attribute("error.type", error)
            self._span.set_status(trace.StatusCode.ERROR, error)
        self._span.end(self._epoch + int(at * 1e9))


@dataclass
class Tracer:
    _tracer: trace.Tracer

    def start(self, name: str, parent: RequestLabel, at: float, kind: SpanKind) -> Span:
        """If `parent` has no `traceparent`, the span starts a new trace."""
        carrier = {"traceparent": parent.traceparent} | ({"tracestate": parent.tracestate} if parent.tracestate else {})
        epoch = time.time_ns() - time.monotonic_ns()
        return Span(self._tracer, _propagator.extract(carrier), parent.request_id, epoch, name, at, kind)


def parse_trace_headers(request_id: str, headers: Mapping[bytes, bytes]) -> RequestLabel:
    """As W3C Trace Context requires, a bad `traceparent` is ignored, and a later version is read as version 00."""
    found = (given := headers.get(b"traceparent")) and _TRACEPARENT.fullmatch(given.strip())
    if not found or (found[1] == b"00" and found[5]):
        return RequestLabel(request_id)
    state = headers.get(b"tracestate", b"")
    parent = b"00-%b-%b-%b" % found.group(2, 3, 4)
    return RequestLabel(request_id, parent.decode(), state.decode() if _TRACESTATE.fullmatch(state) else "")


def tracing_enabled(environment: Mapping[str, str]) -> bool:
    """Read OpenTelemetry's environment variables. Raises BatonError if they ask for something unsupported."""

    def setting(name: str) -> tuple[str, str]:
        names = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
        return next(((each, value) for each in names if (value := environment.get(each, "").strip())), ("", ""))

    variable, endpoint = setting("ENDPOINT")
    exporters = re.findall(r"\w+", environment.get("OTEL_TRACES_EXPORTER", "").lower()) or ["otlp"]
    if not endpoint or "otlp" not in exporters or environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    if not _is_http(endpoint):
        raise BatonError(f"Bad setting: {variable}: it must be a URL such as http://collector:4318")
    variable, protocol = setting("PROTOCOL")
    if protocol not in ("", _PROTOCOL):
        raise BatonError(f"Bad setting: {variable}: Baton exports over {_PROTOCOL}, which collectors take on port 4318")
    return True


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


@contextmanager
def tracing(service: str) -> Iterator[Tracer | None]:
    """Yield a tracer, or None if tracing is off. Leaving the block exports the remaining spans.

    The SDK's thread sends spans from a bounded queue, and drops any overflow.
    """
    if not tracing_enabled(os.environ):
        yield None
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it would quote a client's tracestate
    resource = Resource.create({SERVICE_NAME: service, SERVICE_VERSION: version("baton-serving")})
    try:
        provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except (ValueError, OSError) as error:
        raise BatonError(f"Bad setting: an OTEL_* variable: {error}") from None
    try:
        yield Tracer(provider.get_tracer("baton"))
    finally:
        closing = threading.Thread(target=provider.shutdown, name="last spans", daemon=True)
        closing.start()
        closing.join(SHUTDOWN_SECONDS)
