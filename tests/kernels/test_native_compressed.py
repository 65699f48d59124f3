"""Compressed bfloat16 weights take fewer bytes, and give what plain ones give, to the bit."""

import random

import pytest
import torch

from baton.kernels.cpu.backend import NativeKernels, available_levels
from baton.kernels.cpu.packing import pack

BF16 = torch.bfloat16
COMPRESSING = [level for level in available_levels() if level != "portable"]
ODD_VALUES = torch.tensor([0.0, -0.0, 1e-40, -1e-39, 1e-30, 3e38, float("inf"), float("-inf"), float("nan")])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def bits(values):
    return values.view(torch.int32)


def stored_rows(packed, shape):
    indices, out = torch.arange(shape[0]), torch.empty(shape)
    packed.rows(indices.data_ptr(), len(indices), out.data_ptr())
    return out


def assert_lossless(packed, weight):
    assert torch.equal(bits(stored_rows(packed, weight.shape)), weight.view(torch.int16).int() << 16)


def product(packed, x, outputs, threads):
    out = torch.full((len(x), outputs), torch.nan)
    packed.apply(x.data_ptr(), 0, len(x), out.data_ptr(), threads)
    return out


def with_outliers(weight, values, share):
    chosen = torch.rand(weight.shape) < share
    return torch.where(chosen, values[torch.randint(len(values), weight.shape)], weight).to(BF16)


@pytest.mark.parametrize("level", available_levels())
def test_every_bit_pattern_survives_among_its_like_and_among_any(level):
    patterns = torch.arange(2**16).short().view(BF16)
    # In order, the values of a panel are close, so they get codes. Shuffled, they stay plain.
    alike, mixed = patterns.view(-1, 64), patterns[torch.randperm(2**16)].view(-1, 64)
    packed = [pack(level, BF16, weight) for weight in (alike, mixed)]
    assert_lossless(packed[0], alike)
    assert_lossless(packed[1], mixed)
    if level in COMPRESSING:
        assert packed[0].nbytes < 0.8 * alike.nbytes
        assert mixed.nbytes < packed[1].nbytes < 1.04 * mixed.nbytes


@pytest.mark.parametrize("level", available_levels())
def test_weights_of_any_shape_and_scale_survive_with_odd_values(level):
    draw = random.Random(0)
    for _ in range(60):
        shape = 2 * draw.randint(1, 50), draw.choice([draw.randint(1, 40), 4 * draw.randint(1, 150)])
        weight = torch.randn(shape) * 2.0 ** draw.randint(-130, 125)
        weight = with_outliers(weight, ODD_VALUES, draw.choice([0, 1e-3, 1e-2, 0.5]))
        assert_lossless(pack(level, BF16, weight, activation=draw.choice([None, "silu"])), weight)


@pytest.mark.parametrize("level", available_levels())
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 4), (33, 68), (250, 576), (40, 1300)])
def test_products_equal_those_of_plain_weights_in_any_batch(level, outputs, inputs):
    weight = with_outliers(torch.randn(2 * outputs, inputs) / inputs**0.5, torch.tensor([0, 1e-12, 900]), 2e-3)
    bias, x = torch.randn(2 * outputs), torch.randn(131, inputs)
    for layer in (weight[:outputs],), (weight[:outputs], bias[:outputs], "relu2"), (weight, bias, "silu"):
        plain, compressed = (pack(level, BF16, *layer, compress=it) for it in (False, True))
        assert level == "portable" or outputs < 250 or compressed.nbytes < 0.85 * plain.nbytes
        expected = product(plain, x, outputs, 1)
        for rows in [*range(1, 11), 13, 16, 17, 131]:
            for packed in plain, compressed:
                assert torch.equal(bits(product(packed, x[:rows], outputs, 1 + rows % 3)), bits(expected[:rows]))


@pytest.mark.parametrize("level", available_levels())
def test_every_row_is_computed_however_short_the_last_block_of_rows_is(level):
    """Wide inputs give the smallest blocks, and the rounding of their size leaves a last one of any length."""
    weight, x = (torch.randn(32, 2048) / 45).to(BF16), torch.randn(520, 2048)
    for compress in False, True:
        packed = pack(level, BF16, weight, compress=compress)
        expected = torch.cat([product(packed, row, 32, 1) for row in x.split(1)])
        for rows in range(len(x) - 200, len(x)):
            assert torch.equal(product(packed, x[:rows], 32, 1), expected[:rows]), rows


@pytest.mark.parametrize("level", COMPRESSING)
def test_layers_and_experts_take_about_12_bits_a_weight(level):
    native = NativeKernels(BF16, level)
    up, down = (0.02 * torch.randn(512, 512)).to(BF16), (300 * torch.randn(512, 256)).to(BF16)
    up[::32, 7] = 1e4  # An outlier costs only its own block.
    assert 12 < 8 * native.linear(up).packed.nbytes / up.numel() < 12.2
    experts = native.fused_experts([(up, down, None, None)] * 2, range(2), "silu")
    assert 12 < 8 * experts.nbytes / (2 * (up.numel() + down.numel())) < 12.2
