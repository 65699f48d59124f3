"""A chunk of KV as it is stored: one value for each KV head, whose layers can be read and checked one at a time."""

import json
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from baton.protocol.block_hash import chunk_pages
from baton.protocol.kv_cache_spec import KVCacheSpec

CHUNK_VERSION = 1
_CHECKSUM_BYTES = 8


class ChunkKey(NamedTuple):
    name: bytes  # of the chunk's last page
    head: int  # among all of the model's

    def __str__(self) -> str:
        return f"{self.name.hex()}-{self.head}"


class StoreError(Exception):
    """A place for chunks has failed, or lacks what it was thought to have. That is never more than a miss."""


class StorageBackend(Protocol):
    """Values within a size limit, of which the least recently used go first. Any call may raise StoreError."""

    limit: int
    size: int  # as last known

    def find(self, keys: Sequence[ChunkKey]) -> list[bool]:
        """Those that are there count as used, the first of them last, so that a prefix outlives what follows it."""

    def put(self, key: ChunkKey, value: bytes) -> None: ...

    def read(self, keys: Sequence[ChunkKey], start: int, length: int) -> list[bytes]:
        """The same range of each value. What is missing comes back short."""

    def discard(self, keys: Sequence[ChunkKey]) -> None: ...


class ChunkFormat:
    """A line of JSON, and then for each layer a checksum and a block of [pages, 2, page_size, head_size]."""

    def __init__(self, layout: KVCacheSpec) -> None:
        self.pages = chunk_pages(layout.page_size)
        self.block_bytes = self.pages * layout.layer_page_bytes // layout.kv_heads
        facts = {
            "format": "baton-kv",
            "version": CHUNK_VERSION,
            "layers": layout.layers,
            "pages": self.pages,
            "page_size": layout.page_size,
            "head_size": layout.head_size,
            "dtype": layout.dtype,
            "order": layout.order,
        }
        self._header = json.dumps(facts).encode() + b"\n"
        self.value_bytes = sum(self.range_of(layout.layers - 1))

    def encode(self, key: ChunkKey, blocks: Sequence[memoryview]) -> bytes:
        parts: list[bytes | memoryview] = [self._header]
        for layer, block in enumerate(blocks):
            parts += [self._checksum(key, layer, block), block]
        return b"".join(parts)

    def range_of(self, layer: int) -> tuple[int, int]:
        """The start and length of what `block_in` takes. The first layer's includes the header."""
        header, length = len(self._header), _CHECKSUM_BYTES + self.block_bytes
        return (header + layer * length, length) if layer else (0, header + length)

    def block_in(self, stored: bytes, key: ChunkKey, layer: int) -> memoryview | None:
        """None unless these very bytes were written for this key, layer and layout."""
        block = memoryview(stored)[-self.block_bytes :]
        lead = (b"" if layer else self._header) + self._checksum(key, layer, block)
        return block if stored[: -self.block_bytes] == lead else None

    def _checksum(self, key: ChunkKey, layer: int, block: memoryview) -> bytes:
        return xxh3_64_digest(block, seed=xxh3_64_intdigest(self._header + f"{key} {layer}".encode()))
