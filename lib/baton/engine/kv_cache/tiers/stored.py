"""The disk and Redis tiers. A chunk is stored as one value for each KV head."""

from collections.abc import Callable, Generator, Iterable
from itertools import product

from baton.engine.kv_cache.tiers.base import Tier
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.store.kv.chunks import ChunkFormat, ChunkKey, StorageBackend, StoreError
from baton.store.kv.disk_backend import DiskBackend
from baton.store.kv.redis_backend import RedisBackend


class StoredTier(Tier):
    def __init__(self, name: str, bytes_per_second: float, storage: StorageBackend, kv_spec: KVCacheSpec) -> None:
        super().__init__(name, bytes_per_second)
        self._storage, self._format = storage, ChunkFormat(kv_spec)
        self._heads = range(kv_spec.kv_heads)
        self._layer_bytes = kv_spec.kv_heads * self._format.block_bytes
        self._outgoing = memoryview(bytearray(kv_spec.layers * self._layer_bytes))

    @property
    def capacity(self) -> int:
        # At least one, since only a write shows that a full Redis has space again.
        return max(1, self._storage.limit // (len(self._heads) * self._format.value_bytes))

    @property
    def held_bytes(self) -> int:
        return self._storage.size

    def find(self, hashes: list[bytes]) -> list[bool]:
        found, count = self._storage.find(self._keys(hashes)), len(self._heads)
        return [all(found[start : start + count]) for start in range(0, len(found), count)]

    def write(self, block_hash: bytes, copy: Callable[[memoryview], bool]) -> bool:
        chunk, size = self._outgoing, self._format.block_bytes
        if not copy(chunk):
            return False
        for index, key in enumerate(self._keys([block_hash])):
            blocks = [chunk[start : start + size] for start in range(index * size, len(chunk), self._layer_bytes)]
            self._storage.put(key, self._format.encode(key, blocks))
        return True

    def read(self, hashes: list[bytes], layers: Iterable[int]) -> Generator[list[memoryview], None, None]:
        keys = self._keys(hashes)
        return (self._read(keys, layer) for layer in layers)

    def _read(self, keys: list[ChunkKey], layer: int) -> list[memoryview]:
        stored = self._storage.read(keys, *self._format.range_of(layer))
        blocks = [self._format.block_in(each, key, layer) for each, key in zip(stored, keys, strict=True)]
        if bad := [key for key, block in zip(keys, blocks, strict=True) if block is None]:
            self._storage.discard(bad)
            raise StoreError(f"the chunk {bad[0]} is missing or damaged")
        joined = memoryview(bytearray().join(filter(None, blocks)))
        return [joined[start : start + self._layer_bytes] for start in range(0, len(joined), self._layer_bytes)]

    def _keys(self, hashes: list[bytes]) -> list[ChunkKey]:
        return [ChunkKey(*each) for each in product(hashes, self._heads)]


class DiskTier(StoredTier):
    def __init__(self, storage: DiskBackend, kv_spec: KVCacheSpec) -> None:
        super().__init__("disk", 1e9, storage, kv_spec)
        self._has = storage.has

    def holds(self, block_hash: bytes) -> bool:
        return all(map(self._has, self._keys([block_hash])))


class RedisTier(StoredTier):
    remote = True

    def __init__(self, storage: RedisBackend, kv_spec: KVCacheSpec) -> None:
        super().__init__("redis", 5e8, storage, kv_spec)
        self._redis = storage

    @property
    def available(self) -> bool:
        return self._redis.reachable

    def holds(self, block_hash: bytes) -> bool:
        return False

    def tidy(self) -> None:
        self._redis.evict_if_needed()
