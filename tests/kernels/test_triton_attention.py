"""The GPU's attention and norm: their plans, their kernels in Triton's interpreter, and their machine code."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("flashinfer", reason="pip install --no-deps flashinfer-python==0.6.18.post1")
pytest.importorskip("triton", reason="pip install --no-deps triton")

from baton.kernels.cuda.attention import CudaAttention
from baton.kernels.cuda.attention_plan import work_items
from baton.kernels.cuda.flashinfer_prefill import prefill_class
from baton.kernels.cuda.triton_kernels.attention import tilings
from baton.kernels.cuda.triton_kernels.attention_latent import complete_latent_qkv
from baton.kernels.cuda.triton_kernels.norm import add_norm
from baton.kernels.fp8 import FP8
from baton.kernels.interface import RMSNormParams
from baton.kernels.metadata import attention_metadata
from baton.kernels.torch_backend import TorchKernels, rms_norm, rotate
from tests.support.attention_cases import CPU, assert_attention_matches, shape
from tests.support.flashinfer import Library
from tests.support.triton_cases import assert_close
from tests.support.triton_compile import META, compiled, empty  # noqa: F401

HALF, BF16 = torch.float16, torch.bfloat16
ATTENTION = {
    "head size 96 with norms": (shape(2, 2, 96, 16), 96),
    "partial rotary, a window and sinks": (shape(6, 2, 40, 4, window=3, sinks=True), 12),
    "FP8 and a soft cap": (shape(3, 1, 24, 3, fp8=True, scale=0.4, soft_cap=1.5), 24),
    "latent": (shape(3, 1, 320, 16, planes=1, scale=0.1, value_size=256), 0),
    "latent in FP8": (shape(2, 1, 48, 16, fp8=True, planes=1, value_size=40), 0),
}
segments = st.lists(
    st.tuples(st.sampled_from([0, 5, 900, 70_000]), st.sampled_from([1, 1, 2, 5, 32, 33, 200])), min_size=1
)


@pytest.fixture
def launches(monkeypatch):
    return Library(monkeypatch).calls


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_in_prefill_extend_and_decode(launches, name):
    (attention, rotated), dtype = ATTENTION[name], BF16 if name == "latent" else HALF
    fused, steps = CudaAttention(attention, CPU, 1), [[3, 1], [2, 2], [1, 1]]
    assert_attention_matches(fused, CPU, dtype, attention, rotated, steps, norms="norms" in name)
    assert launches == {"_attend": 3, "_store": 3}


@pytest.mark.slow
@pytest.mark.parametrize("params", [{}, {"window": 70}, {"sinks": True}], ids=str)
@pytest.mark.parametrize("rows", [0, 210])
def test_attention_over_several_tiles_blocks_and_splits(launches, params, rows):
    wide = shape(3, 1, 16, 16, **params)
    fused = CudaAttention.for_graphs(wide, CPU, 8, [rows], 99)[0] if rows else CudaAttention(wide, CPU, 8)
    assert_attention_matches(fused, CPU, HALF, wide, 0, [[200, 1], [200, 1], [33, 7], [6, 1]], rows)
    assert launches["_merge"] == (4 if rows else 3)


@pytest.mark.parametrize("rows", [0, 8])
def test_a_step_planned_past_rejected_drafts_is_rewound_on_the_device(launches, rows):
    sliding = shape(2, 1, 16, 4, window=3)
    fused = CudaAttention.for_graphs(sliding, CPU, 1, [rows], 99)[0] if rows else CudaAttention(sliding, CPU, 1)
    assert_attention_matches(fused, CPU, HALF, sliding, 16, [[3, 2], [2, 1]], rows, rejected=[5, 0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attention", "wrapper"),
    [(shape(2, 1, 64, 16, sinks=True), "prefill"), (shape(2, 1, 576, 16, planes=1, value_size=512), "latent")],
    ids=["sinks", "latent"],
)
def test_short_segments_keep_the_decode_kernel_beside_and_between_long_ones(launches, attention, wrapper):
    prefill = prefill_class(attention)(attention, HALF, torch.empty(1 << 20, dtype=torch.uint8))
    fused, steps = CudaAttention(attention, CPU, 1, prefill), [[2, 1, 3, 1, 1], [1, 33, 2, 34, 1]]
    assert_attention_matches(fused, CPU, HALF, attention, 0, steps, rejected=[0, 0, 1, 0, 3])
    assert launches == {"_store": 2, "_attend": 2, wrapper: 1}


@settings(max_examples=40)
@given(segments, st.sampled_from([(32, 8), (7, 1), (128, 1), (4, 4)]))
def test_work_items_cover_each_row_once_for_each_split_and_fit_a_graph(segments, heads):
    attention, group = shape(*heads, 128, 4096), heads[0] // heads[1]
    starts, counts = map(np.array, zip(*segments, strict=True))
    query_starts = counts.cumsum() - counts
    for tiling in tilings(attention, 132):
        items, splits = work_items(tiling, group, query_starts, counts, np.arange(len(counts)), starts + counts)
        covered = np.zeros((counts.sum() * group, splits.max()), int)
        for first, end, sequence, split, total in items:
            assert 0 < end - first <= tiling.rows and total == splits[sequence]
            assert query_starts[sequence] <= first // group and end <= (query_starts + counts)[sequence] * group
            covered[first:end, split] += 1
        assert (covered == (np.arange(splits.max()) < splits.repeat(counts * group)[:, None])).all()
    # A plan asserts that it fits.
    (fixed,) = CudaAttention.for_graphs(attention, CPU, 132, [int(counts.sum())], 18 * len(counts))
    fixed.plan(attention_metadata(starts, counts, [range(-(-end // 4096)) for end in starts + counts], 4096))


def test_a_long_sequence_among_short_ones_gets_the_splits():
    decode, _ = tilings(shape(32, 8, 128, 16), 132)
    lengths = np.array([100] * 63 + [100_000])
    _, splits = work_items(decode, 4, np.arange(64), np.ones(64, int), np.arange(64), lengths)
    assert set(splits[:-1]) == {1} and splits[-1] > 32


@pytest.mark.parametrize(("plus_one", "scale"), [(False, 1.0), (True, 0.5)])
def test_add_and_norm(launches, plus_one, scale):
    torch.manual_seed(0)
    residual, update = torch.randn(2, 3, 100).half()[:, :, :72]
    norm, plain = RMSNormParams(torch.randn(72).half(), 1e-5, plus_one, scale), TorchKernels(CPU, torch.float32)
    assert_close(add_norm(residual, None, norm), plain.add_norm(summed := residual.float(), None, norm), HALF)
    assert_close(add_norm(residual, update, norm), plain.add_norm(summed, update.float(), norm), HALF)
    assert_close(residual, summed, HALF)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_norm_and_rotations_of_mla(launches, interleaved):
    torch.manual_seed(0)
    q_rope, kv, qkv = torch.randn(2, 3, 20).half()[:, :, 8:], torch.randn(2, 52).half(), torch.ones(2, 4, 52).half()
    norm, rotary, positions = (
        RMSNormParams(torch.randn(40).half(), 1e-6),
        torch.randn(9, 12),
        torch.tensor([7, 2]).int(),
    )
    complete_latent_qkv(qkv, q_rope, kv, norm, rotary, positions, interleaved)
    unrotated = torch.cat([q_rope, kv[:, None, 40:]], dim=1).float()
    halves = torch.cat([unrotated[..., ::2], unrotated[..., 1::2]], dim=2) if interleaved else unrotated
    assert_close(qkv[:, :, 40:], rotate(halves, rotary[positions]), HALF)
    assert_close(qkv[:, 3, :40], rms_norm(kv[:, :40].float(), norm), HALF)
    assert (qkv[:, :3, :40] == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "attention",
    [
        shape(32, 8, 128, 16),  # Llama
        shape(32, 32, 96, 16, window=2047, soft_cap=30, sinks=True),  # Phi-3's heads
        shape(16, 2, 256, 16, fp8=True),  # Qwen3-Next
        shape(32, 1, 320, 16, planes=1, value_size=256),  # Mistral 4
        shape(16, 1, 576, 16, planes=1, value_size=512),  # DeepSeek
    ],
    ids=lambda each: str(each.head_size),
)
def test_they_compile(compiled, attention):  # noqa: F811
    (fused,), (params,), size = CudaAttention.for_graphs(attention, META, 132, [40], 9), attention.params, 96
    pages = empty(
        9, attention.planes, attention.kv_heads, 16, attention.head_size, dtype=FP8 if attention.fp8 else BF16
    )
    rotary, norm = empty(99, size, dtype=torch.float32), RMSNormParams(empty(attention.head_size), 1e-5)
    queries = fused.store(empty(40, attention.qkv_size), pages, *[rotary, (norm, norm)] * (attention.planes == 2))
    fused.attend(queries, pages, params, sinks=empty(32, dtype=torch.float32) if params.sinks else None)
    add_norm(empty(3, 2880), empty(3, 2880), RMSNormParams(empty(2880), 1e-5))
    angles, positions = empty(99, 64, dtype=torch.float32), empty(3, dtype=torch.int32)
    complete_latent_qkv(empty(3, 21, 576), empty(3, 20, 64), empty(3, 576), norm, angles, positions, True)
    assert set(compiled) == {"_store", "_attend", "_merge", "_add_norm", "_complete_latent_qkv"}
