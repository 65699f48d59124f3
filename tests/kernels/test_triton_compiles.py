"""Each Triton kernel compiles to machine code for A100, H100 and B200, at the sizes of real models. No card is needed.

The kernels are reached through their callers, on tensors with no memory, so what compiles is what a step launches.
"""

# ruff: noqa: F811

import pytest
import torch

pytest.importorskip("triton", reason="pip install --no-deps triton")

from triton.runtime import driver

from baton.kernels.cuda.triton_kernels.activation import activate, add_gated, mul_sigmoid
from baton.kernels.cuda.triton_kernels.matmul import TritonLinear
from baton.kernels.cuda.triton_kernels.matrix_stack import MatrixStack
from baton.kernels.cuda.triton_kernels.mixed_moe import MixedTritonExperts
from baton.kernels.cuda.triton_kernels.moe import TritonExperts
from baton.kernels.cuda.triton_kernels.quantize import quantize_rows
from baton.kernels.cuda.triton_kernels.recurrent import TritonRecurrent
from baton.kernels.cuda.triton_kernels.routing import route
from baton.kernels.cuda.triton_kernels.tiles import GpuInfo, expert_tiles
from baton.kernels.fusions import MatrixPart, MixedExpert
from baton.kernels.interface import ClampedSwiGLU
from baton.kernels.recurrent import RecurrentShape, StateMetadata
from tests.support.triton_cases import ROUTINGS, random_experts, random_matrix, random_recurrent_layer
from tests.support.triton_compile import BF16, META, compiled, empty  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def card(compiled):
    return GpuInfo(132, driver.active.get_current_target().arch)


@pytest.mark.parametrize("kind", ["plain", "fp8 by row", "fp8 by block", "int8 with zeros", "int4 with zeros", "nvfp4"])
def test_a_linear_layer_with_each_tile(compiled, card, kind):
    with META:
        weight = MatrixStack.like(random_matrix(kind, 4096, 14336, BF16), None, 1, META, BF16)
    linear = TritonLinear(weight, BF16, card, None)
    for tile in linear.tiles:
        linear(empty(tile.rows, 14336))
    assert compiled - {"_sum_parts"} == {"_matmul", *["_quantize"] * ("fp8" in kind and card.has_fp8)}


@pytest.mark.parametrize(
    ("kind", "hidden", "inner", "activation"),
    [
        ("mxfp4", 2880, 2880, ClampedSwiGLU(1.702, 7.0)),  # gpt-oss
        ("fp8 by block", 7168, 2048, "silu"),  # DeepSeek V3
        ("fp8 by row", 4096, 1536, "relu2"),
        ("plain", 2048, 768, "gelu_tanh"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_experts_with_each_tile(compiled, card, kind, hidden, inner, activation):
    with META:
        experts = random_experts(kind, 1, hidden, inner, activation, kind == "mxfp4", BF16) * 128
    fused = TritonExperts(experts, range(128), activation, META, BF16, card)
    for tile in expert_tiles(card, fused.up.matmul_path(card)):
        fused(empty(9, hidden), empty(9, 4, dtype=torch.float32), empty(9, 4, dtype=torch.int32), tile.rows)
    assert compiled == {"_sort_pairs", "_matmul", "_sum_parts", *["_quantize"] * ("fp8" in kind and card.has_fp8)}


def test_experts_in_act_order(compiled, card):
    with META:
        up, down = (
            MatrixPart(random_matrix("int4", n, k, BF16), torch.arange(k)) for n, k in [(1536, 2048), (2048, 768)]
        )
    fused = MixedTritonExperts([MixedExpert([up], [down])] * 8, range(8), "silu", META, BF16, card)
    fused(empty(9, 2048), empty(9, 4, dtype=torch.float32), empty(9, 4, dtype=torch.int32))
    assert compiled == {"_sort_pairs", "_gather", "_matmul", "_activate", "_sum_parts"}


def test_routing_activations_and_gates(compiled, card):
    for routing, experts, biased in ROUTINGS.values():
        route(empty(9, experts), routing, empty(experts, dtype=torch.float32) if biased else None)
    activate("relu2", x := empty(9, 28672))
    add_gated(x, x, empty(9, 1))
    mul_sigmoid(x, x)
    for by_block in [False, True] * card.has_fp8:
        quantize_rows(x, "silu", by_block)
    assert compiled == {"_route", "_activate", "_add_gated", "_mul_sigmoid", *["_quantize"] * card.has_fp8}


@pytest.mark.parametrize(
    ("shape", "groups", "delta"),
    [(RecurrentShape(16, 128, 64, 4), 8, False), (RecurrentShape(2, 128, 128, 4), 16, True)],
    ids=["Nemotron-H", "Qwen3-Next"],
)
def test_a_recurrent_layer(compiled, shape, groups, delta):
    kernel = TritonRecurrent(3, META)
    kernel.plan(StateMetadata(*(torch.tensor(each, dtype=torch.int32) for each in ([0, 1, 3], [0, 1], [0, -1, 1]))))
    states = empty(2, groups, shape.state_size, dtype=torch.float32)
    kernel(*random_recurrent_layer(shape, groups, 3, delta, BF16, META), states)
    assert compiled == {"_convolve", "_scan_token", "_scan_chunks", "_norm_and_store_history"}
