"""The GPU's attention against plain torch. The same cases run in Triton's interpreter and on a card."""

import torch

from baton.kernels.fp8 import FP8
from baton.kernels.interface import AttentionParams, AttentionShape, RMSNormParams
from baton.kernels.metadata import attention_metadata
from baton.kernels.torch_backend import TorchAttention
from baton.protocol.kv_cache_spec import UNSCALED
from tests.support.triton_cases import assert_close

CPU = torch.device("cpu")


def shape(*sizes, fp8=False, planes=2, **params):
    return AttentionShape(*sizes, frozenset({AttentionParams(**params)}), fp8, planes)


def assert_attention_matches(fused, device, dtype, shape, rotated, steps, rows=0, norms=False, rejected=None):
    """Each step has every sequence's number of new tokens. The pages are scattered, and start full of NaN.

    With `rows`, `fused` is for a graph of that size. With `rejected`, the last step is planned that far ahead.
    """
    torch.manual_seed(0)
    (params,), size = shape.params, shape.page_size
    longest = max(map(sum, zip(*steps, strict=True))) + max(rejected or [0])
    tables = torch.randperm(len(steps[0]) * -(-longest // size)).view(len(steps[0]), -1)
    stored, scales = (FP8, (0.3, 0.3 * shape.planes)) if shape.fp8 else (dtype, UNSCALED)
    expected_pages = torch.full((tables.numel(), shape.planes, shape.kv_heads, size, shape.head_size), torch.nan)
    expected_pages = expected_pages.to(stored)
    pages, angles = expected_pages.to(device, copy=True), 3 * torch.randn(longest, rotated // 2)
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1) if rotated else None
    sinks = 2 * torch.randn(shape.heads) if params.sinks else None
    weights, starts = (1 + torch.randn(2, shape.head_size) / 4).to(dtype), torch.zeros(len(tables), dtype=torch.int64)

    def qk_norms(device):
        return norms and tuple(RMSNormParams(it.to(device), 1e-5, bool(n)) for n, it in enumerate(weights))

    def metadata(starts, counts):
        own = [table[: -(-end // size)].tolist() for table, end in zip(tables, starts + counts, strict=True)]
        return attention_metadata(starts.tolist(), counts.tolist(), own, size)

    for step in steps:
        counts, tokens = torch.tensor(step), sum(step)
        plain, qkv = TorchAttention(shape, metadata(starts, counts), CPU), torch.randn(rows or tokens, shape.qkv_size)
        ahead = torch.tensor(rejected, dtype=torch.int32) if rejected and step is steps[-1] else None
        fused.plan(metadata(starts if ahead is None else starts + ahead, counts))
        if ahead is not None:
            fused.rewind(ahead.to(device))
        starts, qkv = starts + counts, qkv.to(dtype)
        expected = plain.store(qkv[:tokens].float(), expected_pages, rotary, qk_norms(CPU), scales)
        queries = fused.store(qkv.to(device), pages, _to(rotary, device), qk_norms(device), scales)
        assert_close(queries[:tokens], expected, dtype)
        # A value that is near a tie may be rounded the other way. FP8's subnormals are 2 ** -9 apart.
        rounding = {"rtol": torch.finfo(stored).eps, "atol": 2**-9 if shape.fp8 else 1e-4, "equal_nan": True}
        torch.testing.assert_close(pages.float().cpu(), expected_pages.float(), **rounding)
        expected = plain.attend(queries[:tokens].float().cpu(), pages.cpu(), params, scales, sinks)
        actual = fused.attend(queries, pages, params, scales, _to(sinks, device))
        used = expected.unflatten(1, (shape.heads, -1))[..., : params.value_size or None]
        assert_close(actual[:tokens], used.flatten(1), dtype)
        assert not actual[tokens:].any()


def _to(tensor, device):
    return None if tensor is None else tensor.to(device)
