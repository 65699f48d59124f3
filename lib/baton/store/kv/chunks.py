"""The stored format of a KV chunk: one value for each KV head, whose layers can be read and checked separately."""

import json
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from baton.protocol.block_hash import chunk_pages
from baton.protocol.kv_cache_spec import KVCacheSpec

CHUNK_VERSION = 1
_CHECKSUM_BYTES = 8


class ChunkKey(NamedTuple):
    block_hash: bytes  # of the chunk's last page
    head: int  # among all of the model's KV heads

    def __str__(self) -> str:
        return f"{self.block_hash.hex()}-{self.head}"


class StoreError(Exception):
    """A storage backend has failed, or has lost a chunk. Callers treat it as a cache miss."""


class StorageBackend(Protocol):
    """A key-value store with a size limit and LRU eviction. Any call may raise StoreError."""

    limit: int
    size: int  # as last known

    def find(self, keys: Sequence[ChunkKey]) -> list[bool]:
        """Return which keys exist, and mark them used in reverse order, so that a prefix is evicted from its end."""

    def put(self, key: ChunkKey, value: bytes) -> None: ...

    def read(self, keys: Sequence[ChunkKey], start: int, length: int) -> list[bytes]:
        """Read the same range of each value. A missing value gives fewer bytes."""

    def discard(self, keys: Sequence[ChunkKey]) -> None: ...


class ChunkFormat:
    """A line of JSON, then for each of the model's layers a checksum and [pages, planes, page_size, head_size].

    The format does not depend on cache groups: a chunk has every layer, sliding or not.
    """

    def __init__(self, kv_spec: KVCacheSpec) -> None:
        self.pages = chunk_pages(kv_spec.page_size)
        self.block_bytes = self.pages * kv_spec.layer_page_bytes // kv_spec.kv_heads
        facts = {
            "format": "baton-kv",
            "version": CHUNK_VERSION,
            "layers": kv_spec.layers,
            "pages": self.pages,
            "page_size": kv_spec.page_size,
            "head_size": kv_spec.head_size,
            "dtype": kv_spec.dtype,
            "order": kv_spec.order,
        }
        if kv_spec.planes != 2:  # Keys and values are the default, which the header does not state.
            facts["planes"] = kv_spec.planes
        self._header = json.dumps(facts).encode() + b"\n"
        self.value_bytes = sum(self.range_of(kv_spec.layers - 1))

    def encode(self, key: ChunkKey, blocks: Sequence[memoryview]) -> bytes:
        parts: list[bytes | memoryview] = [self._header]
        for layer, block in enumerate(blocks):
            parts += [self._checksum(key, layer, block), block]
        return b"".join(parts)

    def range_of(self, layer: int) -> tuple[int, int]:
        """The offset and length of the bytes that `block_in` takes. The first layer's range includes the header."""
        header, length = len(self._header), _CHECKSUM_BYTES + self.block_bytes
        return (header + layer * length, length) if layer else (0, header + length)

    def block_in(self, stored: bytes, key: ChunkKey, layer: int) -> memoryview | None:
        """Return the layer's block, or None if its checksum does not match this key, layer and layout."""
        block = memoryview(stored)[-self.block_bytes :]
        lead = (b"" if layer else self._header) + self._checksum(key, layer, block)
        return block if stored[: -self.block_bytes] == lead else None

    def _checksum(self, key: ChunkKey, layer: int, block: memoryview) -> bytes:
        return xxh3_64_digest(block, seed=xxh3_64_intdigest(self._header + f"{key} {layer}".encode()))
