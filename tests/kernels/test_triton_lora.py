"""The LoRA kernels equal plain torch in Triton's interpreter, and compile for each card."""

import pytest
import torch

pytest.importorskip("triton", reason="pip install --no-deps triton")

from baton.kernels.cuda.triton_kernels.lora import TILES, TritonLoRA
from tests.support.lora_cases import assert_same_addend, filled_lora
from tests.support.triton_compile import compiled  # noqa: F401
from tests.support.triton_interpreter import interpret

CPU, META, BF16, slow = torch.device("cpu"), torch.device("meta"), torch.bfloat16, pytest.mark.slow
ONE_LANE = TILES[-1]._replace(programs=(1, 1))
MIXED = [4, -1, 1, 1, 4, 3, -1]


@pytest.fixture
def launches(monkeypatch):
    names = []
    interpret(monkeypatch, lambda name, compute: names.append(name) or compute())
    return names


@pytest.mark.parametrize(
    ("inputs", "outputs", "rank", "slots", "tile", "dtype"),
    [
        pytest.param(40, [24], 8, [1, -1, 3], TILES[2], BF16, marks=slow),
        pytest.param(600, [136, 8, 8], 8, MIXED * 3, TILES[0], BF16, marks=slow),
        pytest.param(700, [21, 0, 131], 24, MIXED, TILES[1], torch.float16, marks=slow),
        pytest.param(130, [16, 16], 72, [3] * 70 + MIXED, ONE_LANE, BF16, marks=slow),
    ],
    ids=["small", "decode", "odd sizes", "a prompt of a high rank"],
)
def test_each_row_takes_only_its_own_slot(launches, inputs, outputs, rank, slots, tile, dtype):
    fused, plain = filled_lora(inputs, outputs, 5, rank, [1, 3, 4], CPU, dtype)
    x = torch.randn(len(slots), inputs + 3, generator=torch.Generator().manual_seed(1)).to(dtype)[:, :inputs]
    slots = torch.tensor(slots, dtype=torch.int32)
    assert_same_addend(fused(x, slots, tile), plain, x, slots)
    assert launches == ["_lora_shrink", "_lora_expand"]


def test_a_step_with_no_rows_launches_nothing(launches):
    fused = TritonLoRA(16, [8, 8], 2, 8, CPU, BF16)
    assert fused(torch.empty(0, 16, dtype=BF16), torch.empty(0, dtype=torch.int32)).shape == (0, 16)
    assert not launches


@slow
def test_the_trial_takes_each_tile_and_leaves_the_slots_empty(launches):
    fused = TritonLoRA(32, [16], 1, 8, CPU, BF16)
    for actual, expected in fused.self_test():
        assert expected.any() and (actual - expected).abs().max() < 0.02 * expected.abs().max()
    assert len(launches) == 2 * len(TILES) and not fused.downs.any() and not fused.ups.any()


@slow
@pytest.mark.parametrize(("rank", "rows"), [(16, 1), (8, 256), (64, 2048), (512, 8192)])
def test_it_compiles(compiled, rank, rows):  # noqa: F811
    fused = TritonLoRA(4096, [4096, 1024, 1024], 8, rank, META, BF16)
    fused(torch.empty(rows, 4096, dtype=BF16, device=META), torch.empty(rows, dtype=torch.int32, device=META))
    assert compiled == {"_lora_shrink", "_lora_expand"}
