"""Quantized linear layers and fused experts, at every level of the native kernels that this processor can run."""

import dataclasses
import math

import pytest
import torch

from baton.kernels.cpu.backend import NativeKernels, available_levels
from baton.kernels.fp8 import FP8, Fp8Matrix, dequantize
from baton.kernels.interface import AttentionShape, ClampedSwiGLU, Expert, Routing, is_gated
from baton.kernels.metadata import attention_metadata
from baton.kernels.quantized import QuantizedMatrix
from baton.kernels.self_test import KernelMismatchError, check_kernels
from baton.kernels.torch_backend import activate
from baton.kernels.torch_moe import route
from tests.kernels.test_native import assert_close, on_threads, seeded_on_one_thread  # noqa: F401

SWIGLU = ClampedSwiGLU(1.702, 0.8)
# The element, the group size or 0 for all inputs, the scales' dtype, and whether there are zeros and row scales.
QUANTIZED = {
    "int8 by channel": ("int8", 0, torch.float32, False, False),
    "int8 by 128": ("int8", 128, torch.bfloat16, True, False),
    "int8 by 32": ("int8", 32, torch.float16, False, True),
    "int8 by 16": ("int8", 16, torch.float32, True, False),
    "int4 by channel": ("int4", 0, torch.bfloat16, True, False),
    "int4 by 128": ("int4", 128, torch.float16, True, False),
    "int4 by 32": ("int4", 32, torch.bfloat16, False, False),
    "int4 by 48": ("int4", 48, torch.float32, True, True),
    "int4 on load": ("int4", 32, torch.bfloat16, True, False),
    "mxfp4": ("fp4", 32, torch.uint8, False, False),
    "nvfp4": ("fp4", 16, FP8, False, True),
    "fp4 by channel": ("fp4", 0, torch.float32, False, False),
}


@pytest.fixture(params=available_levels())
def native(request):
    return NativeKernels(torch.float32, request.param)


@pytest.fixture(params=available_levels())
def dynamic(request):
    """In 16 bits, quantized layers quantize their activations."""
    return NativeKernels(torch.bfloat16, request.param)


def input_rounding(level, matrix):
    """The inputs that share a scale, and the largest integer that they become. None if they are not rounded."""
    eight = matrix.element == "int8"
    if level == "avx512":
        most, largest = 32 if eight else 64, 127
    elif level == "avx2":
        most, largest = (64, 16383) if eight else (32, 85 if matrix.element == "fp4" else 127)
    elif matrix.element == "int4":
        most, largest = 32, 127
    else:
        return None
    return most if matrix.group_size == matrix.shape[1] else math.gcd(most, matrix.group_size), largest


