"""The Triton kernels at real sizes, and each architecture and format through them. Weights are random."""

import logging
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("flashinfer", reason="pip install --no-deps flashinfer-python==0.6.18.post1")
pytest.importorskip("triton", reason="pip install --no-deps triton")

from triton.runtime.jit import JITFunction

from baton.kernels.cuda.triton_kernels.moe import TritonExperts
from baton.kernels.interface import AttentionParams, AttentionShape, ClampedSwiGLU
from baton.kernels.metadata import attention_metadata
from baton.kernels.recurrent import RecurrentShape
from baton.kernels.selector import choose_kernels
from baton.kernels.torch_backend import TorchAttention
from tests.support import triton_cases as cases
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gpu_models import EXPERTS, GPU_FORMATS, GPU_MODELS, gpu_format_checkpoint
from tests.support.steps import assert_matches_transformers, make_runner

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
    pytest.mark.timeout(1800),
]

GPU, BF16, PROCESSORS = torch.device("cuda"), torch.bfloat16, 132
TOLERANCE = 0.03  # of a logprob, in float16
flashinfer = partial(choose_kernels, "flashinfer", "auto")


@pytest.fixture
def launches(monkeypatch):
    """Counts Triton's launches by name, and the graphs replayed."""
    counts, run, replay = Counter(), JITFunction.run, torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(JITFunction, "run", lambda it, *a, **kw: counts.update([it.__name__]) or run(it, *a, **kw))
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda it: counts.update(["replay"]) or replay(it))
    return counts


@pytest.mark.parametrize("kind", cases.KINDS)
def test_a_linear_layer_with_each_tile_and_split(kind):
    cases.assert_linear_matches(GPU, BF16, kind, 1000, 2688, [1, 16, 50, 300], PROCESSORS)


@pytest.mark.parametrize("kind", cases.KINDS)
def test_experts_of_which_another_rank_has_some(kind):
    activation = cases.ACTIVATIONS[cases.KINDS.index(kind) % 4]
    cases.assert_experts_match(GPU, BF16, kind, activation, True, 768, 384, range(2, 26), 32, 4, [1, 40, 300, 2000])


def test_gpt_oss_experts_whose_stack_is_over_4_gib():
    activation, own, x = ClampedSwiGLU(1.702, 7.0), range(600), torch.randn(3, 2880).to(BF16)
    first, last = cases.random_experts("mxfp4", 2, 2880, 2880, activation, True, BF16)
    experts, weights, chosen = [first] * 599 + [last], torch.rand(3, 2), torch.tensor([[0, 599]] * 3)
    fused = TritonExperts(experts, own, activation, GPU, BF16)
    expected = cases.plain_experts([first, last], [0, 599], activation, x, weights, chosen)
    assert fused.up.codes.nbytes > 1 << 32
    cases.assert_close(fused(x.to(GPU), weights.to(GPU), chosen.to(GPU)), expected, BF16)


def shape(*sizes, fp8=False, planes=2, **params):
    return AttentionShape(*sizes, frozenset({AttentionParams(**params)}), fp8, planes)


@pytest.mark.parametrize(
    ("attention", "rotated"),
    [
        (shape(32, 32, 96, 16, window=700), 96),
        (shape(8, 2, 80, 16, fp8=True, soft_cap=30, sinks=True), 20),
        (shape(32, 1, 320, 16, planes=1, value_size=256), 0),
        (shape(16, 1, 576, 16, fp8=True, planes=1, value_size=512), 0),
    ],
    ids=["96", "80", "320", "576"],
)
def test_triton_attention_over_a_context_long_enough_to_be_split(attention, rotated):
    cases.assert_attention_matches(GPU, BF16, attention, rotated, [[1500, 3], [40, 1], [1, 1]], PROCESSORS)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize(
    "attention",
    [
        shape(64, 8, 64, 16, sinks=True),
        shape(64, 8, 64, 16, window=128, sinks=True),
        *(shape(heads, 1, 576, 16, planes=1, value_size=512) for heads in (16, 20, 128)),
    ],
    ids=["sinks", "sinks and a window", "latent of 16 heads", "latent of 20 heads", "latent of 128 heads"],
)
@torch.inference_mode()  # as every step is: the start-up check has made FlashInfer's buffers in that mode
def test_flashinfer_attention_over_a_context_long_enough_to_be_split(launches, attention, count):
    torch.manual_seed(0)
    (params,), table = attention.params, torch.randperm(512).tolist()
    metadata = attention_metadata([8190 - count], [count], [table], 16)
    pages = torch.randn(512, attention.planes, attention.kv_heads, 16, attention.head_size).to(BF16)
    pages[table[-1], :, :, -2:] = torch.nan
    queries = 3 * torch.randn(count, attention.heads, attention.head_size).to(BF16)
    sinks = 12 + 2 * torch.randn(attention.heads) if params.sinks else None  # as large as the other scores' sum
    expected = TorchAttention(attention, metadata, cases.CPU).attend(queries.float(), pages, params, sinks=sinks)
    kernel = flashinfer(BF16, attention).attention(attention, metadata)
    actual = kernel.attend(queries.to(GPU), pages.to(GPU), params, sinks=sinks.to(GPU) if params.sinks else None)
    used = expected.unflatten(1, (attention.heads, -1))[:, :, : params.value_size or None]
    cases.assert_close(actual, used.flatten(1), BF16)
    assert not launches["_attend"]


@pytest.mark.parametrize(
    ("sizes", "groups", "delta"),
    [(RecurrentShape(16, 128, 64, 4), 8, False), (RecurrentShape(2, 128, 128, 4), 16, True)],
    ids=["Nemotron-H", "Qwen3-Next"],
)
def test_a_recurrent_layer(sizes, groups, delta):
    cases.assert_recurrent_matches(GPU, BF16, sizes, groups, delta, prompt=1000)


@pytest.mark.parametrize("name", GPU_MODELS)
def test_an_architecture_equals_transformers_with_decode_replayed(tmp_path, launches, caplog, name):
    config, kernels = GPU_MODELS[name]
    runner = make_runner(folder := tiny_checkpoint(tmp_path, **config), flashinfer, "float16")
    launches.clear()
    assert_matches_transformers(runner, folder, TOLERANCE, overlap=True)
    assert launches["replay"] == 10 and kernels - {"prefill", "latent"} <= set(launches)
    assert not [each for each in caplog.records if each.name.startswith("baton") and each.levelno >= logging.WARNING]


@pytest.mark.parametrize("name", GPU_FORMATS)
def test_a_format_equals_its_library_with_decode_replayed(tmp_path, launches, monkeypatch, caplog, name):
    monkeypatch.setattr(torch, "_scaled_mm", mock.Mock(side_effect=RuntimeError("as on an A100")))
    stored, plain = gpu_format_checkpoint(tmp_path, name)
    runner = make_runner(stored, flashinfer, "float16")
    launches.clear()
    assert_matches_transformers(runner, plain, TOLERANCE, overlap=True)
    assert launches["replay"] == 10 and set(launches) >= EXPERTS
    assert all("as on an A100" in each for each in caplog.messages if "slower path" in each)
