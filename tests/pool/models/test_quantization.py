"""Quantized weights through real handovers, against transformers with the weights that each library dequantizes."""

import shutil

import pytest

from tests.pool.models.test_architectures import assert_serves, assert_serves_as_transformers
from tests.pool.models.test_ranks import numbered, sized
from tests.pool.operations.test_admin import admin, update
from tests.support.calls import Call
from tests.support.checkpoints import reference_tokens, tiny_checkpoint
from tests.support.engine_faults import loading_pays
from tests.support.pool import eventually, prompt
from tests.support.quantised import (
    ON_LOAD,
    WIDE_MOE,
    fp8_checkpoint,
    quantized_checkpoint,
    quantized_on_load,
    with_kv_scales,
)

pytestmark = pytest.mark.slow
PROMPT = prompt(150, 0)


@pytest.mark.parametrize(
    ("name", "prefill", "decode"),
    [
        ("gpt-oss", 2, 1),
        ("mistral 4", 2, 1),
        ("mxfp4", 2, 1),
        ("nvfp4", 2, 1),
        ("modelopt-nvfp4", 1, 2),
        ("modelopt-mixed", 2, 1),
        ("int8 by channel", 2, 1),
        ("packed int4, asymmetric", 1, 2),
        ("awq", 2, 1),
        ("gptq-act-order", 1, 2),
        ("int8", 2, 1),
        ("int4", 1, 2),
        ("fp8", 2, 1),
    ],
)
def test_between_unequal_ranks_cold_warm_and_after_a_kill(lab, tmp_path, name, prefill, decode):
    settings = {"dtype": "float32"} | ({"quantization": name} if name in ON_LOAD else {})
    if name in ON_LOAD:
        stored = tiny_checkpoint(tmp_path / "source", dtype="bfloat16", **WIDE_MOE)
        plain = quantized_on_load(stored, tmp_path / "plain", name)
    else:
        stored, plain = quantized_checkpoint(tmp_path, name)
    assert_serves_as_transformers(lab, stored, prefill, decode, reference=plain, **settings)


@pytest.mark.parametrize(("name", "prefill", "decode"), [("qwen block", 2, 1), ("block", 1, 2), ("channel", 2, 1)])
def test_fp8_weights_between_unequal_ranks_cold_warm_and_after_a_kill(lab, tmp_path, name, prefill, decode):
    stored, plain = fp8_checkpoint(tmp_path, name)
    assert_serves_as_transformers(lab, stored, prefill, decode, reference=plain, dtype="float32")


def test_fp8_kv_between_unequal_ranks_equals_one_undisturbed_worker(lab, tmp_path):
    source, settings = with_kv_scales(tiny_checkpoint(tmp_path / "source")), {"dtype": "float32", "kv_dtype": "fp8"}
    alone = lab.server("serve", model=numbered(shutil.copytree(source, tmp_path / "copy")), **settings)
    pool = assert_serves(lab, source, alone.complete, 2, 1, **settings)
    for worker in pool.prefill, pool.decode:
        worker.wait_for_log("in FP8")


def test_workers_that_differ_in_it_do_not_pair(lab):
    pool = lab.pool(quantization="int8", router={"queue_timeout_seconds": 2})
    assert pool.router.complete(PROMPT, 2) and pool.moved_bytes() > 0
    pool.prefill.stop()
    pool.prefill.start(quantization="int4")
    eventually(lambda: pool.workers()["prefill"]["ready"], 60)
    assert len({each["fingerprint"] for each in pool.listing()}) == 2
    Call(pool.router, prompt(150, 1), 2).assert_refused(503, "unavailable")
    assert pool.prefill.computed() == 0


def test_only_workers_that_agree_on_it_share_kv_in_a_tier(lab, redis):
    settings, tokens = {"kv_shared": True, "redis_url": redis.url, "prepare": loading_pays}, prompt(300, 0)
    for quantization, cached, chunks in [({}, 0, 2), *(({"quantization": "int8"}, hit, 4) for hit in (0, 256))]:
        server = lab.server("serve", **settings, **quantization)
        assert Call(server, tokens, 2).wait().usage["prompt_tokens_details"]["cached_tokens"] == cached
        eventually(lambda chunks=chunks: len(redis.client.keys("*:kv:*-1")) == chunks)
        server.stop()


def test_new_weights_are_quantized_on_every_rank_as_the_first_were(lab, tmp_path):
    first, second = (tiny_checkpoint(tmp_path / str(seed), seed=seed, **WIDE_MOE) for seed in range(2))
    pool = lab.pool(model=numbered(first), quantization="int4", **sized(1, 2))
    fingerprint = update(pool.router, second)
    expected = reference_tokens(quantized_on_load(second, tmp_path / "plain", "int4"), PROMPT, 12)
    assert pool.router.complete(PROMPT, 12) == expected != reference_tokens(second, PROMPT, 12)
    assert {each["fingerprint"] for each in pool.listing()} == {fingerprint} and pool.moved_bytes() > 0
    admin(pool.router, "release_memory")
    admin(pool.router, "resume_memory")
    assert pool.router.complete(PROMPT, 12) == expected
