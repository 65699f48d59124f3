"""Cuts in the network between real servers, over both transports."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from baton.transfer.guest import SETTLE_AFTER_GAP_SECONDS, SETTLE_SECONDS
from tests.support.checkpoints import reference_tokens
from tests.support.network import SpreadPool, private_network
from tests.support.pool import TRANSPORTS, freeze, prompt, tokens_in
from tests.support.waiting import eventually

LONG, LONG_PAGES = 1600, 100
CUTS = {"everything": None, "the data path": SpreadPool.ROOM_PORT}  # and the port that each spares
HEALING_SECONDS = 60  # a kernel retransmits ever more rarely, so a link is back up to a cut's length after its end


@pytest.fixture
def network():
    with private_network() as network:
        yield network


@pytest.fixture
def start_pool(network, numbered_model, tmp_path):
    return lambda transport, **settings: SpreadPool(
        network, numbered_model, tmp_path, transport, kv_cache_tokens=8192, **settings
    )


@contextmanager
def cut_in_mid_transfer(network, pool, cut):
    """Yield the stream of the request that is caught, whose prompt is `prompt(LONG, 0)`, and a way to heal early."""
    pool.router.complete(prompt(40, 9), 1)
    before = pool.prefill.computed()
    with pool.router.request(prompt(LONG, 0), 4, stream=True) as stream, ExitStack() as cutting:
        eventually(lambda: pool.prefill.computed() > before + 32, interval=0.002)
        freeze(pool.prefill.process)
        cutting.enter_context(network.cut(pool.prefill.host, pool.decode.host, CUTS[cut]))
        assert pool.decode.pages("in_use") == LONG_PAGES
        freeze(pool.prefill.process, False)
        yield stream, cutting.close


@contextmanager
def engines_paused(workers):
    engines = [worker.processes()[1] for worker in workers]
    for engine in engines:
        engine.suspend()
    yield
    for engine in engines:
        engine.resume()


def tokens_of(chunks):
    return tokens_in("".join(chunk.choices[0].text for chunk in chunks))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_streams_finish_when_a_partition_of_two_workers_heals(network, start_pool, numbered_model, transport):
    pool = start_pool(transport)
    with cut_in_mid_transfer(network, pool, "everything") as (stream, heal):
        assert pool.decode.complete(prompt(20, 1), 4) == reference_tokens(numbered_model, prompt(20, 1), 4)
        eventually(lambda: pool.resumptions()["transfer"], 9)
        moved = pool.moved_bytes()
        heal()
        assert tokens_of(stream) == reference_tokens(numbered_model, prompt(LONG, 0), 4)
    assert pool.moved_bytes() > moved and set(pool.resumptions()) == {"transfer"}
    pool.wait_until_clean()


@pytest.mark.slow
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_cut_of_the_data_path_alone_is_noticed_and_both_sides_quarantine(
    network, start_pool, numbered_model, transport
):
    pool = start_pool(transport)
    with cut_in_mid_transfer(network, pool, "the data path") as (stream, heal):
        eventually(lambda: pool.resumptions()["transfer"], 9)
        eventually(lambda: pool.prefill.pages("quarantined") == pool.decode.pages("quarantined") == LONG_PAGES, 9)
        # Further attempts are refused, and cost no pages.
        eventually(lambda: pool.resumptions()["transfer"] >= 3, 9)
        assert pool.prefill.pages("quarantined") == pool.decode.pages("quarantined") == LONG_PAGES
        heal()
        assert tokens_of(stream) == reference_tokens(numbered_model, prompt(LONG, 0), 4)
    pool.wait_until_clean()


def scored_from_the_cache(decode):
    """Any change to the KV of this prompt shows in these figures."""
    reply = decode.request(prompt(LONG, 2), 4, logprobs=1)
    assert reply.usage.prompt_tokens_details.cached_tokens >= LONG - 16
    return reply.choices[0].text, reply.choices[0].logprobs.token_logprobs


def kill_prefill_behind_a_cut_and_heal(network, pool, cut, model):
    """Return the time of the kill."""
    prefill, decode = pool.prefill, pool.decode
    with cut_in_mid_transfer(network, pool, cut):
        eventually(lambda: decode.pages("quarantined") == LONG_PAGES)
        killed = time.monotonic()
        prefill.stop()
        time.sleep(SETTLE_SECONDS + 1)
        # The allocator gives the lowest pages first, so this would get those of the room if they had been freed.
        assert decode.complete(prompt(LONG, 2), 4) == reference_tokens(model, prompt(LONG, 2), 4)
        answer = scored_from_the_cache(decode)
        held, sent = prefill.host.unacknowledged_bytes(decode.host, but_port=pool.ROOM_PORT), prefill.host.sent_bytes()

    if pool.transport == "nixl":
        assert held > 1000, "the dead process's kernel has no KV left to send"
        eventually(lambda: not prefill.host.unacknowledged_bytes(decode.host), HEALING_SECONDS)
        assert prefill.host.sent_bytes() - sent >= held
    else:
        assert held == 0
    assert scored_from_the_cache(decode) == answer
    assert decode.pages("quarantined") == LONG_PAGES
    return killed


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_late_bytes_from_a_killed_prefill_corrupt_nothing(network, start_pool, numbered_model):
    """One test for every case, so that their long waits overlap."""

    def case(transport, cut):
        with one_at_a_time:
            pool = start_pool(transport)
            killed = kill_prefill_behind_a_cut_and_heal(network, pool, cut, numbered_model)
        eventually(lambda: not pool.decode.pages("quarantined"), SETTLE_AFTER_GAP_SECONDS + HEALING_SECONDS, 1)
        assert time.monotonic() - killed > SETTLE_AFTER_GAP_SECONDS
        pool.wait_until_clean()

    one_at_a_time = threading.Lock()
    with ThreadPoolExecutor(4) as threads:
        for outcome in [threads.submit(case, transport, cut) for transport in TRANSPORTS for cut in CUTS]:
            outcome.result()


@pytest.mark.slow
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_pair_that_cannot_meet_is_avoided_while_both_serve_other_partners(
    network, start_pool, numbered_model, transport, cut
):
    pool = start_pool(transport, prefills=2, decodes=2, prefix_cache=False)
    prompts = [prompt(40, seed) for seed in range(5)]
    expected = [reference_tokens(numbered_model, each, 4) for each in prompts]

    def serve():
        assert pool.router.complete_together(prompts, 4) == expected

    def work():
        return pool.prefill.computed(), pool.decode.metric("baton_kv_transfer_bytes_total", transport=transport)

    with network.cut(pool.prefill.host, pool.decode.host, CUTS[cut]):
        for _ in range(10):
            serve()
        failures, before = pool.resumptions()["transfer"], work()
        assert failures, "the pair was never tried"
        for _ in range(20):
            serve()
        assert all(now > then for now, then in zip(work(), before, strict=True))
        # Of these hundred requests, a quarter would meet the cut by chance. Only the rare probes do.
        assert pool.resumptions()["transfer"] - failures <= 4
        assert set(pool.resumptions()) == {"transfer"}
    pool.wait_until_clean(HEALING_SECONDS)


@pytest.mark.slow
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_stream_resumes_elsewhere_when_the_router_is_cut_off_from_its_worker(
    network, start_pool, numbered_model, transport
):
    pool = start_pool(transport, decodes=2)
    stream = pool.router.request(prompt(40, 3), 400, stream=True)
    first = next(stream)
    with engines_paused(pool.decodes):
        (cut_off,) = [decode for decode in pool.decodes if decode.jobs()]
        cutting = ExitStack()
        cutting.enter_context(network.cut(pool.router.host, cut_off.host))
    with cutting:
        assert tokens_of([first, *stream]) == reference_tokens(numbered_model, prompt(40, 3), 400)
        assert pool.resumptions() == {"lost": 1}
        pool.wait_until_clean(HEALING_SECONDS)
    pool.wait_until_ready()
