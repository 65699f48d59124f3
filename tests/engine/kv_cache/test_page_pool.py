import pytest

from baton.engine.kv_cache.allocator import PageAllocator
from baton.engine.kv_cache.page_pool import PagePool
from baton.protocol.wire import PageCounts


def cache(pool, *hashes):
    block_table = pool.allocate(list(hashes), len(hashes))
    pool.publish(block_table, list(hashes))
    pages = block_table.groups[0].pages.copy()
    pool.release(block_table)
    return pages


def test_the_allocator_prefers_one_run_to_lower_holes():
    allocator = PageAllocator(12)
    allocator.take(12)
    allocator.give_back([0, 2, 3, 6, 7, 8, 9, 11])
    assert allocator.take(3) == [6, 7, 8]
    assert allocator.take(5) == [2, 3, 0, 9, 11]


def test_a_page_cannot_be_freed_twice():
    with pytest.raises(AssertionError, match="twice"):
        PageAllocator(2).give_back([1])


def test_eviction_takes_the_least_recently_used_leaf_first():
    pool = PagePool(4)
    cache(pool, b"a", b"ab")
    cache(pool, b"x", b"xy")
    cache(pool, b"a", b"ab")
    pool.release(pool.allocate([], 1))
    assert pool.allocate([b"a", b"ab"], 2).published == 2
    assert pool.allocate([b"x", b"xy"], 2).published == 1


def test_shared_pages_are_not_evicted_while_anyone_holds_them():
    pool = PagePool(3)
    pages = cache(pool, b"a", b"ab")
    first, second = pool.allocate([b"a", b"ab"], 2), pool.allocate([b"a", b"ab"], 2)
    assert first.groups[0].pages == second.groups[0].pages == pages
    pool.release(first)
    assert pool.allocate([], 2) is None
    pool.release(second)
    assert pool.allocate([], 3)


def test_a_prefix_computed_twice_at_once_is_cached_once():
    pool = PagePool(4)
    first, second = pool.allocate([b"a"], 1), pool.allocate([b"a", b"ab"], 2)
    pool.publish(first, [b"a"])
    pool.publish(second, [b"a", b"ab"])
    pool.release(first)
    assert pool.counts() == PageCounts(4, free=1, in_use=3)
    pool.release(second)
    assert pool.counts() == PageCounts(4, free=2, cached=2)


def test_quarantine_withholds_only_the_pages_that_a_peer_may_write():
    pool = PagePool(4)
    cache(pool, b"a")
    withheld = pool.quarantine(pool.allocate([b"a"], 3))
    assert pool.counts() == PageCounts(4, free=1, cached=1, quarantined=2)
    assert pool.allocate([], 3) is None
    pool.restore(withheld)
    assert pool.counts() == PageCounts(4, free=3, cached=1)
