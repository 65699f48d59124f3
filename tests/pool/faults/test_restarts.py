"""Workers that die again and again."""

import itertools
import threading
from contextlib import contextmanager
from functools import partial

import pytest

from tests.support.calls import Call, in_thread
from tests.support.engine_faults import POISON_SEED, POISON_TOKENS, die_of_poison
from tests.support.pool import eventually, prompt

CLIENTS = 4


@contextmanager
def load_on(router):
    """Yield the calls so far. Each client makes one after another."""
    calls, seeds, enough = [], itertools.count(), threading.Event()

    def client():
        while not enough.is_set():
            seed = next(seeds)
            calls.append(call := Call(router, prompt(100, seed), 4 + seed % 7))
            assert call.wait().done, call.error

    clients = [in_thread(client) for _ in range(CLIENTS)]
    try:
        yield calls
    finally:
        enough.set()
        for each in clients:
            each.result()


@pytest.mark.slow
def test_each_role_restarts_five_times_on_its_ports_under_load(lab, transport):
    brake = lab.brake()
    pool = lab.pool(transport, prepare=brake, prefill={"max_batch_tokens": 32})
    with brake.applied(0.03), load_on(pool.router) as calls:
        for victim, survivor in [(pool.decode, pool.prefill), (pool.prefill, pool.decode)]:
            process, descriptors = survivor.status().id, []
            for _ in range(5):
                room_port, resumed = victim.status().bootstrap_port, pool.resumptions().total()
                with brake.applied(0.5):
                    eventually(lambda: pool.prefill.pages("in_use"), interval=0.01)
                    victim.stop()
                brake.apply(0.03)
                eventually(lambda resumed=resumed: pool.resumptions().total() > resumed)
                eventually(lambda survivor=survivor: not survivor.pages("quarantined") and not survivor.pages("in_use"))
                victim.start(bootstrap_port=room_port or 0)
                moved = pool.decode.wait_until_ready().metric("baton_kv_transfer_bytes_total", transport=transport)
                for call in list(calls):
                    assert call.wait().done, call.error
                eventually(lambda moved=moved: pool.moved_bytes() > moved)
                descriptors.append(survivor.processes()[1].num_fds())
            assert survivor.status().id == process
            assert descriptors[-1] < descriptors[0] + 4, "a dead peer's connections are kept"
    lab.reference.assert_same(*calls)
    pool.wait_until_clean()


@pytest.mark.parametrize("role", ["decode", pytest.param("prefill", marks=pytest.mark.slow)])
def test_a_request_that_kills_workers_gets_three_and_its_neighbours_finish(lab, transport, role):
    brake = lab.brake()
    pool = lab.pool(transport, prepare=partial(die_of_poison, brake), prefill={"max_batch_tokens": 64})
    victim, deaths = getattr(pool, role), 0
    with brake.applied():
        neighbours = [Call(pool.router, prompt(30, seed), 300).wait_for() for seed in range(2)]
        if role == "decode":
            poison = Call(pool.router, prompt(30, 2), 4, stream=False, temperature=1, seed=POISON_SEED)
        else:
            poison = Call(pool.router, POISON_TOKENS + prompt(30, 2), 4, stream=False)
        neighbours += [Call(pool.router, prompt(200, seed), 20) for seed in (3, 4)]
        while not poison.ended:
            eventually(lambda: not victim.alive or poison.ended, 60)
            victim.process.wait(30)
            deaths += 1
            victim.stop()
            victim.start()
    poison.assert_refused(502, "worker_lost")
    assert deaths == 3 and "too many workers" in poison.error["message"]
    lab.reference.assert_same(*neighbours)
    pool.wait_until_clean()
