"""What takes minutes to show. Every test that waits in the background is here, so that one process starts them all."""

import math
import time

import pytest

from baton.transfer.receiver import SETTLE_AFTER_GAP_SECONDS, SETTLE_SECONDS
from tests.support.calls import Call, connection_to
from tests.support.handover import LONG_PAGES, BusyDecode, SlowHandover
from tests.support.lab import in_background
from tests.support.network import HEALING_SECONDS, SpreadPool, private_network
from tests.support.pool import eventually, prompt

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@in_background
def test_a_stream_drips_for_six_minutes(lab, transport):
    brake = lab.brake()
    pool = lab.pool(transport, decode={"prepare": brake})
    with brake.applied(1):
        call = Call(pool.router, prompt(30, 0), 400)
        eventually(lambda: call.seconds > 360 or call.ended, 400, 1)
        assert not call.ended
    lab.reference.assert_same(call)
    assert call.longest_pause < 15 and not pool.resumptions() and pool.moved_bytes() > 0
    pool.wait_until_clean()


@in_background
def test_a_connection_is_reused_after_65_idle_seconds(lab, transport):
    pool = lab.pool(transport)
    connection = connection_to(pool.router)
    lab.callback(connection.close)
    lab.reference.assert_same(Call(pool.router, prompt(30, 0), 4, connection=connection))
    socket, moved = connection.sock, pool.moved_bytes()
    time.sleep(65)
    lab.reference.assert_same(Call(pool.router, prompt(30, 1), 4, connection=connection))
    assert socket and connection.sock is socket
    assert pool.moved_bytes() == 2 * moved > 0 and not pool.resumptions() and "Lost" not in pool.router.log()


@in_background
def test_a_prefill_killed_after_a_silence_keeps_its_pages_quarantined_for_two_minutes(lab, transport):
    handover = SlowHandover(lab, transport)
    pool = handover.pool
    call = handover.freeze_prefill(reading=False)
    eventually(lambda: pool.resumptions() and pool.decode.pages("quarantined") == LONG_PAGES)
    call.connection.close()
    killed = time.monotonic()
    pool.prefill.stop()
    eventually(lambda: pool.decode.pages("quarantined") != LONG_PAGES, SETTLE_AFTER_GAP_SECONDS + 15, 1)
    assert time.monotonic() - killed > 120
    pool.wait_until_clean()


@in_background
def test_a_worker_with_most_pages_in_quarantine_exits(lab, transport):
    handover = SlowHandover(lab, transport, kv_cache_tokens=16 * LONG_PAGES + 100)
    pool = handover.pool
    handover.freeze_prefill(reading=False).connection.close()
    assert pool.decode.process.wait(60) == 1
    assert "pages are quarantined" in pool.decode.log()
    pool.prefill.stop()  # a frozen process would not notice the end of the tests


@in_background
def test_a_worker_whose_engine_stays_stuck_exits(lab, transport):
    busy = BusyDecode(lab, transport)
    _, engine = busy.worker.processes()
    busy.brake.apply(math.inf)
    lab.reference.assert_same(busy.call)
    assert busy.worker.process.wait(90) == 1
    assert "The engine has been stuck" in busy.worker.log() and not engine.is_running()


def scored_from_the_cache(decode, tokens):
    """Any change to the KV of this prompt shows in these figures."""
    call = Call(decode, tokens, 4, logprobs=1).wait()
    assert call.usage["prompt_tokens_details"]["cached_tokens"] >= len(tokens) - 16
    return call.chunks


def kill_prefill_behind_a_cut_and_heal(lab, transport, cut):
    with private_network() as network:
        # Decode's probe, due every 20 s, would reset the dead process's socket and spare it the late bytes.
        pool = SpreadPool(network, lab, transport, environment={"UCX_KEEPALIVE_INTERVAL": "1000s"})
        prefill, decode, tokens = pool.prefill, pool.decode, prompt(16 * LONG_PAGES, 2)
        with pool.cut_in_mid_transfer(cut) as (caught, _):
            eventually(lambda: decode.pages("quarantined") == LONG_PAGES)
            caught.connection.close()
            killed = time.monotonic()
            prefill.stop()
            time.sleep(SETTLE_SECONDS + 1)
            # The allocator gives the lowest pages first, so this would get those of the room if they had been freed.
            newcomer = Call(decode, tokens, 4).wait()
            answer = scored_from_the_cache(decode, tokens)
            held = prefill.host.unacknowledged_bytes(decode.host, but_port=pool.ROOM_PORT)
            sent = prefill.host.sent_bytes()

        if transport == "nixl":
            assert held > 1000, "the dead process's kernel has no KV left to send"
            eventually(lambda: not prefill.host.unacknowledged_bytes(decode.host), HEALING_SECONDS, 1)
            assert prefill.host.sent_bytes() - sent >= held
        else:
            assert held == 0
        assert scored_from_the_cache(decode, tokens) == answer
        assert decode.pages("quarantined") == LONG_PAGES

        eventually(lambda: not decode.pages("quarantined"), SETTLE_AFTER_GAP_SECONDS + HEALING_SECONDS, 1)
        assert time.monotonic() - killed > 120
        pool.wait_until_clean()
    lab.reference.assert_same(newcomer)


@in_background
def test_late_bytes_from_a_prefill_killed_behind_a_partition_corrupt_nothing(lab, transport):
    kill_prefill_behind_a_cut_and_heal(lab, transport, "everything")


@in_background
def test_late_bytes_from_a_prefill_killed_behind_a_cut_of_the_data_path_corrupt_nothing(lab, transport):
    kill_prefill_behind_a_cut_and_heal(lab, transport, "the data path")
