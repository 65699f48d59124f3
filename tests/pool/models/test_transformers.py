"""The transformers fallback through real prefill and decode workers."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from tests.pool.operations.test_admin import admin, update
from tests.support.calls import Call
from tests.support.checkpoints import reference_model, reference_tokens
from tests.support.engine_faults import never_prefill_locally
from tests.support.model_types import assert_handover_matches, random_checkpoint
from tests.support.pool import eventually, fetch, prompt, with_numbered_tokens
from tests.support.up import baton_up

pytestmark = pytest.mark.slow

GPT2 = "openai-community/gpt2"
GPT2_PAGE_BYTES = 12 * 2 * 16 * 768 * 4  # layers, keys and values, tokens, channels, float32
STORY = (
    "The ferry left the harbour at dawn with forty sheep, a piano and the district nurse. By noon the fog had closed "
    "in, and the captain, who had never trusted the compass, steered by the sound of the church bell on the island."
)


@pytest.fixture(scope="module")
def gpt2():
    return Path(snapshot_download(GPT2, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"]))


def numbered(source):
    (folder := source.with_name(f"{source.name}-numbered")).mkdir()
    return with_numbered_tokens(source, folder)


def test_trained_gpt2_cold_warm_and_after_a_kill(lab, gpt2, tmp_path_factory):
    story, tap = Tokenizer.from_file(str(gpt2 / "tokenizer.json")).encode(STORY).ids, lab.tap()
    cold, warm, killed = story[:34], story[:45], story[3:]
    tap.limits = {tuple(killed): 7}
    model = with_numbered_tokens(gpt2, tmp_path_factory.mktemp("model"))
    router = {"prepare": never_prefill_locally}
    pool = lab.pool(model=model, detour=tap.detour, router=router, kv_cache_tokens=1024, max_batch_tokens=24)
    for worker in pool.prefill, pool.decode:
        worker.wait_for_log("implementation transformers")

    assert pool.router.complete(cold, 16) == reference_tokens(gpt2, cold, 16)
    assert (pool.moved_bytes(), pool.prefill.computed(), pool.decode.computed()) == (3 * GPT2_PAGE_BYTES, 33, 1)
    assert pool.router.complete(warm, 16) == reference_tokens(gpt2, warm, 16)
    assert (pool.moved_bytes(), pool.prefill.computed(), pool.decode.computed()) == (4 * GPT2_PAGE_BYTES, 45, 2)

    call = Call(pool.router, killed, 20)
    eventually(lambda: tap.withheld[tuple(killed)], 60)
    pool.decode.stop()
    pool.decode.start()
    assert call.tokens() == reference_tokens(gpt2, killed, 20)
    assert len(tap.attempts[tuple(killed)][-1].choices[0]) == 7 and pool.moved_bytes() > 0
    pool.wait_until_clean()


def test_baton_up_serves_gpt2_by_its_name_on_the_hub(gpt2, tmp_path):
    tokenizer, text = Tokenizer.from_file(str(gpt2 / "tokenizer.json")), STORY[:120]
    with baton_up(tmp_path, GPT2) as up:
        up.wait_for("  curl")
        body = {"model": GPT2, "prompt": text, "max_tokens": 12, "temperature": 0}
        status, answer = fetch(up.url + "/v1/completions", body)
        assert status == 200, answer
        expected = tokenizer.decode(reference_tokens(gpt2, tokenizer.encode(text).ids, 12))
        assert json.loads(answer)["choices"][0]["text"] == expected
        status, answer = fetch(up.url + "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]})
        assert status == 400 and "chat template" in answer


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "minicpm3"])
def test_a_sample_of_model_types(lab, tmp_path, model_type):
    assert_handover_matches(lab, random_checkpoint(tmp_path / "model", model_type))


def test_embeddings_weight_updates_and_released_memory(lab, tmp_path):
    first, second = (random_checkpoint(tmp_path / str(seed), "olmo", seed) for seed in range(2))
    pool, tokens = lab.pool(model=numbered(first), kv_cache_tokens=1024), prompt(40, 0)
    assert pool.router.complete(tokens, 8) == reference_tokens(first, tokens, 8)

    status, text = fetch(pool.router.url + "/v1/embeddings", {"model": "model", "input_ids": tokens})
    assert status == 200, text
    state = reference_model(first).model(torch.tensor([tokens])).last_hidden_state[0, -1].detach()
    assert json.loads(text)["data"][0]["embedding"] == pytest.approx(state.tolist(), abs=1e-4)

    update(pool.router, numbered(second))
    assert pool.router.complete(tokens, 8) == reference_tokens(second, tokens, 8) != reference_tokens(first, tokens, 8)
    admin(pool.router, "release_memory")
    admin(pool.router, "resume_memory")
    assert pool.router.complete(tokens, 8) == reference_tokens(second, tokens, 8)
    pool.wait_until_clean()
