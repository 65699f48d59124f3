"""The LoRA kernels at real sizes. The slots that no row takes are NaN."""

import pytest
import torch

pytest.importorskip("triton", reason="pip install --no-deps triton")

from tests.support.lora_cases import assert_same_addend, filled_lora

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

GPU, BF16, USED = torch.device("cuda"), torch.bfloat16, [0, 3, 6, 7]


def random_slots(rows, run=1):
    choices = torch.tensor([-1, *USED], dtype=torch.int32)
    return choices[torch.randint(len(choices), (rows,))].repeat_interleave(run)[:rows].to(GPU)


@pytest.mark.parametrize(
    ("inputs", "outputs", "rank", "dtype"),
    [(4096, [4096, 1024, 1024], 16, BF16), (14336, [4096], 16, BF16), (1001, [131, 77], 136, torch.float16)],
)
def test_each_row_takes_only_its_own_slot(inputs, outputs, rank, dtype):
    torch.manual_seed(0)
    fused, plain = filled_lora(inputs, outputs, 8, rank, USED, GPU, dtype)
    for rows, run in (1, 1), (29, 1), (300, 1), (3000, 333), (5000, 777):
        x, slots = torch.randn(rows, inputs, device=GPU).to(dtype), random_slots(rows, run)
        x[slots < 0] = torch.nan
        assert_same_addend(result := fused(x, slots), plain, x.nan_to_num(), slots)
        assert all(fused(x, slots).equal(result) for _ in range(5))


def test_a_graph_reads_the_slots_when_it_is_replayed():
    torch.manual_seed(0)
    fused, plain = filled_lora(4096, [4096, 1024, 1024], 8, 16, USED, GPU, BF16)
    x, slots = torch.randn(64, 4096, device=GPU).to(BF16), random_slots(64)
    fused(x, slots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fused(x, slots)
    for _ in range(3):
        slots.copy_(random_slots(64))
        graph.replay()
        assert_same_addend(result, plain, x, slots)
