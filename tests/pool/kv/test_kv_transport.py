"""Which transport real workers choose, what it listens on, and when its bytes can no longer land."""

import time

import pytest

from baton.transfer.receiver import SETTLE_SECONDS
from tests.pool.faults.test_endurance import scored_from_the_cache
from tests.support.calls import Call
from tests.support.handover import LONG_PAGES
from tests.support.network import HEALING_SECONDS, SpreadPool, private_network
from tests.support.pool import eventually, prompt

UCX_DEFAULTS = {"UCX_TLS": "all", "UCX_NET_DEVICES": "all"}


@pytest.fixture
def network(lab):  # after `lab`, so that Reference lives outside it
    with private_network() as network:
        yield network


def received(pool, transport):
    return pool.decode.metric("baton_kv_transfer_bytes_total", transport=transport)


def other_listeners(worker):
    """Beyond loopback, and besides those for HTTP and for rooms."""
    known = int(worker.url.rpartition(":")[2]), SpreadPool.ROOM_PORT
    return [port for address, port in worker.host.listeners() if address != "127.0.0.1" and port not in known]


@pytest.mark.slow
def test_auto_between_machines_listens_only_with_a_key(network, lab):
    pool = SpreadPool(network, lab, "auto", environment=UCX_DEFAULTS)
    call = Call(pool.router, prompt(100, 0), 4).wait()
    assert other_listeners(pool.prefill) == []
    assert len(other_listeners(pool.decode)) == 1 and received(pool, "tcp") > 0 and not received(pool, "nixl")
    with network.left():
        lab.reference.assert_same(call)


def test_auto_in_pods_opens_no_port_of_ucx_even_on_loopback_or_on_a_named_device(network, lab):
    pool = SpreadPool(network, lab, "auto", environment={"KUBERNETES_SERVICE_HOST": "127.0.0.1"})
    assert Call(pool.router, prompt(100, 0), 4).wait().done and received(pool, "tcp") > 0
    assert len(pool.prefill.host.listeners()) == len(pool.decode.host.listeners()) == 2


@pytest.mark.slow
def test_nixl_by_name_listens_on_the_network_and_says_so(network, lab):
    pool = SpreadPool(network, lab, "nixl")
    assert Call(pool.router, prompt(100, 0), 4).wait().done and received(pool, "nixl") > 0
    assert other_listeners(pool.prefill) and pool.decode.status().transfer_path == "tcp"
    pool.decode.wait_for_log("checks no secret")


def observe_one_long_write():
    """So the tier's traffic falls within the WRITE whose path is reported, as it often does under load."""
    from baton.transfer.transports import nixl, path_probe

    post = nixl._NixlWriter._post
    nixl._NixlWriter._post = lambda *arguments: time.sleep(0.5) or post(*arguments)
    path_probe.is_due = lambda writes: writes == 1


def test_auto_on_one_machine_is_shared_memory_even_beside_the_redis_tier(lab, redis):
    tier = {"kv_shared": True, "kv_shared_size": "64Mi", "redis_url": redis.url}
    pool = lab.pool("auto", prefill=tier | {"prepare": observe_one_long_write})
    lab.reference.assert_same(Call(pool.router, prompt(300, 0), 1))
    assert pool.prefill.metric("baton_tier_written_bytes_total", tier="redis") > 0
    assert received(pool, "nixl") > 0 and not received(pool, "tcp")
    assert pool.decode.status().transfer_path == "shared-memory"


@pytest.mark.slow
def test_a_write_that_is_held_back_when_prefill_dies_with_no_sign_of_trouble_corrupts_nothing(network, lab):
    # Decode's probe, due every 20 s, would reset the dead process's socket and spare it the late bytes.
    pool = SpreadPool(network, lab, "nixl", environment={"UCX_KEEPALIVE_INTERVAL": "1000s"})
    prefill, decode, tokens = pool.prefill, pool.decode, prompt(16 * LONG_PAGES, 2)

    def held():
        return prefill.host.unacknowledged_bytes(decode.host, but_port=pool.ROOM_PORT)

    with pool.cut_in_mid_transfer("the data path") as (caught, _):
        eventually(lambda: held() > 1000, interval=0.005)
        prefill.stop()  # before the WRITE is overdue
        caught.connection.close()
        time.sleep(SETTLE_SECONDS + 1.5)
        # The allocator gives the lowest pages first, so this would get those of the room if they had been freed.
        Call(decode, tokens, 4).wait()
        answer = scored_from_the_cache(decode, tokens)
        assert held() > 1000, "the dead process's kernel has no KV left to send"
    eventually(lambda: not held(), HEALING_SECONDS, 0.2)
    assert scored_from_the_cache(decode, tokens) == answer
    assert decode.pages("quarantined") == LONG_PAGES
