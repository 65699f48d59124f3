"""The prefix cache: full pages by block hash, with reference counts and LRU eviction.

A block hash covers its whole prefix, so a dictionary does the work of a radix tree. With full attention, a sequence
that holds a page holds all the pages before it, and releases the last one first. So a prefix is evicted from its end.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import takewhile


@dataclass(slots=True, eq=False)
class CachedPage:
    key: bytes  # the block hash, then the cache group's suffix
    page: int
    references: int = 0
    evicted: bool = False  # Set before the page can be reused, so another thread may copy first and check afterwards.


Changed = Callable[[bytes, bool], None]
"""Called with a block hash and True when it is cached, or False when it is evicted."""


class PrefixCache:
    def __init__(self, changed: Changed | None = None) -> None:
        self._changed = changed
        self._entries: dict[bytes, CachedPage] = {}
        self._idle: OrderedDict[bytes, CachedPage] = OrderedDict()  # unreferenced, the least recently used first

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    @property
    def idle(self) -> int:
        return len(self._idle)

    def match(self, keys: Iterable[bytes]) -> list[CachedPage]:
        """The entries of the leading keys that are cached. It takes no reference, and any thread may call it."""
        return list(takewhile(bool, map(self._entries.get, keys)))  # type: ignore[arg-type]

    def insert(self, key: bytes, page: int) -> CachedPage:
        """Take a reference to the key's entry. If the key was already cached, the entry keeps its earlier page."""
        if entry := self._entries.get(key):
            self.hold([entry])
            return entry
        entry = self._entries[key] = CachedPage(key, page, references=1)
        if self._changed:
            self._changed(key, True)
        return entry

    def hold(self, entries: list[CachedPage]) -> None:
        for entry in entries:
            entry.references += 1
            self._idle.pop(entry.key, None)

    def release(self, entries: list[CachedPage]) -> None:
        for entry in reversed(entries):
            entry.references -= 1
            if not entry.references:
                self._idle[entry.key] = entry

    def discard(self, keys: Iterable[bytes]) -> list[int]:
        """Evict the unreferenced entries among these keys, and return their pages."""
        return [self._remove(key) for key in keys if self._idle.pop(key, None)]

    def evict(self, count: int) -> list[int]:
        """Evict the least recently used unreferenced entries, and return their pages."""
        return [self._remove(self._idle.popitem(last=False)[0]) for _ in range(count)]

    def _remove(self, key: bytes) -> int:
        entry = self._entries.pop(key)
        entry.evicted = True
        if self._changed:
            self._changed(key, False)
        return entry.page


class ChainedCacheEvents:
    """Cache events that follow one sliding group of a model, or its snapshots of recurrent state.

    A router's index assumes that a worker with a page has all the pages before it, which is not so of those.
    So a block hash is reported as cached for as long as its page, or any later page of the same prefix, is.
    """

    def __init__(self, changed: Changed) -> None:
        self._changed = changed
        self._cached: set[bytes] = set()
        self._parents: dict[bytes, bytes] = {}  # of every reported hash. A first page's parent is b"".
        self._children: Counter[bytes] = Counter()

    def add(self, hashes: list[bytes], start: int) -> None:
        """The pages of hashes[start:] are cached."""
        self._cached.update(hashes[start:])
        known = len(hashes)
        while known and hashes[known - 1] not in self._parents:
            known -= 1
        for index in range(known, len(hashes)):
            parent = self._parents[hashes[index]] = hashes[index - 1] if index else b""
            self._children[parent] += 1
            self._changed(hashes[index], True)

    def page_changed(self, key: bytes, cached: bool) -> None:
        """A `Changed` for the prefix cache. It ignores other groups' keys, and insertions, which `add` reports."""
        if cached or key not in self._cached:
            return
        self._cached.remove(key)
        while key and key not in self._cached and not self._children[key]:
            self._changed(key, False)
            del self._children[key]
            key = self._parents.pop(key)
            self._children[key] -= 1
