"""Which pages hold a sequence's KV. Only the page pool changes a block table.

An index is a logical block number: index i has the sequence's positions [i * page_size, (i + 1) * page_size).
"""

from bisect import bisect_right
from dataclasses import dataclass, field

from baton.engine.kv_cache.prefix_cache import CachedPage
from baton.engine.kv_cache.state_pool import StateTable


@dataclass(slots=True, eq=False)
class GroupBlockTable:
    """A sequence's pages in one cache group. A sliding group has dropped the pages before `first`."""

    window: int  # as in KVCacheSpec.window_pages
    key_suffix: bytes  # follows a block hash in the prefix cache, to keep groups apart
    first: int  # the index of pages[0]
    pages: list[int]
    cached: list[CachedPage]  # prefix cache entries of the first pages, which are read-only. The rest are private.
    skipped: list[CachedPage] = field(default_factory=list)  # cached pages before `first`, kept until a load has ended

    @property
    def cached_end(self) -> int:
        return self.first + len(self.cached)

    @property
    def end(self) -> int:
        return self.first + len(self.pages)

    def between(self, start: int, end: int) -> list[int]:
        """The pages at indices [start, end), leaving out those that were dropped."""
        return self.pages[max(0, start - self.first) : max(0, end - self.first)]


@dataclass(slots=True, eq=False)
class BlockTable:
    """A sequence's pages in every cache group. It is empty before admission and after release."""

    groups: tuple[GroupBlockTable, ...] = ()  # full attention first
    length: int = 0  # the number of indices that the sequence was admitted with, or has grown to
    # All groups have pages up to this index. It is below `length` only while a sliding group prefills a long prompt.
    allocated: int = 0
    published: int = 0  # Every group has offered its pages up to this index to the prefix cache.
    pinned: frozenset[int] = frozenset()  # pages that a lost peer may still read: see PagePool.pin
    state: StateTable | None = None  # if the model has recurrent layers

    @property
    def page_count(self) -> int:
        return sum(len(group.pages) for group in self.groups)


def pages_to_reserve(windows: tuple[int, ...], length: int, step_pages: int) -> list[int]:
    """For each group, the private pages that it takes to compute `length` indices, `step_pages` in a step at most."""
    return [min(length, window + 1 + step_pages) if window else length for window in windows]


def max_table_length(windows: tuple[int, ...], pages: int, step_pages: int, limit: int) -> int:
    """The length of the longest block table, up to `limit`, that fits in a pool of this many pages."""
    return bisect_right(range(1, limit + 1), pages, key=lambda each: sum(pages_to_reserve(windows, each, step_pages)))
