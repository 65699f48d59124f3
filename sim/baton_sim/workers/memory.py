"""A simulated KV pool. In place of KV, a page holds what KV depends on: its KVProvenance and its tokens so far.

So does a state slot. Where pages and slots are counted together, the slots are numbered after the pages.
"""

from collections.abc import Iterable
from typing import NamedTuple

from baton.engine.kv_cache.block_table import BlockTable
from baton.engine.kv_cache.page_pool import PagePool, QuarantinedBlocks
from baton.engine.kv_cache.prefix_cache import Changed
from baton.protocol.kv_cache_spec import KVCacheSpec, window_start
from baton.transfer.messages import Join


class KVProvenance(NamedTuple):
    """A sequence may use KV only if all of these are its own."""

    weights: str
    adapter: str
    tenant: str
    salt: str


Tokens = tuple[int, ...]
Content = tuple[KVProvenance | None, int, Tokens]  # whose KV it is, the model's layer, and the tokens to the page's end

GARBAGE: Content = None, -1, ()


class InvariantViolation(Exception):
    """The real code has done something that it must never do."""


class UncheckedPool(PagePool):
    """The real page accounting with no checks, for the planner."""

    def __init__(
        self,
        pages: int,
        slots: int,
        kv_spec: KVCacheSpec,
        batch_tokens: int,
        prefix_cache: bool,
        changed: Changed | None = None,
    ) -> None:
        super().__init__(pages, prefix_cache, changed, kv_spec.window_pages, kv_spec.pages_for(batch_tokens), slots)
        self.pages, self.slots = pages, slots

    def targets_of(self, join: Join) -> list[int]:
        return join.pages if join.state_slot is None else [*join.pages, self.pages + join.state_slot]

    def lend(self, join: Join) -> None:
        """Its room may write to the pages that it names."""

    def commit(self, join_id: int) -> None:
        """The room has written all its pages."""

    def audit(self) -> None:
        """Check the page counts after a step."""


class CheckedPool(UncheckedPool):
    """The real page pool, and a second record of who has each page."""

    def __init__(self, pages: int, slots: int, kv_spec: KVCacheSpec, batch_tokens: int, prefix_cache: bool) -> None:
        """One layer of a slot must be as large as one layer of a page."""
        super().__init__(pages, slots, kv_spec, batch_tokens, prefix_cache, self._record_cache_event)
        self.has_evicted = False
        self.first_state = kv_spec.pool_layers * pages
        states = kv_spec.state.layers * slots if kv_spec.state else 0
        self.contents: list[Content] = [GARBAGE] * (self.first_state + states)  # in the order of a real pool's memory
        self.lent: dict[int, int] = {}  # the join whose room may write to a page, until its commit
        self.released = False  # whether an admin change has freed its memory
        self._tables: set[BlockTable] = set()
        self._quarantined_pages: set[int] = set()

    def page_at(self, index: int) -> int:
        """The page or slot that this index of `contents` is a layer of."""
        return index % self.pages if index < self.first_state else self.pages + (index - self.first_state) % self.slots

    def set_released(self, released: bool) -> None:
        self.released = released
        if released:
            self.contents = [GARBAGE] * len(self.contents)
            self.lent.clear()

    def private_pages(self) -> set[int]:
        """The pages that a block table holds and the prefix cache does not."""
        groups = [group for table in self._tables for group in table.groups]
        return {page for each in groups for page in each.pages} - {one.page for each in groups for one in each.cached}

    def allocate(self, hashes: list[bytes], length: int, headroom: int = 0, remote: bool = False) -> BlockTable | None:
        if table := super().allocate(hashes, length, headroom, remote):
            self._tables.add(table)
        return table

    def publish(self, table: BlockTable, hashes: list[bytes], computed: int = 0) -> None:
        super().publish(table, hashes, computed)
        if not table.pinned and any(group.first < window_start(group.window, computed) for group in table.groups):
            raise InvariantViolation("a sliding group keeps pages that have left its window")

    def release(self, table: BlockTable) -> None:
        self._tables.discard(table)
        self.take_back(page for group in table.groups for page in group.pages)
        self.take_back(self._slots_of(table))
        super().release(table)

    def quarantine(self, table: BlockTable) -> QuarantinedBlocks:
        self._tables.remove(table)
        quarantined = super().quarantine(table)
        self._quarantined_pages.update(self._together(quarantined))
        return quarantined

    def restore(self, quarantined: QuarantinedBlocks) -> None:
        self._quarantined_pages.difference_update(self._together(quarantined))
        self.take_back(self._together(quarantined))
        super().restore(quarantined)

    def lend(self, join: Join) -> None:
        self.lent |= dict.fromkeys(self.targets_of(join), join.join_id)

    def commit(self, join_id: int) -> None:
        self.take_back([page for page, lent_to in self.lent.items() if lent_to == join_id])

    def take_back(self, pages: Iterable[int]) -> None:
        if self.lent:
            for page in pages:
                self.lent.pop(page, None)

    def audit(self) -> None:
        """A page that is lost, or given out twice, makes the two records differ."""
        held = set(self._quarantined_pages)
        for table in self._tables:
            for group in table.groups:
                held.update(group.pages, [entry.page for entry in group.cached + group.skipped])
            held.update(self._slots_of(table))
        if self.states:
            slots = {each for each in held if each >= self.pages}
            held -= slots
            if len(slots) + self.states.available != self.slots:
                raise InvariantViolation(f"the state slots do not add up: {len(slots)} of {self.slots} are held")
        counts = self.counts()
        if counts.in_use + counts.quarantined != len(held) or counts.free + counts.cached + len(held) != self.pages:
            raise InvariantViolation(f"the pages do not add up: {len(held)} are held, and the accounts say {counts}")

    def _record_cache_event(self, block_hash: bytes, cached: bool) -> None:
        self.has_evicted |= not cached

    def _slots_of(self, table: BlockTable) -> list[int]:
        return [self.pages + slot for slot in table.state.slots] if table.state else []

    def _together(self, quarantined: QuarantinedBlocks) -> list[int]:
        return [*quarantined.pages, *(self.pages + slot for slot in quarantined.state_slots)]
