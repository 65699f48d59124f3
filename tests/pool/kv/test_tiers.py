"""Cache tiers and cache-aware routing, on real processes."""

import resource
import signal
import threading
import time

import msgspec
import pytest

from baton.protocol.wire import RequestCacheSnapshot, WorkerStatus
from tests.support.calls import Call, in_thread
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine_faults import loading_pays
from tests.support.pool import eventually, freeze, prompt, tokens_in, with_numbered_tokens

PROMPT = prompt(700, 0)
HIT = 640
CHUNK_BYTES = 128 * 3 * 2 * 2 * 64 * 4  # of the lab's model


@pytest.fixture
def settings(request, tmp_path):
    def of(tier, size="64Mi"):
        if tier == "redis":
            own = {"kv_shared": True, "kv_shared_size": size, "redis_url": request.getfixturevalue("redis").url}
        else:
            own = {f"kv_{tier}_size": size, "kv_disk_path": tmp_path / "kv"}
        return own | {"prepare": loading_pays}

    return of


def ask(lab, server, tokens, count=8):
    """Return how many tokens were cached. The answer is Reference's."""
    call = Call(server, tokens, count).wait()
    assert call.done, call.error
    assert call.chunks == lab.reference.answer(tokens, count).chunks
    return call.usage["prompt_tokens_details"]["cached_tokens"]


def wait_for_chunks(server, tier, count):
    eventually(lambda: server.metric("baton_tier_bytes", tier=tier) >= count * CHUNK_BYTES)


def warm_and_replace(lab, server, tier):
    assert ask(lab, server, PROMPT) == 0
    wait_for_chunks(server, tier, 5)
    server.stop()
    server.start()
    return server.wait_until_ready()


def test_what_the_pool_has_evicted_comes_back_from_host_memory(lab, settings):
    server = lab.server("serve", kv_cache_tokens=1024, **settings("host"))
    assert ask(lab, server, PROMPT) == 0
    wait_for_chunks(server, "host", 5)
    ask(lab, server, prompt(1010, 1))
    computed = server.computed()
    assert ask(lab, server, PROMPT) == HIT and server.computed() - computed == 700 - HIT
    eventually(lambda: server.hits("host") == HIT)


@pytest.mark.parametrize("tier", ["disk", "redis"])
def test_a_new_worker_finds_a_dead_ones_prompt_and_answer(lab, settings, tier):
    server = lab.server("serve", **settings(tier))
    turn = PROMPT + tokens_in("".join(chunk["text"] for chunk in Call(server, PROMPT, 100).wait().chunks))
    assert len(turn) > 768
    wait_for_chunks(server, tier, 6)
    server.stop()
    server.start()
    assert ask(lab, server.wait_until_ready(), turn) == 768 and server.computed() == len(turn) - 768
    eventually(lambda: server.hits(tier) == 768)
    assert not server.metric("baton_tier_written_bytes_total", tier=tier), "nothing is stored twice"


@pytest.mark.parametrize("tier", ["host", "disk", "redis"])
def test_a_tier_keeps_to_its_size(lab, settings, tier, request, tmp_path):
    server = lab.server("serve", **settings(tier, "2M"))
    for seed in range(4):
        ask(lab, server, prompt(400, seed), 1)
    eventually(lambda: server.metric("baton_tier_written_bytes_total", tier=tier) == 12 * CHUNK_BYTES)
    sizes = [server.metric("baton_tier_bytes", tier=tier)]
    if tier == "disk":
        sizes.append(sum(file.stat().st_size for file in tmp_path.glob("kv/*/*/*")))
    elif tier == "redis":
        client = request.getfixturevalue("redis").client
        sizes.append(sum(map(client.strlen, client.keys("*-[0-9]"))))
    assert all(4 * CHUNK_BYTES <= size <= 2e6 for size in sizes)


