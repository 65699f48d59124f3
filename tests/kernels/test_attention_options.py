"""Scales, windows, soft caps and sinks, against their definitions."""

import pytest
import torch

from baton.kernels.interface import AttentionParams, AttentionShape
from baton.kernels.metadata import attention_metadata
from tests.support.steps import BACK_ENDS

HEADS, KV_HEADS, SIZE, PAGE, LENGTH = 4, 2, 16, 4, 23
OPTIONS = [
    AttentionParams(scale=0.7),
    AttentionParams(soft_cap=1.5),
    AttentionParams(sinks=True),
    AttentionParams(5, 0.1, 0.5, True),
]


def by_definition(qkv, params, sinks):
    q, k, v = qkv.view(LENGTH, -1, SIZE).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    result = torch.empty(LENGTH, HEADS, SIZE)
    for token in range(LENGTH):
        seen = slice(max(0, token + 1 - (params.window or LENGTH)), token + 1)
        for head in range(HEADS):
            scores = k[seen, head // 2] @ q[token, head] * (params.scale or SIZE**-0.5)
            weights = (params.soft_cap * (scores / params.soft_cap).tanh() if params.soft_cap else scores).exp()
            total = weights.sum() + (sinks[head].exp() if params.sinks else 0)
            result[token, head] = weights @ v[seen, head // 2] / total
    return result.flatten(1)


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("params", OPTIONS, ids=str)
def test_a_prefill_and_then_decode_steps_which_a_cpu_graph_replays(back_end, params):
    generator, kernels = torch.Generator().manual_seed(0), BACK_ENDS[back_end](torch.float32, None)
    shape, pages = AttentionShape(HEADS, KV_HEADS, SIZE, PAGE), torch.full((6, 2, KV_HEADS, PAGE, SIZE), torch.nan)
    qkv = torch.randn(LENGTH, shape.qkv_size, generator=generator)
    sinks = torch.randn(HEADS, generator=generator) if params.sinks else None

    def planned(start, count):
        table = list(range(-(-(start + count) // PAGE)))
        return [kernels.attention(shape, attention_metadata([start], [count], [table], PAGE))]

    def forward(x, attention):
        return attention[0].attend(attention[0].store(x, pages), pages, params, sinks=sinks)

    results = [forward(qkv[:17].clone(), planned(0, 17))]
    step = forward if back_end == "torch" else kernels.record(forward, qkv[:1], planned(17, 1))
    results += [step(qkv[at : at + 1], planned(at, 1)).clone() for at in range(17, LENGTH)]
    torch.testing.assert_close(torch.cat(results), by_definition(qkv, params, sinks), atol=1e-4, rtol=0)
