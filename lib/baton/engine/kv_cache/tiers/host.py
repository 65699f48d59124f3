"""Chunks in this process's memory, laid out so that a GPU reads each layer of one in a single copy."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Generator

from baton.engine.kv_cache.tiers.tier import Tier
from baton.store.kv.chunks import StoreError


class HostTier(Tier):
    def __init__(self, memory: memoryview, chunk_bytes: int, layers: int, changed: Callable[[bytes], None]) -> None:
        super().__init__("host", bytes_per_second=5e9)
        starts = range(0, len(memory) - chunk_bytes + 1, chunk_bytes)
        self._free = [memory[start : start + chunk_bytes] for start in reversed(starts)]
        self._capacity, self._chunk_bytes, self._layer_bytes = len(starts), chunk_bytes, chunk_bytes // layers
        self._changed = changed
        self._lock = threading.Lock()
        self._chunks: OrderedDict[bytes, memoryview] = OrderedDict()  # the least recently used first
        self._readers: Counter[bytes] = Counter()

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def held_bytes(self) -> int:
        return len(self._chunks) * self._chunk_bytes

    def holds(self, name: bytes) -> bool:
        return name in self._chunks

    def find(self, names: list[bytes]) -> list[bool]:
        with self._lock:
            for name in filter(self.holds, reversed(names)):
                self._chunks.move_to_end(name)
            return list(map(self.holds, names))

    def write(self, name: bytes, copy: Callable[[memoryview], bool]) -> bool:
        if not self._free:
            self._evict()
        if not self._free or not copy(self._free[-1]):
            return False
        with self._lock:
            self._chunks[name] = self._free.pop()
        self._changed(name)
        return True

    def layers(self, names: list[bytes]) -> Generator[list[memoryview], None, None]:
        with self._lock:
            if not all(map(self.holds, names)):
                raise StoreError("a chunk was evicted before it could be read")
            chunks = [self._chunks[name] for name in names]
            self._readers.update(names)
        try:
            for start in range(0, self._chunk_bytes, self._layer_bytes):
                yield [chunk[start : start + self._layer_bytes] for chunk in chunks]
        finally:
            with self._lock:
                self._readers -= Counter(names)

    def _evict(self) -> None:
        with self._lock:
            if oldest := next((name for name in self._chunks if name not in self._readers), None):
                self._free.append(self._chunks.pop(oldest))
        if oldest:
            self._changed(oldest)
