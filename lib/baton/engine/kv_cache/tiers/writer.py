"""Copies cached pages to one tier, in the background.

The writer holds no page, so a tier that hangs costs the pool nothing. Instead it checks after each copy that the pages
are still cached, since a cached page is never written to.
"""

import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import NoReturn

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.kv_cache.prefix_cache import CachedPage
from baton.engine.kv_cache.tiers.base import ChunkCopier, Tier
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.store.kv.chunks import StoreError
from baton.utils.clock import active_time

MAX_QUEUED_PREFIXES = 1024  # Beyond this, the oldest is dropped.
TIDY_SECONDS = 5.0


class TierWriter:
    def __init__(
        self,
        tier: Tier,
        kv_spec: KVCacheSpec,
        pool: PagePool,
        memory: ChunkCopier,
        chunk_pages: int,
        changed: Callable[[], None],
    ) -> None:
        self._tier, self._kv_spec, self._pool, self._memory = tier, kv_spec, pool, memory
        self._chunk_pages, self._changed = chunk_pages, changed
        self._layer_bytes = chunk_pages * kv_spec.layer_page_bytes
        self._queued: dict[int, list[bytes]] = {}  # by sequence, so that a longer prefix replaces a shorter one
        self._arrived = threading.Condition()

    def offer(self, sequence: int, hashes: list[bytes]) -> None:
        with self._arrived:
            self._queued[sequence] = hashes
            if len(self._queued) > MAX_QUEUED_PREFIXES:
                del self._queued[next(iter(self._queued))]
            self._arrived.notify()

    @property
    def backlog(self) -> int:
        return len(self._queued)

    def run(self) -> NoReturn:
        while True:
            self.write_next(TIDY_SECONDS)

    def write_next(self, seconds: float) -> None:
        """Write the oldest prefix, or tidy the tier if none comes within that time."""
        with self._arrived:
            any_queued = self._arrived.wait_for(self._queued.__len__, seconds)
            work = partial(self.write, self._queued.pop(next(iter(self._queued)))) if any_queued else None
        try:
            if self._tier.available:
                (work or self._tier.tidy)()
        except StoreError as error:
            self._tier.failed(error, active_time())
        self._changed()

    def write(self, hashes: list[bytes]) -> None:
        """Write each chunk of a prefix that the tier lacks and that every cache group still has."""
        tier, size = self._tier, self._chunk_pages
        keys = hashes[size - 1 :: size][: tier.capacity]  # A prefix longer than the tier must not evict its own start.
        if missing := [number for number, found in enumerate(tier.find(keys)) if not found]:
            for number in missing:
                entries = self._pool.cached_pages(hashes[number * size : (number + 1) * size])
                if entries and not tier.write(keys[number], partial(self._copy, entries)):
                    break
            tier.find(keys)

    def _copy(self, entries: list[list[CachedPage]], chunk: memoryview) -> bool:
        """Fill a chunk from each group's pages, and return whether they were all still cached afterwards."""
        groups, size = self._kv_spec.groups, self._layer_bytes
        if len(groups) == 1:
            self._memory.gather([entry.page for entry in entries[0]], chunk)
        else:
            for group, own in zip(groups, entries, strict=True):
                self._memory.gather([entry.page for entry in own], self._buffer)
                for row, layer in enumerate(group.layers):
                    chunk[layer * size : (layer + 1) * size] = self._buffer[row * size : (row + 1) * size]
        intact = not any(entry.evicted for own in entries for entry in own)
        self._tier.counts.written_bytes += intact * len(chunk)
        return intact

    @cached_property
    def _buffer(self) -> memoryview:
        return memoryview(bytearray(self._kv_spec.pool_layers * self._layer_bytes))
