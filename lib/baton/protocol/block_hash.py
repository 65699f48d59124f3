"""Block hashes. A page's hash covers its own tokens and the previous page's hash, so it identifies a whole prefix."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Literal

from baton.protocol.kv_cache_spec import KVCacheSpec

HASH_VERSION = 1
CHUNK_TOKENS = 128  # A cache tier stores this many tokens as one chunk, under the block hash of its last page.
_FRESH = hashlib.blake2b(digest_size=16)


def root_hash(fingerprint: str, kv_spec: KVCacheSpec) -> bytes:
    """The hash that every chain starts from, so that different models or formats never share a block hash."""
    facts = f"{HASH_VERSION} {fingerprint} {kv_spec.dtype} {kv_spec.page_size}"
    facts += f" {kv_spec.model_dtype} {kv_spec.scales}" if kv_spec.model_dtype else ""
    facts += f" {kv_spec.implementation}" if kv_spec.implementation != "native" else ""
    return hashlib.blake2b(facts.encode(), digest_size=16).digest()


def derive_root(root: bytes, kind: Literal["adapter", "salt", "job"], name: str) -> bytes:
    """A new root that shares no pages with `root`. `kind` keeps it distinct from other kinds and from block hashes."""
    return hashlib.blake2b(root + name.encode(), digest_size=16, person=kind.encode()).digest()


def hash_blocks(
    previous: bytes, tokens: Sequence[int], page_size: int, marks: Sequence[tuple[int, bytes]] = ()
) -> list[bytes]:
    """The block hashes of the full pages in `tokens`. `previous` is the hash of the page before them, or the root.

    Each mark is a position among the tokens, and the digest of the image that begins there.
    """
    marked: dict[int, bytes] = {}  # by page
    for position, content in marks:
        page, offset = divmod(position, page_size)
        marked[page] = marked.get(page, b"") + struct.pack("<I", offset) + content
    return _hash_pages(previous, tokens, page_size, marked)


def _hash_pages_in_python(
    previous: bytes, tokens: Sequence[int], page_size: int, marked: dict[int, bytes], /
) -> list[bytes]:
    packed, size, hashes = struct.pack(f"<{len(tokens)}I", *tokens), 4 * page_size, []
    for page, end in enumerate(range(size, len(packed) + 1, size)):
        digest = _FRESH.copy()  # which is quicker than making one
        digest.update(previous + packed[end - size : end])
        if page in marked:
            digest.update(marked[page])
        hashes.append(previous := digest.digest())
    return hashes


try:
    from baton.protocol._block_hash import hash_pages as _hash_pages
except ImportError:  # Baton was installed without a C++ compiler.
    _hash_pages = _hash_pages_in_python


def salted_root(root: bytes, salt: str, adapter: str = "") -> bytes:
    root = derive_root(root, "adapter", adapter) if adapter else root
    return derive_root(root, "salt", salt) if salt else root


def chunk_pages(page_size: int) -> int:
    return max(1, CHUNK_TOKENS // page_size)


def block_key(block_hash: bytes) -> int:
    """A cached page's key in routers' indexes. A collision could only misroute a request."""
    return int.from_bytes(block_hash[:8])


def chunk_key(block_hash: bytes) -> int:
    """The key in routers' indexes of a chunk in a worker's host or disk tier."""
    return int.from_bytes(block_hash[8:])
