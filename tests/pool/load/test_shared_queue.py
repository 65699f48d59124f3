"""Two routers on one queue in a real Redis."""

import asyncio
import hashlib
import itertools
import json
import signal
import threading
from functools import partial
from operator import itemgetter
from types import SimpleNamespace

import pytest
from anthropic import Anthropic

from baton.api.http import streaming
from baton_router.shared_queue.redis_queue import RedisQueue
from tests.support.calls import in_thread
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.pool import eventually, fetch, freeze, prompt
from tests.support.posting import post
from tests.support.queue_client import RetryingClient

HI = [{"role": "user", "content": "<5>"}]


@pytest.fixture
def start(lab, start_redis):
    def start(router=None, **settings):
        redis, brake = start_redis(appendonly="yes"), lab.brake()
        routing = {"shared_queue": True, "redis_url": redis.url} | (router or {})
        pool = lab.pool(router=routing, prepare=brake, chat_template=CHAT_TEMPLATE, **settings)
        workers = {"prefill": pool.prefill.url, "decode": ",".join(each.url for each in pool.decodes)}
        routers = [pool.router, lab.server("router", disaggregate="always", **workers | routing)]

        def total(name):
            return sum(each.metric(f"baton_shared_queue_{name}") for each in routers if each.alive)

        def wait_until_clean():
            pool.wait_until_clean(10)
            eventually(lambda: not redis.client.xlen("baton:default:queue:1"), 10)
            assert all(redis.client.ttl(key) != -1 for key in redis.client.keys("baton:default:queue:1:*"))

        eventually(lambda: total("up") == 2)
        return SimpleNamespace(**locals())

    return start


def assert_reference(lab, *clients):
    for client in clients:
        assert sorted(client.chunks, key=itemgetter("index")) == [
            *itertools.chain(*lab.reference.answer(**client.body).choices())
        ]
        assert len({event["id"] for event in client.events[:-1]}) <= 1
        assert all(name in (str(number), "unkept") for number, name in enumerate(client.ids, 1))


def test_answers_come_by_way_of_redis_in_order_and_an_id_is_used_once(lab, start):
    it = start(router={"api_keys": "one,two"})
    first, second = it.routers
    streamed = RetryingClient.completing(prompt(40, 0), 120, "one", "same", n=2, temperature=1, seed=3)
    whole = RetryingClient.completing(prompt(40, 1), 12, "two", "same", stream=False, logit_bias={"7": 1})
    assert_reference(lab, streamed.open(first).read(), whole.open(second).read())
    assert (it.total("taken_total"), it.total("bypassed_total")) == (2, 0)
    streams = sorted((it.redis.client.xrange(key) for key in it.redis.client.keys("*:answer:*")), key=len)
    assert [name for name, _ in streams[1]] == [b"%d-0" % position for position in range(1, 242)]

    assert RetryingClient(whole.body, key="two", request_id="same").open(first).read().refusal == (409, "conflict")
    assert RetryingClient(streamed.body, key="two", request_id="same").open(first, True).read().refusal == (
        409,
        "conflict",
    )
    stopped = RetryingClient(whole.body | {"stop": "<7>"}, key="two", request_id="same")
    assert stopped.open(first, True).read().refusal == (409, "conflict")
    for last, name in [("5", "other"), ("x", "same"), ("-1", "same"), ("unkept", "same")]:
        stranger = RetryingClient(streamed.body, key="one", request_id=name)
        stranger.ids.append(last)
        assert stranger.open(first, True).read().refusal == (400, "invalid_request")
    computed = it.pool.prefill.computed()
    assert whole.open(first).read().chunks == lab.reference.answer(**whole.body).chunks
    assert it.total("taken_total") == 2 and it.pool.prefill.computed() == computed, "it was answered twice"

    batch = RetryingClient.completing([prompt(9, 2), prompt(9, 3)], 3, "one").open(first).read()
    assert len(batch.chunks) == 6 and batch.open(second).read().refusal == (400, "invalid_request")
    with Anthropic(base_url=first.url, api_key="one").messages.stream(
        model="model", messages=HI, max_tokens=5
    ) as stream:
        assert stream.get_final_message().usage.output_tokens == 5
    assert fetch(second.url + "/v1/completions", {"prompt": [5], "max_tokens": 2}, "one")[0] == 200
    it.wait_until_clean()


