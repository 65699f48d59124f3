"""Every level of the native kernels that this processor can run, against plain torch."""

import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest
import torch

from baton.kernels.cpu.backend import NativeKernels, available_levels
from baton.kernels.cpu.packing import STORAGE_DTYPES
from baton.kernels.interface import AttentionParams, AttentionShape, ClampedSwiGLU, RMSNormParams
from baton.kernels.metadata import AttentionMetadata
from baton.kernels.torch_backend import TorchKernels
from baton.protocol.kv_cache_spec import UNSCALED
from baton.utils.errors import BatonError

PLAIN = TorchKernels(torch.device("cpu"), torch.float32)
NAN = float("nan")


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=STORAGE_DTYPES, ids=STORAGE_DTYPES.values())
def dtype(request):
    return request.param


@pytest.fixture(params=available_levels())
def level(request):
    return request.param


@pytest.fixture
def native(dtype, level):
    return NativeKernels(dtype, level)


@pytest.fixture
def rounds(dtype, level):
    """Whether products round their activations to bfloat16."""
    return level == "avx512" and dtype is torch.bfloat16


def on_threads(threads, function, *arguments):
    torch.set_num_threads(threads)
    result = function(*arguments)
    torch.set_num_threads(1)
    return result


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def make_batch(sequences, page_size):
    """Sequences of (cached, new) tokens on scattered pages. Returns the batch and a pool size with pages to spare."""
    lengths = [cached + new for cached, new in sequences]
    counts = [-(-length // page_size) for length in lengths]
    pool_pages = sum(counts) + 3
    pages = torch.randperm(pool_pages)[: sum(counts)]
    positions = [torch.arange(cached, cached + new) for cached, new in sequences]
    slots = [t[p // page_size] * page_size + p % page_size for t, p in zip(pages.split(counts), positions, strict=True)]
    batch = AttentionMetadata(
        positions=torch.cat(positions).int(),
        slots=torch.cat(slots).int(),
        query_starts=torch.tensor([0, *accumulate(new for _, new in sequences)]).int(),
        page_starts=torch.tensor([0, *accumulate(counts)]).int(),
        pages=pages.int(),
        kv_lengths=torch.tensor(lengths).int(),
        sequence_positions=torch.cat(positions).int(),
    )
    return batch, pool_pages


def make_pool(shape, batch, pool_pages, dtype):
    """NaN everywhere but in the tokens that were cached before this step."""
    pool = torch.full((pool_pages, shape.planes, shape.kv_heads, shape.page_size, shape.head_size), NAN, dtype=dtype)
    cached = batch.kv_lengths - batch.query_starts.diff()
    for table, count in zip(batch.pages.split(batch.page_starts.diff().tolist()), cached.tolist(), strict=True):
        positions = torch.arange(count)
        entries = torch.randn(count, shape.planes, shape.kv_heads, shape.head_size).to(dtype)
        pool[table[positions // shape.page_size], :, :, positions % shape.page_size] = entries
    return pool


def make_rotary(positions, head_size):
    angles = torch.rand(positions, head_size // 2) * 7
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def make_qkv(shape, batch):
    return torch.randn(len(batch.positions), shape.qkv_size)


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (7, 3), (33, 65), (96, 64), (250, 577), (50, 2100)])
def test_linear_layers_match_plain_torch(native, dtype, rounds, outputs, inputs):
    gate, up = (torch.randn(2, outputs, inputs) / inputs**0.5).to(dtype)
    bias = torch.randn(2 * outputs).to(dtype)
    both = torch.cat([gate, up])
    for weights in [
        [gate],
        [gate, bias[:outputs]],
        [both, None, "silu"],
        [both, bias, "silu"],
        [both, bias, "gelu_tanh"],
        [both, bias, ClampedSwiGLU(1.702, 0.8)],
        [gate, bias[:outputs], "relu2"],
    ]:
        layer, reference = on_threads(3, native.linear, *weights), PLAIN.linear(*weights)
        for rows in [*range(10), 13, 16, 17, 131]:
            x = torch.randn(rows, inputs)
            expected = reference(x.bfloat16().float() if rounds else x)
            for threads in (1, 3):
                assert_close(on_threads(threads, layer, x), expected)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", ClampedSwiGLU(1.702, 7.0)], ids=str)
def test_the_gate_takes_extreme_values(native, dtype, activation):
    x = torch.tensor([-1e30, -1e4, -100, -88, -20, -1, 0, 1, 20, 88, 100, 1e4, 1e15, NAN]).bfloat16().float()[:, None]
    one = torch.ones(1, 1, dtype=dtype)
    bias = torch.tensor([0, 1], dtype=dtype)
    actual, expected = (kernels.linear(torch.cat([one, 0 * one]), bias, activation)(x) for kernels in (native, PLAIN))
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_rows_are_exact_for_every_kind_of_value(native, dtype):
    every_pattern = torch.arange(-(2**15), 2**15).short().view(torch.float16 if dtype is torch.float32 else dtype)
    weight = torch.cat([every_pattern, every_pattern[:1]]).to(dtype).repeat(3)[: 257 * 255].view(257, 255)
    indices = torch.cat([torch.randperm(257), torch.tensor([0, 0])])
    torch.testing.assert_close(
        native.linear(weight).rows(indices), weight[indices].float(), atol=0, rtol=0, equal_nan=True
    )


def test_large_weights_outlive_their_neighbours():
    """Small weights share 64 MiB blocks of memory, and large ones have their own."""
    native, x = NativeKernels(torch.float32), torch.ones(1, 1024)
    sizes = [3500] * 6 + [5000]
    layers = {value: native.linear(torch.full((size, 1024), float(value))) for value, size in enumerate(sizes)}
    del layers[0], layers[5]
    for value, layer in layers.items():
        assert torch.equal(layer(x), torch.full((1, sizes[value]), 1024.0 * value))


def test_a_layer_takes_strided_tensors_and_keeps_no_view(native, dtype):
    weight, x = torch.randn(20, 40).to(dtype).T, torch.randn(20, 5).bfloat16().float().T
    layer, expected = native.linear(weight), PLAIN.linear(weight)(x)
    weight.zero_()
    assert_close(layer(x), expected)


@pytest.mark.parametrize(("rows", "size"), [(0, 8), (1, 1), (3, 37), (100, 576)])
@pytest.mark.parametrize("threads", [1, 3])
def test_add_norm_matches_plain_torch(level, rows, size, threads):
    native, norm = NativeKernels(torch.float32, level), RMSNormParams(torch.randn(size), 1e-2)
    for update in (None, torch.randn(rows, size)):
        residual = torch.randn(rows, size)
        expected_residual = residual.clone()
        expected = PLAIN.add_norm(expected_residual, update, norm)
        assert_close(on_threads(threads, native.add_norm, residual, update, norm), expected)
        assert torch.equal(residual, expected_residual)


@pytest.mark.parametrize(("rows", "size"), [(0, 8), (3, 37), (100, 576)])
def test_sigmoid_gates_match_plain_torch(level, rows, size):
    native, (x, update, gate) = NativeKernels(torch.float32, level), torch.randn(3, rows, size)
    assert_close(on_threads(3, native.mul_sigmoid, x.clone(), 50 * gate), PLAIN.mul_sigmoid(x.clone(), 50 * gate))
    for each in None, gate[:, :1].contiguous():
        assert_close(on_threads(3, native.add_gated, x.clone(), update, each), PLAIN.add_gated(x.clone(), update, each))


MIXED = [(0, 1), (0, 2), (300, 1), (0, 131), (17, 3), (95, 40), (31, 1), (32, 1), (200, 17)]


@pytest.mark.parametrize(
    ("shape", "sequences"),
    [
        (AttentionShape(9, 3, 64, 16), MIXED),
        (AttentionShape(9, 3, 64, 16), [(1000, 1)]),
        (AttentionShape(2, 2, 16, 1), MIXED),
        (AttentionShape(4, 2, 24, 5), MIXED),
        (AttentionShape(7, 1, 80, 256), MIXED),
        (AttentionShape(8, 2, 128, 32), MIXED),
        (AttentionShape(19, 1, 2, 7), MIXED),
        (AttentionShape(5, 1, 72, 16, planes=1), MIXED),
    ],
    ids=lambda value: "x".join(map(str, dataclasses.astuple(value)[:4])) if dataclasses.is_dataclass(value) else "",
)
@pytest.mark.parametrize("normed", [False, True])
def test_attention_matches_plain_torch(native, dtype, rounds, shape, sequences, normed):
    batch, pool_pages = make_batch(sequences, shape.page_size)
    before, qkv = make_pool(shape, batch, pool_pages, dtype), make_qkv(shape, batch)
    rotary = make_rotary(int(batch.kv_lengths.max()), shape.head_size // 8 * 2 if normed else shape.head_size)
    norms = (
        (RMSNormParams(torch.rand(shape.head_size) + 0.5, 0.1), RMSNormParams(torch.rand(shape.head_size), 0.2))
        if normed
        else None
    )
    attention, reference = native.attention(shape, batch), PLAIN.attention(shape, batch)
    expected_pool = before.clone()
    expected_queries = reference.store(qkv.clone(), expected_pool, rotary, norms)

    threads = 3 if normed else 1
    pool = before.clone()
    queries = on_threads(threads, attention.store, qkv, pool, rotary, norms)
    torch.testing.assert_close(pool, expected_pool, equal_nan=True)
    others = AttentionParams(scale=0.05, soft_cap=50), AttentionParams(sinks=True), AttentionParams(33, None, 1.5, True)
    for params in [*map(AttentionParams, (0, 1, 33, 150, 2**40)), *others]:
        sinks = 4 * torch.randn(shape.heads) if params.sinks else None
        # The reference reads the same pool, since a key may have been rounded the other way.
        expected = reference.attend(expected_queries, pool, params, sinks=sinks)
        actual = on_threads(threads, attention.attend, queries, pool, params, UNSCALED, sinks)
        assert_close(actual, expected, 1e-2 if rounds else 2e-5)


def test_attention_takes_scores_far_apart(native, dtype):
    """Each query matches one key overwhelmingly, so it must return that key's value."""
    shape = AttentionShape(1, 1, 64, 16)
    keys, values = torch.randn(2, 300, 64).sign()
    wanted = (torch.rand(300) * torch.arange(300)).long()
    qkv = torch.cat([1000 * keys[wanted], keys, values], dim=1)
    rotary = torch.cat([torch.ones(300, 32), torch.zeros(300, 32)], dim=1)
    batch, pool_pages = make_batch([(0, 300)], 16)
    pool = make_pool(shape, batch, pool_pages, dtype)
    prefill = native.attention(shape, batch)
    assert_close(prefill.attend(prefill.store(qkv, pool, rotary, None), pool, AttentionParams(0)), values[wanted])
    last = dataclasses.replace(
        batch,
        positions=batch.positions[-1:],
        sequence_positions=batch.positions[-1:],
        slots=batch.slots[-1:],
        query_starts=torch.tensor([0, 1]).int(),
    )
    assert_close(native.attention(shape, last).attend(qkv[-1:], pool, AttentionParams(0)), values[wanted[-1:]])


def test_values_are_rounded_as_torch_rounds_them(native, dtype):
    shape = AttentionShape(1, 1, 256, 16)
    batch, pool_pages = make_batch([(0, 2048)], 16)
    # Every exponent and sign, with ties for both 16-bit types and their neighbours.
    values = ((torch.arange(2048 * 256) << 13) + torch.randint(3, (2048 * 256,)) * 4096).int()
    values = (values + torch.randint(-1, 2, values.shape).int()).view(torch.float32).view(2048, 256)
    pool = make_pool(shape, batch, pool_pages, dtype)
    qkv = torch.cat([torch.zeros(2048, 512), values], dim=1)
    native.attention(shape, batch).store(qkv, pool, make_rotary(2048, 256), None)
    stored = pool[batch.slots // 16, 1, 0, batch.slots % 16]
    torch.testing.assert_close(stored, values.to(dtype), atol=0, rtol=0, equal_nan=True)


def test_auto_takes_the_best_level():
    levels = available_levels()
    assert levels == ["avx512", "avx2", "portable"][-len(levels) :]
    assert ("avx2" in levels) == (torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"))
    assert ("avx512" in levels) == torch.cpu._is_avx512_bf16_supported()
    assert NativeKernels(torch.bfloat16).name == f"native ({levels[0]})"


@pytest.mark.parametrize("missing", sorted({"avx512", "avx2", "sse9"} - set(available_levels())))
def test_a_missing_level_is_refused_by_name(missing):
    with pytest.raises(BatonError, match=missing):
        NativeKernels(torch.float32, missing)


def test_an_unknown_dtype_is_refused_by_name():
    with pytest.raises(BatonError, match="float64"):
        NativeKernels(torch.float64)


def test_bad_tensors_are_refused():
    native, weight, x = NativeKernels(torch.float32), torch.ones(4, 8), torch.ones(2, 8)
    layer, norm = native.linear(weight), RMSNormParams(torch.ones(8), 1e-5)
    for name, call in [
        ("weight", lambda: native.linear(weight.half())),
        ("weight", lambda: native.linear(weight[:0])),
        ("bias", lambda: native.linear(weight, torch.ones(3))),
        ("bias", lambda: native.linear(weight, torch.ones(2), "silu")),
        ("weight", lambda: native.linear(weight[:3], None, "silu")),
        ("x", lambda: layer(x[:, :7])),
        ("x", lambda: layer(x.half())),
        ("x", lambda: layer(x.to("meta"))),
        ("indices", lambda: layer.rows(torch.tensor([0]).int())),
        ("residual", lambda: native.add_norm(torch.ones(8, 2).T, None, norm)),
        ("update", lambda: native.add_norm(x, x[:1], norm)),
        ("weight", lambda: native.add_norm(x, None, RMSNormParams(torch.ones(7), 1e-5))),
    ]:
        with pytest.raises(ValueError, match=f"{name} must"):
            call()
    for row in (-1, 4):
        with pytest.raises(IndexError, match=f"no row {row}"):
            layer.rows(torch.tensor([0, row]))


@pytest.mark.parametrize(
    ("field", "index", "value"),
    [
        ("positions", 0, -1),
        ("positions", 3, 1000),
        ("slots", 1, -1),
        ("slots", 1, 1000),
        ("query_starts", 0, 1),
        ("query_starts", 1, 9),
        ("query_starts", 2, 9),
        ("page_starts", 1, -1),
        ("page_starts", 2, 9),
        ("pages", 0, -1),
        ("pages", 0, 1000),
        ("kv_lengths", 0, 2),
        ("kv_lengths", 1, 1000),
    ],
)
def test_bad_indices_are_refused(field, index, value):
    shape = AttentionShape(2, 1, 8, 4)
    batch, pool_pages = make_batch([(2, 3), (6, 1)], 4)
    pool, qkv = make_pool(shape, batch, pool_pages, torch.float32), make_qkv(shape, batch)
    getattr(batch, field)[index] = value
    with pytest.raises(ValueError, match=field):
        NativeKernels(torch.float32).attention(shape, batch).store(qkv, pool, make_rotary(7, 8), None)
    with pytest.raises(ValueError, match=field):
        NativeKernels(torch.float32).attention(shape, batch).attend(qkv, pool, AttentionParams(0))


def test_bad_attention_arguments_are_refused():
    native, shape = NativeKernels(torch.float32), AttentionShape(2, 1, 8, 4)
    batch, pool_pages = make_batch([(2, 3)], 4)
    pool, qkv, rotary = make_pool(shape, batch, pool_pages, torch.float32), make_qkv(shape, batch), make_rotary(5, 8)
    attention, short_norm = native.attention(shape, batch), RMSNormParams(torch.ones(4), 1e-5)
    for name, call in [
        ("kv_heads", lambda: native.attention(AttentionShape(3, 2, 8, 4), batch)),
        ("head_size", lambda: native.attention(AttentionShape(2, 1, 7, 4), batch)),
        ("page_size", lambda: native.attention(AttentionShape(2, 1, 8, 0), batch)),
        ("qkv", lambda: attention.store(qkv[:2], pool, rotary, None)),
        ("pages", lambda: attention.store(qkv, pool.half(), rotary, None)),
        ("rotary", lambda: attention.store(qkv, pool, rotary[:4], None)),
        ("rotary", lambda: attention.store(qkv, pool, make_rotary(5, 10), None)),
        ("sinks", lambda: attention.attend(qkv, pool, AttentionParams(sinks=True), sinks=torch.ones(3))),
        ("head norm", lambda: attention.store(qkv, pool, rotary, (short_norm, short_norm))),
        ("queries", lambda: attention.attend(qkv[:2], pool, AttentionParams(0))),
        ("pages", lambda: attention.attend(qkv, pool[:, :, :, :2], AttentionParams(0))),
        ("window", lambda: attention.attend(qkv, pool, AttentionParams(-1))),
    ]:
        with pytest.raises(ValueError, match=name):
            call()


def test_callers_may_overlap_and_threads_may_outnumber_cores():
    layer, x = NativeKernels(torch.float32).linear(torch.randn(1024, 256)), torch.randn(3, 256)
    expected = layer(x)

    def repeat(threads):
        return all(torch.equal(on_threads(threads, layer, x), expected) for _ in range(300))

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(repeat, [2, 5, 16]))


def test_idle_threads_sleep():
    on_threads(4, NativeKernels(torch.float32).linear(torch.ones(1024, 256)), torch.ones(3, 256))
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.03


@pytest.mark.parametrize("shape", [AttentionShape(9, 3, 64, 16), AttentionShape(4, 4, 24, 5)], ids=["gqa", "mha"])
@pytest.mark.parametrize(("cached", "window"), [(0, 0), (120, 0), (2040, 0), (290, 300)])
def test_a_token_attends_alike_with_its_drafts_and_alone(level, shape, cached, window):
    native, new, params = NativeKernels(torch.bfloat16, level), 17, AttentionParams(window)
    batch, pool_pages = make_batch([(cached, new), (500, 1)], shape.page_size)
    pool, qkv = make_pool(shape, batch, pool_pages, torch.bfloat16), make_qkv(shape, batch)
    attention = native.attention(shape, batch)
    together = on_threads(3, attention.attend, attention.store(qkv, pool), pool, params)
    reference = PLAIN.attention(shape, batch)
    assert_close(together, reference.attend(reference.store(qkv, pool), pool, params))
    for token in range(new):
        own = slice(token, token + 1)
        alone = AttentionMetadata(
            positions=batch.positions[own],
            slots=batch.slots[own],
            query_starts=torch.tensor([0, 1]).int(),
            page_starts=batch.page_starts[:2],
            pages=batch.pages[: batch.page_starts[1]],
            kv_lengths=batch.positions[own] + 1,
            sequence_positions=batch.positions[own],
        )
        assert torch.equal(native.attention(shape, alone).attend(qkv[own], pool, params), together[own])
