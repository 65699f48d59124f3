"""Models with a recurrent state, through real handovers, against transformers."""

import pytest

from baton.models.registry import build_model
from baton.store.weights.checkpoint import read_checkpoint
from tests.pool.models.test_ranks import numbered, sized
from tests.support.calls import Call
from tests.support.checkpoints import reference_tokens, tiny_checkpoint
from tests.support.engine_faults import never_prefill_locally
from tests.support.pool import eventually, prompt, tokens_in
from tests.support.recurrent import RECURRENT_MODELS

slow = pytest.mark.slow


@pytest.fixture
def checkpoint(request, tmp_path):
    """The checkpoint that transformers reads, and its copy whose text spells out its tokens."""
    source = tiny_checkpoint(tmp_path / "source", **RECURRENT_MODELS[request.param])
    return source, numbered(source)


def handover_bytes(source, pages):
    kv_spec = build_model(read_checkpoint(source).config).kv_cache_spec(16, "float32")
    return pages * kv_spec.page_bytes + kv_spec.state.slot_bytes


@pytest.mark.parametrize(
    ("checkpoint", "prefill", "decode", "transport"),
    [
        ("qwen3-next", 2, 1, "nixl"),
        pytest.param("qwen3.5", 1, 2, "tcp", marks=slow),
        pytest.param("qwen3.5 moe", 4, 2, "nixl", marks=slow),  # Two ranks have each KV head, and not each state.
        pytest.param("nemotron-h", 2, 1, "tcp", marks=slow),
        pytest.param("nemotron 3", 2, 4, "nixl", marks=slow),
    ],
    indirect=["checkpoint"],
)
def test_cold_warm_and_after_a_kill_between_unequal_ranks(lab, checkpoint, prefill, decode, transport):
    (source, model), tap = checkpoint, lab.tap()
    router = {"prepare": never_prefill_locally}
    pool = lab.pool(transport, model=model, detour=tap.detour, router=router, **sized(prefill, decode))
    first = prompt(150, 0)
    answer = pool.router.complete(first, 30)
    assert answer == reference_tokens(source, first, 30)
    assert (pool.prefill.computed(), pool.decode.computed()) == (128, 22)
    assert pool.moved_bytes() == handover_bytes(source, 8)

    # Prefill starts from the first prompt's snapshot. Decode has the answer's KV too, so it needs only the rest.
    second = first + answer + prompt(50, 1)
    assert pool.router.complete(second, 12) == reference_tokens(source, second, 12)
    assert (pool.prefill.computed(), pool.decode.computed()) == (208, 2 * 22)
    assert pool.moved_bytes() == handover_bytes(source, 8) + handover_bytes(source, 2)

    short = prompt(9, 2)  # It ends before its first snapshot, so nothing crosses.
    assert pool.router.complete(short, 12) == reference_tokens(source, short, 12)

    tap.limits = {tuple(prompt(70, cut)): cut for cut in (1, 21, 39)}
    calls = {tokens: Call(pool.router, tokens, 40) for tokens in tap.limits}
    eventually(lambda: all(tap.withheld[tokens] for tokens in calls))
    pool.decode.stop()
    pool.decode.start()
    for tokens, call in calls.items():
        assert call.tokens() == reference_tokens(source, tokens, 40)
        assert len(tap.attempts[tokens][-1].choices[0]) == tap.limits[tokens]
    assert pool.resumptions() == {"lost": len(calls)} and pool.decode.computed() < 3 * 24
    pool.wait_until_clean()


@slow
@pytest.mark.parametrize("checkpoint", ["qwen3.5", "nemotron-h"], indirect=True)
def test_forks_drafts_prompt_logprobs_and_retraction(lab, checkpoint):
    (source, model), brake = checkpoint, lab.brake()
    decode = {"kv_cache_tokens": 512, "speculative_tokens": 4, "prepare": brake}
    pool, alone = lab.pool(model=model, max_batch_tokens=64, decode=decode), lab.server("serve", model=model)

    def choices(server, **fields):
        return sorted(server.request(prompt(150, 0), 20, **fields).choices, key=lambda each: each.index)

    sampled = {"n": 3, "temperature": 1, "seed": 5}
    forks = [tokens_in(each.text) for each in choices(pool.router, **sampled)]
    assert forks == [tokens_in(each.text) for each in choices(alone, **sampled)] and len(set(map(tuple, forks))) == 3
    assert (pool.prefill.computed(), pool.decode.computed()) == (128, 3 * 22)

    (split,), (whole,) = (choices(each, echo=True, logprobs=0) for each in (pool.router, alone))
    assert len(split.logprobs.token_logprobs) == 170
    assert split.logprobs.token_logprobs[1:] == pytest.approx(whole.logprobs.token_logprobs[1:], abs=1e-4)

    # With only three tokens to choose from, the answer often repeats a pair, and goes on in the same or another way.
    narrow = {"logit_bias": dict.fromkeys(["7", "8", "9"], 100)}
    assert pool.router.complete(prompt(40, 1), 200, **narrow) == alone.complete(prompt(40, 1), 200, **narrow)
    load = pool.decode.status().load
    assert 0 < load.speculated_tokens_accepted < load.speculated_tokens

    prompts = [prompt(30, seed) for seed in range(2, 6)]
    with brake.applied():  # until all have arrived. The cache cannot hold them to their ends.
        calls = [Call(pool.router, each, 200) for each in prompts]
        eventually(lambda: pool.decode.jobs() == len(calls))
    assert [call.tokens() for call in calls] == [reference_tokens(source, each, 200) for each in prompts]
    assert pool.decode.status().load.retractions > 0
    pool.wait_until_clean()
