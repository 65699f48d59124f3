"""Real servers export their spans to a real OTLP receiver, and name the request in their logs."""

import json
import secrets
import socket
import subprocess
import sys

import pytest

from benchmarks.harness.otlp_collector import Collector
from tests.support.calls import in_thread
from tests.support.pool import prompt
from tests.support.posting import post
from tests.support.up import baton_up
from tests.support.waiting import eventually

CALLER = "00f067aa0ba902b7"


@pytest.fixture
def collector(monkeypatch):
    with Collector() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        yield collector


def new_trace(flags="01"):
    trace = secrets.token_hex(16)
    return trace, {"traceparent": f"00-{trace}-{CALLER}-{flags}"}


def tree(collector, trace, root=CALLER):
    """Each span of a trace, by its path from the root."""
    spans, paths = [span for span in collector.spans() if span.trace == trace], {}

    def walk(parent, path):
        for span in sorted((each for each in spans if each.parent == parent), key=lambda each: each.start):
            own = f"{path}/{span.service.removeprefix('baton-')} {span.name.split()[0]}"
            paths.setdefault(own, []).append(span)
            walk(span.id, own)

    walk(root, "")
    assert sum(map(len, paths.values())) == len(spans), "a span's parent is missing"
    return paths


def whole_tree(collector, trace, expected, root=CALLER):
    def look():
        paths = tree(collector, trace, root)
        assert paths.keys() == expected
        return paths

    return eventually(look)


def below(parent, service, *stages):
    return {parent, f"{parent}/{service} job", *(f"{parent}/{service} job/{service} {stage}" for stage in stages)}


ATTEMPT = "/router POST/router attempt"
READ, ANSWERED = ("queue", "compute", "transfer"), ("queue", "handover", "compute", "decode")
OF_A_PAIR = {"/router POST"} | below(ATTEMPT, "prefill", *READ) | below(ATTEMPT, "decode", *ANSWERED)


def test_a_trace_crosses_the_pool_and_its_logs_name_it(collector, lab):
    logs = {"log_format": "json", "log_level": "debug"}
    pool = lab.pool(router=logs, **logs)
    unsampled, headers = new_trace("00")
    post(pool.router, prompt(30, 1), 3, headers=headers)
    trace, headers = new_trace()
    name = post(pool.router, prompt(40, 2), 5, headers=headers | {"tracestate": "vendor=1"}, stop="MARK").id

    paths = whole_tree(collector, trace, OF_A_PAIR)
    (request,), (attempt,) = paths["/router POST"], paths[ATTEMPT]
    assert (request.name, request.attributes["baton.request_id"]) == ("POST /v1/completions", name)
    assert [request.attributes[f"gen_ai.usage.{each}_tokens"] for each in ("input", "output")] == [40, 5]
    (transfer,), (decode,) = paths[f"{ATTEMPT}/prefill job/prefill transfer"], paths[f"{ATTEMPT}/decode job"]
    assert transfer.attributes["baton.bytes"] == pool.moved_bytes() * 3 / 5  # three pages, and the first had two
    assert decode.attributes["baton.worker"] == attempt.attributes["baton.decode"] == pool.decode.status().id
    assert request.start < attempt.start < transfer.start < transfer.end < attempt.end < request.end
    assert {span.state for spans in paths.values() for span in spans} == {"vendor=1"}
    assert not tree(collector, unsampled) and not any(b"MARK" in body for body in collector.bodies)
    for server in pool.servers:
        lines = [line for line in map(json.loads, server.wait_for_log(name).splitlines()) if name in line["message"]]
        assert lines and {(line["request_id"], line["trace_id"]) for line in lines} == {(name, trace)}

    name = post(pool.router, prompt(40, 3), 2, headers={"traceparent": f"00-{'0' * 32}-{CALLER}-01"}).id
    own = eventually(lambda: [each for each in collector.spans() if each.attributes.get("baton.request_id") == name])
    whole_tree(collector, own[0].trace, OF_A_PAIR, root="")

    # As SGLang's router calls the workers.
    trace, headers = new_trace()
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": pool.prefill.status().bootstrap_port, "bootstrap_room": 7}
    offer = in_thread(post, pool.prefill, prompt(40, 4), 3, headers=headers, **room)
    assert post(pool.decode, prompt(40, 4), 3, headers=headers, **room).status == offer.result(60).status == 200
    whole_tree(collector, trace, below("/prefill POST", "prefill", *READ) | below("/decode POST", "decode", *ANSWERED))


def test_a_resumption_is_a_second_attempt_in_the_same_trace(collector, lab):
    tap, tokens, (trace, headers) = lab.tap(), prompt(40, 5), new_trace()
    tap.limits = {tuple(tokens): 4}
    pool = lab.pool(detour=tap.detour)
    reply = in_thread(post, pool.router, tokens, 9, headers=headers)
    eventually(lambda: tap.withheld[tuple(tokens)])
    pool.decode.stop()
    pool.decode.start()
    assert reply.result(120).status == 200

    first, second = eventually(lambda: tree(collector, trace)[ATTEMPT])
    assert (first.attributes["baton.interruption"], first.attributes["error.type"]) == ("lost", "lost")
    assert second.attributes["baton.resumed_at_token"] == 4 and "error.type" not in second.attributes
    (decode,) = eventually(lambda: tree(collector, trace)[f"{ATTEMPT}/decode job"])
    assert decode.parent == second.id and "error.type" not in tree(collector, trace)["/router POST"][0].attributes


def test_baton_serve_sends_its_last_spans_as_it_stops(collector, lab, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    server, (trace, headers) = lab.server("serve"), new_trace()
    post(server, prompt(20, 6), 3, headers=headers)
    post(server, prompt(20, 7), 3)  # by when the engine has answered the first job's Close
    assert not collector.bodies
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert tree(collector, trace).keys() == below("/serve POST", "serve", "queue", "compute", "decode")


def test_a_collector_that_never_answers_holds_up_no_request_and_no_exit(lab, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        bounds = {"EXPORTER_OTLP_TIMEOUT": 600, "BSP_MAX_QUEUE_SIZE": 4, "BSP_MAX_EXPORT_BATCH_SIZE": 2}
        for name, value in bounds.items():
            monkeypatch.setenv(f"OTEL_{name}", str(value))
        server = lab.server("serve")
        assert [post(server, prompt(20, seed), 2).status for seed in range(6)] == [200] * 6
        server.wait_for_log("Queue full")
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_without_an_endpoint_the_sdk_is_not_imported():
    program = """
import sys, baton.worker.frontend.server, baton_router.server
with baton_router.server.tracing("baton") as tracer:
    sys.exit(tracer or any(name.startswith(("opentelemetry.sdk", "google.protobuf")) for name in sys.modules))
"""
    subprocess.run([sys.executable, "-c", program], env={}, check=True)


@pytest.mark.slow
def test_baton_up_passes_the_variables_on_and_keeps_json_whole(collector, lab_model, tmp_path):
    with baton_up(tmp_path, lab_model, BATON_LOG_FORMAT="json", OTEL_SERVICE_NAME="ours") as up:
        up.curl()
        name = post(up, prompt(40, 8), 3).id
        eventually(
            lambda: {each.service for each in collector.spans()} == {"ours-router", "ours-prefill", "ours-decode"}
        )
        up.wait_for(name)
    lines = [json.loads(line) for line in up.log().splitlines() if line and not line.startswith(("Serving", "  "))]
    assert {line.get("process") for line in lines} >= {"router", "prefill-0", "decode-0"}
    assert [line["process"] for line in lines if line.get("request_id") == name] == ["router"]
