"""A worker that has stopped is noticed, and one that is only busy is left alone."""

import math
import os
import time

import pytest

from baton.api.http.streaming import HOLD_SECONDS
from tests.support.calls import Call
from tests.support.handover import BusyDecode
from tests.support.pool import eventually, freeze, prompt

NOTICED_SECONDS = 20  # a step of the braked engine may take 9 s, and the front waits 3 s more


def test_a_stream_leaves_a_frozen_decode_which_serves_again_once_thawed(lab, transport):
    busy = BusyDecode(lab, transport)
    pool = busy.pool
    freeze(busy.worker.process)
    eventually(pool.resumptions, 9)
    lab.reference.assert_same(busy.call)
    assert pool.resumptions() == {"lost": 1}

    busy.brake.release()
    freeze(busy.worker.process, False)
    assert_serves_again(lab, pool, busy.worker)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["hung step", "frozen process"])
def test_a_stream_leaves_a_stuck_engine_which_serves_again_if_it_recovers(lab, transport, fault):
    busy = BusyDecode(lab, transport)
    pool, (_, engine) = busy.pool, busy.worker.processes()
    if fault == "hung step":
        busy.brake.apply(math.inf)
    else:
        engine.suspend()
    eventually(pool.resumptions, NOTICED_SECONDS)
    assert (busy.worker.probe("/health"), busy.worker.probe("/ready")) == (200, 503)
    Call(busy.worker, prompt(30, 1), 4).assert_refused(503, "unavailable")

    busy.brake.release()
    engine.resume()
    lab.reference.assert_same(busy.call)
    assert pool.resumptions() == {"lost": 1}
    assert_serves_again(lab, pool, busy.worker)


def assert_serves_again(lab, pool, decode):
    pool.wait_until_ready()
    pool.wait_until_clean()
    for other in set(pool.decodes) - {decode}:
        other.stop()
    moved = pool.moved_bytes()
    lab.reference.assert_same(Call(pool.router, prompt(100, 2), 4))
    assert pool.moved_bytes() > moved


@pytest.mark.slow
def test_a_prompt_leaves_a_stuck_prefill_engine_for_another(lab, transport):
    brakes = lab.brake(), lab.brake()
    pool = lab.pool(transport, prefill=[{"prepare": brake} for brake in brakes])
    for brake in brakes:
        brake.apply(math.inf)
    call = Call(pool.router, prompt(30, 0), 4)
    (busy,) = eventually(lambda: [index for index in (0, 1) if pool.prefills[index].pages("in_use")])
    brakes[1 - busy].release()

    lab.reference.assert_same(call)
    assert pool.resumptions() == {"lost": 1} and pool.prefills[1 - busy].computed() == 29
    brakes[busy].release()
    pool.wait_until_clean()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs a way to pin a process to a core")
def test_one_step_of_8000_tokens_on_one_core_is_not_taken_for_a_fault(lab, transport, smollm):
    sizes = {"kv_cache_tokens": 8192, "prefill": {"max_batch_tokens": 8192}}
    pool = lab.pool(transport, model=smollm, dtype="float32", **sizes)
    core = {max(os.sched_getaffinity(0))}
    for process in pool.prefill.processes():
        for thread in process.threads():
            os.sched_setaffinity(thread.id, core)

    call = Call(pool.router, prompt(8000, 0), 4)
    while not call.ended:
        for server in pool.servers:
            asked = time.monotonic()
            assert server.probe("/health") == server.probe("/ready") == 200
            assert time.monotonic() - asked < 1
        time.sleep(0.5)
    assert call.wait().done and call.longest_pause < 15
    assert call.seconds > HOLD_SECONDS, "this core is too fast for the test to show anything"
    assert not pool.resumptions() and (pool.prefill.computed(), pool.decode.computed()) == (7999, 1)
    pool.wait_until_clean()
