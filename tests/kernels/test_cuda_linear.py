"""Which kernel a linear layer or a router takes on each card. Triton runs in its interpreter."""

from unittest import mock

import pytest
import torch

pytest.importorskip("triton", reason="pip install --no-deps triton")

from baton.kernels.cuda import linear
from baton.kernels.cuda.linear import CudaLinearKernels
from baton.kernels.cuda.triton_kernels.matmul import TritonLinear
from baton.kernels.cuda.triton_kernels.tiles import GpuInfo, max_rows_for_triton
from baton.kernels.fp8 import FP8, Fp8Matrix
from baton.kernels.interface import Routing
from baton.kernels.torch_backend import activate
from baton.utils import slow_paths
from tests.support import triton_cases as cases
from tests.support.steps import one_thread  # noqa: F401
from tests.support.triton_interpreter import interpret

HALF, MANY_ROWS = torch.float16, 70


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Also stands in for `_scaled_mm`, whose arguments must pass torch's own rules on the meta device."""
    names, real = [], torch._scaled_mm

    def product(a, b, a_scales, b_scales, out_dtype, use_fast_accum):
        names.append("_scaled_mm")
        real(*(each.to("meta") for each in (a, b, a_scales, b_scales)), out_dtype=out_dtype)
        assert a.dtype == b.dtype == FP8 and a.is_contiguous() and b.t().is_contiguous()
        assert a_scales.t().is_contiguous()
        if len(b_scales) == 1:
            assert b_scales.is_contiguous()
        else:
            assert b_scales.t().is_contiguous() and len(b_scales) % 4 == len(a) % 4 == 0 and not use_fast_accum
        width, height = a.shape[1] // len(b_scales), b.shape[1] // b_scales.shape[1]
        right = b.float() * b_scales.repeat_interleave(width, 0).repeat_interleave(height, 1)
        return (a.float() * a_scales.repeat_interleave(width, 1) @ right).to(out_dtype)

    interpret(monkeypatch, lambda name, compute: (names.append(name), compute()))
    monkeypatch.setattr(torch, "_scaled_mm", product)
    monkeypatch.setattr(slow_paths, "_first_details", {})
    return names


def kernels_of(capability):
    with mock.patch.object(GpuInfo, "of", return_value=GpuInfo(1, capability)):
        return CudaLinearKernels(cases.CPU, HALF)


def fp8_layer(kernels, kind, outputs, inputs, activation=None):
    torch.manual_seed(outputs)
    matrix, bias = cases.random_matrix(kind, outputs, inputs, HALF), torch.randn(outputs).half()
    layer = kernels.fp8_linear(matrix.values, matrix.scales, bias, activation)
    return layer, lambda x: cases.plain_linear(x, matrix, bias)


@pytest.mark.parametrize(
    ("capability", "kind", "rows", "expected"),
    [
        (80, "fp8 by row", MANY_ROWS, ["_matmul"]),
        (89, "fp8 by block", MANY_ROWS, ["_quantize", "_matmul"]),
        (90, "fp8 by row", 2, ["_quantize", "_matmul"]),
        (90, "fp8 by row", MANY_ROWS, ["_quantize", "_scaled_mm"]),
    ],
)
def test_an_fp8_layer(launches, capability, kind, rows, expected):
    layer, plain = fp8_layer(kernels_of(capability), kind, 32, 256)
    x, addend = cases.fp8_values(rows, 256, HALF), torch.randn(rows, 32).half()
    launches.clear()
    cases.assert_close(layer(x, addend), plain(x) + addend, HALF)
    assert launches == expected and not slow_paths.slow_paths()


