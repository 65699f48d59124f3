"""The slots that hold recurrent states. One slot has the state of every recurrent layer after some position.

This is the Mamba cache, with its SSM and conv states: vLLM's MambaManager, and SGLang's MambaPool.

A state cannot be cut back to an earlier position, as KV can. So a prefix hit needs a snapshot: a copy of the state at
a page boundary, cached under that page's block hash. Rejecting a draft token needs the state before it. A step writes
these as it passes their positions, and the next step reads its first state from any slot, so nothing is ever copied.

A running sequence owns one slot. It takes others only if they are available, so it never waits for one.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from baton.engine.kv_cache.allocator import PageAllocator
from baton.engine.kv_cache.prefix_cache import CachedPage, ChainedCacheEvents, PrefixCache
from baton.engine.plan import StateIndices

MIN_BRANCH_PAGES = 4  # A snapshot that saves fewer is not worth a slot.

HashesBefore = Callable[[int], list[bytes]]
"""From a position of a sequence to the block hashes of the pages before it."""


@dataclass(slots=True, eq=False)
class SavedState:
    """A slot that a sequence holds beside its own."""

    position: int
    slot: int
    snapshot: bool = False  # whether it goes to the cache, once its step has completed
    entry: CachedPage | None = None  # If the cache already had this snapshot, the entry names another slot.


@dataclass(slots=True, eq=False)
class StateTable:
    """A sequence's slots."""

    own: int  # private, and updated in place
    source: int | None  # what its next step reads. None is the empty state of position 0.
    branch_point: int  # the pages of KV that were cached at admission, if far more than its hit. Otherwise 0.
    current: SavedState | None = None  # the state after its computed tokens, unless `own` has that
    in_flight: deque[list[SavedState]] = field(default_factory=deque)  # by step
    last_decode_snapshot: bytes = b""  # the block hash of its answer's latest snapshot

    @property
    def saved(self) -> list[SavedState]:
        return [*filter(None, [self.current]), *(each for step in self.in_flight for each in step)]

    @property
    def slots(self) -> set[int]:
        saved = self.saved
        return {self.own, *(each.slot for each in saved), *(each.entry.page for each in saved if each.entry)}


