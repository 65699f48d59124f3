"""An admission gate: a sequence waits for a prefix that a running sequence is about to cache, and then hits it."""

from collections.abc import Iterable

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.scheduler.sequence import Sequence

WORTHWHILE_TOKENS = 64  # fewer are quicker to compute again than to wait a step for


class InFlightPrefixes:
    """A block hash covers its whole prefix, so one hash for each running sequence shows who shares enough with it."""

    def __init__(self, pool: PagePool, page_size: int, running: Iterable[Sequence]) -> None:
        self._pool = pool
        self._page_size = page_size
        self._pending: dict[tuple[int, bool], set[bytes]] = {}  # by the page's index, and whether a peer sends it
        for sequence in [each for each in running if len(each.tokens) - each.computed > WORTHWHILE_TOKENS]:
            self.add(sequence)

    def add(self, sequence: Sequence) -> None:
        hashes = sequence.block_hashes(len(sequence.tokens) - 1, self._page_size)
        first = sequence.computed // self._page_size
        # A peer's pages are cached only when all have come, so that wait must save half as much as it takes.
        pages = max(-(-WORTHWHILE_TOKENS // self._page_size), (len(hashes) - first) // 2 if sequence.remote else 0)
        if (index := first + pages - 1) < len(hashes) and not sequence.ended and not self._pool.has(hashes[index]):
            self._pending.setdefault((index, sequence.remote), set()).add(hashes[index])

    def holds_back(self, sequence: Sequence) -> bool:
        """A local prefill never waits for a prefix that another worker is computing."""
        if not self._pending:
            return False
        hashes = sequence.block_hashes(sequence.skippable_tokens, self._page_size)
        return any(
            index < len(hashes) and hashes[index] in pending and (sequence.remote or not remote)
            for (index, remote), pending in self._pending.items()
        )
