"""The Triton kernels of linear layers and experts, at real sizes. Weights are random."""

import pytest
import torch

pytest.importorskip("triton", reason="pip install --no-deps triton")

from baton.kernels.cuda.triton_kernels.moe import TritonExperts
from baton.kernels.cuda.triton_kernels.tiles import Card
from baton.kernels.interface import ClampedSwiGLU
from tests.support import triton_cases as cases

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

GPU, BF16 = torch.device("cuda"), torch.bfloat16


@pytest.fixture
def card():
    return Card.of(GPU)


@pytest.mark.parametrize("kind", cases.KINDS)
def test_a_linear_layer_with_each_tile_and_split(card, kind):
    cases.assert_linear_matches(GPU, BF16, kind, 1000, 2688, [1, 16, 50, 1300], card)


@pytest.mark.parametrize("kind", cases.KINDS)
def test_experts_of_which_another_rank_has_some(card, kind):
    activation, tokens = cases.ACTIVATIONS[cases.KINDS.index(kind) % 4], [1, 40, 300, 2000]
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
