"""`disaggregate: auto` and speculation, on real processes."""

import random

import pytest

from tests.support.checkpoints import reference_tokens
from tests.support.pool import Server, eventually, running_pool


def prompt(length, seed):
    return random.Random(seed).choices(range(3, 259), k=length)


@pytest.fixture(scope="module")
def pool(numbered_model, tmp_path_factory):
    # A target that prefill always meets, so that its queue never sways a decision here.
    router = {"disaggregate": "auto", "first_token_ms": 10**6}
    logs = tmp_path_factory.mktemp("logs")
    with running_pool(numbered_model, logs, transport="tcp", router=router, forked=True) as pool:
        eventually(lambda: pool.workers()["prefill"]["ready"])
        yield pool


def test_a_short_prompt_stays_on_decode(pool, numbered_model):
    assert pool.router.complete(prompt(2, 0), 4) == reference_tokens(numbered_model, prompt(2, 0), 4)
    assert (pool.prefill.computed(), pool.decode.computed(), pool.moved_bytes()) == (0, 2, 0)


def test_decode_declines_the_room_of_a_prompt_that_it_has_cached(pool, numbered_model):
    turn = prompt(1600, 1)
    pool.decode.complete(turn, 1)
    eventually(lambda: pool.workers()["decode"]["pages_cached"] == 100 and not pool.workers()["decode"]["running"])
    computed = pool.decode.computed()
    assert pool.router.complete([*turn, 5, 6], 4) == reference_tokens(numbered_model, [*turn, 5, 6], 4)
    pool.wait_until_clean()
    assert (pool.prefill.computed(), pool.decode.computed() - computed, pool.moved_bytes()) == (0, 2, 0)


def test_a_burst_is_answered_rightly_and_reaches_prefill(pool, numbered_model):
    prompts = [prompt(400, seed) for seed in range(2, 8)]
    assert pool.router.complete_together(prompts, 8) == [reference_tokens(numbered_model, each, 8) for each in prompts]
    pool.wait_until_clean()
    assert pool.moved_bytes() > 0


def test_without_a_prefill_worker_decode_serves_alone(pool, numbered_model):
    pool.prefill.stop()
    eventually(lambda: not pool.workers()["prefill"]["ready"])
    pool.router.wait_until_ready()
    assert pool.router.complete(prompt(600, 9), 4) == reference_tokens(numbered_model, prompt(600, 9), 4)


@pytest.mark.slow
def test_speculation_leaves_the_real_models_answers_unchanged(smollm, tmp_path):
    text = "def area(width, height):\n    return width * height\n\n" * 3 + "def area(width,"
    samplings = [
        {},
        {"temperature": 0.7, "seed": 3, "top_p": 0.9},
        {"presence_penalty": 0.5, "temperature": 0.3, "seed": 1},
    ]
    settings = {"model": smollm, "dtype": "float32", "kv_cache_tokens": 1024}
    with (
        Server("serve", tmp_path, **settings) as plain,
        Server("serve", tmp_path, speculative_tokens=4, **settings) as guessing,
    ):
        for sampling in samplings:
            right = guessing.wait_until_ready().metric("baton_speculated_tokens_accepted_total")
            expected, got = (server.wait_until_ready().request(text, 40, **sampling) for server in (plain, guessing))
            assert (got.choices, got.usage) == (expected.choices, expected.usage)
            assert guessing.metric("baton_speculated_tokens_accepted_total") > right
        assert guessing.metric("baton_speculated_tokens_total") > guessing.metric(
            "baton_speculated_tokens_accepted_total"
        )
