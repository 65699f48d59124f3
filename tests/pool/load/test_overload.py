"""More requests than a pool has capacity for, and clients that read too slowly."""

import json

import pytest

from baton.api.http.body import MAX_BODY_BYTES
from baton.api.input.json_parsing import MAX_DEPTH
from baton.api.input.sampling_options import MAX_STOP_STRINGS
from baton.api.model import MAX_BATCH_CHOICES
from baton.protocol.job import MAX_CHOICES
from tests.support.calls import Call
from tests.support.handover import BusyDecode
from tests.support.pool import eventually, prompt

DEADLINE, MARGIN = 3, 5  # seconds


@pytest.mark.slow
@pytest.mark.parametrize("bottleneck", ["decode", "prefill"])
def test_ten_times_the_capacity_is_served_or_refused_by_its_deadline(lab, transport, bottleneck):
    brake = lab.brake()
    limits = {bottleneck: {"prepare": brake, "max_batch_tokens": 32}, "router": {"queue_timeout_seconds": DEADLINE}}
    pool = lab.pool(transport, kv_cache_tokens=512, **limits)
    # Four fit at once, and take most of a second. So the queue outlasts the deadline on any machine.
    with brake.applied():
        calls = [Call(pool.router, prompt(120, seed), 8, stream=seed % 2 == 0) for seed in range(40)]
        served = [call for call in calls if call.wait().done]
    refused = [call for call in calls if not call.done]
    assert served and refused and pool.moved_bytes() > 0
    for call in refused:
        call.assert_refused(429, "overloaded")
        assert DEADLINE - 0.1 < call.seconds < DEADLINE + MARGIN
    lab.reference.assert_same(*served)
    pool.wait_until_clean()
    lab.reference.assert_same(Call(pool.router, prompt(500, 40), 8))


@pytest.mark.parametrize("queue", ["the worker's", pytest.param("the router's", marks=pytest.mark.slow)])
def test_a_queue_is_served_by_priority_and_then_by_arrival(lab, transport, queue):
    brake = lab.brake()
    pool = lab.pool(transport, decode={"prepare": brake, "max_requests": 1})
    brake.apply()
    begun, calls = Call(pool.router, prompt(30, 0), 300, priority=9).wait_for(), []
    for seed, priority in enumerate([5, 0, -5, 0, 5, -5], 1):
        calls.append(Call(pool.router, prompt(30, seed), 4, priority=priority))
        eventually(lambda: pool.decode.jobs() == 1 + len(calls))
    if queue == "the router's":
        pool.decode.stop()
        eventually(lambda: pool.resumptions().total() == 1 + len(calls))
    brake.release()
    if queue == "the router's":
        pool.decode.start()

    lab.reference.assert_same(begun, *calls)
    pool.wait_until_clean()
    expected = [call.id.removeprefix("cmpl-") for call in (begun, *sorted(calls, key=lambda c: c.body["priority"]))]
    assert sorted(expected, key=pool.router.wait_for_log(*expected).index) == expected


@pytest.mark.slow
def test_a_workers_own_client_is_refused_at_the_deadline(lab):
    brake = lab.brake()
    server = lab.server("serve", prepare=brake, max_requests=1, queue_timeout_seconds=1)
    with brake.applied():
        running = Call(server, prompt(30, 0), 300).wait_for()
        Call(server, prompt(30, 1), 4).assert_refused(429, "overloaded")
    lab.reference.assert_same(running)


@pytest.mark.slow
def test_what_is_over_a_limit_is_refused_by_the_router_beside_a_running_stream(lab):
    busy = BusyDecode(lab, "tcp", decodes=1)
    nested = json.loads("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1))
    for status, code, limit, fields in [
        (413, "request_too_large", MAX_BODY_BYTES >> 20, {"user": "x" * MAX_BODY_BYTES}),
        (400, "invalid_request", MAX_DEPTH, {"metadata": nested}),
        (400, "invalid_request", MAX_CHOICES, {"n": MAX_CHOICES + 1}),
        (400, "invalid_request", MAX_STOP_STRINGS, {"stop": ["x"] * (MAX_STOP_STRINGS + 1)}),
        (400, "invalid_request", MAX_BATCH_CHOICES, {"prompt": [[5]] * (MAX_BATCH_CHOICES + 1)}),
    ]:
        call = Call(busy.pool.router, **{"prompt": [5], "max_tokens": 1} | fields)
        call.assert_refused(status, code)
        assert str(limit) in call.error["message"]
    assert busy.worker.jobs() == 1
    busy.brake.release()
    lab.reference.assert_same(busy.call)


def stall_two_readers(lab, server, is_idle):
    """One of them has asked for 150 MB, and never reads. The other reads on in the end."""
    lab.reference.assert_same(Call(server, prompt(30, 0), 100, n=16))
    memory = server.processes()[0].memory_info().rss
    endless = Call(server, prompt(30, 1), 8000, reading=False, n=64, logprobs=1)
    late = Call(server, prompt(30, 2), 500, reading=False, n=16)
    lab.reference.assert_same(Call(server, prompt(30, 3), 300))

    eventually(is_idle, 60)
    assert server.processes()[0].memory_info().rss - memory < 30e6
    lab.reference.assert_same(Call(server, prompt(30, 4), 20), late.read())
    endless.connection.close()


@pytest.mark.slow
def test_readers_that_stop_hold_no_pages_and_little_memory_and_may_read_on(lab, transport):
    pool = lab.pool(transport)

    def is_idle():
        assert pool.resumptions()["slow_reader"] >= 2
        pool.wait_until_clean(0)
        return True

    stall_two_readers(lab, pool.router, is_idle)
    assert set(pool.resumptions()) == {"slow_reader"} and pool.moved_bytes() > 0
    pool.wait_until_clean()


@pytest.mark.slow
def test_a_workers_own_readers_may_stop_too(lab):
    server = lab.server("serve")
    stall_two_readers(lab, server, lambda: not server.pages("in_use"))


@pytest.mark.slow
def test_150_streams_are_open_at_once(lab, transport):
    brake = lab.brake()
    pool = lab.pool(transport, decode={"prepare": brake})
    with brake.applied(1):
        calls = [Call(pool.router, prompt(20, seed), 60, reading=False) for seed in range(150)]
        eventually(lambda: pool.decode.status().load.running == 150)
        for call in calls:
            call.read()
        eventually(lambda: all(call.chunks for call in calls))
        assert not any(call.ended for call in calls)
    lab.reference.assert_same(*calls)
    assert not pool.resumptions() and pool.moved_bytes() > 0
    pool.wait_until_clean()
