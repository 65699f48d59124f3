"""Where a request's time went, as a real pool's router tells its status page, and what its metrics count."""

import json
import re
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.protocol.job import Admitted, Job, StageTimings, Tokens
from baton.protocol.wire import CloseCall, JobDispatch, OpenCall, WorkerMessage
from baton_router.status.schema import (
    LATENCY_PATH,
    REQUESTS_PATH,
    TIMELINE_PATH,
    LatencyReport,
    RequestSummary,
    Timeline,
)
from tests.support.calls import Call
from tests.support.pool import TOKEN, fetch, prompt, running_pool
from tests.support.posting import post
from tests.support.waiting import eventually

LAYERS, CHUNK = 12, 128
OURS, THEIRS = "our-key", "their-key"


@pytest.fixture(scope="module")
def pool(numbered_model, tmp_path_factory):
    settings = {"forked": True, "transport": "tcp", "kv_cache_tokens": 4096, "max_batch_tokens": CHUNK}
    router = {"api_keys": f"{OURS},{THEIRS}", "timelines": 4}
    with running_pool(numbered_model, tmp_path_factory.mktemp("logs"), router=router, **settings) as pool:
        yield pool


def read(server, path, kind, key=OURS):
    status, body = fetch(server.url + path, token=key)
    assert status == 200, body
    return msgspec.json.decode(body, type=kind)


def timeline(server, name, key=OURS):
    return read(server, f"{TIMELINE_PATH}?id={quote(name, safe='')}", Timeline, key)


def spans_of(server, name, *awaited):
    """By role and kind, once workers have reported those that are awaited."""

    def look():
        spans = defaultdict(list)
        for span in (found := timeline(server, name)).spans:
            spans[span.role, span.kind].append(span)
        assert all(spans[each] for each in awaited), found
        assert all(span.tokens for each in awaited if each[1] == "compute" for span in spans[each]), found
        return found, spans

    return eventually(look)