def rounded_inputs(level, matrix, rows):
    """Random inputs, and what the kernel should round them to. None is near a tie."""
    inputs = matrix.shape[1]
    if not (rounding := input_rounding(level, matrix)):
        return (x := torch.randn(rows, inputs)), x
    size, largest = rounding
    integers = torch.randint(1 - largest, largest, (rows, -(-inputs // size), size)).float()
    noise, units = torch.rand_like(integers) * 0.8 - 0.4, (torch.rand(*integers.shape[:2], 1) * 2 + 0.1) / largest
    integers[:, :, 1], noise[:, :, 1] = largest * noise[:, :, 1].sign(), 0
    return tuple((each * units).flatten(1)[:, :inputs].contiguous() for each in (integers + noise, integers))


def random_matrix(kind, outputs, inputs):
    """It about keeps its inputs' scale."""
    if kind == "float32":
        return torch.randn(outputs, inputs) / inputs**0.5
    if kind == "fp8":
        scales = (torch.rand(outputs, -(-inputs // 128)) + 0.5) / inputs**0.5
        return Fp8Matrix(torch.randn(outputs, inputs).to(FP8), scales)
    element, size, dtype, has_zeros, has_row_scales = QUANTIZED[kind]
    groups, top = (outputs, inputs // (size or inputs)), 256 if element == "int8" else 16
    codes = torch.randint(256, (outputs, inputs if element == "int8" else inputs // 2), dtype=torch.uint8)
    scales, row_scales = (torch.rand(groups) + 0.1) * 4 / top / inputs**0.5, None
    if has_row_scales:
        scales, row_scales = scales * 1000, (torch.rand(outputs) + 0.5) / 1000
    scales = (scales.log2() + 127.5 if dtype == torch.uint8 else scales).to(dtype)
    zeros = torch.randint(top, groups, dtype=torch.uint8) if has_zeros else None
    return QuantizedMatrix(element, codes, scales, size or inputs, zeros, row_scales)


def exact_linear(matrix, bias, activation, x):
    if isinstance(matrix, Fp8Matrix):
        matrix = dequantize(matrix.values, matrix.scales, torch.float32)
    weight = matrix.dequantize(torch.float32) if isinstance(matrix, QuantizedMatrix) else matrix
    sums = x.double() @ weight.double().T + (0 if bias is None else bias)
    return (activate(activation, sums) if activation else sums).float()


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_quantized_layer_equals_the_dequantized_product(native, kind):
    size = QUANTIZED[kind][1]
    for outputs, inputs in (2, size or 2), (38, 3 * size or 70), (250, 1152):
        matrix, bias = random_matrix(kind, outputs, inputs), torch.randn(outputs)
        for options in (None, None), (bias, "relu2"), (bias, SWIGLU):
            layer, x = on_threads(3, native.quantized_linear, matrix, *options), torch.randn(131, inputs)
            whole = on_threads(3, layer, x)
            assert_close(whole, exact_linear(matrix, *options, x))
            for rows in 0, 1, 2, 3, 4, 5, 17:
                assert torch.equal(layer(x[:rows]), whole[:rows])
            assert_close(
                layer(x[:5], bias.repeat(5, 1)), exact_linear(matrix, bias * (1 + bool(options[1])), options[1], x[:5])
            )
            indices = torch.randperm(outputs)
            assert_close(layer.rows(indices), matrix.dequantize(torch.float32, indices), 1e-6)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_in_16_bits_it_is_the_product_with_rounded_inputs_and_a_row_is_the_same_in_any_batch(dynamic, kind):
    size = QUANTIZED[kind][1]
    for outputs, inputs, options in (2, size or 2, None), (38, 3 * size or 70, "relu2"), (250, 1152, SWIGLU):
        matrix, bias = random_matrix(kind, outputs, inputs), torch.randn(outputs) if options else None
        layer, (x, rounded) = (
            dynamic.quantized_linear(matrix, bias, options),
            rounded_inputs(dynamic.level, matrix, 231),
        )
        whole = on_threads(3, layer, x)
        assert_close(whole, exact_linear(matrix, bias, options, rounded))
        for rows in *range(14), 17, 32, 64, 65:
            assert torch.equal(layer(x[rows : 2 * rows]), whole[rows : 2 * rows])
        if bias is not None:
            assert_close(layer(x[:5], bias.repeat(5, 1)), exact_linear(matrix, 2 * bias, options, rounded[:5]))
        indices = torch.randperm(outputs)
        assert_close(layer.rows(indices), matrix.dequantize(torch.float32, indices), 1e-6)


@pytest.mark.parametrize("kind", [each for each in QUANTIZED if each.startswith("int8")])
def test_int16_activations_keep_15_bits(dynamic, kind):
    matrix, x = dataclasses.replace(random_matrix(kind, 70, 384), int16_activations=True), torch.randn(23, 384)
    x[0], matrix.codes[0] = 1, 255
    layer, expected = dynamic.quantized_linear(matrix.to(x.device), None, None), exact_linear(matrix, None, None, x)
    whole = layer(x)
    assert ((whole - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-4
    assert all(torch.equal(layer(x[:rows]), whole[:rows]) for rows in range(10))


@pytest.mark.parametrize("kind", QUANTIZED)
def test_in_16_bits_any_scale_rounds_alike_and_an_outlier_coarsens_only_its_block(dynamic, kind):
    matrix, x = random_matrix(kind, 64, 1152), torch.randn(4, 1152) * torch.tensor([[1], [1e-12], [1e12], [1]])
    outlier = torch.zeros_like(x)
    x[3, :64], outlier[3, 0] = 0, 1e3
    expected = exact_linear(matrix, None, None, x)
    result = dynamic.quantized_linear(matrix, None, None)(x + outlier) - exact_linear(matrix, None, None, outlier)
    assert ((result - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.012


@pytest.mark.parametrize("kind", QUANTIZED)
def test_in_16_bits_the_extreme_codes_and_inputs_do_not_overflow(dynamic, kind):
    matrix, x = random_matrix(kind, 16, 384), torch.tensor([[1.0], [-1]]).repeat(40, 384)
    matrix.codes[:8], matrix.codes[8:] = 0xFF, 0x77 if matrix.element == "fp4" else 0
    for rows in 2, 80:
        expected = exact_linear(matrix, None, None, x[:rows])
        assert_close(dynamic.quantized_linear(matrix, None, None)(x[:rows]), expected, 1e-4)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_quantized_layer_rounds_about_as_float32_does_at_any_scale(native, kind):
    matrix, x = random_matrix(kind, 64, 1152), torch.randn(5, 1152)
    x[0] *= 1e-12
    x[1] *= 1e12
    x[2, ::300] *= 1e4
    x[3] = x[3].relu().square()
    expected = exact_linear(matrix, None, None, x)
    errors = (native.quantized_linear(matrix, None, None)(x) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 4e-6


@pytest.mark.parametrize("kind", QUANTIZED)
def test_the_largest_codes_and_inputs_do_not_overflow(native, kind):
    matrix = random_matrix(kind, 16, 384)
    matrix.codes.fill_(0x77 if matrix.element == "fp4" else 0xFF)
    x = torch.tensor([1, -1, 1 - (64 + 64 * 128) / 2**20, 1 - (65 + 64 * 128) / 2**20])[:, None].repeat(1, 384)
    x[2:, ::16] = 1  # The others then have the extreme low digits.
    assert_close(native.quantized_linear(matrix, None, None)(x), exact_linear(matrix, None, None, x), 1e-4)


@pytest.mark.parametrize("kind", ["int8 by 128", "int4 by 128", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_input_that_is_not_finite_spoils_its_own_row(native, kind, dtype):
    native, x = NativeKernels(dtype, native.level), torch.zeros(4, 256)
    x[0, 5], x[1, 200], x[2, 77] = torch.nan, torch.inf, -torch.inf
    result = native.quantized_linear(random_matrix(kind, 20, 256), None, None)(x)
    assert not result[:3].isfinite().any()
    assert not result[3].any()


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_quantized_weight_stays_as_small_as_it_is_stored(native, kind):
    matrix = random_matrix(kind, 64, 384)
    for kernels in native, NativeKernels(torch.bfloat16, native.level):
        assert kernels.quantized_linear(matrix, None, None).packed.nbytes == matrix.nbytes


def test_a_bad_quantized_weight_is_refused():
    native, good = NativeKernels(torch.float32), random_matrix("int4 by 128", 4, 256)
    for name, changes in [
        ("weight", {"codes": good.codes[:, :64]}),
        ("weight", {"element": "int8"}),
        ("group_size", {"group_size": 8, "scales": torch.ones(4, 32), "zeros": None}),
        ("scales", {"scales": good.scales[:3]}),
        ("scales", {"scales": good.scales.double()}),
        ("zeros", {"zeros": good.zeros[:, :1]}),
        ("zeros", {"element": "fp4"}),
        ("int16_activations", {"int16_activations": True}),
        ("row_scales", {"row_scales": torch.ones(3)}),
    ]:
        with pytest.raises(ValueError, match=f"^{name} must"):
            native.quantized_linear(dataclasses.replace(good, **changes), None, None)


ROUTINGS = [
    Routing(1),
    Routing(24, normalize=False),
    Routing(4, "sigmoid", scale=2.5),
    Routing(5, "sigmoid", False, 1.5, 4, 2),
    Routing(3, "softmax", True, 2.0, 6, 2),
]


@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
def test_routing_matches_plain_torch(routing):
    native, logits = NativeKernels(torch.float32), 2 * torch.randn(200, 24)
    for bias in None, torch.randn(24) / 4:
        weights, chosen = on_threads(3, native.route, logits, routing, bias)
        expected_weights, expected_chosen = route(logits, routing, bias)
        assert torch.equal(chosen.long(), expected_chosen)
        assert_close(weights, expected_weights, 1e-6)


@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
def test_any_logits_choose_different_experts_that_exist(routing):
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 1e30])[torch.randint(5, (50, 24))]
    logits[:3] = torch.tensor([[torch.nan], [-torch.inf], [0]])
    for row in NativeKernels(torch.float32).route(logits, routing)[1].tolist():
        assert len(set(row) & set(range(24))) == routing.top_k


@pytest.mark.parametrize(
    "routing", [Routing(0), Routing(9), Routing(1, groups=3), Routing(5, groups=2), Routing(1, groups=8)]
)
def test_a_routing_that_does_not_fit_is_refused(routing):
    with pytest.raises(ValueError, match="routing must"):
        NativeKernels(torch.float32).route(torch.ones(1, 8), routing)


def random_experts(up_kind, down_kind, activation, biased, size=128, inner=256):
    rows = inner * (1 + is_gated(activation))
    return [
        Expert(
            random_matrix(up_kind, rows, size),
            random_matrix(down_kind, size, inner),
            *([torch.randn(rows), torch.randn(size)] if biased else []),
        )
        for _ in range(5)
    ]


@pytest.mark.parametrize(
    ("up_kind", "down_kind", "activation", "biased"),
    [
        ("float32", "float32", "silu", False),
        ("fp8", "fp8", "gelu_tanh", True),
        ("mxfp4", "mxfp4", SWIGLU, True),
        ("nvfp4", "nvfp4", "relu2", False),
        ("int4 by 128", "float32", "silu", False),
        ("float32", "int8 by channel", "relu2", True),
    ],
)
def test_experts_equal_their_definition_and_a_token_is_the_same_in_any_batch(
    native, up_kind, down_kind, activation, biased
):
    experts, own = random_experts(up_kind, down_kind, activation, biased), range(2, 7)
    kernel, x = native.fused_experts(iter(experts), own, activation), torch.randn(150, 128)
    weights, chosen = native.route(torch.randn(150, 9) + torch.linspace(-1, 1, 9), Routing(3))
    expected = torch.zeros_like(x)
    for number, (up, down, up_bias, down_bias) in zip(own, experts, strict=True):
        results = exact_linear(down, down_bias, None, exact_linear(up, up_bias, activation, x))
        expected += (weights * (chosen == number)).sum(dim=1, keepdim=True) * results
    whole = on_threads(3, kernel, x, weights, chosen)
    assert_close(whole, expected)
    for rows in (slice(count, 2 * count) for count in range(30)):
        assert torch.equal(kernel(x[rows], weights[rows], chosen[rows]), whole[rows])
    elsewhere = torch.tensor([[0, 7, -1]], dtype=torch.int32)
    assert not kernel(x[:1], torch.full((1, 3), torch.nan), elsewhere).any()


@pytest.mark.parametrize(("up_kind", "down_kind"), [("mxfp4", "nvfp4"), ("int4 by 128", "int8 by channel")])
def test_in_16_bits_experts_equal_their_layers_in_any_batch(dynamic, up_kind, down_kind):
    experts, x = random_experts(up_kind, down_kind, "silu", True), torch.randn(150, 128)
    kernel, (weights, chosen) = (
        dynamic.fused_experts(experts, range(5), "silu"),
        dynamic.route(torch.randn(150, 5), Routing(3)),
    )
    expected = torch.zeros_like(x)
    for number, (up, down, up_bias, down_bias) in enumerate(experts):
        results = dynamic.quantized_linear(down, down_bias, None)(dynamic.quantized_linear(up, up_bias, "silu")(x))
        expected += (weights * (chosen == number)).sum(dim=1, keepdim=True) * results
    whole = on_threads(3, kernel, x, weights, chosen)
    assert_close(whole, expected)
    for rows in (slice(count, 2 * count) for count in range(12)):
        assert torch.equal(kernel(x[rows], weights[rows], chosen[rows]), whole[rows])


def test_unlike_experts_and_bad_choices_are_refused():
    native, experts = NativeKernels(torch.float32), random_experts("float32", "float32", "silu", False)
    narrow = random_experts("float32", "float32", "silu", False, inner=32)
    for bad in (
        [],
        experts + narrow,
        [experts[0]._replace(down=narrow[0].down)],
        experts + random_experts("fp8", "fp8", "silu", False),
    ):
        with pytest.raises(ValueError, match="experts must"):
            native.fused_experts(bad, range(len(bad)), "silu")
    kernel, x, chosen = native.fused_experts(experts, range(5), "silu"), torch.ones(2, 128), torch.ones(2, 3).int()
    for name, arguments in [
        ("x", (x[:1], chosen.float(), chosen)),
        ("topk_weights", (x, torch.ones(2, 2), chosen)),
        ("topk_ids", (x, chosen.float(), chosen.long())),
    ]:
        with pytest.raises(ValueError, match=f"^{name} must"):
            kernel(*arguments)


def test_a_workers_check_finds_wrong_experts(native, monkeypatch):
    fused = native.fused_experts
    monkeypatch.setattr(native, "fused_experts", lambda experts, own, _: fused(experts, own, "silu"))
    with pytest.raises(KernelMismatchError, match="experts in int8"):
        check_kernels(native, torch.float32, AttentionShape(2, 1, 8, 4))


def test_a_graph_routes_again_at_each_replay(native):
    experts = native.fused_experts(random_experts("mxfp4", "mxfp4", "silu", False), range(5), "silu")
    router, gate = native.linear(torch.randn(5, 128)), native.linear(torch.randn(1, 128) / 10)
    attention = [native.attention(AttentionShape(1, 1, 2, 4), attention_metadata([0], [2], [[0]], 4))]

    def forward(x, _):
        return native.add_gated(experts(x, *native.route(router(x), Routing(2))), x, gate(x))

    graph = native.record(forward, torch.zeros(2, 128), attention)
    for x in torch.randn(4, 2, 128):
        expected = experts(x, *native.route(router(x), Routing(2))) + x * gate(x).sigmoid()
        assert_close(graph(x, attention), expected)


@pytest.mark.parametrize("blocks", [1, 3])
def test_fp8_is_exact_for_every_value_and_keeps_its_scales_as_they_are(native, blocks):
    values = torch.randint(127, (32, 300), dtype=torch.uint8) | torch.randint(2, (32, 300), dtype=torch.uint8) << 7
    matrix = Fp8Matrix(values.view(FP8), 2.0 ** torch.randint(-12, 12, (32, blocks)))
    layer, weight = (
        native.fp8_linear(*vars(matrix).values(), None, None),
        dequantize(*vars(matrix).values(), torch.float32),
    )
    assert torch.equal(layer(torch.eye(300)), weight.T)
    assert torch.equal(layer.rows(torch.arange(32)), weight)
    assert layer.packed.nbytes == 32 * (300 + 4 * blocks + 4)  # with a bias
