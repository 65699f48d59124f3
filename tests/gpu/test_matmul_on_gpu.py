"""The Triton kernels of linear layers and experts, at real sizes. Weights are random."""

from functools import partial

import pytest
import torch

pytest.importorskip("triton", reason="pip install --no-deps triton")

from baton.kernels.cuda.gemm import Fp8Linear, GemmLinear
from baton.kernels.cuda.linear import CudaLinearKernels
from baton.kernels.cuda.triton_kernels.moe import TritonExperts
from baton.kernels.cuda.triton_kernels.tiles import GpuInfo
from baton.kernels.fp8 import BLOCK, Fp8Matrix, quantize
from baton.kernels.interface import ClampedSwiGLU
from baton.kernels.selector import choose_kernels
from baton.kernels.torch_backend import activate
from baton.utils import slow_paths
from tests.support import triton_cases as cases
from tests.support.checkpoints import reference_logprobs, tiny_checkpoint
from tests.support.quantised import WIDE, fp8_checkpoint, quantized_on_load
from tests.support.steps import generate_with_logprobs, make_prompts, make_runner

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

GPU, BF16 = torch.device("cuda"), torch.bfloat16


@pytest.fixture(autouse=True)
def no_slow_path(monkeypatch):
    monkeypatch.setattr(slow_paths, "_first_details", {})
    yield
    assert not slow_paths.slow_paths()


@pytest.fixture
def card():
    return GpuInfo.of(GPU)


@pytest.mark.parametrize("kind", cases.KINDS)
def test_a_linear_layer_with_each_tile_and_split(card, kind):
    cases.assert_linear_matches(GPU, BF16, kind, 1000, 2688, [1, 16, 50, 100, 200, 1300], card)


@pytest.mark.parametrize(("kind", "outputs"), [("plain", 28672), ("fp8 by row", 1024), ("fp8 by block", 1024)])
def test_a_layer_takes_triton_for_few_rows_and_torch_for_many(card, kind, outputs):
    torch.manual_seed(1)  # With the seed of the load-time check, its inputs would equal the rows of the weight.
    kernels, inputs = CudaLinearKernels(GPU, BF16), 2560
    matrix, bias = cases.random_matrix(kind, outputs, inputs, BF16), torch.randn(outputs).to(BF16)
    if kind == "plain":
        layer = kernels.linear(matrix, bias, "silu")
    else:
        matrix = Fp8Matrix(matrix.values, matrix.scales[::BLOCK].repeat_interleave(BLOCK, 0))
        layer = kernels.fp8_linear(matrix.values, matrix.scales, bias, "silu")
    expected = activate("silu", cases.plain_linear(x := cases.fp8_values(131, inputs, BF16), matrix, bias))
    for rows in 1, 16, 50, 131:
        cases.assert_close(layer(x[:rows].to(GPU)), expected[:rows], BF16)
    if card.capability == 90 and card.num_sms == 132:
        assert type(layer) is (GemmLinear if kind == "plain" else Fp8Linear)


def test_a_long_fp8_sum_of_one_sign_is_not_truncated():
    x = cases.fp8_values(100, 14336, BF16).abs()
    matrix = Fp8Matrix(quantize(100 * torch.randn(8192, 14336, device=GPU).abs(), 1.0), torch.ones(8192, 1, device=GPU))
    layer = CudaLinearKernels(GPU, BF16).fp8_linear(matrix.values, matrix.scales, None, None)
    for rows in 1, 50, 100:
        cases.assert_close(layer(x[:rows].to(GPU)), cases.plain_linear(x[:rows].to(GPU), matrix, None).cpu(), BF16)
    many = x.repeat(3, 1).to(GPU)  # for Triton's largest tile, as the experts of a prompt take
    cases.assert_close(layer.triton(many), cases.plain_linear(many, matrix, None).cpu(), BF16)


@pytest.mark.parametrize("by_block", [False, True])
def test_an_fp8_model_is_close_to_its_dequantized_one(tmp_path, by_block):
    """Its inputs are rounded to FP8 too. In plain torch, that moves a logprob by up to 0.15 on average."""
    if by_block:
        (stored, plain), options = fp8_checkpoint(tmp_path, "qwen block"), {}
    else:
        stored, options = tiny_checkpoint(tmp_path / "source", **WIDE), {"quantization": "fp8"}
        plain = quantized_on_load(stored, tmp_path / "plain", "fp8")
    runner = make_runner(stored, partial(choose_kernels, "flashinfer", "auto"), "float16", **options)
    prompts = make_prompts(1, 23, 100)
    answers, logprobs = generate_with_logprobs(runner, prompts, [14, 10, 6], overlap=True)
    for prompt, answer, actual in zip(prompts, answers, logprobs, strict=True):
        assert (actual - reference_logprobs(plain, prompt + answer[:-1])[len(prompt) - 1 :]).abs().mean() < 0.25


@pytest.mark.parametrize("kind", cases.KINDS)
def test_experts_of_which_another_rank_has_some(card, kind):
    activation, tokens = cases.ACTIVATIONS[cases.KINDS.index(kind) % 4], [1, 40, 200, 2000]
    cases.assert_experts_match(GPU, BF16, kind, activation, True, 768, 384, range(2, 26), 32, 4, tokens, card)


def test_experts_in_act_order_and_in_several_formats(card):
    cases.assert_mixed_experts_match(GPU, BF16, 1152, 384, 7, [1, 16], card)


def test_gpt_oss_experts_whose_stack_is_over_4_gib(card):
    activation, own, x = ClampedSwiGLU(1.702, 7.0), range(600), torch.randn(3, 2880).to(BF16)
    first, last = cases.random_experts("mxfp4", 2, 2880, 2880, activation, True, BF16)
    experts, weights, chosen = [first] * 599 + [last], torch.rand(3, 2), torch.tensor([[0, 599]] * 3).int()
    fused = TritonExperts(experts, own, activation, GPU, BF16, card)
    expected = cases.plain_experts([first, last], [0, 599], activation, x, weights, chosen)
    assert fused.up.codes.nbytes > 1 << 32
    cases.assert_close(fused(x.to(GPU), weights.to(GPU), chosen.to(GPU)), expected, BF16)


@pytest.mark.parametrize("name", cases.ROUTINGS)
def test_routing(name):
    cases.assert_routing_matches(GPU, name, 40)


@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize(("size", "activation"), [(768, None), (14336, "silu")])
def test_activations_are_rounded_to_fp8(card, size, activation, by_block):
    if not card.has_fp8:
        pytest.skip("needs a card with FP8")
    cases.assert_quantization_matches(GPU, BF16, 37, size, activation, by_block)


def test_sigmoid_gates():
    cases.assert_gates_match(GPU, BF16, 37, 2880)


@pytest.mark.parametrize("dtype", [torch.float16, BF16], ids=str)
def test_every_code_of_the_small_floats_is_decoded_exactly(dtype):
    cases.assert_codes_are_decoded(GPU, dtype)


def test_every_float16_is_rounded_to_fp8_as_torch_rounds_it():
    cases.assert_fp8_is_encoded(GPU, block=1024)
