"""Each architecture and weight format on the GPU back end: FlashInfer's stand-ins, and Triton's interpreter."""

import pkgutil
from functools import partial

import pytest
import torch

pytest.importorskip("flashinfer", reason="pip install --no-deps flashinfer-python==0.6.18.post1")
pytest.importorskip("triton", reason="pip install --no-deps triton")

from baton.kernels.cuda.flashinfer_backend import FlashInferKernels
from baton.kernels.cuda.triton_kernels.matmul import TritonLinear
from baton.kernels.cuda.triton_kernels.mixed_moe import MixedTritonExperts
from baton.kernels.cuda.triton_kernels.moe import TritonExperts
from baton.quantization.base import DequantizingLinear
from tests.support.checkpoints import reference_logprobs, tiny_checkpoint
from tests.support.flashinfer import Library
from tests.support.gpu_models import EXPERTS, GPU_FORMATS, GPU_MODELS, gpu_format_checkpoint
from tests.support.quantised import quantized_on_load, reachable
from tests.support.steps import generate_with_logprobs, make_prompts, make_runner, one_thread  # noqa: F401

pytestmark = pytest.mark.slow

make_kernels = partial(FlashInferKernels, torch.device("cpu"))
TOLERANCE = 0.03  # of a logprob, in float16
TINY_MAMBA = GPU_MODELS["nemotron 3"][0] | {"hybrid_override_pattern": "M*-", "mamba_num_heads": 2, "n_groups": 1}
QUICK = "gpt-oss", "deepseek v3", "qwen3-next"


def slow_unless_quick(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture(autouse=True)
def library(monkeypatch):
    return Library(monkeypatch)


def run_and_compare(library, folder, reference, **options):
    """Two prompts, a step that mixes a chunk with a decode, and two decode steps. Return the runner."""
    runner, prompts = make_runner(folder, make_kernels, "float16", max_requests=2, **options), make_prompts(2, 9)
    library.calls.clear()
    answers, logprobs = generate_with_logprobs(runner, prompts, [4, 2], overlap=True)
    for prompt, answer, actual in zip(prompts, answers, logprobs, strict=True):
        expected = reference_logprobs(reference, prompt + answer[:-1])[len(prompt) - 1 :]
        torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)
    return runner


@pytest.mark.parametrize("name", slow_unless_quick(GPU_MODELS))
def test_an_architecture_takes_the_fused_kernels_and_is_replayed(library, tmp_path, caplog, name):
    config, kernels = GPU_MODELS[name]
    run_and_compare(library, folder := tiny_checkpoint(tmp_path, **config), folder)
    calls = library.calls
    assert calls["replay"] == 3 and kernels <= set(calls)
    assert not [each for each in caplog.records if each.name == "baton.utils.slow_paths"]


@pytest.mark.parametrize("name", slow_unless_quick(GPU_FORMATS))
def test_a_format_is_dequantized_only_in_registers_and_is_replayed(library, tmp_path, name):
    held = reachable(run_and_compare(library, *gpu_format_checkpoint(tmp_path, name)).model)
    assert library.calls["replay"] == 3 and set(library.calls) >= EXPERTS
    assert {each.up.element for each in held if isinstance(each, TritonExperts)} == {GPU_FORMATS[name]}
    linears = {each.weight.element for each in held if isinstance(each, TritonLinear)}
    assert (GPU_FORMATS[name] in linears) == (name != "gpt-oss")  # It quantizes only its experts.
    assert not any(isinstance(each, DequantizingLinear) for each in held)


def test_weights_quantized_as_they_load_take_the_triton_kernel(library, tmp_path):
    source = tiny_checkpoint(tmp_path / "source", num_hidden_layers=1, intermediate_size=128, dtype="float16")
    plain = quantized_on_load(source, tmp_path / "plain", "int4")
    held = reachable(run_and_compare(library, source, plain, quantization="int4").model)
    elements = sorted(each.weight.element for each in held if isinstance(each, TritonLinear))
    assert elements == ["int4"] * 4 + ["int8"] * 2  # The embedding and the LM head are in int8.
    assert library.calls["replay"] == 3


@pytest.mark.parametrize("name", ["gptq-act-order", "mixed"])
def test_experts_that_gather_their_inputs_or_differ_in_format_are_fused_and_replayed(library, tmp_path, name):
    held = reachable(run_and_compare(library, *gpu_format_checkpoint(tmp_path, name)).model)
    assert library.calls["replay"] == 3 and any(isinstance(each, MixedTritonExperts) for each in held)
    assert not any(isinstance(each, DequantizingLinear) for each in held)


@pytest.mark.parametrize(
    ("module", "function", "model", "fault", "logged"),
    [
        ("triton_kernels.matmul", "matmul", "awq", "raises", "Layers of int4"),
        ("triton_kernels.moe", "sum_parts", "mixtral", "wrong", "Experts of plain"),
        ("linear", "activate", "nemotron-h", "wrong", "with relu2"),
        ("triton_kernels.recurrent.TritonRecurrent", "__call__", "nemotron-h", "wrong", "RECURRENT KERNEL FAILED"),
    ],
)
def test_a_broken_kernel_is_found_at_the_start_and_not_used(
    library, tmp_path, monkeypatch, caplog, fault, module, function, model, logged
):
    def broken(*args, **kwargs):
        if fault == "raises":
            raise OSError("no C compiler")
        return 1.2 * real(*args, **kwargs)

    real = pkgutil.resolve_name(target := f"baton.kernels.cuda.{module}.{function}")
    monkeypatch.setattr(target, broken)
    if model == "awq":
        folder, reference = gpu_format_checkpoint(tmp_path, model)
    else:
        config = GPU_MODELS["mixtral"][0] if model == "mixtral" else TINY_MAMBA
        folder = reference = tiny_checkpoint(tmp_path, **config)
    run_and_compare(library, folder, reference)
    assert logged in caplog.text and "slower path" in caplog.text
    assert ("no C compiler" if fault == "raises" else "differs from plain torch") in caplog.text
