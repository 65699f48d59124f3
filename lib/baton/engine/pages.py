"""The page accounts. Every page is in exactly one state: free, cached, in use or quarantined."""

from collections import Counter
from dataclasses import dataclass, field

from baton.core.wire import PageCounts
from baton.engine.allocator import PageAllocator
from baton.engine.radix import Changed, Node, RadixCache


@dataclass(slots=True)
class Lease:
    """One sequence's pages. Those that the cache has are shared and read-only, and the rest are its own."""

    pages: list[int] = field(default_factory=list)
    path: list[Node] = field(default_factory=list)  # the cache's nodes for pages [0, len(path))


class PagePool:
    def __init__(self, total: int, prefix_cache: bool = True, changed: Changed | None = None) -> None:
        self._total = total
        self.prefix_cache = prefix_cache  # without it, only the choices of one job share pages
        self._allocator = PageAllocator(total)
        self._cache = RadixCache(changed if prefix_cache else None)
        self._private = 0
        self._quarantined = 0
        self._pins: Counter[int] = Counter()  # by page, which several leases may share

    @property
    def available(self) -> int:
        return self._allocator.free + self._cache.idle

    @property
    def usable(self) -> int:
        return self._total - self._quarantined - len(self._pins)

    def has(self, name: bytes) -> bool:
        return name in self._cache

    def counts(self) -> PageCounts:
        in_use = self._private + len(self._cache) - self._cache.idle - len(self._pins)
        counts = PageCounts(self._total, self._allocator.free, self._cache.idle, in_use, self._total - self.usable)
        assert counts.free + counts.cached + counts.in_use + counts.quarantined == counts.total, counts
        return counts

    def lease(self, hashes: list[bytes], pages: int, headroom: int = 0) -> Lease | None:
        """Lease `pages` pages, starting with the cached prefix of `hashes`, if that leaves `headroom` available."""
        path = self._cache.match(hashes)
        woken = sum(not node.references for node in path)
        if woken + pages - len(path) + headroom > self.available:
            return None
        self._cache.hold(path)
        return Lease([node.page for node in path] + self._take(pages - len(path)), path)

    def grow(self, lease: Lease, pages: int) -> bool:
        """Make the lease `pages` long, if there is room."""
        missing = pages - len(lease.pages)
        if missing > self.available:
            return False
        if missing > 0:
            lease.pages += self._take(missing)
        return True

    def publish(self, lease: Lease, hashes: list[bytes]) -> None:
        """Share the lease's first pages, which are full and final, under these names."""
        for index in range(len(lease.path), len(hashes)):
            node = self._cache.insert(hashes[index], lease.pages[index])
            lease.path.append(node)
            self._private -= node.page == lease.pages[index]

    def forget(self, hashes: list[bytes]) -> None:
        """Free the cached pages of these names, which nobody will ask for again."""
        self._allocator.give_back(self._cache.forget(hashes))

    def flush(self) -> int:
        """Free every cached page that no lease holds, and return how many there were."""
        self._allocator.give_back(pages := self._cache.evict(self._cache.idle))
        return len(pages)

    def release(self, lease: Lease) -> None:
        self._allocator.give_back(self._dissolve(lease))

    def quarantine(self, lease: Lease) -> list[int]:
        """End a lease whose own pages a peer may still write to. They stay out of use until `restore`."""
        pages = self._dissolve(lease)
        self._quarantined += len(pages)
        return pages

    def restore(self, pages: list[int]) -> None:
        self._quarantined -= len(pages)
        self._allocator.give_back(pages)

    def pin(self, lease: Lease) -> set[int]:
        """Count as quarantined all that a lease holds, since a peer may still read it. `unpin` before releasing it."""
        pages = {*lease.pages, *(node.page for node in lease.path)}
        self._pins.update(pages)
        return pages

    def unpin(self, pages: set[int]) -> None:
        self._pins -= Counter(pages)

    def _take(self, count: int) -> list[int]:
        free = min(count, self._allocator.free)
        self._private += count
        return self._allocator.take(free) + sorted(self._cache.evict(count - free))

    def _dissolve(self, lease: Lease) -> list[int]:
        """Empty the lease, and return the pages that were its own."""
        shared = {node.page for node in lease.path}
        own = [page for page in lease.pages if page not in shared]
        self._cache.let_go(lease.path)
        self._private -= len(own)
        lease.pages, lease.path = [], []
        return own
