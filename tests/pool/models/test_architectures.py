"""Each architecture through real handovers, against transformers."""

import asyncio
import json
from functools import partial

import pytest

from benchmarks import trained_models
from tests.pool.models.test_ranks import numbered, sized
from tests.support.calls import Call
from tests.support.checkpoints import DEEPSEEK_V3, GEMMA3, MOE_MODELS, reference_tokens, tiny_checkpoint
from tests.support.engine_faults import never_prefill_locally
from tests.support.families import FAMILIES, WRAPPED
from tests.support.folders import from_hub
from tests.support.pool import eventually, fetch, prompt

slow = pytest.mark.slow
MODELS = {"gemma 3": GEMMA3 | {"sliding_window": 24}, "deepseek v3": DEEPSEEK_V3}
LATENT_PAGE_BYTES = 3 * 16 * (32 + 16) * 4  # layers, tokens, a latent and a rotated key, float32


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By name, the checkpoint that transformers reads, and its copy whose text spells out its tokens."""
    sources = {name: tiny_checkpoint(tmp_path_factory.mktemp("source"), **config) for name, config in MODELS.items()}
    return {name: (source, numbered(source)) for name, source in sources.items()}


def assert_serves_as_transformers(lab, source, prefill, decode, transport="nixl", reference=None, **settings):
    """`reference` is the checkpoint that transformers reads, if that is not `source`."""
    expected = partial(reference_tokens, reference or source)
    return assert_serves(lab, source, expected, prefill, decode, transport, **settings)


def assert_serves(lab, source, expected, prefill, decode, transport="nixl", **settings):
    """In one pool with these numbers of ranks: cold prompts, a warm one, and streams whose decode worker is killed.

    `expected(prompt, count)` gives the right tokens. It returns the pool.
    """
    tap, router = lab.tap(), {"prepare": never_prefill_locally}
    settings = {"model": numbered(source), "detour": tap.detour, "router": router} | sized(prefill, decode) | settings
    pool, prompts = lab.pool(transport, **settings), [prompt(length, length) for length in (2, 49, 150)]
    for worker in pool.prefill, pool.decode:
        worker.wait_for_log("implementation native")
    assert pool.router.complete_together(prompts, 12) == [expected(each, 12) for each in prompts]
    # With a recurrent state, prefill stops at the last checkpoint, and decode computes up to 32 tokens of a prompt.
    assert (moved := pool.moved_bytes()) > 0 and pool.decode.computed() <= 2 + 2 * 32

    longer, computed = prompts[-1] + prompt(40, 1), pool.prefill.computed()
    assert pool.router.complete(longer, 12) == expected(longer, 12)
    assert 0 < pool.prefill.computed() - computed <= len(longer) - 128 and pool.moved_bytes() > moved

    tap.limits = {tuple(prompt(70, cut)): cut for cut in (1, 19)}
    calls = {tokens: Call(pool.router, tokens, 24) for tokens in tap.limits}
    eventually(lambda: all(tap.withheld[tokens] for tokens in calls))
    pool.decode.stop()
    pool.decode.start()
    for tokens, call in calls.items():
        assert call.tokens() == expected(tokens, 24)
        assert len(tap.attempts[tokens][-1].choices[0]) == tap.limits[tokens]
    assert pool.resumptions() == {"lost": len(calls)} and pool.moved_bytes() > 0
    pool.wait_until_clean()
    return pool


# Four ranks are more than the KV heads, which are then copied. That matters most to a norm over all heads.
RANKS = {"olmo 2": (4, 1), "phi-4-mini": (4, 1), "gpt-oss": (1, 2), "mistral 4": (1, 2), "granite 4 h": (1, 2)}
DENSE = {
    "mistral": {"architecture": "mistral", "sliding_window": 24},
    "qwen2": {"architecture": "qwen2"},
    "qwen3": {"architecture": "qwen3"},
}
EVERY_FAMILY = DENSE | MOE_MODELS | FAMILIES | WRAPPED


@slow
@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_family_cold_warm_and_after_a_kill_between_unequal_ranks(lab, tmp_path, name):
    source = tiny_checkpoint(tmp_path / "source", **EVERY_FAMILY[name])
    pool = assert_serves_as_transformers(lab, source, *RANKS.get(name, (2, 1)))
    if "wrapper" in EVERY_FAMILY[name]:
        image = {"input_ids": prompt(5, 0), "image_data": "data:image/png;base64,AAAA"}
        status, text = fetch(pool.router.url + "/generate", image)
        assert status == 400 and "takes only text, and no image" in json.loads(text)["error"]["message"]


@slow
def test_trained_granite_equals_transformers_token_for_token():
    result = asyncio.run(trained_models.compare(from_hub("ibm-granite/granite-4.0-350m"), 12, handover=True))
    assert result.equal_tokens == result.tokens == 48 and result.largest_error < 1e-3
    assert result.moved_bytes > 0 and result.cached_tokens > 256


@slow
@pytest.mark.parametrize("name", MODELS)
def test_cold_warm_and_under_retraction(lab, folders, name):
    (source, model), brake = folders[name], lab.brake()
    pool = lab.pool(model=model, max_batch_tokens=64, decode={"kv_cache_tokens": 512, "prepare": brake})
    first = prompt(150, 0)
    assert pool.router.complete(first, 12) == reference_tokens(source, first, 12)
    assert pool.moved_bytes() > 0 and pool.decode.computed() == 1

    longer, computed = first + prompt(40, 1), pool.prefill.computed()
    assert pool.router.complete(longer, 12) == reference_tokens(source, longer, 12)
    assert pool.prefill.computed() - computed == len(longer) - 1 - 144

    prompts = [prompt(20, seed) for seed in range(2, 9)]
    with brake.applied():  # until all have arrived. The cache cannot hold four of them to their ends.
        calls = [Call(pool.router, each, 490) for each in prompts]
        eventually(lambda: pool.decode.jobs() == len(calls))
    assert [call.tokens() for call in calls] == [reference_tokens(source, each, 490) for each in prompts]
    assert pool.decode.status().load.retractions > 0
    pool.wait_until_clean()


@slow
@pytest.mark.parametrize(
    ("name", "prefill", "decode", "transport"),
    [
        *(("deepseek v3", *it) for it in [(2, 1, "nixl"), (1, 2, "nixl"), (4, 2, "tcp"), (2, 4, "nixl")]),
        *(("gemma 3", *it) for it in [(1, 2, "nixl"), (4, 2, "tcp")]),
    ],
)
def test_unequal_ranks_pair(lab, folders, name, prefill, decode, transport):
    source, model = folders[name]
    pool, prompts = lab.pool(transport, model=model, **sized(prefill, decode)), [prompt(n, n) for n in (2, 33, 150)]
    assert pool.router.complete_together(prompts, 30) == [reference_tokens(source, each, 30) for each in prompts]
    assert pool.moved_bytes() > 0 and pool.decode.computed() == len(prompts)
    assert name != "deepseek v3" or pool.moved_bytes() == (1 + 2 + 10) * LATENT_PAGE_BYTES
    pool.wait_until_clean()


@slow
@pytest.mark.parametrize("name", MODELS)
def test_streams_survive_a_kill(lab, folders, name):
    (source, model), tap = folders[name], lab.tap()
    tap.limits = {tuple(prompt(70, cut)): cut for cut in (1, 21, 59)}
    pool = lab.pool(model=model, detour=tap.detour, router={"prepare": never_prefill_locally})
    calls = {tokens: Call(pool.router, tokens, 60) for tokens in tap.limits}
    eventually(lambda: all(tap.withheld[tokens] for tokens in calls))
    assert pool.moved_bytes() > 0
    pool.decode.stop()
    pool.decode.start()
    for tokens, call in calls.items():
        assert call.tokens() == reference_tokens(source, tokens, 60)
        assert len(tap.attempts[tokens][-1].choices[0]) == tap.limits[tokens]
    assert pool.resumptions() == {"lost": len(calls)} and pool.moved_bytes() > 0
    pool.wait_until_clean()
