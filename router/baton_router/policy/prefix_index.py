"""Which workers have which prefixes: those that they report, and those that this router's requests are about to cache.

A set of workers is an integer with a bit for each, so a prompt costs a few lookups, however many workers there are.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from baton.protocol.block_hash import block_key, chunk_key, chunk_pages
from baton.protocol.wire import KVCacheEvents

MAX_KEYS = 1 << 21  # of all workers together, at about 130 bytes each. What is stored beyond that goes unnoticed.
TIER_WORTH = 0.75  # of a page that must be loaded, beside one that is in the pool
CLAIM_GRACE_TICKS = 3  # for which a claim outlasts its prompt, until the worker's own report has come

Worker = TypeVar("Worker", bound=Hashable)


@dataclass(slots=True)
class _Entry:
    bit: int
    keys: set[int] = field(default_factory=set)
    claims: Counter[bytes] = field(default_factory=Counter)
    truncated: bool = False  # some of its keys found no room


PrefixMatches = list[tuple[int, int]]
"""Numbers of tokens, the highest first, each with workers that have at least so many."""


class PrefixIndex(Generic[Worker]):
    def __init__(self) -> None:
        self.size = 0
        self._slots: list[Worker | None] = []
        self._entries: dict[Worker, _Entry] = {}
        self._holders: dict[int, int] = {}
        self._claimers: dict[bytes, int] = {}
        self._released: deque[list[tuple[Worker, list[bytes]]]] = deque([] for _ in range(CLAIM_GRACE_TICKS))

    def join(self, worker: Worker) -> None:
        if len(self._entries) == len(self._slots):
            self._slots.append(None)
        slot = self._slots.index(None)
        self._slots[slot], self._entries[worker] = worker, _Entry(1 << slot)

    def leave(self, worker: Worker) -> None:
        self.hear(worker, KVCacheEvents(reset=True))
        entry = self._entries.pop(worker)
        _clear(self._claimers, entry.claims, entry.bit)
        self._slots[entry.bit.bit_length() - 1] = None

    def hear(self, worker: Worker, news: KVCacheEvents) -> None:
        entry = self._entries[worker]
        gone = entry.keys.copy() if news.reset else entry.keys.intersection(news.evicted)
        _clear(self._holders, gone, entry.bit)
        entry.keys -= gone
        self.size -= len(gone)
        new = [key for key in news.stored if key not in entry.keys]
        entry.truncated |= len(new) > MAX_KEYS - self.size
        del new[MAX_KEYS - self.size :]
        _set(self._holders, new, entry.bit)
        before = len(entry.keys)
        entry.keys.update(new)
        self.size += len(entry.keys) - before

    def needs_snapshot(self, worker: Worker) -> bool:
        """True once, when there is ample room again for keys that had none."""
        entry = self._entries[worker]
        needs = entry.truncated and self.size < MAX_KEYS * 3 // 4
        entry.truncated &= not needs
        return needs

    def bit(self, worker: Worker) -> int:
        return self._entries[worker].bit

    def claim(self, worker: Worker, names: list[bytes]) -> list[bytes]:
        """The worker is about to cache these pages. Return what `release` takes."""
        entry, claim = self._entries[worker], [names[index] for index in _landmarks(len(names))]
        entry.claims.update(claim)
        _set(self._claimers, claim, entry.bit)
        return claim

    def release(self, worker: Worker, claim: list[bytes]) -> None:
        self._released[-1].append((worker, claim))

    def tick(self) -> None:
        self._released.append([])
        for worker, claim in self._released.popleft():
            if entry := self._entries.get(worker):
                entry.claims.subtract(claim)
                for name in (ended := [name for name in claim if not entry.claims[name]]):
                    del entry.claims[name]
                _clear(self._claimers, ended, entry.bit)

    def look_up(self, names: list[bytes], page_size: int) -> PrefixMatches:
        step = chunk_pages(page_size)
        pages = _walk(self._holders, names, block_key)
        chunks = _walk(self._holders, names[step - 1 :: step], chunk_key)
        landmarks = list(_landmarks(len(names)))
        claims = _walk(self._claimers, [names[index] for index in landmarks], bytes)
        depths = [(count * page_size, workers) for count, workers in pages]
        depths += [(int(TIER_WORTH * count * step * page_size), workers) for count, workers in chunks]
        depths += [((landmarks[count - 1] + 1) * page_size, workers) for count, workers in claims]
        return sorted(depths, reverse=True)

    def tokens(self, depths: PrefixMatches, worker: Worker) -> int:
        bit = self._entries[worker].bit
        return next((tokens for tokens, workers in depths if workers & bit), 0)

    def best(self, depths: PrefixMatches, turn: int, among: int = -1) -> Iterator[Worker]:
        """Those with most first. Where the list of equals begins depends on `turn`."""
        start, seen = turn % len(self._slots), ~among
        for _, workers in depths:
            workers, seen = workers & ~seen, seen | workers
            for part in (workers >> start << start, workers & ((1 << start) - 1)):
                while part:
                    part ^= (lowest := part & -part)
                    worker = self._slots[lowest.bit_length() - 1]
                    assert worker is not None
                    yield worker


def common_pages(one: list[bytes], other: list[bytes]) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda page: one[page] != other[page])


_Key = TypeVar("_Key")


def _set(table: dict[_Key, int], keys: Iterable[_Key], bit: int) -> None:
    for key in keys:
        table[key] = table[key] | bit if key in table else bit  # most keys then share their worker's one integer


def _clear(table: dict[_Key, int], keys: Iterable[_Key], bit: int) -> None:
    for key in keys:
        if rest := table.pop(key) ^ bit:
            table[key] = rest


def _walk(table: dict[_Key, int], names: list[bytes], key: Callable[[bytes], _Key]) -> Iterator[tuple[int, int]]:
    """Each count of leading names at which some workers' runs end, with all the workers that came so far.

    Whoever has a page has those before it, so each end is found by bisection.
    """
    count, alive = 0, -1

    def breaks_off(name: bytes) -> bool:
        return table.get(key(name), 0) & alive != alive

    while count < len(names) and (alive := alive & table.get(key(names[count]), 0)):
        count = bisect_left(names, True, count + 1, key=breaks_off)
        yield count, alive


def _landmarks(pages: int) -> Iterator[int]:
    """The indices of the pages that stand for a claim. They thin out, so a prefix is known to within an eighth."""
    index = 0
    while index < pages:
        yield index
        index += 1 + index // 8