def _steady(value):
    """The value without its timestamps."""
    if isinstance(value, dict):
        return {key: _steady(each) for key, each in value.items() if not key.endswith(("created", "_at", "latency"))}
    return value


def test_in_every_dialect_a_client_that_left_gets_the_rest_of_the_same_answer(start):
    it = start(router={"api_keys": "one,two"})
    unseeded = {"stream": True, "temperature": 1}
    bodies = {
        "/v1/completions": {"prompt": [5], "max_tokens": 40, "ignore_eos": True, "n": 2, "logprobs": 1} | unseeded,
        "/v1/chat/completions": {"messages": HI, "max_tokens": 40, "ignore_eos": True} | unseeded,
        "/v1/responses": {"input": "<5>", "max_output_tokens": 40, "stream": True, "temperature": 0},
        "/v1/messages": {"messages": HI, "max_tokens": 40, "stream": True, "temperature": 0},
        "/generate": {"input_ids": [5], "sampling_params": {"max_new_tokens": 40, "ignore_eos": True}, "stream": True},
    }
    for path, body in bodies.items():
        with it.brake.applied(0.05):
            client = RetryingClient(body, path, "one").open(it.routers[0]).read(6)
            client.connection.close()
            it.wait_until_clean()
        thief = RetryingClient(body, path, "two", client.headers["Idempotency-Key"])
        thief.ids.append("1")
        assert thief.open(it.routers[1], True).read().status == 400
        client.open(it.routers[1]).read()
        whole = RetryingClient(body, path, "one", client.headers["Idempotency-Key"]).open(it.routers[0], True).read()
        assert len(whole.events) > 40 and list(map(_steady, client.events)) == list(map(_steady, whole.events))
    assert it.total("taken_over_total") == len(bodies)


@pytest.mark.slow
def test_a_job_stays_in_the_queue_until_there_is_capacity_keeps_its_place_and_expires(lab, start):
    it = start(router={"queue_timeout_seconds": 6}, decode={"kv_cache_tokens": 1024})
    decode, waiting = it.pool.decode, lambda: it.redis.client.xlen("baton:default:queue:1") - 1
    it.brake.apply(0.1)
    running = RetryingClient.completing(prompt(500, 0), 500).open(it.routers[0]).read(3)
    late = RetryingClient.completing(prompt(600, 9), 2).open(it.routers[1]).read()
    assert (
        late.refusal == (429, "overloaded")
        and "6 s, which routing.queueTimeoutSeconds" in late.reply["error"]["message"]
    )
    eventually(lambda: not waiting())

    queued = []
    for number, (length, priority) in enumerate([(600, 0), (10, 0), (900, -1)]):
        queued.append(
            RetryingClient.completing(prompt(length, number + 1), 2, priority=priority).open(it.routers[number % 2])
        )
        eventually(lambda: waiting() == len(queued))
    threading.Event().wait(0.5)
    assert (it.total("taken_total"), decode.jobs()) == (1, 1), "the short one would fit, but it is not its turn"
    computed = it.pool.prefill.computed()
    running.connection.close()
    assert queued[2].read().status == 200 and it.pool.prefill.computed() < computed + 899 + 599, "priority comes first"
    it.brake.release()
    assert_reference(lab, queued[2], *(each.read() for each in queued[:2]))
    assert_reference(
        lab, RetryingClient(late.body, request_id=late.headers["Idempotency-Key"]).open(it.routers[0]).read()
    )
    it.wait_until_clean()


@pytest.mark.slow
def test_a_stop_string_ends_its_choice_on_whichever_router_has_the_work(lab, start):
    it = start()
    body = {"n": 2, "temperature": 1, "seed": 1}
    stop = next(
        each["text"] for each in lab.reference.answer(prompt(9, 0), 3, **body).chunks[::-1] if each["index"] == 0
    )
    with it.brake.applied(0.02):
        client = RetryingClient.completing(prompt(9, 0), 150, stop=stop, **body).open(it.routers[0]).read()
    expected = lab.reference.answer(**client.body)
    assert [[each for each in client.chunks if each["index"] == index] for index in (0, 1)] == expected.choices()
    assert it.redis.client.xlen(*it.redis.client.keys("*:answer:*")) < len(expected.chunks) + 100
    it.wait_until_clean()


