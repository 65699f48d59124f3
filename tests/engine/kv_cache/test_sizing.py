import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from baton.engine.kv_cache.sizing import context_limit, cpu_budget, cuda_budget, pool_pages
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.utils.errors import BatonError

MIB, GIB = 1 << 20, 1 << 30
KV_SPEC = KVCacheSpec(layers=16, kv_heads=8, head_size=128, page_size=16, dtype="bfloat16")  # a page is 1 MiB


def pages(budget, tokens=None, context_tokens=8192, max_requests=256):
    return pool_pages(budget, KV_SPEC, tokens, context_tokens, 512, max_requests)


def on_cpu(setting=None, limit=None, weights=412 * MIB):
    """By default 1 GiB of a 65 GiB host is taken."""
    return cpu_budget(setting, limit, host=65 * GIB, weights=weights, step=100 * MIB)


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (on_cpu(limit=2 * GIB), 1024),
        (on_cpu(setting=3 * GIB), 2048),
        (on_cpu(setting=3 * GIB, limit=8 * GIB), 2048),
        (on_cpu(setting=8 * GIB, limit=2 * GIB), 1024),
        (on_cpu(), 16 * 1024),
        (on_cpu(limit=1000 * GIB), 16 * 1024),
        (on_cpu(weights=60 * GIB + 412 * MIB), 1024),
        (cuda_budget(free=80 * GIB, weights=16 * GIB, step=GIB), 61 * 1024),
    ],
)
def test_the_pool_takes_what_is_left(budget, expected):
    assert pages(budget) == expected


def test_the_pool_holds_no_more_than_requests_can_use():
    assert pages(on_cpu(), context_tokens=100, max_requests=3) == 3 * 7


def test_a_size_that_was_set_is_rounded_up_to_pages_and_otherwise_kept():
    assert pages(on_cpu(), tokens=500, context_tokens=16, max_requests=1) == 32
    assert pages(on_cpu(), tokens=16 * 60 * 1024) == 60 * 1024


HYBRID = structs.replace(KV_SPEC, windows=(1024, 1024, 1024, 0) * 4)  # four groups, whose pages are 1/4 MiB
SLIDING_PAGES = 1024 // 16 + 1 + 512 // 16  # a window, and a step of 512 tokens that begins within a page


def test_a_set_size_buys_the_same_memory_with_sliding_layers_and_a_longer_context():
    count = pool_pages(on_cpu(), HYBRID, 4096, 1 << 17, 512, 256)
    assert count * HYBRID.page_bytes == pages(on_cpu(), 4096) * KV_SPEC.page_bytes
    assert context_limit(HYBRID, count, 1 << 17, 512) == (count - 3 * SLIDING_PAGES) * 16
    assert context_limit(KV_SPEC, count // 4, 1 << 17, 512) == 4096
    with pytest.raises(BatonError, match=r"kv_cache_tokens can be at most 16384\."):
        pool_pages(on_cpu(limit=2 * GIB), HYBRID, 16385, 1 << 17, 512, 256)


def test_sliding_layers_need_only_a_window_and_a_step_for_each_request():
    assert pool_pages(on_cpu(), HYBRID, None, 8192, 512, 3) == 3 * (8192 // 16 + 3 * SLIDING_PAGES)
    sliding = structs.replace(KV_SPEC, windows=(1024,) * 16)
    assert context_limit(sliding, SLIDING_PAGES, 100_001, 512) == 100_001
    assert context_limit(sliding, SLIDING_PAGES - 1, 100_001, 512) == (SLIDING_PAGES - 1) * 16


def test_what_does_not_fit_is_named():
    with pytest.raises(BatonError, match=r"model does not fit.*3,072 MiB for weights.*container's .* is 2,048 MiB"):
        pages(on_cpu(limit=2 * GIB, weights=3 * GIB), tokens=16)
    with pytest.raises(BatonError, match=r"KV pool does not fit; kv_cache_tokens can be at most 16384\."):
        pages(on_cpu(limit=2 * GIB), tokens=16385)


@given(st.integers(1, 4 * GIB), st.none() | st.integers(1, 100_000), st.integers(2, 10_000), st.integers(1, 300))
def test_a_pool_fits_and_so_does_any_size_that_a_refusal_suggests(limit, tokens, context_tokens, max_requests):
    budget = on_cpu(limit=limit)
    try:
        count = pages(budget, tokens, context_tokens, max_requests)
    except BatonError as error:
        if not (suggested := re.search(r"at most (\d+)", str(error))):
            assert limit < GIB + 16 * MIB
            return
        count = pages(budget, int(suggested[1]))
    assert 0 < count * MIB <= limit - GIB
