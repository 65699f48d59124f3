"""Thousands of requests at once, and workers of unequal sizes."""

import asyncio
import json
import time

import pytest

from baton.config.settings import QUEUE_TIMEOUT_SECONDS
from benchmarks.loadgen import flooding
from tests.support.calls import Call, in_thread
from tests.support.pool import TOKEN, eventually, fetch, prompt


def start(lab, entry_point, worker, **settings):
    """The server that clients call, and its decode worker."""
    if entry_point == "serve":
        return [lab.server("serve", **worker, **settings)] * 2
    pool = lab.pool(decode=worker, router=settings)
    return pool.router, pool.decode


def statuses(server, count, tokens=3):
    flooding.allow_open_files(count + 1024)
    bodies = [flooding.completion(3, tokens) for _ in range(count)]
    return asyncio.run(flooding.statuses(server.url, bodies))


@pytest.mark.slow
@pytest.mark.parametrize("entry_point", ["router", "serve"])
def test_6000_requests_at_once_are_all_served_while_a_stream_goes_on(lab, entry_point):
    flooding.allow_open_files(8192)
    server, _ = start(lab, entry_point, {})
    stream = Call(server, prompt(30, 0), 8000).wait_for()
    before = len(stream.chunks)
    assert statuses(server, 6000) == {200: 6000}
    assert len(stream.chunks) - before > 6000 / 256 and not stream.error
    assert "Lost" not in server.log()


@pytest.mark.parametrize("entry_point", ["router", pytest.param("serve", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "scarce", [{"max_requests": 8}, pytest.param({"kv_cache_tokens": 1024}, marks=pytest.mark.slow)], ids=str
)
def test_a_short_request_is_served_before_any_of_a_batchs_2048_long_answers_ends(lab, entry_point, scarce):
    brake = lab.brake()
    server, decode = start(lab, entry_point, {"prepare": brake, **scarce}, queue_timeout_seconds=20)
    with brake.applied(0.05):
        batch = Call(server, [prompt(30, seed) for seed in range(2048)], 900)
        eventually(lambda: decode.metric("baton_prompt_tokens_computed_total") >= 8, 60)
        lab.reference.assert_same(Call(server, prompt(120, 9999), 4))
        assert not batch.error and not any(chunk["finish_reason"] for chunk in batch.chunks)


@pytest.mark.slow
def test_a_preempted_answer_of_a_key_with_the_best_priority_keeps_its_tokens(lab):
    brake = lab.brake()
    router = {"api_keys": f"{TOKEN},other", "pool_token": "no-api-key"}
    pool = lab.pool(decode={"prepare": brake, "max_requests": 2}, router=router, pool_token="no-api-key")
    with brake.applied():
        flood = [Call(pool.router, prompt(30, seed), 200, priority=-9) for seed in range(4)]
        eventually(lambda: sum(bool(call.chunks) for call in flood) == 2)
        assert fetch(pool.router.url + "/v1/completions", flooding.completion(30, 2), "other")[0] == 200
        assert not any(call.ended for call in flood) and pool.decode.status().load.retractions == 1
    lab.reference.assert_same(*flood)
    pool.wait_until_clean()


def shorten_the_default_timeout():
    from baton_router.dispatch import queue_timeout

    queue_timeout.QUEUE_TIMEOUT_SECONDS = QUEUE_TIMEOUT_SECONDS / 30


@pytest.mark.slow
def test_300_requests_queue_past_the_default_timeout_while_the_pool_makes_progress(lab):
    brake = lab.brake()
    pool = lab.pool(decode={"prepare": brake, "max_requests": 8}, router={"prepare": shorten_the_default_timeout})
    with brake.applied():
        served = in_thread(statuses, pool.router, 300, 8)
        eventually(pool.decode.jobs)
        time.sleep(QUEUE_TIMEOUT_SECONDS / 10)
        assert pool.decode.status().load.waiting
    assert served.result(120) == {200: 300} and not pool.resumptions()


@pytest.mark.slow
def test_workers_of_unequal_sizes_serve_as_the_largest_would(lab):
    sizes = [{"kv_cache_tokens": 256}, {"kv_cache_tokens": 1024}]
    pool = lab.pool(prefill=sizes, decode=sizes)
    for seed in range(2):
        assert json.loads(fetch(pool.router.url + "/v1/models")[1])["data"][0]["max_model_len"] == 1024
        lab.reference.assert_same(Call(pool.router, prompt(512, seed), 8))
    assert not pool.resumptions() and pool.moved_bytes() > 0
    lab.reference.assert_same(*(Call(pool.router, prompt(200, seed), 100).wait() for seed in (2, 3)))
    assert set(pool.resumptions()) == {"refused"}  # by the small worker, once it was full
    Call(pool.router, prompt(1024, 4), 1).assert_refused(400, "context_length_exceeded")
    pool.wait_until_clean()