@pytest.mark.slow
def test_a_router_that_was_frozen_past_its_lease_duplicates_no_tokens(lab, start):
    it = start()
    freeze(it.routers[1].process)
    with it.brake.applied(0.1):
        client = RetryingClient.completing(prompt(40, 0), 200).open(it.routers[0]).read(5)
        freeze(it.routers[0].process)
        freeze(it.routers[1].process, False)
        client.open(it.routers[1]).read(20)
        assert it.routers[1].metric("baton_shared_queue_taken_over_total") == 1
        freeze(it.routers[0].process, False)
        client.read(40)
    assert_reference(lab, client.read())
    assert "unkept" not in client.ids and it.redis.client.xlen(*it.redis.client.keys("*:answer:*")) == 201
    it.wait_until_clean()


@pytest.mark.slow
def test_a_draining_router_finishes_its_own_clients_and_hands_other_work_back(lab, start):
    it = start()
    with it.brake.applied(0.1):
        clients = [
            RetryingClient.completing(prompt(40, seed), 100 + 200 * (seed % 2)).open(it.routers[seed % 2]).read(2)
            for seed in range(6)
        ]
        it.routers[0].process.terminate()
        assert_reference(lab, *(each.read() for each in clients[::2]))
        assert it.routers[0].process.wait(30) == 0
    assert_reference(lab, *(each.read() for each in clients[1::2]))
    it.wait_until_clean()


@pytest.mark.parametrize("victim", ["router", "redis", "decode", "prefill", "frozen redis", "flushed redis"])
@pytest.mark.slow
def test_under_load_no_answer_is_lost_or_duplicated(lab, start, victim):
    it, clients, seeds, enough = start(decode=[{}, {}]), [], itertools.count(), threading.Event()

    def keep_asking(number):
        while not enough.is_set():
            seed = next(seeds)
            client = RetryingClient.completing(prompt(60, seed), 60, stream=seed % 3 > 0, temperature=1, seed=seed)
            clients.append(client.insist(it.routers[:: 1 if number % 2 else -1]))

    def more_answers():
        count = len(clients)
        eventually(lambda: len(clients) >= count + 6, 60)

    it.brake.apply(0.02)
    threads = [in_thread(keep_asking, number) for number in range(6)]
    try:
        more_answers()
        eventually(lambda: it.pool.decode.jobs() and it.redis.client.xlen("baton:default:queue:1") == 6, interval=0)
        taken = it.total("taken_total")
        if victim == "router":
            while not it.routers[1].metric("baton_shared_queue_taken_over_total"):
                it.routers[0].stop()
                more_answers()
                it.routers[0].start()
                more_answers()
        elif victim in ("decode", "prefill"):
            getattr(it.pool, victim).stop()
            getattr(it.pool, victim).start()
        else:
            faults = {"redis": it.redis.kill, "flushed redis": it.redis.client.flushall}
            faults.get(victim, lambda: it.redis.process.send_signal(signal.SIGSTOP))()
            more_answers()
            eventually(lambda: it.total("bypassed_total"))
            it.redis.start() if victim == "redis" else it.redis.process.send_signal(signal.SIGCONT)
            eventually(lambda: it.total("up") == 2 and it.total("taken_total") > taken + 6)
        more_answers()
    finally:
        enough.set()
    for each in threads:
        each.result()
    it.brake.release()
    assert_reference(lab, *clients)
    assert any(each.tries > 1 for each in clients) == (victim == "router")
    it.pool.wait_until_ready()
    it.wait_until_clean()


@pytest.mark.slow
def test_an_answer_outlives_both_its_router_and_a_restart_of_redis(lab, start):
    it = start()
    with it.brake.applied(0.1):
        client = RetryingClient.completing(prompt(40, 0), 100).open(it.routers[0]).read(10)
        it.routers[0].stop()
        it.redis.kill()
        eventually(lambda: not it.total("up"))
        assert client.open(it.routers[1]).read().refusal == (503, "unavailable")
        it.redis.start()
    assert_reference(lab, client.insist(it.routers[1:]))
    assert it.total("taken_over_total") and not it.total("bypassed_total")


