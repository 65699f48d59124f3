"""The FlashInfer back end and the CUDA graphs, on the CPU, against stand-ins. tests/gpu runs the real ones."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("flashinfer", reason="pip install --no-deps flashinfer-python==0.6.18.post1")
pytest.importorskip("triton", reason="pip install --no-deps triton")

from baton.engine.plan import StepPlan
from baton.engine.sampling.sampler import SamplingMetadata, sample
from baton.kernels.cuda.attention import FlashInferLatentAttention, TritonAttention, attention_kind, workspace_bytes
from baton.kernels.cuda.flashinfer_backend import FlashInferKernels
from baton.kernels.cuda.gemm import Fp8Linear
from baton.kernels.cuda.triton_kernels.matmul import TritonLinear
from baton.kernels.fp8 import FP8
from baton.kernels.interface import AttentionParams, AttentionShape
from baton.kernels.self_test import KernelMismatchError, check_kernels
from baton.protocol.job import SamplingParams
from baton.quantization.fp8 import Fp8Weight
from baton.utils.errors import BatonError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.flashinfer import KERNELS, Graph, Library
from tests.support.lora import assert_mixed_batches_match_peft
from tests.support.quantised import fp8_checkpoint
from tests.support.steps import (
    MODELS,
    Hooks,
    assert_matches_transformers,
    assert_scores_match_transformers,
    generate,
    make_prompts,
    make_runner,
    whole_segment,
)
from tests.support.triton_cases import assert_close

make_kernels = partial(FlashInferKernels, torch.device("cpu"))
TOLERANCE = 0.03  # of a logprob, in float16


@pytest.fixture(autouse=True)
def library(monkeypatch):
    return Library(monkeypatch)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape",
    [
        AttentionShape(9, 3, 64, 16),
        AttentionShape(4, 2, 64, 16, fp8=True),
        AttentionShape(2, 2, 128, 1, frozenset({AttentionParams(), AttentionParams(4096, scale=0.2, soft_cap=2)})),
        AttentionShape(5, 1, 64, 4, frozenset({AttentionParams(4096)})),
    ],
)
def test_every_operation_equals_plain_torch(library, dtype, shape):
    check_kernels(make_kernels(dtype, shape), dtype, shape)
    assert set(library.calls) == {"prefill", "decode", *(kernel.__name__ for kernel in KERNELS)}


@pytest.mark.parametrize("model", MODELS)
def test_a_model_equals_transformers_with_decode_replayed(library, tmp_path, model):
    folder = tiny_checkpoint(tmp_path, **MODELS[model])
    runner = make_runner(folder, make_kernels, "float16")
    library.calls.clear()
    assert_matches_transformers(runner, folder, TOLERANCE, overlap=True)
    assert (library.calls["replay"], library.calls["decode"]) == (10, 0)


def test_scores_equal_transformers_with_decode_replayed(library, llama):
    assert_scores_match_transformers(make_runner(llama, make_kernels, "float16"), llama, TOLERANCE, overlap=True)
    assert library.calls["replay"] >= 10


def test_a_step_takes_the_fused_kernels_and_filters_without_sorting_or_waiting(library, llama):
    runner, sampling = make_runner(llama, make_kernels, "float16"), SamplingParams(top_k=9, top_p=0.9, min_p=0.1)
    library.calls.clear()
    runner.launch(StepPlan([whole_segment(0, 0, [5, 6, 7], [0], sampling)]))()
    layers = runner.kv_spec.layers
    in_each_layer = ["apply_rope_with_cos_sin_cache_inplace", "append_paged_kv_cache", "prefill", "silu_and_mul"]
    once = ["rmsnorm", "top_k_mask_logits", "top_p_renorm_probs"]
    expected = dict.fromkeys(in_each_layer, layers) | dict.fromkeys(once, 1) | {"fused_add_rmsnorm": 2 * layers}
    assert library.calls == expected

    with Graph() as outside_kernels:  # which refuses an operation that waits for the device
        sample(torch.randn(1, 100), [SamplingMetadata(sampling, 0, 0)], runner.kernels)
    assert "argmax" in outside_kernels.names and not {"sort", "topk", "nonzero"} & outside_kernels.names


@pytest.mark.parametrize(("kernel", "name"), [("top_k_mask_logits", "top_k"), ("top_p_renorm_probs", "top_p")])
def test_a_filter_that_keeps_the_wrong_tokens_is_found_at_the_start(library, kernel, name):
    setattr(library, kernel, lambda values, *_, **__: values)
    with pytest.raises(KernelMismatchError, match=name):
        make_kernels(torch.float16, AttentionShape(4, 2, 64, 16))


def test_hooks_keep_a_step_out_of_the_graphs(library, llama):
    runner = make_runner(llama, make_kernels, "float16")
    library.calls.clear()
    assert_matches_transformers(runner, llama, TOLERANCE, hooks=Hooks(runner))
    assert (library.calls["replay"], library.calls["decode"]) == (0, 10 * runner.kv_spec.layers)


def test_a_batch_beyond_the_largest_graph_runs_eagerly(library, llama):
    runner = make_runner(llama, make_kernels, "float16", max_requests=3)
    library.calls.clear()
    assert_matches_transformers(runner, llama, TOLERANCE)
    assert (library.calls["replay"], library.calls["decode"]) == (6, 4 * runner.kv_spec.layers)


def test_padding_writes_only_to_the_scratch_page(library, llama):
    runner = make_runner(llama, make_kernels, "float16")
    generate(runner, make_prompts(1, 1, 1), [2, 2, 2])
    assert library.calls["replay"] == 2
    written = ~runner.pool[0, :, 0, 0, :, 0].isnan()
    assert len(written) == runner.pages + 1
    assert written[:-1].sum() == 6 and written[-1].tolist() == [True, False, False, False]


def test_a_failed_capture_is_logged_and_decoding_goes_on(library, llama, monkeypatch, caplog):
    def refuse(graph, **_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(torch.cuda, "graph", refuse)
    assert_matches_transformers(make_runner(llama, make_kernels, "float16"), llama, TOLERANCE)
    assert "COULD NOT BE CAPTURED" in caplog.text and "no room" in caplog.text


@pytest.mark.slow
def test_a_feed_forward_size_that_flashinfer_would_misalign_takes_triton(library, tmp_path):
    folder = tiny_checkpoint(tmp_path, intermediate_size=100, num_hidden_layers=1)
    assert_matches_transformers(make_runner(folder, make_kernels, "float16"), folder, TOLERANCE)
    assert library.calls["silu_and_mul"] == 0 and library.calls["_activate"]


def test_float32_is_refused_by_name():
    with pytest.raises(BatonError, match="not float32"):
        make_kernels(torch.float32, AttentionShape(4, 2, 64, 16))


def latent(size, **options):
    return AttentionShape(2, 1, size + 64, 16, frozenset({AttentionParams(value_size=size)}), planes=1, **options)


@pytest.mark.parametrize(
    ("shape", "taken", "avoided"),
    [
        (
            AttentionShape(8, 1, 64, 16, frozenset({AttentionParams(128, sinks=True)})),
            {"prefill", "decode", "_merge", "apply_rope_with_cos_sin_cache_inplace"},
            {"_store", "_attend"},
        ),
        (latent(512), {"latent", "_store"}, {"_attend"}),
        pytest.param(latent(512, fp8=True), {"_attend"}, {"latent"}, marks=pytest.mark.slow),
        pytest.param(latent(256), {"_attend"}, {"latent"}, marks=pytest.mark.slow),
        pytest.param(
            AttentionShape(1, 1, 96, 16), {"_store", "_attend"}, {"prefill", "decode"}, marks=pytest.mark.slow
        ),
    ],
    ids=["sinks", "latent", "latent in FP8", "latent of 256", "head size 96"],
)
def test_attention_takes_flashinfer_where_it_has_a_kernel_and_triton_otherwise(library, shape, taken, avoided):
    check_kernels(make_kernels(torch.bfloat16, shape), torch.bfloat16, shape)
    assert taken <= set(library.calls) and not avoided & set(library.calls)


def test_a_step_too_large_for_the_mla_planner_takes_triton():
    shape = replace(latent(512), heads=128)
    assert attention_kind(shape, 8192, 256, num_sms=132) is FlashInferLatentAttention
    assert attention_kind(shape, 16384, 1, num_sms=132) is TritonAttention


def test_the_workspace_holds_a_split_prefill_of_llama_70b_on_an_h100():
    tiles, rows = 2 * 132 // 8, 128
    needed = 64 * tiles * rows * (128 + 1) * 4
    assert 128 << 20 < needed <= workspace_bytes(AttentionShape(64, 8, 128, 16), num_sms=132) < 160 << 20


def test_adapters_equal_peft_with_decode_replayed(library, llama, tmp_path):
    runner = make_runner(llama, make_kernels, "float16")
    library.calls.clear()
    assert_mixed_batches_match_peft(runner, llama, tmp_path, TOLERANCE, overlap=True)
    assert library.calls["replay"] >= 15


@pytest.fixture
def scaled_product(monkeypatch):
    """torch's own checks of shapes, its CUDA source's of strides, and the arithmetic that it documents."""
    real = torch._scaled_mm

    def product(a, b, a_scales, b_scales, out_dtype):
        real(*(each.to("meta") for each in (a, b, a_scales, b_scales)), out_dtype=out_dtype)
        assert a.dtype == b.dtype == FP8 and a.is_contiguous() and b.t().is_contiguous() and b_scales.is_contiguous()
        assert a_scales.t().is_contiguous() and (len(b_scales) == 1 or len(a) % 4 == 0)
        width = a.shape[1] // len(b_scales)
        left, right = a.float() * a_scales.repeat_interleave(width, 1), b.float() * b_scales.repeat_interleave(width, 0)
        return (left @ right).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", product)


@pytest.mark.parametrize("name", ["qwen block", "channel"])
def test_fp8_weights_take_the_scaled_product(library, scaled_product, tmp_path, name):
    stored, dequantised = fp8_checkpoint(tmp_path, name)
    runner = make_runner(stored, make_kernels, "float16")
    assert all(isinstance(layer.self_attn.qkv_proj.kernel, Fp8Linear) for layer in runner.model.layers)
    assert_matches_transformers(runner, dequantised, 0.6)  # its inputs are rounded to FP8 too


@pytest.mark.parametrize(
    "fault", [RuntimeError("not on this card"), lambda a, b, *_, out_dtype: a.to(out_dtype) @ b.to(out_dtype)]
)
def test_a_scaled_product_that_fails_or_is_wrong_gives_way_to_triton(monkeypatch, caplog, fault):
    monkeypatch.setattr(torch, "_scaled_mm", mock.Mock(side_effect=fault))
    weight, x = Fp8Weight(torch.randn(32, 256).to(FP8), torch.rand(32, 2)), torch.randn(3, 256).half()
    layer = weight.linear(make_kernels(torch.float16, AttentionShape(4, 2, 64, 16)))
    assert "slower path" in caplog.text and isinstance(layer, TritonLinear)
    assert_close(layer(x), x.float() @ weight.dequantize(torch.float32).T, torch.float16)
