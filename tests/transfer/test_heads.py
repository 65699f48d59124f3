"""Pages between pools whose ranks split the heads differently."""

import itertools

import numpy as np
import pytest
from msgspec import structs

from baton.protocol.kv_cache_spec import FP8_KV, KVCacheSpec, can_share, heads_of
from baton.transfer.copy_ranges import KVPoolPair
from baton.transfer.head_mapping import routes
from baton.transfer.messages import PeerIdentity, differences

SOURCES, TARGETS = [3, 4, 0], [1, 2, 5]


@pytest.mark.parametrize(("heads", "planes"), [(1, 2), (2, 2), (6, 2), (8, 2), (1, 1), (2, 1)])
def test_each_byte_of_each_rank_is_written_once_and_no_other(heads, planes):
    sizes = [size for size in (1, 2, 3, 4, 6, 8, 12, 16) if can_share(heads, size)]
    whole = np.random.default_rng(0).integers(1, 256, (2, 5, planes, heads, 8), np.uint8)
    expected = np.zeros((2, 7, planes, heads, 8), int)
    expected[:, TARGETS] = whole[:, SOURCES]
    for ours, theirs in itertools.product(sizes, repeat=2):
        kv_spec = KVCacheSpec(
            layers=2, kv_heads=heads, head_size=2, page_size=2, dtype="float16", planes=planes, world_size=ours
        )
        wanted = [expected[:, :, :, heads_of(heads, rank, theirs)].ravel() for rank in range(theirs)]
        pools = [np.zeros_like(each) for each in wanted]
        spans = KVPoolPair(kv_spec.layer_page_bytes, 5, 7).spans(range(2), SOURCES, TARGETS)
        for rank in range(ours):
            source = whole[:, :, :, heads_of(heads, rank, ours)].ravel()
            for route in routes(kv_spec, rank, theirs):
                assert ours != theirs or len(route.spans(spans, kv_spec)) == len(spans), "adjacent pages still merge"
                for span in route.spans(spans, kv_spec):
                    pools[route.target][span.target :][: span.length] += source[span.source :][: span.length]
        assert all(map(np.array_equal, pools, wanted)), (ours, theirs)


def test_peers_may_differ_in_size_but_not_in_scales():
    kv_spec = KVCacheSpec(
        layers=1, kv_heads=2, head_size=2, page_size=2, dtype=FP8_KV, model_dtype="float16", scales=((1.0, 2.0),)
    )

    def against(**changes):
        return differences(
            *(
                PeerIdentity(fingerprint="", transports=(), kv_spec=each)
                for each in (kv_spec, structs.replace(kv_spec, **changes))
            )
        )

    assert against(world_size=4) == []
    assert against(scales=((1.0, 3.0),)) == ["scales is ((1.0, 2.0),) on prefill and ((1.0, 3.0),) on decode"]
    assert against(model_dtype="bfloat16") == ["model_dtype is float16 on prefill and bfloat16 on decode"]