def quick_heartbeats():
    streaming.HEARTBEAT_SECONDS = 0.05


@pytest.mark.slow
def test_openais_client_takes_heartbeats_between_numbered_events(lab, start):
    it = start(router={"prepare": quick_heartbeats})
    with it.brake.applied(0.3):
        text = "".join(chunk.choices[0].text for chunk in it.routers[0].request(prompt(9, 0), 4, stream=True))
    assert text == "".join(chunk["text"] for chunk in lab.reference.answer(prompt(9, 0), 4).chunks)


@pytest.mark.slow
def test_an_answer_that_failed_for_lack_of_a_worker_continues_on_a_retry(lab, start):
    it = start(router={"queue_timeout_seconds": 2})
    with it.brake.applied(0.1):
        client = RetryingClient.completing(prompt(40, 0), 100).open(it.routers[0]).read(5)
        it.pool.decode.stop()
    assert client.read().reply["error"]["code"] == "unavailable"
    it.pool.decode.start()
    assert_reference(lab, client.insist(it.routers[1:]))
    it.wait_until_clean()


@pytest.mark.slow
def test_a_whole_answer_outlasts_its_weights(lab, start):
    it = start()
    client = RetryingClient.completing(prompt(40, 0), 30, stream=False).open(it.routers[0]).read()
    first = client.chunks
    for worker in it.pool.living_workers():
        worker.stop()
        worker.start(config_overrides='{"rms_norm_eps": 0.5}')
    it.pool.wait_until_ready()
    assert client.open(it.routers[0]).read().chunks == first and it.total("taken_total") == 1


@pytest.mark.slow
def test_a_superseded_reader_gets_an_error_and_a_job_without_a_reader_leaves_the_queue(lab, start):
    it = start(decode={"kv_cache_tokens": 1024})
    it.brake.apply(0.1)
    first = RetryingClient.completing(prompt(500, 0), 500).open(it.routers[0]).read(3)
    orphan = RetryingClient.completing(prompt(600, 1), 2).open(it.routers[1])
    eventually(lambda: it.redis.client.xlen("baton:default:queue:1") == 2)
    it.routers[1].stop()
    orphan.connection.close()
    for key in it.redis.client.keys("*:record:*"):
        if not it.redis.client.exists(key.replace(b"record", b"answer")):
            it.redis.client.expire(key, 200)
    eventually(lambda: it.redis.client.xlen("baton:default:queue:1") == 1, 10)

    it.routers[1].start()
    eventually(lambda: it.routers[1].wait_until_ready() and it.total("up") == 2)
    RetryingClient(first.body, request_id=first.headers["Idempotency-Key"]).open(it.routers[1], True).read(
        3
    ).connection.close()
    assert first.read().reply["error"]["code"] == "conflict"


def test_a_retried_session_turn_is_stored_once_and_a_reused_id_erases_none(start):
    it = start()
    fetch(it.routers[0].url + "/open_session", {"session_id": "s"})
    sampling = {"max_new_tokens": 2, "ignore_eos": True}
    body = {"input_ids": [5], "sampling_params": sampling, "session_params": {"id": "s"}}

    def prompt_tokens(again):
        return (
            RetryingClient(body, "/generate", request_id="id")
            .open(it.routers[again], again)
            .read()
            .reply["meta_info"]["prompt_tokens"]
        )

    assert [prompt_tokens(False), prompt_tokens(True)] == [1, 1]
    it.redis.client.delete(*it.redis.client.keys("*:record:*"))
    assert prompt_tokens(False) == 4


