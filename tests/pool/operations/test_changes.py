"""A router through its pool's changes: other weights, another name, no workers at all. And what it reports."""

import os
import time
from functools import partial

import msgspec
import pytest

from baton.api.http.streaming import HOLD_SECONDS
from baton.protocol.router_report import REPORT_PATH, RouterLoad, RouterReport
from tests.support.calls import Call, Reference
from tests.support.checkpoints import tiny_checkpoint
from tests.support.handover import BusyDecode, SlowHandover
from tests.support.pool import TOKEN, fetch, prompt
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    """Other weights, and another tokenizer."""
    return tiny_checkpoint(tmp_path_factory.mktemp("other"), seed=1)


def demand_of(router):
    return msgspec.json.decode(fetch(router.url + REPORT_PATH, token=TOKEN)[1], type=RouterReport).demand


@pytest.mark.parametrize("seconds", [0, pytest.param(HOLD_SECONDS + 1, marks=pytest.mark.slow)])
def test_requests_that_wait_as_the_weights_change_are_answered_by_the_new_ones(lab, other_model, seconds):
    pool = lab.pool()
    pool.prefill.stop()
    calls = [Call(pool.router, prompt(30, stream), 8, stream=stream, logprobs=0) for stream in (True, False)]
    eventually(lambda: demand_of(pool.router).arrivals == 2)
    time.sleep(seconds)
    assert calls[0].status == (200 if seconds else None)
    pool.decode.stop()
    for worker in (pool.prefill, pool.decode):
        worker.start(model=other_model)
    Reference(lab.server("serve", model=other_model, prefix_cache=False)).assert_same(*calls)
    assert pool.router.metric("baton_requests_total", outcome="replaced") == 2
    pool.wait_until_clean()


@pytest.mark.slow
def test_if_the_last_worker_of_its_weights_dies_a_stream_fails_and_any_other_request_starts_again(lab, other_model):
    busy = BusyDecode(lab, "tcp", decodes=1, router={"queue_timeout_seconds": 8})
    whole = Call(busy.pool.router, prompt(30, 1), 300, stream=False)
    eventually(lambda: demand_of(busy.pool.router).streams == 2)
    for worker in (busy.pool.decode, busy.pool.prefill):
        worker.stop()
        worker.start(model=other_model)
    busy.brake.release()
    busy.call.assert_broke_off("unavailable")
    Reference(lab.server("serve", model=other_model, prefix_cache=False)).assert_same(whole)


def test_a_stream_finishes_on_its_own_weights_while_new_requests_take_the_others(lab, other_model):
    busy = BusyDecode(lab, "tcp")
    (successor,) = set(busy.pool.decodes) - {busy.worker}
    successor.stop()
    successor.start(model=other_model)
    busy.pool.wait_until_ready()
    busy.worker.process.terminate()
    eventually(lambda: [each["ready"] for each in busy.pool.listing()].count(False) == 1)
    busy.pool.prefill.stop()
    busy.pool.prefill.start(model=other_model)
    late = Call(busy.pool.router, prompt(30, 1), 8).wait()
    assert not busy.call.ended
    busy.brake.release()
    lab.reference.assert_same(busy.call)
    Reference(lab.server("serve", model=other_model, prefix_cache=False)).assert_same(late)
    assert busy.worker.process.wait(30) == 0 and not busy.pool.resumptions()


def test_both_names_are_served_while_a_model_is_renamed(lab):
    pool = lab.pool(decode=[{}, {"model_name": "renamed"}])
    assert all(
        Call(pool.router, prompt(9, 0), 1, model=name).wait().done for name in ["model", "renamed", "renamed"] * 2
    )
    Call(pool.router, prompt(9, 0), 1, model="third").assert_refused(404, "model_not_found")


def load_slowly(flag):
    from baton.worker.core import main

    def held(*arguments, load=main._load):
        while flag.exists():
            time.sleep(0.05)
        return load(*arguments)

    main._load = held


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.slow
def test_a_router_that_waits_for_workers_holds_requests_only_while_one_loads(lab, tmp_path, role):
    flag = tmp_path / "loading"
    settings = {"wait_for_workers": True, "queue_timeout_seconds": 1}
    pool = lab.pool(router=settings, **{role: {"prepare": partial(load_slowly, flag)}})
    pool.wait_until_ready()
    router, missing = pool.router, getattr(pool, role)
    missing.stop()
    Call(router, prompt(9, 0), 4).assert_refused(503, "unavailable")
    assert router.probe("/ready") == 200

    flag.touch()
    missing.start()
    eventually(lambda: pool.workers()[role]["id"])
    call = Call(router, prompt(9, 0), 4)
    time.sleep(3)
    assert not call.ended and demand_of(router).open == 1
    flag.unlink()
    lab.reference.assert_same(call)


def test_a_report_says_what_requests_wait_for_and_takes_only_the_pool_token(lab):
    handover = SlowHandover(lab, "tcp", router={"api_keys": "client"})
    router = handover.pool.router
    assert [fetch(router.url + REPORT_PATH, token=token)[0] for token in (None, "client", TOKEN)] == [401, 401, 200]

    handover = SlowHandover(lab, "tcp")
    router = handover.pool.router
    first, second = handover.begin(), Call(router, prompt(1500, 1), 4)
    eventually(
        lambda: (
            demand_of(router)
            == RouterLoad(arrivals=2, open=2, waiting_tokens=1500, unread_prompts=1, unread_tokens=960)
        )
    )
    handover.brake.release()
    lab.reference.assert_same(first, second)
    assert demand_of(router) == RouterLoad(arrivals=2)


@pytest.mark.parametrize(
    ("transport", "layers", "path"), [("nixl", "all", "shared-memory"), ("nixl", "tcp", "tcp"), ("tcp", "all", "tcp")]
)
def test_both_workers_report_the_path_that_kv_really_took(lab, transport, layers, path):
    pool = lab.pool(transport, prepare=partial(os.putenv, "UCX_TLS", layers))
    assert {each["transfer_path"] for each in pool.listing()} == {None}
    began = time.monotonic()
    assert Call(pool.router, prompt(500, 0), 1).wait().done
    least = pool.moved_bytes() / (time.monotonic() - began)  # the WRITEs were a part of that time
    eventually(lambda: {each["transfer_path"] for each in pool.listing()} == {path})
    for worker in (pool.prefill, pool.decode):
        speed = worker.metric("baton_kv_transfer_bytes_per_second", path=path)
        assert speed == pool.workers()[worker.command]["transfer_bytes_per_second"] > least
