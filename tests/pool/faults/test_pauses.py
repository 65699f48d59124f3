"""A link ends when one side alone stands still, and not when both do."""

import time
from functools import partial

import pytest

from tests.support.calls import Call
from tests.support.engine_faults import together
from tests.support.pool import eventually, freeze, prompt


def be_impatient():
    from baton.worker.frontend import routes

    routes.SILENT_ROUTER_SECONDS = 2.5


@pytest.mark.slow
def test_a_worker_cancels_the_jobs_of_a_frozen_router(lab):
    brake = lab.brake()
    pool = lab.pool(decode={"prepare": partial(together, brake, be_impatient)})
    with brake.applied():
        call = Call(pool.router, prompt(30, 0), 600).wait_for()
        freeze(pool.router.process)
        eventually(lambda: "A router has fallen silent" in pool.decode.log() and not pool.decode.jobs())
        freeze(pool.router.process, False)
    lab.reference.assert_same(call)
    assert pool.resumptions() == {"lost": 1}


@pytest.mark.slow
def test_a_pause_of_the_whole_pool_loses_no_worker_and_makes_no_request_late(lab):
    brake = lab.brake()
    decode = {"prepare": partial(together, brake, be_impatient), "max_requests": 1}
    pool = lab.pool(decode=decode, router={"queue_timeout_seconds": 10})
    with brake.applied():
        running = Call(pool.router, prompt(30, 0), 60).wait_for()
        queued = Call(pool.router, prompt(30, 1), 4)
        eventually(lambda: pool.decode.jobs() == 2)
        for server in pool.servers:
            freeze(server.process)
        time.sleep(11)
        for server in reversed(pool.servers):
            freeze(server.process, False)
            time.sleep(0.5)  # The router runs first.
    lab.reference.assert_same(running, queued)
    assert not pool.resumptions() and "Lost" not in pool.router.log()
