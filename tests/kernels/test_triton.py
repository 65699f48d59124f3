"""Each Triton kernel equals plain torch, in Triton's interpreter. tests/gpu runs the same checks on a card."""

from collections import Counter

import pytest
import torch

pytest.importorskip("triton", reason="pip install --no-deps triton")

import triton
import triton.language as tl

from baton.kernels import torch_backend
from baton.kernels.cuda.triton_kernels import moe
from baton.kernels.cuda.triton_kernels.activation import activate
from baton.kernels.cuda.triton_kernels.matmul import SortedTokens, matmul
from baton.kernels.cuda.triton_kernels.matrix_stack import MatrixStack
from baton.kernels.cuda.triton_kernels.recurrent import _invert_unit_lower
from baton.kernels.cuda.triton_kernels.routing import route
from baton.kernels.cuda.triton_kernels.tiles import GpuInfo, expert_tiles
from baton.kernels.interface import Routing
from baton.kernels.recurrent import RecurrentShape
from tests.support import triton_cases as cases
from tests.support.steps import one_thread  # noqa: F401
from tests.support.triton_cases import ACTIVATIONS, CPU, KINDS
from tests.support.triton_interpreter import interpret

HALF, BF16 = torch.float16, torch.bfloat16
AMPERE, HOPPER = GpuInfo(1, 80), GpuInfo(1, 90)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    names = []
    interpret(monkeypatch, lambda name, compute: (names.append(name), compute()))
    return names


@pytest.mark.parametrize("dtype", [HALF, BF16], ids=str)
def test_every_code_of_the_small_floats_is_decoded_exactly(dtype):
    cases.assert_codes_are_decoded(CPU, dtype)


def test_every_float16_is_rounded_to_fp8_as_torch_rounds_it():
    cases.assert_fp8_is_encoded(CPU, block=1 << 16)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation(activation):
    x = 3 * torch.randn(2, 2100, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(activate(activation, x), torch_backend.activate(activation, x))


@pytest.mark.parametrize("kind", KINDS)
def test_a_linear_layer_with_each_tile(kind):
    inputs = 384 if kind in ("int4 with zeros", "int4 in groups of 48") else 160  # The latter ends in part of a tile.
    cases.assert_linear_matches(CPU, BF16 if kind == "mxfp4" else HALF, kind, 70, inputs, [3, 17, 130], AMPERE)


@pytest.mark.parametrize("kind", ["fp8 by row", "fp8 by block"])
def test_a_card_with_fp8_rounds_the_inputs_too(launches, kind):
    cases.assert_linear_matches(CPU, HALF, kind, 70, 160, [3, 17, 130], HOPPER)
    assert launches == ["_quantize", "_matmul"] * 3


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation_is_fused_unless_there_is_an_addend(launches, activation):
    cases.assert_linear_matches(CPU, HALF, "int4", 140, 64, [3], AMPERE, activation)
    assert launches == ["_matmul", "_activate", "_matmul"]


@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize(("size", "activation"), [(40, None), (400, "silu"), (2100, "relu2")])
def test_activations_are_rounded_to_fp8_in_one_launch(launches, size, activation, by_block):
    cases.assert_quantization_matches(CPU, BF16, 5, size, activation, by_block)
    assert launches == ["_quantize"]


def test_sigmoid_gates(launches):
    cases.assert_gates_match(CPU, BF16, 2, 1100)
    assert launches == ["_add_gated", "_mul_sigmoid"]


@pytest.mark.parametrize("name", cases.ROUTINGS)
def test_routing_in_one_launch(launches, name):
    cases.assert_routing_matches(CPU, name, 4)
    assert launches == ["_route"]


def test_of_experts_and_groups_that_tie_the_first_are_chosen():
    weights, ids = route(torch.zeros(1, 12), Routing(5, groups=4, top_groups=2), None)
    assert ids.tolist() == [[0, 1, 2, 3, 4]] and weights.allclose(torch.tensor(0.2))


def test_few_rows_split_the_inputs_to_fill_the_card(launches):
    cases.assert_linear_matches(CPU, HALF, "nvfp4", 20, 2064, [2, 17], GpuInfo(132, 80))
    assert launches == ["_matmul", "_sum_parts"] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_experts_of_which_another_rank_has_some(kind):
    number, dtype = KINDS.index(kind), BF16 if kind in ("plain", "mxfp4") else HALF
    size = {"int4 with zeros": 128, "int4 in groups of 48": 48, "fp8 by block": 144}.get(kind, 32)
    activation, bias = ACTIVATIONS[number % 4], number % 3 == 0
    cases.assert_experts_match(CPU, dtype, kind, activation, bias, 2 * size, size, range(1, 4), 5, 2, [3], AMPERE)


@pytest.mark.parametrize("kind", ["fp8 by row", "fp8 by block"])
def test_experts_on_a_card_with_fp8(launches, kind):
    cases.assert_experts_match(CPU, BF16, kind, "silu", True, 288, 144, range(1, 4), 5, 2, [3], HOPPER)
    assert launches == ["_sort_pairs", "_quantize", "_matmul", "_quantize", "_matmul", "_sum_parts"]


@pytest.mark.parametrize("tokens", [24, 70, 200])
def test_runs_of_several_tiles_and_a_sort_of_several_blocks(monkeypatch, tokens):
    monkeypatch.setattr(moe, "_SORT_BLOCK", 32)
    cases.assert_experts_match(CPU, HALF, "plain", "silu", True, 32, 40, range(4), 4, 2, [tokens], AMPERE)


@pytest.mark.parametrize("count", [3, 12])
def test_the_launches_do_not_depend_on_the_number_of_experts(launches, count):
    cases.assert_experts_match(CPU, HALF, "plain", "relu2", False, 16, 16, range(count), count, 2, [2], AMPERE)
    assert launches == ["_sort_pairs", "_matmul", "_matmul", "_sum_parts"]


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 7])
def test_mixed_experts_take_a_launch_for_each_format_and_not_for_each_expert(launches, count):
    cases.assert_mixed_experts_match(CPU, HALF, 64, 32, count, [3], AMPERE)
    assert Counter(launches) == {"_sort_pairs": 1, "_gather": 3, "_matmul": 7, "_activate": 1, "_sum_parts": 1}