def samples(server):
    families = text_string_to_metric_families(fetch(server.url + "/metrics")[1])
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_a_timeline_has_each_layer_of_each_chunk_with_its_transfer_after_it(pool):
    before = pool.moved_bytes()
    name = post(pool.router, prompt(301, 1), 9, key=OURS).id

    def with_every_write():
        """Prefill may report its last WRITE after decode has finished."""
        found, spans = spans_of(pool.router, name, ("prefill", "transfer"), ("decode", "compute"))
        assert sum(write.layers for write in spans["prefill", "transfer"]) >= 3 * LAYERS
        return found, spans

    found, spans = eventually(with_every_write)
    chunks, layers, writes = (spans["prefill", kind] for kind in ("compute", "layer", "transfer"))
    assert [chunk.tokens for chunk in chunks] == [128, 128, 44]
    assert [layer.layer for layer in layers] == [*range(LAYERS)] * 3
    for number, layer in enumerate(layers):
        assert chunks[number // LAYERS].start <= layer.start < layer.end <= chunks[number // LAYERS].end
    sent = [(write, number) for write in writes for number in range(write.layer, write.layer + write.layers)]
    assert sorted(number for _, number in sent) == sorted(layer.layer for layer in layers)
    for layer in range(LAYERS):
        starts = [write.start for write, number in sent if number == layer]
        assert all(computed.end <= start for computed, start in zip(layers[layer::LAYERS], starts, strict=True))

    (attempt,), request = found.attempts, found.request
    assert sum(write.bytes for write in writes) == attempt.transfer_bytes == pool.moved_bytes() - before
    assert (attempt.prefill, attempt.decode) == (pool.prefill.status().id, pool.decode.status().id)
    assert (attempt.transfer_path, attempt.interruption, attempt.tokens) == ("tcp", None, 9)
    assert (request.outcome, request.prompt_tokens, request.output_tokens) == ("length", 301, 9)
    (decode,), (handover,), (last_token,) = (spans["decode", kind] for kind in ("decode", "handover", "compute"))
    assert 0 < spans[None, "prepare"][0].end <= attempt.start <= spans["prefill", "queue"][0].start
    assert writes[-1].end <= handover.end <= decode.start <= request.first_token
    assert decode.end <= attempt.end <= request.seconds
    assert last_token.tokens == 1 and not spans["decode", "layer"] and not found.truncated


def test_only_the_key_that_made_a_request_sees_it(pool):
    post(pool.router, prompt(20, 2), 2, key=OURS, headers={"X-Request-Id": "same/../id"})
    assert fetch(f"{pool.router.url}{TIMELINE_PATH}?id=same/../id", token=THEIRS)[0] == 404
    assert read(pool.router, REQUESTS_PATH, list[RequestSummary], THEIRS) == []
    post(pool.router, prompt(30, 3), 2, key=THEIRS, headers={"X-Request-Id": "same/../id"})
    assert [timeline(pool.router, "same/../id", key).request.prompt_tokens for key in (OURS, THEIRS)] == [20, 30]

    guarded = [REQUESTS_PATH, f"{TIMELINE_PATH}?id=same/../id", LATENCY_PATH, "/workers"]
    assert [pool.router.probe(path) for path in guarded] == [401] * 4
    script = re.search(r"status/static/[\w.]+", fetch(pool.router.url + "/")[1])[0]
    assert pool.router.probe(f"/{script}") == 200 and pool.router.probe("/status/static/../requests") == 404
    assert fetch(pool.router.url + TIMELINE_PATH, token=OURS)[0] == 400 and pool.decode.probe("/") == 401


def test_a_key_sees_only_its_own_latencies_and_an_unauthorized_request_gets_no_timeline(pool):
    def counts(key):
        pool.router.metric("baton_inter_token_seconds_count")  # which counts the latest gaps
        latency = read(pool.router, LATENCY_PATH, LatencyReport, key)
        return [each.overall.count for each in (latency.first_token, latency.inter_token)]

    (first, gaps), theirs = counts(OURS), counts(THEIRS)
    post(pool.router, prompt(20, 12), 5, key=OURS)
    assert (counts(OURS), counts(THEIRS)) == ([first + 1, gaps + 4], theirs)
    kept = [each.key for each in read(pool.router, REQUESTS_PATH, list[RequestSummary])]
    assert [post(pool.router, [5], 1, key="wrong").status for _ in range(4)] == [401] * 4
    assert [each.key for each in read(pool.router, REQUESTS_PATH, list[RequestSummary])] == kept


def test_requests_that_share_an_id_each_have_a_timeline(pool):
    for length in 21, 22:
        post(pool.router, prompt(length, 13), 1, key=OURS, headers={"X-Request-Id": "from-a-mesh"})
    names = [each.key for each in read(pool.router, REQUESTS_PATH, list[RequestSummary])[:2]]
    assert [timeline(pool.router, name).request.prompt_tokens for name in [*names, "from-a-mesh"]] == [22, 21, 22]


def test_a_busy_key_loses_its_own_oldest_requests_and_keeps_only_so_much_of_each(pool):
    theirs = [post(pool.router, prompt(5, seed), 1, key=THEIRS).id for seed in range(2)]
    names = [post(pool.router, prompt(5, seed), 1, key=OURS).id for seed in range(5)]
    assert [each.id for each in read(pool.router, REQUESTS_PATH, list[RequestSummary])] == names[:2:-1]
    assert [each.id for each in read(pool.router, REQUESTS_PATH, list[RequestSummary], THEIRS)] == theirs[::-1]
    batch = timeline(pool.router, post(pool.router, [prompt(5, seed) for seed in range(20)], 2, key=OURS).id)
    assert batch.truncated and [each.job for each in batch.attempts] == [*range(16)]
    assert (batch.request.prompt_tokens, batch.request.output_tokens) == (100, 40)


def test_the_metrics_count_what_clients_were_served(pool):
    servers, tokens = (pool.router, pool.prefill, pool.decode), prompt(100, 4)
    before, window = list(map(samples, servers)), read(pool.router, LATENCY_PATH, LatencyReport)
    for _ in range(2):
        post(pool.router, tokens, 5, key=OURS, n=2)
    assert post(pool.router, tokens, 5, key="wrong").status == 401
    assert post(pool.router, tokens, 5, key=OURS, top_p=2).status == 400
    assert pool.router.probe("/workers") == 401  # which is no POST
    pool.wait_until_clean()

    router, prefill, decode = (
        {key: value - old[key] for key, value in samples(server).items() if key in old}
        for server, old in zip(servers, before, strict=True)
    )
    counts = [router[f"baton_{name}_seconds_count",] for name in ("first_token", "queue", "request", "inter_token")]
    assert counts == [2, 2, 2, 2 * 2 * 4]
    assert 0 < router["baton_queue_seconds_sum",] < router["baton_first_token_seconds_sum",]
    assert router["baton_first_token_seconds_sum",] < router["baton_request_seconds_sum",]
    assert (router["baton_input_tokens_total",], router["baton_output_tokens_total",]) == (200, 20)
    refusals = {key[1]: count for key, count in router.items() if key[0] == "baton_refusals_total" and count}
    assert refusals == {"unauthorized": 1, "invalid_request": 1}
    for worker in (prefill, decode):
        assert worker["baton_kv_transfers_total", "committed"] == worker["baton_kv_handover_seconds_count",] == 2
        assert worker["baton_prompt_tokens_admitted_total",] == 200
        assert worker["baton_prefix_cache_hit_tokens_total",] == 96
        assert worker["baton_first_token_seconds_count",] == worker["baton_kv_transfers_total", "failed"] == 0
    assert [pool.router.metric("baton_ready_workers", role=role) for role in ("prefill", "decode")] == [1, 1]
    later = read(pool.router, LATENCY_PATH, LatencyReport)
    assert later.first_token.overall.count - window.first_token.overall.count == 2
    assert 0 < later.inter_token.overall.p50 <= later.inter_token.overall.p99


def test_the_manual_lists_every_metric(pool):
    text = (Path(__file__).parents[3] / "docs/reference/metrics.md").read_text()
    names = {re.sub(r"_(bucket|sum|count)$", "", key[0]) for server in pool.servers for key in samples(server)}
    assert {name for name in names if not name.endswith("_created")} <= set(re.findall(r"`(baton_\w+)", text))


@pytest.mark.parametrize("asks", [False, True])
def test_a_worker_sends_timings_only_to_a_router_that_asks(pool, asks):
    job = Job(id=f"asks-{asks}", fingerprint=pool.decode.status().fingerprint, prompt=prompt(9, 5), max_tokens=3)
    kinds = []
    with pool.decode.link() as link:
        for call in (1, 2):  # Whatever follows the first job's CloseCall comes before the second job's end.
            dispatch = JobDispatch(job=msgspec.structs.replace(job, id=f"{job.id}.{call}"), timed=asks)
            link.send(msgspec.msgpack.encode(OpenCall(call, msgspec.Raw(msgspec.msgpack.encode(dispatch)))))
            while kinds.count(Tokens) < 3 * call:
                news = msgspec.msgpack.decode(link.recv(30), type=WorkerMessage)
                kinds += [type(event) for _, event in news] if isinstance(news, list) else []
            link.send(msgspec.msgpack.encode(CloseCall(call)))
    assert set(kinds) == {Admitted, Tokens} | ({StageTimings} if asks else set())


def test_a_resumption_has_its_cause_and_the_queue_that_it_waited_in(lab):
    tap, tokens = lab.tap(), tuple(prompt(40, 6))
    tap.limits = {tokens: 7}
    pool = lab.pool(detour=tap.detour)
    victim, call = pool.decode.status().id, Call(pool.router, tokens, 20).wait_for(7)
    name = call.id.removeprefix("cmpl-")
    running, _ = spans_of(pool.router, name, ("decode", "compute"))
    assert (running.request.outcome, running.request.output_tokens, running.attempts[0].end) == (None, 7, None)
    assert pool.router.metric("baton_open_requests", state="running") == 1

    pool.decode.stop()
    eventually(lambda: pool.router.metric("baton_open_requests", state="waiting") == 1)
    assert pool.router.metric("baton_ready_workers", role="decode") == 0
    pool.decode.start()
    call.wait()
    found, spans = spans_of(pool.router, name)
    first, second = found.attempts
    assert (first.decode, first.interruption, first.tokens) == (victim, "lost", 7)
    assert (second.decode, second.interruption, second.tokens) == (pool.decode.status().id, None, 13)
    assert (spans[None, "queue"][1].start, spans[None, "queue"][1].end) == (first.end, second.start)
    assert [span.attempt for span in spans["decode", "decode"]] == [0, 1] and found.request.resumptions == 1
    assert pool.router.metric("baton_inter_token_seconds_count") == 19
    assert pool.router.metric("baton_inter_token_seconds_sum") > second.start - first.end


@pytest.mark.slow
def test_a_long_prompts_chunks_appear_as_they_end_and_outlast_their_worker(lab):
    brake = lab.brake()
    pool = lab.pool(prefill={"prepare": brake, "max_batch_tokens": 16})

    def chunks():
        found, spans = spans_of(pool.router, read(pool.router, REQUESTS_PATH, list[RequestSummary])[0].key)
        assert found.request.outcome is None
        return [span.tokens for span in spans["prefill", "compute"]]

    with brake.applied(0.15):
        lab.callback(Call(pool.router, prompt(4000, 14), 1, reading=False).connection.close)
        eventually(lambda: read(pool.router, REQUESTS_PATH, list[RequestSummary]))
        eventually(lambda: (seen := chunks())[:2] == [16, 16] and seen[-1] is None)
        pool.prefill.stop()
    name = read(pool.router, REQUESTS_PATH, list[RequestSummary])[0].key
    eventually(lambda: timeline(pool.router, name).attempts[0].culprit == "prefill")
    assert chunks()[:2] == [16, 16] and timeline(pool.router, name).attempts[0].interruption == "lost"


def test_a_worker_that_prefills_locally_shows_its_layers_loads_and_retractions(lab):
    worker = lab.server("decode", kv_cache_tokens=512, kv_host_size="16Mi", transport="tcp")
    router = lab.server("router", decode=worker.url)
    tokens = prompt(300, 7)
    found, spans = spans_of(router, post(router, tokens, 2).id, ("decode", "compute"))
    assert sum(span.tokens for span in spans["decode", "compute"]) == 300 and spans["decode", "layer"]
    assert found.attempts[0].prefill is None and not spans["decode", "handover"]
    eventually(lambda: worker.metric("baton_tier_bytes", tier="host"))

    crowd = post(router, [prompt(8, seed) for seed in range(3)], 300).id
    _, spans = spans_of(router, crowd, ("decode", "retracted"))
    eventually(
        lambda: len(spans_of(router, crowd)[1]["decode", "retracted"]) == worker.metric("baton_retractions_total")
    )
    assert max(span.end - span.start for span in spans["decode", "stall"]) > 0

    _, spans = spans_of(router, post(router, tokens, 2).id, ("decode", "compute"))
    (load,) = spans["decode", "load"]
    assert (load.tier, load.tokens) == ("host", 256)


def test_baton_serve_measures_and_logs_its_own_requests(lab):
    server = lab.server("serve", log_format="json")
    name = post(server, prompt(30, 8), 6).id
    counted = samples(server)
    assert [counted[f"baton_{each}_seconds_count",] for each in ("first_token", "inter_token", "request")] == [1, 5, 1]
    assert counted["baton_requests_total", "length"] == 1 and counted["baton_requests_total", "worker_lost"] == 0
    lines = map(json.loads, server.wait_for_log(name).splitlines())
    (line,) = [line for line in lines if line.get("request_id") == name]
    assert (line["outcome"], line["prompt_tokens"], line["output_tokens"]) == ("length", 30, 6)


def test_with_the_shared_queue_a_timeline_is_at_the_clients_router_whoever_serves_it(lab, redis):
    worker, tap = lab.server("decode", transport="tcp", max_requests=1), lab.tap()
    sharing = {"shared_queue": True, "redis_url": redis.url, "log_format": "json"}
    asked = lab.server("router", decode=tap.detour(worker.url), **sharing)
    eventually(lambda: asked.metric("baton_shared_queue_up"))
    (attempt,) = timeline(asked, post(asked, prompt(20, 9), 4).id, TOKEN).attempts
    assert attempt.tokens == 4 and asked.metric("baton_shared_queue_taken_total") == 1

    tap.limits = {tuple(prompt(20, 10)): 1}
    Call(asked, prompt(20, 10), 4).wait_for(1)  # For all that this router knows, the worker stays full.
    other = lab.server("router", decode=worker.url, **sharing)
    found = timeline(asked, name := post(asked, prompt(20, 11), 4).id)
    assert not found.attempts and [span.kind for span in found.spans] == ["prepare", "queue", "decode"]
    assert found.request.output_tokens == 4 and read(other, REQUESTS_PATH, list[RequestSummary]) == []
    eventually(lambda: name in [json.loads(line).get("request_id") for line in other.log().splitlines()])
    assert other.metric("baton_first_token_seconds_count") == 0
