"""A worker's pages, watched. A page's content is whose KV it is, and the tokens up to its end, which KV depends on."""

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
    """A promise was broken."""


class UncheckedPool(PagePool):
    """The real accounts, with nobody watching."""

    def __init__(self, pages: int, prefix_cache: bool, changed: Changed | None = None) -> None:
        super().__init__(pages, prefix_cache, changed)
        self.pages = pages

    def lend(self, pages: list[int], join_id: int) -> None:
        """The room of this join_id may write to them."""

    def commit(self, join_id: int) -> None:
        """It has written them all."""

    def audit(self) -> None:
        """A step has ended."""


class CheckedPool(UncheckedPool):
    """The real accounts, and beside them a second record of who has each page."""

    def __init__(self, pages: int, layers: int, prefix_cache: bool) -> None:
        super().__init__(pages, prefix_cache)
        self.contents: list[Content] = [GARBAGE] * (layers * pages)  # layer after layer
        self.lent: dict[int, int] = {}  # the join_id of the room that may write to a page, until its commit
        self.released = False  # its memory is
        self._leases: dict[int, BlockTable] = {}  # by identity
        self._set_aside: set[int] = set()

    def set_released(self, released: bool) -> None:
        self.released = released
        if released:
            self.contents = [GARBAGE] * len(self.contents)
            self.lent.clear()

    def own_pages(self) -> set[int]:
        """Those that a lease holds, and the cache does not."""
        leases = self._leases.values()
        return {page for each in leases for page in each.pages} - {node.page for each in leases for node in each.path}

    def allocate(self, hashes: list[bytes], pages: int, headroom: int = 0) -> BlockTable | None:
        if block_table := super().allocate(hashes, pages, headroom):
            self._leases[id(block_table)] = block_table
        return block_table

    def release(self, block_table: BlockTable) -> None:
        self._leases.pop(id(block_table), None)
        self.take_back(block_table.pages)
        super().release(block_table)

    def quarantine(self, block_table: BlockTable) -> list[int]:
        del self._leases[id(block_table)]
        pages = super().quarantine(block_table)
        self._set_aside.update(pages)
        return pages

    def restore(self, pages: list[int]) -> None:
        self._set_aside.difference_update(pages)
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
        held = set(self._set_aside)
        for block_table in self._leases.values():
            held.update(block_table.pages, [node.page for node in block_table.path])
        counts = self.counts()
        if counts.in_use + counts.quarantined != len(held) or counts.free + counts.cached + len(held) != self.pages:
            raise InvariantViolation(f"the pages do not add up: {len(held)} are held, and the accounts say {counts}")
