"""The Triton kernels at real sizes, and each architecture and format through them. Weights are random."""

import logging
from collections import Counter
from functools import partial

import pytest
import torch

pytest.importorskip("flashinfer", reason="pip install --no-deps flashinfer-python==0.6.18.post1")
pytest.importorskip("triton", reason="pip install --no-deps triton")

from triton import knobs
from triton.runtime.jit import JITFunction

from baton.kernels.cuda.attention import CudaAttention
from baton.kernels.cuda.flashinfer_prefill import prefill_class, workspace_bytes
from baton.kernels.cuda.triton_kernels.tiles import GpuInfo
from baton.kernels.recurrent import RecurrentShape
from baton.kernels.selector import choose_kernels
from tests.support import triton_cases as cases
from tests.support.attention_cases import assert_attention_matches, shape
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gpu_models import EXPERTS, GPU_FORMATS, GPU_MODELS, gpu_format_checkpoint
from tests.support.steps import assert_matches_transformers, generate, make_prompts, make_runner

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


ATTENTION = {
    "llama": (shape(32, 8, 128, 16), 128),
    "FP8": (shape(32, 8, 128, 16, fp8=True), 128),
    "96": (shape(32, 32, 96, 16, window=700), 96),
    "80": (shape(8, 2, 80, 16, fp8=True, soft_cap=30, sinks=True), 20),
    "sinks": (shape(64, 8, 64, 16, sinks=True), 64),
    "sinks and a window": (shape(64, 8, 64, 16, window=128, sinks=True), 64),
    "latent of 256": (shape(32, 1, 320, 16, planes=1, value_size=256), 0),
    "latent in FP8": (shape(16, 1, 576, 16, fp8=True, planes=1, value_size=512), 0),
    **{f"latent of {n} heads": (shape(n, 1, 576, 16, planes=1, value_size=512), 0) for n in (20, 128)},
}


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_in_mixed_steps_over_a_context_long_enough_to_be_split(name, graph):
    (attention, rotated), steps = ATTENTION[name], [[500, 3, 1], [460, 1, 40], [40, 1, 35], [1, 1, 1], [5, 2, 1]]
    workspace = torch.zeros(workspace_bytes(attention, PROCESSORS), dtype=torch.uint8, device=GPU)
    if graph:
        (fused,) = CudaAttention.for_graphs(attention, GPU, PROCESSORS, [512], 999)
    else:
        fused = CudaAttention(
            attention, GPU, PROCESSORS, (kind := prefill_class(attention)) and kind(attention, BF16, workspace)
        )
    options = {"rows": 512 * graph, "norms": name == "llama", "rejected": [20, 0, 3]}
    assert_attention_matches(fused, GPU, BF16, attention, rotated, steps, **options)


@pytest.mark.parametrize(
    ("sizes", "groups", "delta"),
    [(RecurrentShape(16, 128, 64, 4), 8, False), (RecurrentShape(2, 128, 128, 4), 16, True)],
    ids=["Nemotron-H", "Qwen3-Next"],
)
def test_a_recurrent_layer(sizes, groups, delta):
    cases.assert_recurrent_matches(GPU, BF16, sizes, groups, delta, prompt=1000)


@pytest.mark.parametrize("name", GPU_MODELS)
def test_an_architecture_equals_transformers_replayed_and_eager(tmp_path, launches, monkeypatch, caplog, name):
    config, kernels = GPU_MODELS[name]
    runner = make_runner(folder := tiny_checkpoint(tmp_path, **config), flashinfer, "float16")
    assert kernels <= set(launches)
    launches.clear()
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **it: compiled.append(it["repr"]))
    assert_matches_transformers(runner, folder, TOLERANCE, overlap=True)
    assert launches["replay"] == 14 and not launches["_attend"]
    assert_matches_transformers(runner, folder, TOLERANCE, eager=True)
    generate(runner, make_prompts(3, 100), [4, 2], chunk=70, eager=True)
    assert launches["replay"] == 14 and not compiled, "a kernel that is compiled after the start stalls every stream"
    assert not [each for each in caplog.records if each.name.startswith("baton") and each.levelno >= logging.WARNING]


@pytest.mark.parametrize("name", GPU_FORMATS)
def test_a_format_equals_its_library_with_every_step_replayed(tmp_path, launches, monkeypatch, caplog, name):
    monkeypatch.setattr(GpuInfo, "of", lambda _: GpuInfo(PROCESSORS, 80))  # so that activations are not rounded to FP8
    stored, plain = gpu_format_checkpoint(tmp_path, name)
    runner = make_runner(stored, flashinfer, "float16")
    assert_matches_transformers(runner, plain, TOLERANCE, overlap=True)
    assert launches["replay"] == 14 and set(launches) >= EXPERTS
    assert not [each for each in caplog.records if each.name.startswith("baton") and each.levelno >= logging.WARNING]
