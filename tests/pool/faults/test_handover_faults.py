"""Clients that leave and peers that are lost in the middle of a handover, over both transports."""

import os
import random
import time
from functools import partial

import pytest

from tests.support.calls import Call
from tests.support.handover import LONG_PAGES, POOL_TOKENS, SlowHandover
from tests.support.pool import eventually, freeze, prompt


@pytest.mark.slow
def test_clients_that_leave_at_any_moment_leave_nothing_behind(lab, transport):
    brake = lab.brake()
    brake.apply(0.002)
    limits = {"prefill": {"max_batch_tokens": 32}, "decode": {"max_requests": 4}, "kv_cache_tokens": POOL_TOKENS}
    pool = lab.pool(transport, prepare=brake, **limits)
    chance, clients = random.Random(1), []
    for index in range(200):
        tokens = prompt(chance.choice([1, 20, 100, 600]), index)
        clients.append(Call(pool.router, tokens, 500, reading=False, stream=chance.random() < 0.5))
        time.sleep(chance.random() * 0.04)
        while len(clients) > chance.randrange(16):
            clients.pop(chance.randrange(len(clients))).connection.close()
    for client in clients:
        client.connection.close()

    # Connections are accepted in order, so a reply also says that the router has no more of these to send on.
    states = "waiting", "queued", "running"
    eventually(lambda: not any(pool.router.metric("baton_open_requests", state=state) for state in states))
    pool.wait_until_clean()
    closed = pool.router.metric("baton_requests_total", outcome="closed")
    eventually(lambda: pool.router.log().count(" closed |") == closed)
    left = [line for line in pool.router.log().splitlines() if " closed |" in line]
    assert any("admitted" not in line for line in left), "none left the queue"
    assert any("admitted" in line and "handed over" not in line for line in left), "none left before the commit"
    assert any("first token" in line for line in left), "none left during decode"
    brake.release()
    lab.reference.assert_same(Call(pool.router, prompt(POOL_TOKENS - 8, 200), 4))


def test_a_frozen_prefills_pages_are_not_reused_until_it_acknowledges(lab, transport):
    brake = lab.brake()
    handover = SlowHandover(lab, transport, decode={"prepare": brake})
    pool = handover.pool
    handover.freeze_prefill(reading=False).connection.close()
    eventually(lambda: pool.decode.pages("quarantined") == LONG_PAGES)

    # The allocator would give this request the lowest pages: those that prefill is still about to write.
    with brake.applied():
        second = Call(pool.decode, prompt(600, 1), 300).wait_for()
        assert pool.decode.pages("quarantined") == LONG_PAGES
        freeze(pool.prefill.process, False)
        eventually(lambda: not pool.decode.pages("quarantined"))
        assert not second.ended
    lab.reference.assert_same(second)
    pool.wait_until_clean()


def test_decode_becomes_clean_when_a_frozen_prefill_is_killed_after_an_abort(lab, transport):
    handover = SlowHandover(lab, transport)
    pool = handover.pool
    handover.freeze_prefill(reading=False).connection.close()
    eventually(lambda: not pool.decode.jobs(), interval=0.01)
    load = pool.decode.status().load
    pool.prefill.stop()
    assert load.pages.in_use + load.pages.quarantined == LONG_PAGES
    pool.wait_until_clean()


@pytest.mark.parametrize(("victim", "survivor"), [("prefill", "decode"), ("decode", "prefill")])
def test_a_request_survives_a_kill_in_mid_transfer(lab, transport, victim, survivor):
    handover = SlowHandover(lab, transport)
    pool = handover.pool
    victim, survivor = getattr(pool, victim), getattr(pool, survivor)
    process = survivor.status().id
    call = handover.begin()
    victim.stop()
    handover.brake.release()
    pool.wait_until_clean()
    assert not call.ended

    victim.start()
    lab.reference.assert_same(call)
    assert survivor.status().id == process and pool.moved_bytes() > 0 and pool.resumptions()
    pool.wait_until_clean()


@pytest.mark.slow
def test_a_request_leaves_a_frozen_prefill_for_another(lab, transport):
    handover = SlowHandover(lab, transport, prefills=2)
    pool = handover.pool
    call = handover.freeze_prefill()
    lab.reference.assert_same(call)
    assert pool.moved_bytes() > 0 and pool.resumptions().total() == 1
    eventually(lambda: pool.decode.pages("quarantined") == LONG_PAGES)
    freeze(handover.reader.process, False)
    pool.wait_until_clean()


@pytest.mark.slow
def test_pages_pinned_for_a_frozen_decode_hold_no_request_past_its_deadline(lab, transport):
    tokens = 16 * LONG_PAGES + 100
    router = {"queue_timeout_seconds": 2}
    remote = {"prepare": partial(os.putenv, "UCX_TLS", "tcp")}  # shared memory takes WRITEs for a frozen process
    handover = SlowHandover(lab, transport, decode=[remote] * 2, kv_cache_tokens=tokens, router=router)
    pool = handover.pool
    first = handover.begin(reading=False)
    (frozen,) = [worker for worker in pool.decodes if worker.jobs()]
    freeze(frozen.process)
    handover.brake.release()
    eventually(lambda: pool.prefill.pages("quarantined"))
    first.connection.close()

    refused = Call(pool.router, prompt(tokens - 20, 1), 4, stream=False)
    refused.assert_refused(503, "unavailable")
    assert refused.seconds < 7
    freeze(frozen.process, False)
    pool.wait_until_clean()
    lab.reference.assert_same(Call(pool.router, prompt(tokens - 20, 2), 4))
