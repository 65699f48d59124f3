"""Which workers have cached which prefixes, from their KV cache events and from claims.

A claim is a prompt that this router has sent to a worker, which is about to cache it. A set of workers is a bit mask,
so matching a prompt takes a few lookups, however many workers there are.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from baton.protocol.block_hash import block_key, chunk_key, chunk_pages
from baton.protocol.wire import KVCacheEvents

MAX_KEYS = 1 << 21  # for all workers together, at about 130 bytes each. Further keys are dropped.
TIER_WEIGHT = 0.75  # what a page in a lower cache tier is worth, compared with one on the device
CLAIM_GRACE_TICKS = 3  # A claim outlasts its prefill by so long, until the worker's own events have arrived.

Worker = TypeVar("Worker", bound=Hashable)
_Key = TypeVar("_Key")
PrefixMatches = list[tuple[int, int]]  # (tokens, the mask of workers that have at least so many), the longest first


@dataclass(slots=True)
class _Entry:
    bit: int
    keys: set[int] = field(default_factory=set)
    claims: Counter[bytes] = field(default_factory=Counter)
    truncated: bool = False  # Some of its keys were dropped because the index was full.


class PrefixIndex(Generic[Worker]):
    def __init__(self) -> None:
        self.size = 0
        self._slots: list[Worker | None] = []  # by bit position
        self._entries: dict[Worker, _Entry] = {}
        self._cached: dict[int, int] = {}  # worker masks, by the key of a page or of a tier's chunk
        self._claimed: dict[bytes, int] = {}  # worker masks, by block hash
        self._released: deque[list[tuple[Worker, list[bytes]]]] = deque([] for _ in range(CLAIM_GRACE_TICKS))

    def add_worker(self, worker: Worker) -> int:
        """Return the worker's bit."""
        if len(self._entries) == len(self._slots):
            self._slots.append(None)
        slot = self._slots.index(None)
        self._slots[slot], self._entries[worker] = worker, _Entry(1 << slot)
        return 1 << slot

    def remove_worker(self, worker: Worker) -> int:
        """Return the bit that the worker had."""
        self.apply(worker, KVCacheEvents(reset=True))
        entry = self._entries.pop(worker)
        _clear_bit(self._claimed, entry.claims, entry.bit)
        self._slots[entry.bit.bit_length() - 1] = None
        return entry.bit

    def apply(self, worker: Worker, events: KVCacheEvents) -> None:
        entry = self._entries[worker]
        evicted = entry.keys.copy() if events.reset else entry.keys.intersection(events.evicted)
        _clear_bit(self._cached, evicted, entry.bit)
        entry.keys -= evicted
        self.size -= len(evicted)
        new = [key for key in events.stored if key not in entry.keys]
        entry.truncated |= len(new) > MAX_KEYS - self.size
        del new[MAX_KEYS - self.size :]
        _set_bit(self._cached, new, entry.bit)
        before = len(entry.keys)
        entry.keys.update(new)
        self.size += len(entry.keys) - before

    def needs_snapshot(self, worker: Worker) -> bool:
        """True once, when some of the worker's keys were dropped and the index has ample space again."""
        entry = self._entries[worker]
        needs = entry.truncated and self.size < MAX_KEYS * 3 // 4
        entry.truncated &= not needs
        return needs

    def claim(self, worker: Worker, hashes: list[bytes]) -> list[bytes]:
        """Record that the worker is about to cache these pages. Return the claim, for `release`."""
        entry, claim = self._entries[worker], [hashes[index] for index in _sampled_pages(len(hashes))]
        entry.claims.update(claim)
        _set_bit(self._claimed, claim, entry.bit)
        return claim

    def release(self, worker: Worker, claim: list[bytes]) -> None:
        self._released[-1].append((worker, claim))

    def tick(self) -> None:
        self._released.append([])
        for worker, claim in self._released.popleft():
            if entry := self._entries.get(worker):
                entry.claims.subtract(claim)
                for block_hash in (ended := [each for each in claim if not entry.claims[each]]):
                    del entry.claims[block_hash]
                _clear_bit(self._claimed, ended, entry.bit)

    def match(self, hashes: list[bytes], page_size: int) -> PrefixMatches:
        step, sampled = chunk_pages(page_size), list(_sampled_pages(len(hashes)))
        pages = _prefix_lengths(self._cached, hashes, block_key)
        chunks = _prefix_lengths(self._cached, hashes[step - 1 :: step], chunk_key)
        claims = _prefix_lengths(self._claimed, [hashes[index] for index in sampled], bytes)
        matches = [(count * page_size, workers) for count, workers in pages]
        matches += [(int(TIER_WEIGHT * count * step * page_size), workers) for count, workers in chunks]
        matches += [((sampled[count - 1] + 1) * page_size, workers) for count, workers in claims]
        return sorted(matches, reverse=True)

    def tokens(self, matches: PrefixMatches, worker: Worker) -> int:
        bit = self._entries[worker].bit
        return next((tokens for tokens, workers in matches if workers & bit), 0)

    def best(self, matches: PrefixMatches, rotation: int, mask: int = -1) -> Iterator[Worker]:
        """The workers in `mask` that match, the longest match first. `rotation` varies the order among equals."""
        start, seen = rotation % len(self._slots), ~mask
        for _, workers in matches:
            workers, seen = workers & ~seen, seen | workers
            for part in (workers >> start << start, workers & ((1 << start) - 1)):
                while part:
                    part ^= (lowest := part & -part)
                    worker = self._slots[lowest.bit_length() - 1]
                    assert worker is not None
                    yield worker


def common_pages(one: list[bytes], other: list[bytes]) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda page: one[page] != other[page])


def _set_bit(table: dict[_Key, int], keys: Iterable[_Key], bit: int) -> None:
    for key in keys:
        table[key] = table[key] | bit if key in table else bit  # Most keys then share one int object.


def _clear_bit(table: dict[_Key, int], keys: Iterable[_Key], bit: int) -> None:
    for key in keys:
        if rest := table.pop(key) ^ bit:
            table[key] = rest


def _prefix_lengths(table: dict[_Key, int], hashes: list[bytes], key: Callable[[bytes], _Key]) -> list[tuple[int, int]]:
    """Each length at which some worker's match ends, with the mask of the workers that match so far.

    A worker that has a page also has those before it, so each end is found by bisection.
    """
    count, matching, lengths = 0, -1, []

    def ends_a_match(block_hash: bytes) -> bool:
        return table.get(key(block_hash), 0) & matching != matching

    while count < len(hashes) and (matching := matching & table.get(key(hashes[count]), 0)):
        count = bisect_left(hashes, True, count + 1, key=ends_a_match)
        lengths.append((count, matching))
    return lengths


def _sampled_pages(pages: int) -> Iterator[int]:
    """The pages that a claim records. Their spacing grows, so a claimed prefix's length is known to within 1/8."""
    index = 0
    while index < pages:
        yield index
        index += 1 + index // 8