@pytest.mark.parametrize(
    ("cuda", "block_rows", "inputs", "product"),
    [
        ("12.9", 128, 512, "_scaled_mm"),
        ("12.8", 128, 512, "_matmul"),
        ("13.0", 64, 512, "_matmul"),
        ("13.0", 128, 256, "_matmul"),
    ],
)
def test_blocks_take_cublas_if_it_has_them_and_they_are_whole(launches, monkeypatch, cuda, block_rows, inputs, product):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    matrix, x = cases.random_matrix("fp8 by block", 128, inputs, HALF), cases.fp8_values(MANY_ROWS, inputs, HALF)
    matrix = Fp8Matrix(matrix.values, matrix.scales[::block_rows].repeat_interleave(block_rows, 0))
    layer = kernels_of(90).fp8_linear(matrix.values, matrix.scales, None, None)
    launches.clear()
    cases.assert_close(layer(x), cases.plain_linear(x, matrix, None), HALF)
    assert launches == ["_quantize", product] and not slow_paths.slow_paths()


@pytest.mark.parametrize(
    ("capability", "outputs", "inputs", "rows"),
    [
        (90, 4096, 14336, 16),
        (90, 28672, 4096, 64),
        (90, 128256, 4096, 64),
        (90, 1024, 4096, 0),  # too few programs
        (90, 8704, 4096, 0),  # a last wave of four
        (90, 4096, 512, 0),
        (80, 4096, 4096, 0),
    ],
)
def test_where_triton_beats_cublas(capability, outputs, inputs, rows):
    assert max_rows_for_triton(GpuInfo(132, capability), outputs, inputs) == rows


@pytest.mark.slow
def test_a_16_bit_layer_takes_triton_only_for_few_rows(launches):
    weight, x = cases.random_matrix("plain", 128, 2048, HALF), torch.randn(MANY_ROWS, 2048).half()
    layer, expected = kernels_of(90).linear(weight, None, "silu"), activate("silu", cases.plain_linear(x, weight, None))
    for rows, launch in (2, "_matmul"), (MANY_ROWS, "_activate"):
        launches.clear()
        cases.assert_close(layer(x[:rows]), expected[:rows], HALF)
        assert launches == [launch]


def test_an_fp8_mlp_applies_its_activation_as_it_rounds(launches):
    kernels, x = kernels_of(90), cases.fp8_values(MANY_ROWS, 32, HALF)
    up, plain_up = fp8_layer(kernels, "fp8 by row", 96, 32, "silu")
    down, plain_down = fp8_layer(kernels, "fp8 by row", 32, 48)
    expected = plain_down(cases.rounded_to_fp8(activate("silu", up.product(x).float())))
    cases.assert_close(up(x), activate("silu", plain_up(x)), HALF)
    launches.clear()
    cases.assert_close(down.chain(up, x), expected, HALF)
    assert launches == ["_quantize", "_scaled_mm"] * 2
    assert down.chain(lambda it: up(it), x).equal(down(up(x)))  # as with LoRA, which wraps the kernel


@pytest.mark.parametrize(
    "fault", [RuntimeError("not on this card"), lambda a, b, *_, out_dtype, **__: a.to(out_dtype) @ b.to(out_dtype)]
)
def test_a_scaled_product_that_fails_or_is_wrong_is_reported_and_gives_way_to_triton(monkeypatch, fault):
    monkeypatch.setattr(torch, "_scaled_mm", mock.Mock(side_effect=fault))
    (layer, plain), x = fp8_layer(kernels_of(90), "fp8 by row", 32, 64), cases.fp8_values(MANY_ROWS, 64, HALF)
    assert "GEMMs of fp8 [32, 64]" in slow_paths.slow_paths()["kernels"] and isinstance(layer, TritonLinear)
    cases.assert_close(layer(x), plain(x), HALF)


@pytest.mark.parametrize(
    "fault", [None, lambda weights, ids: (2 * weights, ids), lambda weights, ids: (weights, ids // 2)]
)
def test_a_router_with_wrong_weights_or_ids_is_reported_and_not_used(monkeypatch, fault):
    if fault:
        real = linear.route
        monkeypatch.setattr(linear, "route", lambda *args, **kwargs: fault(*real(*args, **kwargs)))
    fused = kernels_of(90).fused_router(16, HALF, Routing(4), torch.zeros(16))
    assert (fused is None) == ("kernels" in slow_paths.slow_paths()) == bool(fault)
