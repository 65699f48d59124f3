"""The KV cache manager: it allocates, grows, caches and frees block tables for all cache groups, counting in pages.

Every page is in exactly one state: free, cached, in use or quarantined.

A full-attention group gets pages for the whole prompt at admission. A sliding group gets private pages for its window
and one step. While the rest of the prompt still lacks pages, the group publishes a page only when it leaves the window.
No other sequence can hold that page, so releasing it makes one available to replace it. An admitted prompt therefore
never waits for another sequence's pages.
"""

from collections import Counter
from typing import NamedTuple

from baton.engine.kv_cache.allocator import PageAllocator
from baton.engine.kv_cache.block_table import BlockTable, GroupBlockTable, pages_to_reserve
from baton.engine.kv_cache.prefix_cache import CachedPage, ChainedCacheEvents, Changed, PrefixCache
from baton.engine.kv_cache.state_pool import StatePool
from baton.protocol.kv_cache_spec import window_start
from baton.protocol.wire import PageCounts


class QuarantinedBlocks(NamedTuple):
    pages: list[int]
    state_slots: list[int]


class PagePool:
    def __init__(
        self,
        total: int,
        prefix_cache: bool = True,
        changed: Changed | None = None,
        windows: tuple[int, ...] = (0,),
        step_pages: int = 0,
        state_slots: int = 0,
    ) -> None:
        """`windows` is KVCacheSpec.window_pages, and `step_pages` is how many pages the largest step fills."""
        self.prefix_cache = prefix_cache  # Without it, only the choices of one job share pages.
        self._total, self._windows, self._step_pages = total, windows, step_pages
        # The last group's keys are bare block hashes. It is the first to be released, so cache events follow it.
        self._groups = [(window, bytes([number])) for number, window in enumerate(windows[:-1])] + [(windows[-1], b"")]
        changed = changed if prefix_cache else None
        self._events = ChainedCacheEvents(changed) if changed and any(windows) else None
        # A model has sliding or recurrent layers, but not both.
        self.states = StatePool(state_slots, changed and ChainedCacheEvents(changed)) if state_slots else None
        listener = self.states or self._events
        self._cache = PrefixCache(listener.page_changed if listener else changed)
        self._allocator = PageAllocator(total)
        self._private = 0
        self._quarantined = 0
        self._pins: Counter[int] = Counter()  # by page, since several block tables may pin one

    @property
    def available(self) -> int:
        """Pages that can be allocated now: the free ones, and the cached ones that no sequence holds."""
        return self._allocator.free + self._cache.idle

    @property
    def usable(self) -> int:
        """Pages that are not in quarantine."""
        return self._total - self._quarantined - len(self._pins)

    @property
    def max_allocatable_pages(self) -> int:
        """The most pages that a sequence could get. It also needs a state slot that is not in quarantine."""
        return 0 if self.states and not self.states.usable else self.usable

    def counts(self) -> PageCounts:
        in_use = self._private + len(self._cache) - self._cache.idle - len(self._pins)
        counts = PageCounts(self._total, self._allocator.free, self._cache.idle, in_use, self._total - self.usable)
        assert counts.free + counts.cached + counts.in_use + counts.quarantined == counts.total, counts
        return counts

    def has(self, block_hash: bytes) -> bool:
        """Whether every group has the page in the prefix cache."""
        return all(block_hash + suffix in self._cache for _, suffix in self._groups)

    def cached_pages(self, hashes: list[bytes]) -> list[list[CachedPage]] | None:
        """Each group's entries for these block hashes, or None if any is missing. Any thread may call it."""
        entries = [self._cache.match(_keys(hashes, suffix)) for _, suffix in self._groups]
        return entries if all(len(each) == len(hashes) for each in entries) else None

    def pages_needed(self, length: int, headroom: int = 0, remote: bool = False) -> int:
        """The private pages that it takes to admit `length` uncached indices, and to grow by `headroom` more."""
        reserved = pages_to_reserve(self._windows, length, 0 if remote else self._step_pages)
        return sum(reserved) + headroom * len(reserved)

    def longest_hit(self, hashes: list[bytes]) -> int:
        """The longest prefix hit, in pages. Recurrent layers need a snapshot of their state at its end."""
        return self._state_hit(hashes, self._kv_hit(hashes))

    def _state_hit(self, hashes: list[bytes], kv_hit: int) -> int:
        return self.states.longest_hit(hashes[:kv_hit]) if self.states else kv_hit

    def _kv_hit(self, hashes: list[bytes]) -> int:
        """Full-attention groups need every page, and sliding groups the last window."""
        hit = len(hashes)
        for window, suffix in self._groups:
            if not window:
                hit = len(self._cache.match(_keys(hashes[:hit], suffix)))
        sliding, index = [group for group in self._groups if group[0]], hit
        while index and (needed := [suffix for window, suffix in sliding if hit - index < window]):
            index -= 1
            if not all(hashes[index] + suffix in self._cache for suffix in needed):
                hit = index
        return hit

    def allocate(self, hashes: list[bytes], length: int, headroom: int = 0, remote: bool = False) -> BlockTable | None:
        """Make a block table that starts with the longest hit among `hashes`, or return None if pages are short.

        `headroom` more indices must still fit afterwards. If `remote`, sliding groups reserve no pages for a step.
        """
        kv_hit = self._kv_hit(hashes)
        hit = self._state_hit(hashes, kv_hit)
        hits = [
            self._cache.match(_keys(hashes[window_start(size, hit) : hit], suffix)) for size, suffix in self._groups
        ]
        reserved = pages_to_reserve(self._windows, length - hit, 0 if remote else self._step_pages)
        if hit and sum(map(len, hits)) + sum(reserved) > self.usable:
            return self.allocate([], length, headroom, remote)  # Ignore the hit: its window and a new one do not fit.
        idle = sum([not entry.references for entries in hits for entry in entries])
        if idle + sum(reserved) + headroom * len(reserved) > self.available:
            return None
        state = self.states.allocate(hashes[:hit], kv_hit) if self.states else None
        if self.states and not state:
            return None
        for entries in hits:
            self._cache.hold(entries)
        groups = []
        for (window, suffix), entries, count in zip(self._groups, hits, reserved, strict=True):
            pages = [entry.page for entry in entries] + self._take(count)
            groups.append(GroupBlockTable(window, suffix, hit - len(entries), pages, entries))
        return BlockTable(tuple(groups), length, min([group.end for group in groups]), hit, state=state)

    def grow(self, table: BlockTable, length: int) -> bool:
        """Give every group pages up to this index. If too few are available, change nothing and return False."""
        if length <= table.allocated:
            return True
        most = (length - table.allocated) * len(table.groups)  # a bound that is quicker to find than the sum
        if most > (available := self.available) and sum(max(0, length - each.end) for each in table.groups) > available:
            return False
        for group in table.groups:
            if (missing := length - group.first - len(group.pages)) > 0:
                group.pages += self._take(missing)
        table.allocated = length
        if length > table.length:
            table.length = length
        return True

    def publish(self, table: BlockTable, hashes: list[bytes], computed: int = 0) -> None:
        """Add the first pages, which are full and final, to the prefix cache under these hashes.

        No step will start before index `computed` again, so sliding groups release what has left their window there.
        """
        published = len(hashes)
        for group in reversed(table.groups):
            if group.window and not table.pinned:
                self._slide(group, hashes, computed, table.length)
                table.allocated = min([each.end for each in table.groups])
            if group.window and group.end < table.length:
                published = min(published, group.cached_end)
            else:
                self._publish(group, hashes)
        table.published = published

    def skip_to(self, table: BlockTable, index: int) -> None:
        """The KV before this index is about to be copied in, so sliding groups need pages only for its last window.

        Call `publish` if the copy succeeds, or else `rewind`.
        """
        for group in table.groups:
            if (count := window_start(group.window, index) - group.first) > 0:
                shared, group.cached = group.cached[:count], group.cached[count:]
                group.skipped += shared
                group.first += count
                group.pages = group.pages[count:] + group.pages[len(shared) : count]
                self._free(group.pages[table.length - group.first :])
                del group.pages[table.length - group.first :]
        table.allocated = min(group.end for group in table.groups)

    def rewind(self, table: BlockTable, computed: int) -> None:
        """Undo a `skip_to` that directly followed admission with `computed` cached pages."""
        for group in table.groups:
            group.pages = [entry.page for entry in group.skipped] + group.pages
            group.cached, group.skipped = group.skipped + group.cached, []
            group.first = computed - len(group.cached)
        table.allocated = min(group.end for group in table.groups)

    def prepare_to_receive(self, table: BlockTable, hashes: list[bytes], computed: int, index: int) -> None:
        """A peer is to send the KV before this index. Each group then lacks only the pages from its `cached_end` on.

        No layer is computed here, so each group can use all that it has cached of `hashes`, whatever the others have.
        """
        self.skip_to(table, index)
        self.publish(table, hashes[:computed])
        for group in table.groups:
            entries = self._cache.match(_keys(hashes[group.cached_end :], group.key_suffix))
            self._cache.hold(entries)
            replaced = slice(len(group.cached), len(group.cached) + len(entries))
            self._free(group.pages[replaced])
            group.pages[replaced] = [entry.page for entry in entries]
            group.cached += entries

    def release(self, table: BlockTable) -> None:
        if self.states and table.state:
            self.states.release(table.state)
        self._allocator.give_back(self._empty(table))

    def quarantine(self, table: BlockTable) -> QuarantinedBlocks:
        """Release a block table whose private pages a peer may still write to. They stay unused until `restore`."""
        slots = self.states.quarantine(table.state) if self.states and table.state else []
        pages = self._empty(table)
        self._quarantined += len(pages)
        return QuarantinedBlocks(pages, slots)

    def restore(self, quarantined: QuarantinedBlocks) -> None:
        """End a quarantine."""
        self._quarantined -= len(quarantined.pages)
        self._allocator.give_back(quarantined.pages)
        if self.states:
            self.states.restore(quarantined.state_slots)

    def pin(self, table: BlockTable) -> None:
        """Count all of a block table's pages as quarantined until its release, since a peer may still read them."""
        table.pinned = frozenset(
            page for group in table.groups for page in (*group.pages, *(entry.page for entry in group.cached))
        )
        self._pins.update(table.pinned)
        if self.states and table.state:
            self.states.pin(table.state)

    def discard(self, hashes: list[bytes]) -> None:
        """Free the cached pages of these block hashes, which nobody will ask for again."""
        for _, suffix in self._groups:
            self._allocator.give_back(self._cache.discard(_keys(hashes, suffix)))

    def flush(self) -> int:
        """Free every cached page that no block table holds, and return how many there were."""
        self._allocator.give_back(pages := self._cache.evict(self._cache.idle))
        return len(pages)

    def _take(self, count: int) -> list[int]:
        self._private += count
        if count <= (free := self._allocator.free):
            return self._allocator.take(count)
        evicted = sorted(self._cache.evict(count - free))
        return self._allocator.take(free) + evicted if free else evicted

    def _free(self, pages: list[int]) -> None:
        self._private -= len(pages)
        self._allocator.give_back(pages)

    def _publish(self, group: GroupBlockTable, hashes: list[bytes]) -> None:
        start = group.first + len(group.cached)
        for index in range(start, len(hashes)):
            page = group.pages[index - group.first]
            group.cached.append(entry := self._cache.insert(hashes[index] + group.key_suffix, page))
            self._private -= entry.page == page
        if self._events and not group.key_suffix and start < len(hashes):
            self._events.add(hashes, start)

    def _slide(self, group: GroupBlockTable, hashes: list[bytes], computed: int, length: int) -> None:
        """Move the pages that have left the window to the prefix cache, and replace the private ones among them."""
        self._cache.release(group.skipped)
        group.skipped = []
        if (count := window_start(group.window, computed) - group.first) > 0:
            private = max(0, count - len(group.cached))
            if private:
                self._publish(group, hashes[: group.first + count])
            self._free(self._drop(group, count))
            group.pages += self._take(min(private, length - group.end))

    def _drop(self, group: GroupBlockTable, count: int) -> list[int]:
        """Remove a group's first pages, and return those among them that the prefix cache does not have."""
        entries, pages = group.cached[:count], group.pages[:count]
        del group.cached[:count], group.pages[:count]
        group.first += count
        self._cache.release(entries)
        return [page for page, entry in zip(pages, entries, strict=False) if page != entry.page] + pages[len(entries) :]

    def _empty(self, table: BlockTable) -> list[int]:
        """Empty a block table, and return its private pages."""
        if table.pinned:
            self._pins -= Counter(table.pinned)
        private = []
        for group in reversed(table.groups):
            private += self._drop(group, len(group.pages))
            self._cache.release(group.skipped)
        self._private -= len(private)
        table.groups, table.pinned, table.state = (), frozenset(), None
        table.length = table.allocated = table.published = 0
        return private


def _keys(hashes: list[bytes], suffix: bytes) -> list[bytes]:
    return [each + suffix for each in hashes] if suffix else hashes
