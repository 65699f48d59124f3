"""The page accounts. Every page is in exactly one state: free, cached, in use or quarantined."""

from collections import Counter
from dataclasses import dataclass, field

from baton.engine.kv_cache.allocator import PageAllocator
from baton.engine.kv_cache.prefix_cache import CachedPage, Changed, PrefixCache
from baton.protocol.wire import PageCounts


@dataclass(slots=True)
class BlockTable:
    """One sequence's pages. Those that the cache has are shared and read-only, and the rest are its own."""

    pages: list[int] = field(default_factory=list)
    path: list[CachedPage] = field(default_factory=list)  # the cache's nodes for pages [0, len(path))


class PagePool:
    def __init__(self, total: int, prefix_cache: bool = True, changed: Changed | None = None) -> None:
        self._total = total
        self.prefix_cache = prefix_cache  # without it, only the choices of one job share pages
        self._allocator = PageAllocator(total)
        self._cache = PrefixCache(changed if prefix_cache else None)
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

    def allocate(self, hashes: list[bytes], pages: int, headroom: int = 0) -> BlockTable | None:
        """Lease `pages` pages, starting with the cached prefix of `hashes`, if that leaves `headroom` available."""
        path = self._cache.match(hashes)
        woken = sum(not node.references for node in path)
        if woken + pages - len(path) + headroom > self.available:
            return None
        self._cache.hold(path)
        return BlockTable([node.page for node in path] + self._take(pages - len(path)), path)

    def grow(self, block_table: BlockTable, pages: int) -> bool:
        """Make the lease `pages` long, if there is room."""
        missing = pages - len(block_table.pages)
        if missing > self.available:
            return False
        if missing > 0:
            block_table.pages += self._take(missing)
        return True

    def publish(self, block_table: BlockTable, hashes: list[bytes]) -> None:
        """Share the lease's first pages, which are full and final, under these names."""
        for index in range(len(block_table.path), len(hashes)):
            node = self._cache.insert(hashes[index], block_table.pages[index])
            block_table.path.append(node)
            self._private -= node.page == block_table.pages[index]

    def forget(self, hashes: list[bytes]) -> None:
        """Free the cached pages of these names, which nobody will ask for again."""
        self._allocator.give_back(self._cache.forget(hashes))

    def flush(self) -> int:
        """Free every cached page that no lease holds, and return how many there were."""
        self._allocator.give_back(pages := self._cache.evict(self._cache.idle))
        return len(pages)

    def release(self, block_table: BlockTable) -> None:
        self._allocator.give_back(self._dissolve(block_table))

    def quarantine(self, block_table: BlockTable) -> list[int]:
        """End a lease whose own pages a peer may still write to. They stay out of use until `restore`."""
        pages = self._dissolve(block_table)
        self._quarantined += len(pages)
        return pages

    def restore(self, pages: list[int]) -> None:
        self._quarantined -= len(pages)
        self._allocator.give_back(pages)

    def pin(self, block_table: BlockTable) -> set[int]:
        """Count as quarantined all that a lease holds, since a peer may still read it. `unpin` before releasing it."""
        pages = {*block_table.pages, *(node.page for node in block_table.path)}
        self._pins.update(pages)
        return pages

    def unpin(self, pages: set[int]) -> None:
        self._pins -= Counter(pages)

    def _take(self, count: int) -> list[int]:
        free = min(count, self._allocator.free)
        self._private += count
        return self._allocator.take(free) + sorted(self._cache.evict(count - free))

    def _dissolve(self, block_table: BlockTable) -> list[int]:
        """Empty the lease, and return the pages that were its own."""
        shared = {node.page for node in block_table.path}
        own = [page for page in block_table.pages if page not in shared]
        self._cache.let_go(block_table.path)
        self._private -= len(own)
        block_table.pages, block_table.path = [], []
        return own