class StatePool:
    def __init__(self, total: int, events: ChainedCacheEvents | None = None) -> None:
        self.total, self._events = total, events
        self._allocator = PageAllocator(total)
        self._cache = PrefixCache(events.page_changed if events else None)
        self._quarantined = 0
        self._pinned: set[StateTable] = set()

    @property
    def available(self) -> int:
        """The free slots, and the snapshots that no sequence holds."""
        return self._allocator.free + self._cache.idle

    @property
    def usable(self) -> int:
        """Slots that are not in quarantine."""
        return self.total - self._quarantined - len({slot for table in self._pinned for slot in table.slots})

    def has(self, block_hash: bytes) -> bool:
        return block_hash in self._cache

    def longest_hit(self, hashes: list[bytes]) -> int:
        """The number of pages before the last snapshot. With one slot, a sequence could not hold that and its own."""
        if self.usable < 2:
            return 0
        return next((pages for pages in range(len(hashes), 0, -1) if hashes[pages - 1] in self._cache), 0)

    def allocate(self, hashes: list[bytes], kv_hit: int) -> StateTable | None:
        """To start from the snapshot after `hashes`, with `kv_hit` pages cached. None if no slot is available."""
        entries = self._cache.match(hashes[-1:])
        if self.available <= sum(not entry.references for entry in entries):
            return None
        self._cache.hold(entries)
        table = StateTable(self._take(), None, kv_hit if kv_hit - len(hashes) >= MIN_BRANCH_PAGES else 0)
        for entry in entries:
            table.source, table.current = entry.page, SavedState(0, entry.page, True, entry)
        return table

    def plan(
        self,
        table: StateTable,
        start: int,
        end: int,
        drafts: int,
        snapshots: Iterable[int],
        reserved: int,
        tentative: bool = False,
    ) -> StateIndices:
        """The slots of a step over positions [start, end) and then `drafts` more, which must be available.

        `snapshots` are positions at which to cache the state, as long as `reserved` slots stay available.
        A `tentative` step may be reverted. It takes one more slot, so that the state before it is not overwritten.
        """
        first = end if tentative else end + 1
        saved = {position: SavedState(position, self._take()) for position in range(first, end + drafts + 1)}
        for position in snapshots:
            if position in saved:
                saved[position].snapshot = True
            elif self.available > reserved:
                saved[position] = SavedState(position, self._take(), snapshot=True)
        slots = {end: table.own} | {position: each.slot for position, each in saved.items()}
        source, table.source = table.source, slots[end]
        table.in_flight.append(sorted(saved.values(), key=lambda each: each.position))
        return StateIndices(source, [(position - start - 1, slot) for position, slot in slots.items()])

    def complete(self, table: StateTable, computed: int, prompt_length: int, hashes: HashesBefore) -> None:
        """The oldest step in flight has ended, with `computed` tokens known. Their KV has been published."""
        finished, table.current, outdated = [table.current], None, []
        for saved in table.in_flight.popleft():
            if saved.snapshot and saved.position <= computed:
                entry = self._publish(saved, hashes(saved.position))
                if saved.position >= prompt_length and entry.page == saved.slot:  # An answer keeps only its last.
                    outdated.append(table.last_decode_snapshot)
                    table.last_decode_snapshot = entry.key
            if saved.position != computed:
                finished.append(saved)
            elif saved.entry or table.in_flight:
                table.current = saved
            else:  # The slot of the last accepted draft token becomes its own.
                table.own, saved.slot = saved.slot, table.own
                finished.append(saved)
        if not table.in_flight:
            table.source = table.current.slot if table.current else table.own
        self._allocator.give_back(self._drop(filter(None, finished)))
        self.discard(outdated)

    def revert(self, table: StateTable, step: StateIndices) -> None:
        """The next step is to start where the latest one did, which was tentative. `abandon` must follow."""
        table.source = step.source

    def abandon(self, table: StateTable) -> None:
        """The oldest step in flight has ended, and its states are not wanted."""
        self._allocator.give_back(self._drop(table.in_flight.popleft()))

    def receive(self, table: StateTable, position: int, hashes: list[bytes]) -> None:
        """A peer has written the state at `position` to its own slot. Cache it under the last of any `hashes`."""
        self._allocator.give_back(self._drop(table.saved))
        table.source, table.current = table.own, None
        if hashes and self.available:
            table.current, table.own = SavedState(position, table.own), self._take()
            self._publish(table.current, hashes)

    def release(self, table: StateTable) -> None:
        self._allocator.give_back(self._empty(table))

    def quarantine(self, table: StateTable) -> list[int]:
        """As in PagePool, as are `restore` and `pin`."""
        slots = self._empty(table)
        self._quarantined += len(slots)
        return slots

    def restore(self, slots: list[int]) -> None:
        self._quarantined -= len(slots)
        self._allocator.give_back(slots)

    def pin(self, table: StateTable) -> None:
        self._pinned.add(table)

    def discard(self, hashes: Iterable[bytes]) -> None:
        """Free those of these snapshots that no sequence holds."""
        self._allocator.give_back(self._cache.discard(hashes))

    def page_changed(self, key: bytes, cached: bool) -> None:
        """A `Changed` for the KV pages. A snapshot is of no use without the page before it."""
        if not cached:
            self.discard([key])

    def _take(self) -> int:
        return (self._allocator.take(1) if self._allocator.free else self._cache.evict(1))[0]

    def _publish(self, saved: SavedState, hashes: list[bytes]) -> CachedPage:
        saved.entry = self._cache.insert(hashes[-1], saved.slot)
        if self._events:
            self._events.add(hashes, len(hashes) - 1)
        return saved.entry

    def _drop(self, states: Iterable[SavedState]) -> list[int]:
        """Stop holding these, and return the slots among them that the cache does not have."""
        private = []
        for saved in states:
            if saved.entry:
                self._cache.release([saved.entry])
            if not saved.entry or saved.entry.page != saved.slot:
                private.append(saved.slot)
        return private

    def _empty(self, table: StateTable) -> list[int]:
        self._pinned.discard(table)
        return [table.own, *self._drop(table.saved)]
