"""Copies cached pages to one tier, in the background.

It holds no page, so a tier that hangs costs the pool nothing. Instead it asks, after each copy, whether the pages were
still cached: a cached page is never written.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from baton.engine.kv_cache.prefix_cache import CachedPage
from baton.engine.kv_cache.tiers.tier import ChunkMemory, Tier
from baton.store.kv.chunks import StoreError
from baton.utils.clock import active_time

MAX_QUEUED_PREFIXES = 1024  # then the oldest is dropped
TIDY_SECONDS = 5.0


class TierWriter:
    def __init__(self, tier: Tier, memory: ChunkMemory, chunk_pages: int, changed: Callable[[], None]) -> None:
        self._tier, self._memory, self._chunk_pages, self._changed = tier, memory, chunk_pages, changed
        self._queued: dict[int, list[CachedPage]] = {}  # by sequence, so that a longer prefix replaces a shorter one
        self._arrived = threading.Condition()

    def offer(self, sequence: int, path: list[CachedPage]) -> None:
        with self._arrived:
            self._queued[sequence] = path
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

    def write(self, path: list[CachedPage]) -> None:
        """A prefix that is longer than the tier must not push out its own start."""
        tier, size = self._tier, self._chunk_pages
        chunks = [path[end - size : end] for end in range(size, len(path) + 1, size)][: tier.capacity]
        names = [chunk[-1].hash for chunk in chunks]
        if missing := [chunk for chunk, found in zip(chunks, tier.find(names), strict=True) if not found]:
            for chunk in missing:
                if chunk[-1].evicted or not tier.write(chunk[-1].hash, partial(self._copy, chunk)):
                    break
            tier.find(names)

    def _copy(self, nodes: list[CachedPage], chunk: memoryview) -> bool:
        self._memory.gather([node.page for node in nodes], chunk)
        intact = not any(node.evicted for node in nodes)
        self._tier.counts.written_bytes += intact * len(chunk)
        return intact
