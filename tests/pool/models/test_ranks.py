"""Tensor parallelism, experts and FP8 KV, through real handovers."""

import json
import signal

import pytest

from baton.store.weights.checkpoint import read_checkpoint
from baton.store.weights.pushed import ModelPusher
from tests.support.calls import Call
from tests.support.checkpoints import MOE_MODELS, reference_tokens, tiny_checkpoint
from tests.support.engine_faults import loading_pays
from tests.support.handover import SlowHandover
from tests.support.lora import Lora, write_list
from tests.support.pool import Server, eventually, prompt, with_numbered_tokens
from tests.support.quantised import fp8_checkpoint
from tests.support.up import alive

slow = pytest.mark.slow
PROMPTS = [prompt(length, length) for length in (2, 33, 150)]
PAGE_BYTES = 3 * 2 * 2 * 16 * 64 * 4  # of the tiny models


def numbered(source):
    (folder := source / "numbered").mkdir()
    return with_numbered_tokens(source, folder)


def sized(prefill, decode):
    return {"prefill": {"tensor_parallel": prefill}, "decode": {"tensor_parallel": decode}, "max_batch_tokens": 64}


def assert_handed_over(pool, reference):
    assert pool.router.complete_together(PROMPTS, 12) == [reference_tokens(reference, each, 12) for each in PROMPTS]
    assert pool.moved_bytes() > 0 and pool.decode.computed() == len(PROMPTS)
    pool.wait_until_clean()


@pytest.mark.parametrize(
    ("model", "prefill", "decode", "transport"),
    [
        ("llama", 1, 2, "nixl"),
        *(pytest.param("llama", *sizes, "nixl", marks=slow) for sizes in [(2, 1), (2, 2), (2, 4)]),
        pytest.param("llama", 4, 2, "tcp", marks=slow),
        *(
            pytest.param(name, *sizes, transport, marks=slow)
            for name, transport in zip(MOE_MODELS, ["nixl", "tcp"], strict=True)
            for sizes in [(1, 2), (2, 1), (2, 2), (2, 4)]
        ),
    ],
)
def test_any_two_sizes_pair_and_equal_transformers(lab, tmp_path, model, prefill, decode, transport):
    source = tiny_checkpoint(tmp_path / "source", **MOE_MODELS.get(model, {"attention_bias": True, "mlp_bias": True}))
    pool = lab.pool(transport, model=numbered(source), **sized(prefill, decode))
    assert [len(each.processes()) for each in (pool.prefill, pool.decode)] == [1 + prefill, 1 + decode]
    assert_handed_over(pool, source)
    assert pool.moved_bytes() == (1 + 2 + 10) * PAGE_BYTES


@slow
def test_scores_forks_guesses_and_a_prompt_read_on_decode_equal_reference(lab):
    server = lab.server("serve", tensor_parallel=2, max_batch_tokens=64, speculative_tokens=3)
    kinds = [{"echo": True, "logprobs": 2}, {"n": 3, "temperature": 1, "seed": 1}, {"frequency_penalty": 1}]
    lab.reference.assert_same(
        *(Call(server, prompt(150, seed), 20, stream=False, **each) for seed, each in enumerate(kinds))
    )


@slow
def test_fp8_weights_and_adapters_are_split_too(lab, tmp_path):
    stored, dequantised = fp8_checkpoint(tmp_path, "qwen block", num_hidden_layers=3)
    loras = {f"a{seed}": Lora(dequantised, tmp_path / f"a{seed}", seed) for seed in (0, 1, 4)}
    listing = write_list(tmp_path / "adapters.json", **{name: each.folder for name, each in loras.items()})
    pool = lab.pool(model=numbered(stored), adapters_file=listing, max_adapters=2, **sized(2, 2))
    assert_handed_over(pool, dequantised)
    calls = {name: Call(pool.router, PROMPTS[2], 12, model=name) for name in loras}
    assert {name: call.tokens() for name, call in calls.items()} == {
        k: v.tokens(PROMPTS[2], 12) for k, v in loras.items()
    }


@slow
@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_rank_that_dies_in_mid_transfer_ends_its_worker_and_the_stream_goes_on(lab, transport, victim):
    handover = SlowHandover(lab, transport, tensor_parallel=2)
    pool, call = handover.pool, handover.begin()
    processes = (victim := getattr(pool, victim)).processes()
    processes[-1].kill()
    eventually(lambda: not alive(processes) and not victim.alive, 10)
    assert "Rank 1 ended with status -9" in victim.log()
    handover.brake.release()
    pool.wait_until_clean()
    victim.start()
    lab.reference.assert_same(call)
    assert pool.moved_bytes() > 0 and pool.resumptions()
    pool.wait_until_clean()


@slow
def test_a_prefill_worker_is_not_taken_for_dead_while_any_rank_could_write(lab):
    handover = SlowHandover(lab, "nixl", tensor_parallel=2)
    pool = handover.pool
    handover.begin()
    *others, rank = pool.prefill.processes()
    rank.send_signal(signal.SIGSTOP)
    try:
        for process in others:
            process.kill()
        held = eventually(lambda: pool.decode.pages("quarantined"))
        with pytest.raises(AssertionError):
            eventually(lambda: pool.decode.pages("quarantined") < held, 5)
    finally:
        rank.send_signal(signal.SIGCONT)
    eventually(lambda: not alive([rank]), 10)


@slow
def test_tiers_and_a_pushed_model_serve_every_size(lab, redis):
    ModelPusher(url := f"{redis.url}/model").run(read_checkpoint(lab.model), lambda _: None, lambda _: None)
    tokens, settings = (
        prompt(600, 0),
        {"model": url, "kv_shared": True, "redis_url": redis.url, "prepare": loading_pays},
    )
    for size, length, cached in [(4, 300, 0), (1, 430, 256), (2, 600, 384)]:
        server = lab.server("serve", tensor_parallel=size, **settings)
        call = Call(server, tokens[:length], 8).wait()
        assert call.chunks == lab.reference.answer(tokens[:length], 8).chunks
        assert call.usage["prompt_tokens_details"]["cached_tokens"] == cached
        eventually(lambda length=length: len(redis.client.keys("*:kv:*-1")) == length // 128)
        server.stop()


def test_a_size_that_does_not_divide_the_model_is_refused(lab):
    with Server("serve", lab.folder, model=lab.model, forked=True, tensor_parallel=3) as server:
        assert (
            server.process.wait(60)
            and "tensorParallel is 3, which does not divide num_attention_heads (4)" in server.log()
        )


def test_fp8_kv_halves_the_pool_and_the_bytes_and_pairs_only_with_its_like(lab):
    half = {"dtype": "bfloat16", "kv_dtype": "fp8", "kv_cache_tokens": 16384}
    pool, alone = lab.pool(**half), lab.server("serve", **half)
    assert pool.router.complete(PROMPTS[2], 12) == alone.complete(PROMPTS[2], 12)
    assert pool.moved_bytes() == 10 * PAGE_BYTES // 4
    pool.decode.wait_for_log("(12 MiB in FP8)")
    pool.prefill.stop()
    pool.prefill.start(kv_dtype="auto")
    pool.wait_until_ready()
    assert "dtype is bfloat16 on prefill and float8_e4m3fn on decode" in json.dumps(
        Call(pool.router, PROMPTS[1], 2).wait().error
    )
