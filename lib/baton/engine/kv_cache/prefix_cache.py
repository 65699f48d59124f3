"""The prefix cache: a radix tree with one node for each full page.

A page's hash takes in its whole prefix, so a dictionary stands in for the tree's edges. Whoever holds a node holds its
ancestors too, and lets go leaf first. So the least recently used idle node is always a leaf, and eviction is a queue.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import takewhile


@dataclass(slots=True, eq=False)
class CachedPage:
    hash: bytes
    page: int
    references: int = 0
    evicted: bool = False  # set before its page can be written again, so another thread may copy first and ask after


Changed = Callable[[bytes, bool], None]
"""Told each name that comes or goes."""


class PrefixCache:
    def __init__(self, changed: Changed | None = None) -> None:
        self._changed = changed
        self._nodes: dict[bytes, CachedPage] = {}
        self._idle: OrderedDict[bytes, CachedPage] = OrderedDict()

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, name: bytes) -> bool:
        return name in self._nodes

    @property
    def idle(self) -> int:
        return len(self._idle)

    def match(self, hashes: Iterable[bytes]) -> list[CachedPage]:
        """The longest cached prefix. Nothing is held until `hold` is called."""
        return [self._nodes[name] for name in takewhile(self._nodes.__contains__, hashes)]

    def insert(self, name: bytes, page: int) -> CachedPage:
        """Return the node of that name, held. It has another page if the same prefix was cached first."""
        if self._changed and name not in self._nodes:
            self._changed(name, True)
        node = self._nodes.setdefault(name, CachedPage(name, page))
        node.references += 1
        self._idle.pop(name, None)
        return node

    def hold(self, path: list[CachedPage]) -> None:
        for node in path:
            node.references += 1
            self._idle.pop(node.hash, None)

    def let_go(self, path: list[CachedPage]) -> None:
        for node in reversed(path):
            node.references -= 1
            if not node.references:
                self._idle[node.hash] = node

    def forget(self, names: Iterable[bytes]) -> list[int]:
        """Forget the idle nodes among these, which must have no other descendants, and return their pages."""
        return [self._remove(name) for name in names if self._idle.pop(name, None)]

    def evict(self, count: int) -> list[int]:
        """Forget the least recently used idle nodes, and return their pages."""
        return [self._remove(self._idle.popitem(last=False)[0]) for _ in range(count)]

    def _remove(self, name: bytes) -> int:
        node = self._nodes.pop(name)
        node.evicted = True
        if self._changed:
            self._changed(name, False)
        return node.page
