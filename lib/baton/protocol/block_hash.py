"""The chained page hash. It names a page's KV: the page's own tokens, and everything that came before them."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Literal

from baton.protocol.kv_cache_spec import KVCacheSpec

HASH_VERSION = 1
CHUNK_TOKENS = 128  # what a cache tier keeps as one piece, under the name of its last page
_FRESH = hashlib.blake2b(digest_size=16)


def root_hash(fingerprint: str, layout: KVCacheSpec) -> bytes:
    """Where every chain starts, so that pages of different models or formats never share a name."""
    facts = f"{HASH_VERSION} {fingerprint} {layout.dtype} {layout.page_size}"
    facts += f" {layout.model_dtype} {layout.scales}" if layout.model_dtype else ""
    return hashlib.blake2b(facts.encode(), digest_size=16).digest()


def derive_root(root: bytes, kind: Literal["adapter", "salt", "job"], name: str) -> bytes:
    """A root whose pages are shared with no other's. Each kind hashes apart from the others, and from `hash_blocks`."""
    return hashlib.blake2b(root + name.encode(), digest_size=16, person=kind.encode()).digest()


def hash_blocks(
    previous: bytes, tokens: Sequence[int], page_size: int, marks: Sequence[tuple[int, bytes]] = ()
) -> list[bytes]:
    """The names of the full pages among these tokens, which follow the page or the root named `previous`.

    Each mark is a position among the tokens, and the digest of the image that begins there.
    """
    packed, size, names = struct.pack(f"<{len(tokens)}I", *tokens), 4 * page_size, []
    marked: dict[int, bytes] = {}  # by the end of their page
    for position, content in marks:
        end = (position // page_size + 1) * size
        marked[end] = marked.get(end, b"") + struct.pack("<I", position % page_size) + content
    for end in range(size, len(packed) + 1, size):
        digest = _FRESH.copy()  # which is quicker than making one
        digest.update(previous + packed[end - size : end])
        if end in marked:
            digest.update(marked[end])
        names.append(previous := digest.digest())
    return names


def salted_root(root: bytes, salt: str, adapter: str = "") -> bytes:
    root = derive_root(root, "adapter", adapter) if adapter else root
    return derive_root(root, "salt", salt) if salt else root


def chunk_pages(page_size: int) -> int:
    return max(1, CHUNK_TOKENS // page_size)


def block_key(name: bytes) -> int:
    """What routers know a cached page by. A collision could only misroute a request."""
    return int.from_bytes(name[:8])


def chunk_key(name: bytes) -> int:
    """Likewise for a chunk in one of a worker's own tiers."""
    return int.from_bytes(name[8:])
