"""Waits that are nobody's fault: behind one's own batch, or through a pause of the router or of a step."""

import time

import pytest

from baton.protocol.wire import SILENT_SECONDS
from baton_router.drain import DRAIN_GRACE_SECONDS
from tests.support.calls import Call
from tests.support.handover import BusyDecode
from tests.support.pool import eventually, freeze, prompt

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("entry_point", ["router", "serve"])
def test_a_batch_may_take_longer_than_the_deadline(lab, entry_point):
    brake, deadline = lab.brake(), {"queue_timeout_seconds": 1}
    worker = {"prepare": brake, "max_requests": 1}
    if entry_point == "router":
        server = lab.pool(decode=worker, router=deadline).router
    else:
        server = lab.server("serve", **worker, **deadline)
    with brake.applied():
        call = Call(server, [prompt(30, seed) for seed in range(8)], 4, stream=False).wait()
    assert call.seconds > 3
    assert call.done, call.error
    assert call.chunks == lab.reference.answer(call.body["prompt"], 4, stream=False).chunks


def test_a_draining_router_finishes_the_part_of_a_batch_that_it_had_held_back(lab):
    brake = lab.brake()
    pool = lab.pool(decode={"prepare": brake})
    with brake.applied(1):
        call = Call(pool.router, [prompt(8, seed) for seed in range(3)], 16, stream=False, n=128)
        eventually(lambda: pool.decode.jobs())
        pool.router.process.terminate()
        time.sleep(DRAIN_GRACE_SECONDS + 1)
        assert not call.ended
    assert call.wait().done, call.error
    assert len(call.chunks) == 3 * 128 and pool.router.process.wait(30) == 0


def test_a_router_that_stood_still_blames_no_worker(lab):
    busy = BusyDecode(lab, "tcp")
    freeze(busy.pool.router.process)
    time.sleep(SILENT_SECONDS + 1)
    freeze(busy.pool.router.process, False)
    busy.brake.release()
    lab.reference.assert_same(busy.call)
    assert not busy.pool.resumptions() and "Lost" not in busy.pool.router.log()


def test_a_slow_spell_does_not_make_a_worker_look_slow_for_ever(lab):
    brake = lab.brake()
    pool = lab.pool(prefill={"prepare": brake})
    first = eventually(lambda: pool.prefill.status().load.step_cost.token_seconds)
    with brake.applied(0.3):
        assert all(Call(pool.router, prompt(200, seed), 1).wait().done for seed in range(6))
    eventually(lambda: pool.prefill.status().load.step_cost.token_seconds > 2 * first)
    eventually(lambda: pool.prefill.status().load.step_cost.token_seconds == first)