def test_an_expert_that_lies_beyond_4_gib():
    """Only the last expert's memory is ever touched."""
    matrix, count = cases.random_matrix("int8 by row", 64, 512, HALF), 140_000
    stack = MatrixStack.like(matrix, None, count, CPU, HALF)
    stack.put(count - 1, matrix, None)
    ends, x = torch.zeros(count, dtype=torch.int32), torch.randn(1, 512).half()
    ends[-1] = 1
    actual = matmul(
        x, stack, expert_tiles(AMPERE, "dequantized")[0], HALF, None, SortedTokens(torch.zeros(1).int(), ends, 1)
    )
    assert stack.codes.nbytes > 1 << 32
    cases.assert_close(actual, cases.plain_linear(x, matrix, None), HALF)


@pytest.mark.parametrize("delta", [False, True], ids=["Mamba-2", "gated delta net"])
def test_a_recurrent_layer(launches, delta):
    cases.assert_recurrent_matches(CPU, HALF, RecurrentShape(3, 12, 8, 4), 1, delta, prompt=42)
    in_any_mix = ["_convolve", "_scan_token", "_scan_chunks", "_norm_and_store_history"]  # so that a graph holds them
    assert launches[:4] == launches[-4:] == in_any_mix


@pytest.mark.slow
@pytest.mark.parametrize("delta", [False, True], ids=["Mamba-2", "gated delta net"])
def test_a_recurrent_layer_of_several_groups_and_blocks(monkeypatch, delta):
    monkeypatch.setattr("baton.kernels.cuda.triton_kernels.recurrent._BLOCK_CHANNELS", 64)
    cases.assert_recurrent_matches(CPU, BF16, RecurrentShape(2, 16, 40, 3), 2, delta, prompt=8)


@triton.jit
def _invert(matrix):
    at = matrix + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(at, _invert_unit_lower(tl.load(at), 5))


def test_the_delta_rule_stays_precise_when_one_key_repeats():
    matrix = torch.full((32, 32), 0.999)
    expected = (matrix.tril(-1) + torch.eye(32)).double().inverse().float()
    _invert[(1,)](matrix)
    torch.testing.assert_close(matrix, expected)


def test_the_interpreter_catches_an_address_outside_the_arguments():
    with pytest.raises(Exception, match="outside every argument"):
        _invert[(1,)](torch.zeros(33, 32)[:31])
