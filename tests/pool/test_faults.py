"""Aborts and lost peers, on real processes and over both transports."""

import random
import socket
import time
from urllib.parse import urlsplit

import msgspec
import openai
import pytest

from tests.support.checkpoints import reference_tokens
from tests.support.pool import TRANSPORTS, Server, eventually, freeze, running_pool, tokens_in

POOL_TOKENS, LONG = 4096, 2000


def prompt(length, seed):
    return random.Random(seed).choices(range(3, 259), k=length)


@pytest.fixture(scope="module", params=TRANSPORTS)
def shared_pool(request, numbered_model, tmp_path_factory):
    settings = {"transport": request.param, "kv_cache_tokens": POOL_TOKENS, "prefix_cache": False}
    with running_pool(
        numbered_model, tmp_path_factory.mktemp("logs"), prefill={"max_batch_tokens": 16}, **settings
    ) as pool:
        yield pool


@pytest.fixture
def pool(shared_pool):
    for server in shared_pool.servers:
        if server.process.poll() is not None:
            server.start()
    for server in shared_pool.servers:
        server.wait_until_ready()
    return shared_pool


def freeze_prefill_in_mid_transfer(pool):
    """Return the client's stream."""
    before = pool.prefill.computed()
    stream = pool.router.request(prompt(LONG, 0), 4, stream=True)
    eventually(lambda: pool.prefill.computed() > before + 32, interval=0.002)
    freeze(pool.prefill.process)
    assert pool.decode.pages("in_use") == LONG / 16
    return stream


def test_clients_that_leave_at_any_moment_leave_nothing_behind(pool, numbered_model):
    chance, router = random.Random(1), urlsplit(pool.router.url)
    clients = []
    for index in range(200):
        body = {"model": "model", "prompt": prompt(chance.choice([1, 20, 100, 600]), index), "max_tokens": 500}
        body = msgspec.json.encode(body | {"stream": chance.random() < 0.5, "ignore_eos": True})
        clients.append(socket.create_connection((router.hostname, router.port)))
        clients[-1].sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        time.sleep(chance.random() * 0.04)
        while len(clients) > chance.randrange(16):
            clients.pop(chance.randrange(len(clients))).close()
    for client in clients:
        client.close()

    pool.wait_until_clean()
    left = [line for line in pool.router.log().splitlines() if " closed |" in line]
    assert any("first token" in line for line in left), "none left during decode"
    assert any("admitted" in line and "handed over" not in line for line in left), "none left before the commit"
    nearly_all = prompt(POOL_TOKENS - 8, 2)
    assert pool.router.complete(nearly_all, 4) == reference_tokens(numbered_model, nearly_all, 4)


def test_a_frozen_prefills_pages_are_not_reused_until_it_acknowledges(pool, numbered_model):
    freeze_prefill_in_mid_transfer(pool).close()
    eventually(lambda: pool.decode.pages("quarantined") == LONG / 16)

    # The allocator would give this request the lowest pages: those that prefill is still about to write.
    second = prompt(300, 3)
    stream = pool.decode.request(second, 200, stream=True)
    text = next(stream).choices[0].text
    assert pool.decode.pages("quarantined") == LONG / 16
    freeze(pool.prefill.process, False)
    text += "".join(chunk.choices[0].text for chunk in stream)

    assert tokens_in(text) == reference_tokens(numbered_model, second, 200)
    pool.wait_until_clean()


def test_a_killed_prefill_fails_its_request_and_its_successor_is_paired(pool, numbered_model):
    stream = freeze_prefill_in_mid_transfer(pool)
    pool.prefill.stop()
    with pytest.raises(openai.APIError, match="prefill worker was lost"):
        list(stream)
    pool.wait_until_clean()

    decode, moved = pool.workers()["decode"]["id"], pool.moved_bytes()
    pool.prefill.start()
    assert pool.router.complete(prompt(40, 4), 4) == reference_tokens(numbered_model, prompt(40, 4), 4)
    assert pool.workers()["decode"]["id"] == decode and pool.moved_bytes() > moved


def test_a_killed_decode_fails_its_request_and_prefill_lets_go(pool, numbered_model):
    stream = freeze_prefill_in_mid_transfer(pool)
    pool.decode.stop()
    freeze(pool.prefill.process, False)
    with pytest.raises(openai.APIError, match="decode worker was lost"):
        list(stream)
    pool.wait_until_clean()

    prefill = pool.workers()["prefill"]["id"]
    pool.decode.start()
    assert pool.router.complete(prompt(40, 5), 4) == reference_tokens(numbered_model, prompt(40, 5), 4)
    assert pool.workers()["prefill"]["id"] == prefill and pool.moved_bytes() > 0


@pytest.mark.slow
def test_a_prefill_killed_after_a_silence_keeps_its_pages_quarantined_for_two_minutes(pool):
    stream = freeze_prefill_in_mid_transfer(pool)
    with pytest.raises(openai.APIError, match="prefill worker"):
        list(stream)
    eventually(lambda: pool.decode.pages("quarantined"))
    pool.prefill.stop()
    time.sleep(10)
    assert pool.decode.pages("quarantined") == LONG / 16
    pool.wait_until_clean(130)


@pytest.mark.slow
def test_a_worker_with_most_pages_in_quarantine_exits(numbered_model, tmp_path):
    with running_pool(numbered_model, tmp_path, prefill={"max_batch_tokens": 16}, kv_cache_tokens=LONG + 100) as pool:
        freeze_prefill_in_mid_transfer(pool).close()
        assert pool.decode.process.wait(60) == 1
        assert "pages are quarantined" in pool.decode.log()


def test_pages_pinned_for_a_frozen_decode_hold_no_request_past_its_deadline(numbered_model, tmp_path):
    settings = {"model": numbered_model, "transport": "tcp", "kv_cache_tokens": LONG + 100}
    with running_pool(logs=tmp_path, prefill={"max_batch_tokens": 16}, **settings) as pool:
        other = Server("decode", tmp_path, **settings)
        addresses = {"prefill": pool.prefill.url, "decode": other.url}
        with other, Server("router", tmp_path, disaggregate="always", queue_timeout_seconds=1, **addresses) as router:
            router.wait_until_ready()
            stream = freeze_prefill_in_mid_transfer(pool)
            freeze(pool.decode.process)
            freeze(pool.prefill.process, False)
            with pytest.raises(openai.RateLimitError):
                router.complete(prompt(500, 7), 4)
            assert pool.prefill.pages("in_use") == LONG / 16

            stream.close()
            freeze(pool.decode.process, False)
            pool.wait_until_clean()
            assert router.complete(prompt(500, 7), 4) == reference_tokens(numbered_model, prompt(500, 7), 4)


def test_a_worker_finishes_its_streams_on_sigterm(pool, numbered_model):
    stream = pool.router.request(prompt(20, 6), 300, stream=True)
    text = next(stream).choices[0].text
    pool.decode.process.terminate()
    text += "".join(chunk.choices[0].text for chunk in stream)
    assert tokens_in(text) == reference_tokens(numbered_model, prompt(20, 6), 300)
    assert pool.decode.process.wait(30) == 0
