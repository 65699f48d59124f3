"""Trace context headers, and whether this process exports spans. The OpenTelemetry SDK is imported only if it does."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol
from urllib.parse import urlsplit

from baton.protocol.job import RequestLabel
from baton.telemetry.request_context import Span, SpanKind
from baton.utils.errors import BatonError

MAX_TRACESTATE_BYTES = 512
_PROTOCOL = "http/protobuf"
_TRACEPARENT = re.compile(rb"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")
_TRACESTATE = re.compile(rb"[\x20-\x7e]{0,%d}" % MAX_TRACESTATE_BYTES)


class Tracer(Protocol):
    def start(self, name: str, parent: RequestLabel, at: float, kind: SpanKind) -> Span:
        """If `parent` has no `traceparent`, the span starts a new trace."""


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
    """Yield a tracer, or None if tracing is off. Leaving the block exports the remaining spans."""
    if not tracing_enabled(os.environ):
        yield None
        return
    from baton.telemetry.otlp import OtlpTracer

    tracer = OtlpTracer(service)
    try:
        yield tracer
    finally:
        tracer.close()
