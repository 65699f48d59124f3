"""An admission gate: a sequence waits for a prefix that a running sequence is about to cache, and then hits it."""

from collections.abc import Iterable

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.scheduler.sequence import Sequence
from baton.engine.scheduler.state_snapshots import prompt_snapshot_positions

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
        first, cache = sequence.computed // self._page_size, self._pool.states or self._pool
        # A peer's pages are cached only when all have come, so that wait must save half as much as it takes.
        least = first + max(-(-WORTHWHILE_TOKENS // self._page_size), (len(hashes) - first) // 2 * sequence.remote)
        ends = [least]
        if sequence.block_table.state:  # Only a snapshot gives a hit, and a peer sends only the last.
            ends = [position // self._page_size for position in prompt_snapshot_positions(sequence, self._page_size)]
            ends = ends[-1:] if sequence.remote else ends
        for end in ends:
            if least <= end <= len(hashes) and not sequence.ended and not cache.has(hashes[end - 1]):
                self._pending.setdefault((end - 1, sequence.remote), set()).add(hashes[end - 1])

    def holds_back(self, sequence: Sequence) -> bool:
        """A local prefill never waits for a prefix that another worker is computing."""
        if not self._pending:
            return False
        hashes = sequence.block_hashes(sequence.skippable_tokens, self._page_size)
        return any(
            index < len(hashes) and hashes[index] in pending and (sequence.remote or not remote)
            for (index, remote), pending in self._pending.items()
        )
