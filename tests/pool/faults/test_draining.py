"""SIGTERM to each kind of server while it is at work, and what a router's crash loses."""

import http.client
import time
from contextlib import closing, suppress

import pytest

from baton_router.drain import DRAIN_GRACE_SECONDS
from tests.support.calls import Call, connection_to
from tests.support.handover import BusyDecode, SlowHandover
from tests.support.pool import eventually, prompt


def begin_draining(server):
    server.process.terminate()
    eventually(lambda: server.probe("/ready") == 503)
    assert server.probe("/health") == 200


def test_a_draining_decode_hands_its_streams_to_another(lab, transport):
    busy = BusyDecode(lab, transport)
    busy.worker.process.terminate()
    assert busy.worker.process.wait(30) == 0
    lab.reference.assert_same(busy.call)
    assert busy.pool.resumptions() == {"drain": 1}
    busy.pool.wait_until_clean()


def test_a_draining_prefill_settles_its_room_and_takes_no_other(lab, transport):
    handover = SlowHandover(lab, transport, prefills=2)
    pool = handover.pool
    call = handover.begin()
    handover.brake.apply(0.5)
    begin_draining(handover.reader)
    late = Call(pool.router, prompt(30, 1), 4).wait()
    assert not call.ended
    handover.brake.release()

    lab.reference.assert_same(call, late)
    assert handover.reader.process.wait(30) == 0
    (other,) = set(pool.prefills) - {handover.reader}
    assert other.computed() == 29 and set(pool.resumptions()) <= {"refused"}
    pool.wait_until_clean()


def test_the_last_decode_finishes_its_streams_and_new_requests_wait_for_its_successor(lab, transport):
    busy = BusyDecode(lab, transport, decodes=1)
    pool = busy.pool
    own = Call(pool.decode, prompt(30, 1), 300).wait_for()
    begin_draining(pool.decode)
    Call(pool.decode, prompt(30, 2), 4).assert_refused(503, "unavailable")
    late = Call(pool.router, prompt(30, 3), 4)
    busy.brake.release()

    lab.reference.assert_same(busy.call, own)
    assert pool.decode.process.wait(30) == 0
    assert set(pool.resumptions()) <= {"refused"} and not late.ended
    pool.decode.start()
    lab.reference.assert_same(late)
    pool.wait_until_clean()


@pytest.mark.slow
def test_a_stream_that_outlasts_the_last_decodes_drain_goes_on_in_its_successor(lab, transport):
    busy = BusyDecode(lab, transport, decodes=1, drain_seconds=1)
    pool = busy.pool
    own = Call(pool.decode, prompt(30, 1), 300).wait_for()
    pool.decode.process.terminate()
    assert pool.decode.process.wait(30) == 0
    own.assert_broke_off("worker_lost")

    busy.brake.release()
    pool.decode.start()
    lab.reference.assert_same(busy.call)
    assert pool.resumptions() == {"lost": 1}


def test_a_draining_router_finishes_its_streams(lab, transport):
    busy = BusyDecode(lab, transport, decodes=1)
    router = busy.pool.router
    begin_draining(router)
    assert not busy.call.ended
    busy.brake.release()
    lab.reference.assert_same(busy.call)
    assert router.process.wait(30) == 0
    busy.pool.wait_until_clean()


@pytest.mark.slow
def test_a_draining_router_serves_latecomers_then_refuses_them_then_gives_up_with_an_error(lab, transport):
    busy = BusyDecode(lab, transport, decodes=1, router={"drain_seconds": 12})
    router = busy.pool.router
    begin_draining(router)
    lab.reference.assert_same(Call(router, prompt(30, 1), 2))
    refused = eventually(lambda: not (call := Call(router, prompt(30, 1), 2).wait()).done and call)
    refused.assert_refused(503, "unavailable")
    assert not busy.call.ended

    busy.call.assert_broke_off("unavailable")
    assert router.process.wait(30) == 0
    busy.pool.wait_until_clean()


@pytest.mark.slow
def test_a_client_that_reuses_its_connection_as_soon_as_a_long_stream_ends_is_served(lab):
    brake = lab.brake()
    router = lab.pool(decode={"prepare": brake}).router
    with closing(connection_to(router)) as connection:
        with brake.applied(0.2):
            first = Call(router, prompt(30, 0), 300, connection=connection).wait_for()
            begin_draining(router)
            time.sleep(DRAIN_GRACE_SECONDS + 1)
            assert not first.ended
        first.wait()
        time.sleep(1)  # in which a router with no request could have left
        lab.reference.assert_same(first, Call(router, prompt(30, 1), 4, connection=connection))
        assert connection.sock is None  # the second answer has ended it
    assert router.process.wait(30) == 0


@pytest.mark.slow
def test_a_routers_crash_cuts_its_streams_and_leaves_the_workers_clean(lab, transport):
    busy = BusyDecode(lab, transport, decodes=1)
    pool = busy.pool
    pool.router.stop()
    with suppress(http.client.IncompleteRead, ConnectionError):
        busy.call.wait()
    assert not busy.call.done and not any(chunk["finish_reason"] for chunk in busy.call.chunks)
    pool.wait_until_clean()

    busy.brake.release()
    pool.router.start()
    lab.reference.assert_same(Call(pool.router, prompt(30, 1), 4))
