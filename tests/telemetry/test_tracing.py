import pytest

from baton.protocol.job import RequestLabel
from baton.telemetry.tracing import parse_trace_headers, tracing_enabled
from baton.utils.errors import BatonError

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
GOOD = f"00-{TRACE}-{SPAN}-01"
ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


def label(parent, state="a=1"):
    return parse_trace_headers("id", {b"traceparent": parent.encode(), b"tracestate": state.encode()})


@pytest.mark.parametrize("given", [GOOD, f" {GOOD}\t", f"01-{TRACE}-{SPAN}-01-more"])
def test_a_traceparent_is_followed(given):
    assert label(given) == RequestLabel("id", GOOD, "a=1") and label(given).trace_id == TRACE


@pytest.mark.parametrize(
    "given",
    ["", "é", GOOD.upper(), GOOD[:-1], f"{GOOD}-more", f"ff{GOOD[2:]}", f"{GOOD},{GOOD}"]
    + [GOOD.replace(part, "0" * len(part)) for part in (TRACE, SPAN)],
)
def test_a_bad_traceparent_is_ignored_with_its_state(given):
    assert label(given) == RequestLabel("id")


@pytest.mark.parametrize("state", ["a=" + "1" * 511, "a=é"])
def test_a_bad_tracestate_is_dropped(state):
    assert label(GOOD, state) == RequestLabel("id", GOOD)


@pytest.mark.parametrize(
    ("environment", "wanted"),
    [
        ({}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": " ", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, False),
        (ENDPOINT, True),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "https://127.0.0.1/traces"}, True),
        (
            ENDPOINT | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
            True,
        ),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, False),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, False),
    ],
)
def test_only_an_endpoint_turns_tracing_on(environment, wanted):
    assert tracing_enabled(environment) == wanted


@pytest.mark.parametrize(
    ("name", "value"), [("ENDPOINT", "localhost:4318"), ("ENDPOINT", "http://localhost:port"), ("PROTOCOL", "grpc")]
)
def test_an_unsupported_variable_is_named(name, value):
    with pytest.raises(BatonError, match=f"OTEL_EXPORTER_OTLP_{name}"):
        tracing_enabled(ENDPOINT | {f"OTEL_EXPORTER_OTLP_{name}": value})
