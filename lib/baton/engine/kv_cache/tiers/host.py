"""The host tier: chunks in this process's memory, laid out so that a GPU reads a chunk's layer in a single copy."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Generator, Iterable

from baton.engine.kv_cache.tiers.base import Tier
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

    def holds(self, block_hash: bytes) -> bool:
        return block_hash in self._chunks

    def find(self, hashes: list[bytes]) -> list[bool]:
        with self._lock:
            for block_hash in filter(self.holds, reversed(hashes)):
                self._chunks.move_to_end(block_hash)
            return list(map(self.holds, hashes))

    def write(self, block_hash: bytes, copy: Callable[[memoryview], bool]) -> bool:
        if not self._free:
            self._evict()
        if not self._free or not copy(self._free[-1]):
            return False
        with self._lock:
            self._chunks[block_hash] = self._free.pop()
        self._changed(block_hash)
        return True

    def read(self, hashes: list[bytes], layers: Iterable[int]) -> Generator[list[memoryview], None, None]:
        with self._lock:
            if not all(map(self.holds, hashes)):
                raise StoreError("a chunk was evicted before it could be read")
            chunks = [self._chunks[block_hash] for block_hash in hashes]
            self._readers.update(hashes)
        try:
            for layer in layers:
                yield [chunk[layer * self._layer_bytes : (layer + 1) * self._layer_bytes] for chunk in chunks]
        finally:
            with self._lock:
                self._readers -= Counter(hashes)

    def _evict(self) -> None:
        with self._lock:
            if oldest := next((block_hash for block_hash in self._chunks if block_hash not in self._readers), None):
                self._free.append(self._chunks.pop(oldest))
        if oldest:
            self._changed(oldest)
