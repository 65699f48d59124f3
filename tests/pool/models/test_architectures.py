"""A model with sliding layers and one with a latent cache, through real handovers, against transformers."""

import pytest

from tests.pool.models.test_ranks import numbered, sized
from tests.support.calls import Call
from tests.support.checkpoints import DEEPSEEK_V3, GEMMA3, reference_tokens, tiny_checkpoint
from tests.support.engine_faults import never_prefill_locally
from tests.support.pool import eventually, prompt

slow = pytest.mark.slow
MODELS = {"gemma 3": GEMMA3 | {"sliding_window": 24}, "deepseek v3": DEEPSEEK_V3}
LATENT_PAGE_BYTES = 3 * 16 * (32 + 16) * 4  # layers, tokens, a latent and a rotated key, float32


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By name, the checkpoint that transformers reads, and its copy whose text spells out its tokens."""
    sources = {name: tiny_checkpoint(tmp_path_factory.mktemp("source"), **config) for name, config in MODELS.items()}
    return {name: (source, numbered(source)) for name, source in sources.items()}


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


@pytest.mark.parametrize(
    ("name", "prefill", "decode", "transport"),
    [
        ("deepseek v3", 2, 1, "nixl"),
        *(pytest.param("deepseek v3", *it, marks=slow) for it in [(1, 2, "nixl"), (4, 2, "tcp"), (2, 4, "nixl")]),
        *(pytest.param("gemma 3", *it, marks=slow) for it in [(1, 2, "nixl"), (4, 2, "tcp")]),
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
