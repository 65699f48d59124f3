"""The FlashInfer back end and the CUDA graphs, on the CPU, against stand-ins. tests/gpu runs the real ones."""

from dataclasses import replace
from functools import partial

import pytest
import torch

pytest.importorskip("flashinfer", reason="pip install --no-deps flashinfer-python==0.6.18.post1")
pytest.importorskip("triton", reason="pip install --no-deps triton")

from baton.engine.executor import cuda_graphs
from baton.kernels.cuda.flashinfer_backend import FlashInferKernels
from baton.kernels.cuda.flashinfer_prefill import LatentPrefill, workspace_bytes
from baton.kernels.interface import AttentionParams, AttentionShape
from baton.kernels.self_test import check_kernels
from baton.utils.errors import BatonError
from tests.support.attention_cases import shape
from tests.support.checkpoints import reference_logprobs, tiny_checkpoint
from tests.support.flashinfer import Library
from tests.support.lora import assert_mixed_batches_match_peft
from tests.support.steps import (
    MODELS,
    Hooks,
    assert_matches_transformers,
    assert_scores_match_transformers,
    generate_with_logprobs,
    make_prompts,
    make_runner,
    whole_segment,
)

make_kernels = partial(FlashInferKernels, torch.device("cpu"))
TOLERANCE = 0.03  # of a logprob, in float16
TWO_KINDS_OF_LAYER = frozenset({AttentionParams(), AttentionParams(4096, scale=0.2, soft_cap=2)})


def latent(size, **options):
    return shape(2, 1, size + 64, 16, planes=1, value_size=size, **options)


@pytest.fixture(autouse=True)
def library(monkeypatch):
    return Library(monkeypatch)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), num_hidden_layers=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "attention", "wrapper"),
    [
        (torch.bfloat16, shape(4, 2, 64, 16, fp8=True), {"prefill"}),
        (torch.float16, AttentionShape(2, 2, 128, 1, TWO_KINDS_OF_LAYER), {"prefill"}),
        (torch.bfloat16, shape(8, 1, 64, 16, window=128, sinks=True), {"prefill"}),
        (torch.bfloat16, latent(512), {"latent"}),
        (torch.bfloat16, latent(512, fp8=True), set()),
        (torch.bfloat16, latent(256), set()),
        (torch.float16, shape(1, 1, 96, 16), set()),
    ],
    ids=["FP8", "two kinds of layer", "sinks", "latent", "latent in FP8", "latent of 256", "head size 96"],
)
def test_every_operation_equals_plain_torch_with_flashinfer_where_it_has_a_kernel(library, dtype, attention, wrapper):
    check_kernels(make_kernels(dtype, attention), dtype, attention)
    assert set(library.calls) & {"prefill", "latent"} == wrapper
    assert set(library.calls) >= {"_add_norm", "_store", "_attend", "_merge"}


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_model_equals_transformers_with_small_steps_replayed(library, tmp_path, model):
    folder = tiny_checkpoint(tmp_path, **MODELS[model])
    runner = make_runner(folder, make_kernels, "float16")
    library.calls.clear()
    assert_matches_transformers(runner, folder, TOLERANCE, overlap=True)
    assert (library.calls["replay"], library.calls["_attend"]) == (11, 3 * runner.kv_spec.layers)


@pytest.mark.slow
def test_scores_equal_transformers_with_drafts_replayed(library, llama):
    runner = make_runner(llama, make_kernels, "float16")
    load = assert_scores_match_transformers(runner, llama, TOLERANCE, overlap=True, drafts=2)
    assert library.calls["replay"] >= 8 and library.calls["prefill"] and load.speculated_tokens_accepted


def test_a_mixed_step_is_replayed_and_its_padding_writes_no_kv(library, llama):
    runner = make_runner(llama, make_kernels, "float16")
    assert runner.pool.isnan().all()
    prompts = make_prompts(1, 3)
    library.calls.clear()
    answers, logprobs = generate_with_logprobs(runner, prompts, [2, 1], chunk=2, hooks=Hooks(runner))
    assert (library.calls["replay"], library.calls["_attend"]) == (2, 0)
    assert (~runner.pool[0, :, 0, 0, :, 0].isnan()).sum() == 2 + 3
    for prompt, answer, actual in zip(prompts, answers, logprobs, strict=True):
        expected = reference_logprobs(llama, prompt + answer[:-1])[len(prompt) - 1 :]
        torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.slow
def test_a_graph_takes_no_step_with_more_tokens_or_sequences_or_much_prefill_attention(llama, monkeypatch):
    def covers(*segments):
        return graphs.covers([whole_segment(0, start, [5] * count, []) for start, count in segments])

    monkeypatch.setattr(cuda_graphs, "_SIZES", [40])
    graphs = make_runner(llama, make_kernels, "float16", max_requests=2)._graphs
    assert covers((0, 39), (10**6, 1)) and covers((10**6, 32))
    assert not (covers((0, 41)) or covers((0, 1), (0, 1), (0, 1)) or covers((10**6, 33)))


@pytest.mark.slow
def test_a_failed_capture_is_reported_and_decoding_goes_on(library, llama, monkeypatch, caplog):
    def refuse(graph, **_):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(torch.cuda, "graph", refuse)
    assert_matches_transformers(make_runner(llama, make_kernels, "float16"), llama, TOLERANCE)
    assert "graph" in caplog.text and "out of memory" in caplog.text and not library.calls["replay"]


def test_float32_is_refused_by_name():
    with pytest.raises(BatonError, match="not float32"):
        make_kernels(torch.float32, AttentionShape(4, 2, 64, 16))


def test_a_step_too_large_for_the_mla_planner_takes_triton():
    prefill = LatentPrefill(replace(latent(512), heads=128), torch.float16, torch.empty(0))
    assert prefill.fits(8192, 256, num_sms=132) and not prefill.fits(16384, 1, num_sms=132)


def test_the_workspace_holds_a_split_prefill_of_llama_70b_on_an_h100():
    tiles, rows = 2 * 132 // 8, 128
    needed = 64 * tiles * rows * (128 + 1) * 4
    assert 128 << 20 < needed <= workspace_bytes(AttentionShape(64, 8, 128, 16), num_sms=132) < 160 << 20


@pytest.mark.slow
def test_adapters_equal_peft_with_decode_replayed(library, llama, tmp_path):
    runner = make_runner(llama, make_kernels, "float16")
    library.calls.clear()
    assert_mixed_batches_match_peft(runner, llama, tmp_path, TOLERANCE, overlap=True)
    assert library.calls["replay"] >= 15 and library.calls["_lora_shrink"]
