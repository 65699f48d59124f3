"""The chained page hash. It names a page's KV: the page's own tokens, and everything that came before them."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Literal

from baton.core.layout import KVLayout

HASH_VERSION = 1


def root_hash(fingerprint: str, layout: KVLayout) -> bytes:
    """Where every chain starts, so that pages of different models or formats never share a name."""
    return _digest(f"{HASH_VERSION} {fingerprint} {layout.dtype} {layout.page_size}".encode())


def branch(root: bytes, kind: Literal["salt", "job"], name: str) -> bytes:
    """A root whose pages are shared with no other's. Each kind hashes apart from the others, and from `chain`."""
    return hashlib.blake2b(root + name.encode(), digest_size=16, person=kind.encode()).digest()


def chain(previous: bytes, tokens: Sequence[int]) -> bytes:
    return _digest(previous + struct.pack(f"<{len(tokens)}I", *tokens))


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()
