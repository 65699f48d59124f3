"""Pages between pools whose ranks split the heads differently."""

import itertools
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs

from baton.protocol.kv_cache_spec import FP8_KV, KVCacheSpec, StateSpec, can_share, heads_of
from baton.transfer.copy_ranges import KVPoolPair
from baton.transfer.descriptors import descriptors_of
from baton.transfer.head_mapping import RankRoutes, RankWriter
from baton.transfer.messages import PeerIdentity, differences
from baton.transfer.transports.base import TransferError

SOURCES, TARGETS = [3, 4, 0], [1, 2, 5]


@pytest.mark.parametrize(
    ("heads", "planes", "groups"),
    [(1, 2, 0), (2, 2, 0), (6, 2, 0), (8, 2, 0), (1, 1, 0), (2, 1, 0), (2, 2, 8), (4, 2, 4)],
)
def test_each_byte_of_each_rank_is_written_once_and_no_other(heads, planes, groups):
    sizes = [size for size in (1, 2, 3, 4, 6, 8, 12, 16) if can_share(heads, size) and not groups % size]
    rng, state = np.random.default_rng(0), StateSpec(3, groups, 5) if groups else None
    whole, states = (rng.integers(1, 256, shape, np.uint8) for shape in [(2, 5, planes, heads, 8), (3, 4, groups, 20)])
    expected, expected_states = np.zeros((2, 7, planes, heads, 8), int), np.zeros((3, 6, groups, 20), int)
    expected[:, TARGETS], expected_states[1:, 5] = whole[:, SOURCES], states[1:, 2]

    def memory(pages, slots, rank, size):
        own = np.split(slots, size, axis=2)[rank]
        return np.concatenate([pages[:, :, :, heads_of(heads, rank, size)].ravel(), own.ravel()])

    for ours, theirs in itertools.product(sizes, repeat=2):
        kv_spec = KVCacheSpec(
            layers=2,
            kv_heads=heads,
            head_size=2,
            page_size=2,
            dtype="float16",
            planes=planes,
            state=state,
            world_size=ours,
        )
        wanted = [memory(expected, expected_states, rank, theirs) for rank in range(theirs)]
        pools, pair = [np.zeros_like(each) for each in wanted], KVPoolPair(kv_spec.layer_page_bytes, 5, 7, 4, 6)
        spans = pair.spans(range(2), SOURCES, TARGETS) + (pair.state_spans(kv_spec, range(1, 3), 2, 5) if state else [])
        unsharded = descriptors_of(spans)
        assert list(map(tuple, unsharded.T)) == [each for span in spans for each in span.ranges()]
        for rank in range(ours):
            assert ours != theirs or not RankRoutes(kv_spec, pair, rank, theirs).splits_pages
            source = memory(whole, states, rank, ours)
            for target, own in RankRoutes(kv_spec, pair, rank, theirs).descriptors(unsharded):
                assert ours != theirs or own.shape == unsharded.shape, "adjacent pages still merge"
                for start, to, length in own.T:
                    pools[target][to:][:length] += source[start:][:length]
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


@pytest.mark.parametrize("failing", [None, "post", "wait"])
def test_a_rank_posts_to_every_target_before_it_waits_and_waits_for_all_that_it_posted(failing):
    calls = []

    def call(name, target):
        calls.append((name, target))
        if name == failing and target == b"2":
            raise TransferError("lost")
        return lambda: call("wait", target)

    def connect(host, target, link, splits_pages):
        assert splits_pages
        return SimpleNamespace(path=None, post=lambda _: call("post", target))

    kv_spec = KVCacheSpec(layers=1, kv_heads=4, head_size=2, page_size=2, dtype="float16")
    pair, targets = KVPoolPair(kv_spec.layer_page_bytes, 5, 7), [b"0", b"1", b"2", b"3"]
    writer = RankWriter(SimpleNamespace(connect=connect), kv_spec, pair, 0, "", targets, "")
    with pytest.raises(TransferError) if failing else nullcontext():
        writer.write(descriptors_of(pair.spans(range(1), SOURCES, TARGETS)))
    tried, posted = (targets[:3], targets[:2]) if failing == "post" else (targets, targets)
    assert calls[: len(tried)] == [("post", each) for each in tried]
    assert sorted(calls[len(tried) :]) == [("wait", each) for each in posted]
