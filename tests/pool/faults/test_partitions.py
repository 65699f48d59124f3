"""Cuts in the network between real servers. The longest of them is in test_endurance.py."""

import random

import pytest

from tests.support.calls import Call
from tests.support.handover import LONG_PAGES
from tests.support.network import CUTS, HEALING_SECONDS, SpreadPool, private_network
from tests.support.pool import eventually, prompt


@pytest.fixture
def network(lab):  # after `lab`, so that Reference lives outside it
    with private_network() as network:
        yield network


@pytest.mark.slow
def test_streams_finish_when_a_partition_of_two_workers_heals(network, lab, transport):
    pool = SpreadPool(network, lab, transport)
    with pool.cut_in_mid_transfer("everything") as (call, heal):
        own = Call(pool.decode, prompt(20, 1), 4).wait()
        eventually(lambda: pool.resumptions()["transfer"], 9)
        moved = pool.moved_bytes()
        heal()
    call.read().wait()
    assert pool.moved_bytes() > moved and set(pool.resumptions()) == {"transfer"}
    pool.wait_until_clean()
    with network.left():
        lab.reference.assert_same(call, own)


@pytest.mark.slow
def test_a_cut_of_the_data_path_alone_is_noticed_and_both_sides_quarantine(network, lab, transport):
    pool = SpreadPool(network, lab, transport)
    with pool.cut_in_mid_transfer("the data path") as (call, _):
        eventually(lambda: pool.resumptions()["transfer"], 9)
        eventually(lambda: pool.prefill.pages("quarantined") == pool.decode.pages("quarantined") == LONG_PAGES, 9)
        # Further attempts are refused, and cost no pages.
        eventually(lambda: pool.resumptions()["transfer"] >= 3, 9)
        assert pool.prefill.pages("quarantined") == pool.decode.pages("quarantined") == LONG_PAGES
    call.read().wait()
    pool.wait_until_clean()
    with network.left():
        lab.reference.assert_same(call)


@pytest.mark.slow
@pytest.mark.parametrize("cut", CUTS)
def test_a_pair_that_cannot_meet_is_avoided_while_both_serve_other_partners(network, lab, transport, cut):
    pool = SpreadPool(network, lab, transport, prefills=2, decodes=2, prefix_cache=False)
    calls, chance = [], random.Random(0)

    def serve(rounds):
        for _ in range(rounds):
            # Requests that were all alike would keep each decode worker with one partner.
            sizes = [(chance.randrange(2, 80), chance.randrange(1, 9)) for _ in range(5)]
            together = [Call(pool.router, prompt(length, length), count) for length, count in sizes]
            calls.extend(call.wait() for call in together)

    def work():
        return pool.prefill.computed(), pool.decode.metric("baton_kv_transfer_bytes_total", transport=transport)

    with network.cut(pool.prefill.host, pool.decode.host, CUTS[cut]):
        eventually(lambda: serve(5) or pool.resumptions()["transfer"], 120)
        failures, before = pool.resumptions()["transfer"], work()
        serve(20)
        assert all(now > then for now, then in zip(work(), before, strict=True))
        # Of these hundred requests, a quarter would meet the cut by chance. Only the rare probes do.
        assert pool.resumptions()["transfer"] - failures <= 4
        assert set(pool.resumptions()) == {"transfer"}
    pool.wait_until_clean(HEALING_SECONDS)
    with network.left():
        lab.reference.assert_same(*calls)


@pytest.mark.slow
def test_a_stream_resumes_elsewhere_when_the_router_is_cut_off_from_its_worker(network, lab, transport):
    pool = SpreadPool(network, lab, transport, decodes=2)
    pool.brake.apply()
    call = Call(pool.router, prompt(40, 3), 300).wait_for()
    (cut_off,) = [decode for decode in pool.decodes if decode.jobs()]
    with network.cut(pool.router.host, cut_off.host):
        pool.brake.release()
        call.wait()
        assert pool.resumptions() == {"lost": 1}
        pool.wait_until_clean(HEALING_SECONDS)
    pool.wait_until_ready()
    with network.left():
        lab.reference.assert_same(call)
