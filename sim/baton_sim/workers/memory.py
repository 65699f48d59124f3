"""A simulated KV pool. In place of KV, a page holds what KV depends on: its Origin, and the tokens up to its end."""

from collections.abc import Iterable
from typing import NamedTuple

from baton.engine.kv_cache.page_pool import BlockTable, PagePool
from baton.engine.kv_cache.prefix_cache import Changed


class Origin(NamedTuple):
    """A sequence may use KV only if all of these are its own."""

    weights: str
    adapter: str
    tenant: str
    salt: str


Tokens = tuple[int, ...]
Content = tuple[Origin | None, Tokens]

GARBAGE: Content = None, ()


class InvariantViolation(Exception):
    """The real code has done something that it must never do."""


class UncheckedPool(PagePool):
    """The real page accounting with no checks, for the planner."""

    def __init__(self, pages: int, prefix_cache: bool, changed: Changed | None = None) -> None:
        super().__init__(pages, prefix_cache, changed)
        self.pages = pages

    def lend(self, pages: list[int], join_id: int) -> None:
        """This join's sender may now write to them."""

    def commit(self, join_id: int) -> None:
        """This join's sender has written all its pages."""

    def audit(self) -> None:
        """Called after each step."""


class CheckedPool(UncheckedPool):
    """The real page accounting, checked against a second record of who has each page."""

    def __init__(self, pages: int, layers: int, prefix_cache: bool) -> None:
        super().__init__(pages, prefix_cache)
        self.contents: list[Content] = [GARBAGE] * (layers * pages)  # layer after layer
        self.lent: dict[int, int] = {}  # the id of the join that may write to a page, until its commit
        self.released = False  # whether its memory is
        self._tables: dict[int, BlockTable] = {}  # by identity
        self._quarantined_pages: set[int] = set()

    def set_released(self, released: bool) -> None:
        self.released = released
        if released:
            self.contents = [GARBAGE] * len(self.contents)
            self.lent.clear()

    def own_pages(self) -> set[int]:
        """The pages that are in a block table and not in the prefix cache."""
        tables = self._tables.values()
        return {page for each in tables for page in each.pages} - {node.page for each in tables for node in each.path}

    def allocate(self, hashes: list[bytes], pages: int, headroom: int = 0) -> BlockTable | None:
        if block_table := super().allocate(hashes, pages, headroom):
            self._tables[id(block_table)] = block_table
        return block_table

    def release(self, block_table: BlockTable) -> None:
        self._tables.pop(id(block_table), None)
        self.take_back(block_table.pages)
        super().release(block_table)

    def quarantine(self, block_table: BlockTable) -> list[int]:
        del self._tables[id(block_table)]
        pages = super().quarantine(block_table)
        self._quarantined_pages.update(pages)
        return pages

    def restore(self, pages: list[int]) -> None:
        self._quarantined_pages.difference_update(pages)
        self.take_back(pages)
        super().restore(pages)

    def lend(self, pages: list[int], join_id: int) -> None:
        self.lent |= dict.fromkeys(pages, join_id)

    def commit(self, join_id: int) -> None:
        self.take_back([page for page, lent_to in self.lent.items() if lent_to == join_id])

    def take_back(self, pages: Iterable[int]) -> None:
        if self.lent:
            for page in pages:
                self.lent.pop(page, None)

    def audit(self) -> None:
        """A page that is lost, or given out twice, makes the two records differ."""
        held = set(self._quarantined_pages)
        for block_table in self._tables.values():
            held.update(block_table.pages, [node.page for node in block_table.path])
        counts = self.counts()
        if counts.in_use + counts.quarantined != len(held) or counts.free + counts.cached + len(held) != self.pages:
            raise InvariantViolation(f"the pages do not add up: {len(held)} are held, and the accounts say {counts}")