@pytest.mark.parametrize("tier", ["disk", "redis"])
@pytest.mark.parametrize("damage", ["cut", pytest.param("altered", marks=pytest.mark.slow)])
def test_a_damaged_chunk_is_a_miss_and_is_replaced(lab, settings, tier, damage, request, tmp_path):
    def damaged(value):
        return value[:-1] if damage == "cut" else value[:-9] + bytes([value[-9] ^ 1]) + value[-8:]

    server = warm_and_replace(lab, lab.server("serve", **settings(tier)), tier)
    if tier == "disk":
        (file := next(tmp_path.glob("kv/*/*/*-1"))).write_bytes(damaged(file.read_bytes()))
    else:
        client = request.getfixturevalue("redis").client
        client.set(key := client.keys("*-1")[0], damaged(client.get(key)))
    assert ask(lab, server, PROMPT) == 0
    eventually(lambda: server.metric("baton_tier_failures_total", tier=tier) == 1 and not server.hits(tier))
    eventually(lambda: server.metric("baton_tier_written_bytes_total", tier=tier) == CHUNK_BYTES)
    wait_for_chunks(server, tier, 5)
    server.stop()
    server.start()
    assert ask(lab, server.wait_until_ready(), PROMPT) == HIT


def on_a_full_disk():
    """The kernel takes part of each file, and refuses the rest."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))


def dying_in_its_fifth_write():
    import os
    from pathlib import Path

    write, calls = Path.write_bytes, iter(range(5))

    def write_half(path, value):
        if path.name == "draft" and next(calls) == 4:
            write(path, value[: len(value) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        return write(path, value)

    Path.write_bytes = write_half


def test_a_full_disk_costs_only_the_hits(lab, settings, tmp_path):
    server = lab.server("serve", **settings("disk") | {"prepare": on_a_full_disk})
    assert ask(lab, server, PROMPT) == 0
    eventually(lambda: server.metric("baton_tier_failures_total", tier="disk"))
    assert ask(lab, server, prompt(300, 1)) == 0
    server.wait_for_log("The disk tier has failed")
    eventually(lambda: [file.name for file in tmp_path.glob("kv/*/*/*")] == ["lock"])


def test_a_worker_that_dies_in_a_write_leaves_whole_chunks_only(lab, settings):
    dying = lab.server("serve", **settings("disk") | {"prepare": dying_in_its_fifth_write})
    Call(dying, PROMPT, 8)
    dying.process.wait(60)
    assert ask(lab, lab.server("serve", **settings("disk")), PROMPT) == 256


@pytest.mark.parametrize("tier", ["redis", pytest.param("disk", marks=pytest.mark.slow)])
def test_other_weights_dtypes_and_salts_share_no_hit(lab, settings, tier, tmp_path_factory):
    source = tiny_checkpoint(tmp_path_factory.mktemp("source"), seed=1, max_position_embeddings=8192)
    other = with_numbered_tokens(source, tmp_path_factory.mktemp("other"))
    variants = [{}, {"model": other}, {"config_overrides": '{"rms_norm_eps": 0.001}'}, {"dtype": "bfloat16"}, {}]
    for number, variant in enumerate(variants):
        server = lab.server("serve", **settings(tier) | variant)
        before = server.metric("baton_tier_bytes", tier=tier)
        calls = [Call(server, PROMPT, 1, cache_salt=salt).wait() for salt in ("", str(number))]
        assert [call.usage["prompt_tokens_details"]["cached_tokens"] for call in calls] == [HIT * (number == 4), 0]
        eventually(lambda server=server, before=before: server.metric("baton_tier_bytes", tier=tier) > before)
        eventually(lambda server=server: server.metric("baton_tier_written_bytes_total", tier=tier) >= 5 * CHUNK_BYTES)
        server.stop()


def test_prefill_finds_in_redis_what_decode_generated_and_hands_it_over(lab, settings, transport):
    pool = lab.pool(transport, **settings("redis"))
    turn = PROMPT + tokens_in("".join(chunk["text"] for chunk in Call(pool.router, PROMPT, 100).wait().chunks))
    wait_for_chunks(pool.decode, "redis", 6)
    for worker in (pool.prefill, pool.decode):
        worker.stop()
        worker.start()
    pool.wait_until_ready()
    ask(lab, pool.router, turn)
    eventually(lambda: pool.prefill.hits("redis") == 768)
    assert (pool.prefill.computed(), pool.decode.computed()) == (len(turn) - 769, 1)
    assert pool.moved_bytes() == -(-(len(turn) - 1) // 16) * CHUNK_BYTES // 8
    pool.wait_until_clean()


def test_decode_loads_what_it_has_itself_and_the_router_knows(lab, settings):
    pool = lab.pool(prepare=loading_pays, decode=[{"kv_host_size": "64Mi", "kv_cache_tokens": 1024}] * 2)
    ask(lab, pool.router, PROMPT)
    holder = eventually(lambda: next((each for each in pool.decodes if each.computed()), None))
    wait_for_chunks(holder, "host", 5)
    holder.complete(prompt(1010, 1), 8)
    threading.Event().wait(1.5)  # until the router's own note of the first request has gone
    moved = pool.moved_bytes()
    assert ask(lab, pool.router, PROMPT) == HIT and pool.moved_bytes() - moved == 4 * CHUNK_BYTES // 8
    pool.wait_until_clean()


@pytest.mark.parametrize("fault", ["freeze", pytest.param("restart", marks=pytest.mark.slow)])
def test_a_failing_redis_stalls_no_engine(lab, settings, redis, fault):
    pool, enough, calls = lab.pool(**settings("redis"), kv_cache_tokens=2048), threading.Event(), []

    def client(number):
        while not enough.is_set():
            calls.append(Call(pool.router, prompt(700, (number + len(calls)) % 8), 4).wait())

    def after_more_calls():
        count = len(calls)
        eventually(lambda: len(calls) > count + 12)
        return pool.prefill.hits("redis")

    clients = [in_thread(client, number) for number in range(2)]
    try:
        eventually(after_more_calls)
        redis.process.send_signal(signal.SIGSTOP) if fault == "freeze" else redis.kill()
        hits = after_more_calls()
        eventually(lambda: pool.prefill.metric("baton_tier_failures_total", tier="redis"))
        redis.process.send_signal(signal.SIGCONT) if fault == "freeze" else redis.start()
        eventually(lambda: after_more_calls() > hits)
    finally:
        enough.set()
    for each in clients:
        each.result()
    expected = {str(each): lab.reference.answer(each, 4).chunks for each in (prompt(700, seed) for seed in range(8))}
    assert all(call.chunks == expected[str(call.body["prompt"])] for call in calls) and not pool.resumptions()
    pool.wait_until_clean()


def test_a_burst_is_computed_once_and_a_new_router_knows_where_it_is(lab):
    brake = lab.brake()
    pool = lab.pool(prefill=[{"max_batch_tokens": 4096}] * 2, decode=[{}] * 2, prepare=brake)
    prompts = [prompt(1024, 0) + prompt(17, seed) for seed in range(1, 7)]
    with brake.applied(0.3):
        calls = [Call(pool.router, each, 2) for each in prompts]
        assert all(call.wait().chunks == lab.reference.answer(call.body["prompt"], 2).chunks for call in calls)
    assert sorted(each.computed() for each in pool.prefills) == [0, 1024 + 6 * 16]
    assert pool.moved_bytes() == (64 + 6) * CHUNK_BYTES // 8

    ask(lab, pool.router, other := prompt(1024, 9))
    pool.router.stop()
    pool.router.start()
    pool.wait_until_ready()
    for tokens in (other, other, prompts[0], prompts[0]):  # taking turns would miss
        assert ask(lab, pool.router, [*tokens, 5]) >= 1024


def test_a_worker_retells_its_cache_when_asked(lab):
    worker = lab.server("decode")
    worker.complete(PROMPT, 1)
    with worker.link() as link:

        def snapshot():
            news = msgspec.msgpack.decode(link.recv(30), type=WorkerStatus).cache
            return news and news.reset and len(news.stored) == 700 // 16

        assert snapshot()
        link.send(msgspec.msgpack.encode(RequestCacheSnapshot()))
        eventually(snapshot, 10)


@pytest.mark.slow
def test_a_pause_of_the_machine_is_not_held_against_redis(lab, settings, redis):
    server = warm_and_replace(lab, lab.server("serve", **settings("redis")), "redis")
    ask(lab, server, prompt(200, 1))  # so that it is connected
    redis.process.send_signal(signal.SIGSTOP)
    try:
        answer = in_thread(ask, lab, server, PROMPT)
        eventually(lambda: server.metric("baton_worker_requests", state="waiting"), interval=0.005)
        freeze(server.process)
        time.sleep(3)
        freeze(server.process, False)
        time.sleep(0.15)
    finally:
        redis.process.send_signal(signal.SIGCONT)
    assert answer.result() == HIT
    eventually(lambda: server.hits("redis") == HIT)
    assert not server.metric("baton_tier_failures_total", tier="redis")