def test_a_request_id_names_no_answer_unless_a_router_minted_it_and_ids_hold_only_a_keyed_hash(lab, start):
    it = start(router={"api_keys": "one"})
    first, second = it.routers
    replies = [post(first, prompt(9, seed), 3, "one", {"X-Request-Id": "mesh"}) for seed in (0, 0, 1)]
    assert [(each.status, each.id) for each in replies] == [(200, "mesh")] * 3 and it.total("taken_total") == 3

    minted = post(first, [5], 9, "one", temperature=1)
    again = post(second, [5], 9, "one", {"X-Request-Id": minted.id, "Last-Event-ID": "0"}, temperature=1)
    assert _steady(json.loads(again.body)) == _steady(json.loads(minted.body)) and it.total("taken_total") == 4

    def reply_id(router, gateways_token, **headers):
        sent = {"x-api-key": "one", "Idempotency-Key": "name"} | headers
        return json.loads(post(router, [5], 2, gateways_token, sent).body)["id"]

    named = reply_id(first, "token")
    assert reply_id(second, "another token", **{"Last-Event-ID": "0"}) == named and it.total("taken_total") == 5
    unsalted = [hashlib.sha256(keys + b"\n\nname").hexdigest()[:24] for keys in (b"one", b"one\ntoken")]
    eventually(lambda: named.removeprefix("cmpl-") in first.log() + second.log())
    assert not any(each in named + first.log() + second.log() for each in unsalted)
    it.wait_until_clean()


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["answer, while it is written", "answer, when it is whole"])
def test_an_answer_that_redis_evicts_under_a_lagging_reader_has_no_gap(lab, start, lost):
    it = start(router={"prepare": partial(reads_lag, lab.folder / "lag")})
    it.routers[1].stop()
    with it.brake.applied(0.1):
        client = RetryingClient.completing(prompt(40, 0), 60).open(it.routers[0]).read(2)
        (stream,) = it.redis.client.keys("*:answer:*")
        (lab.folder / "lag").touch()
        written = it.redis.client.xlen(stream)
        eventually(lambda: it.redis.client.xlen(stream) > written + 4)
    eventually(lambda: "written" in lost or it.redis.client.xlen(stream) == 61, interval=0)
    with it.brake.applied(0.1):
        it.redis.client.delete(stream)
        threading.Event().wait(0.3)
    (lab.folder / "lag").unlink()
    assert_reference(lab, client.read())
    assert it.total("bypassed_total") == 1
    it.wait_until_clean()


def reads_lag(flag):
    read = RedisQueue.read

    async def lagging(redis, positions):
        while flag.exists():
            await asyncio.sleep(0.01)
        return await read(redis, positions)

    RedisQueue.read = lagging


@pytest.mark.slow
def test_a_request_whose_entry_redis_evicts_is_queued_again(lab, start):
    it = start(decode={"kv_cache_tokens": 1024})
    with it.brake.applied(0.1):
        running = RetryingClient.completing(prompt(500, 0), 500).open(it.routers[0]).read(3)
        waiting = RetryingClient.completing(prompt(600, 1), 2).open(it.routers[1])
        eventually(lambda: it.redis.client.xlen("baton:default:queue:1") == 2)
        it.redis.client.delete("baton:default:queue:1")
    assert_reference(lab, running.read(), waiting.read())


@pytest.mark.parametrize("flood", ["a batch", pytest.param("another key's requests", marks=pytest.mark.slow)])
def test_a_short_request_does_not_wait_in_the_queue_behind_a_flood(lab, start, flood):
    it = start(router={"api_keys": "one,two"}, decode={"max_requests": 8})
    it.brake.apply(0.05)
    if flood == "a batch":
        flooding = [RetryingClient.completing([prompt(4, seed) for seed in range(200)], 4000, "two", stream=False)]
    else:
        flooding = [RetryingClient.completing(prompt(4, seed), 4000, "one", priority=-1) for seed in range(200)]
    for each in flooding:
        each.open(it.routers[0])
    eventually(lambda: it.redis.client.xlen("baton:default:queue:1") == 200 and it.pool.decode.jobs() >= 8)
    assert_reference(lab, RetryingClient.completing(prompt(9, 0), 3, "two").open(it.routers[1]).read())
    assert it.redis.client.xlen("baton:default:queue:1") >= 200, "none of the flood has ended"
    assert it.total("taken_total") < 30
    for each in flooding:
        each.connection.close()
    it.brake.release()
    it.wait_until_clean()
