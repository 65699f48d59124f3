"""The engine's interface to its cache tiers. No call blocks: threads do the I/O, and every wait has a timeout."""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import NoReturn

from msgspec import structs

from baton.engine.kv_cache.block_table import BlockTable
from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.kv_cache.tiers.base import ChunkCopier, Tier, TierStats
from baton.engine.kv_cache.tiers.load import ChunkLoad, ChunkSource
from baton.engine.kv_cache.tiers.policy import TierMatch, choose_chunks
from baton.engine.kv_cache.tiers.prefetch import Prefetch, PrefetchHooks
from baton.engine.kv_cache.tiers.writer import TierWriter
from baton.engine.loop import CallQueue
from baton.engine.plan import LayerHooks, StepPlan
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.block_hash import chunk_key, chunk_pages
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.store.kv.chunks import StoreError
from baton.utils.clock import active_time

LOADERS = 2  # threads for each tier, so that a tier that hangs delays no other
MAX_QUEUED_TASKS = 1024  # lookups, or loads of one tier, that wait for a thread
TIMEOUT_SECONDS = 1.5  # for a lookup, and for a load beyond the time that computing would have taken
_REPORT_SECONDS = 0.1

Report = Callable[[dict[str, TierStats], dict[int, bool]], None]
OnLoaded = Callable[[Sequence, float, str, int], None]  # takes when the load began, its tier, and how many tokens came


@dataclass
class _Lookup:
    scheduler: Scheduler
    sequence: Sequence
    deadline: float


class TierChanges:
    """The chunks that this worker's own tiers may have stored or evicted since the last report."""

    def __init__(self) -> None:
        self.hashes: set[bytes] = set()
        self.any = threading.Event()

    def note(self, block_hash: bytes) -> None:
        self.hashes.add(block_hash)
        self.any.set()


class TierManager:
    """It is built before the scheduler, which calls `store`. So the methods that need the scheduler are given it."""

    least_overlapped_tokens = 16  # fewer are not worth the extra step that the last token then takes

    def __init__(
        self,
        inbox: CallQueue,
        kv_spec: KVCacheSpec,
        pool: PagePool,
        memory: ChunkCopier,
        tiers: list[Tier],
        changes: TierChanges,
        on_loaded: OnLoaded | None = None,
        pages_per_chunk: int | None = None,
        clock: Callable[[], float] = active_time,
    ) -> None:
        """The fastest tier comes first, and at most the last is remote."""
        self._inbox, self._kv_spec, self._memory, self._on_loaded = inbox, kv_spec, memory, on_loaded
        self._tiers, self._changes = tiers, changes
        self._size, self._clock = pages_per_chunk or chunk_pages(kv_spec.page_size), clock
        self._window = max(kv_spec.window_pages) if all(kv_spec.window_pages) else 0
        self._writers = [TierWriter(tier, kv_spec, pool, memory, self._size, changes.any.set) for tier in tiers]
        self._finds: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._loads = {tier: queue.SimpleQueue[Callable[[], None]]() for tier in tiers}
        self._lookups: dict[str, _Lookup] = {}  # these three by job id
        self._found: dict[str, frozenset[bytes]] = {}
        self._prefetches: dict[str, Prefetch] = {}

    def start(self, report: Report) -> None:
        loops: list[Callable[[], None]] = [partial(self._report_and_expire, report)]
        loops += [each.run for each in self._writers]
        loops += [partial(_run_tasks, each) for each in (self._finds, *[*self._loads.values()] * LOADERS)]
        for work in loops:
            threading.Thread(target=work, name="tiers", daemon=True).start()

    def look_up(self, scheduler: Scheduler, sequence: Sequence) -> None:
        """Ask a remote tier while the sequence is in the queue, where it holds no page."""
        tier, hashes = self._tiers[-1], self._chunk_hashes(sequence)
        if not tier.remote or not tier.available or self._finds.qsize() >= MAX_QUEUED_TASKS:
            return
        token_seconds = scheduler.step_cost.token_seconds_at(len(sequence.tokens) / 2)
        pays = self._chunk_seconds(tier) < self._size * self._kv_spec.page_size * token_seconds
        if pays and not all(map(scheduler.pool.has, hashes)):  # Ask for all, since the pool may yet evict some.
            scheduler.wait(sequence, "tier_lookup")
            lookup = self._lookups[sequence.job.id] = _Lookup(scheduler, sequence, self._clock() + TIMEOUT_SECONDS)
            self._finds.put(partial(self._find, tier, hashes, lookup))
            self._changes.any.set()

    def fill(self, scheduler: Scheduler, sequence: Sequence, max_local_tokens: int, then: Callable[[], None]) -> None:
        """Load what the tiers have of a sequence that has just been admitted, and then call `then`.

        If a prefill worker must send more than `max_local_tokens` anyway, the remote tier is left for it to read.
        """
        page_size, computed = self._kv_spec.page_size, sequence.computed
        token_seconds = scheduler.step_cost.token_seconds_at((computed + len(sequence.tokens)) / 2)
        wanted = range(computed // page_size, min(sequence.skippable_tokens, len(sequence.tokens) - 1) // page_size)

        def choose(matches: dict[Tier, TierMatch]) -> tuple[list[ChunkSource], int]:
            hashes = self._hashes(sequence)
            chunks = choose_chunks(hashes, wanted, matches, self._size, self._window, page_size * token_seconds)
            return chunks, chunks[-1].pages.stop * page_size if chunks else computed

        chunks, end = choose(matches := self._matches(sequence))
        if sequence.remote and len(sequence.tokens) - end > max_local_tokens:
            chunks, end = choose({tier: match for tier, match in matches.items() if not tier.remote})
        if not chunks or (loads := self._loads[self._slowest(chunks)]).qsize() >= MAX_QUEUED_TASKS:
            return then()

        def finished() -> None:
            del self._prefetches[sequence.job.id]
            self._changes.any.set()
            if self._on_loaded:
                self._on_loaded(sequence, began, self._slowest(chunks).name, load.complete * (end - computed))
            if not sequence.ended:
                then()

        scheduler.begin_load(sequence, end)
        load, began = self._new_load(chunks, sequence.block_table), time.monotonic()
        deadline = self._clock() + TIMEOUT_SECONDS + (end - computed) * token_seconds
        prefetch = self._prefetches[sequence.job.id] = Prefetch(scheduler, sequence, load, deadline, finished)
        rest = len(sequence.tokens) - end
        overlaps = rest >= self.least_overlapped_tokens and not sequence.remote and not sequence.prompt_logprob_rows
        lead = overlaps * min(rest, scheduler.limits.batch_tokens) * token_seconds
        loads.put(partial(self._load, prefetch, lead))
        self._changes.any.set()

    def store(self, sequence: Sequence, before: int) -> None:
        """Queue a sequence's prefix for writing, if it has more whole chunks than its first `before` pages had."""
        if (published := sequence.block_table.published) // self._size > before // self._size:
            hashes = sequence.block_hashes(published * self._kv_spec.page_size, self._kv_spec.page_size)
            for writer in self._writers:
                writer.offer(sequence.number, hashes)

    def hooks(self, plan: StepPlan, others: Callable[[StepPlan], LayerHooks | None]) -> LayerHooks | None:
        """The other hooks are not given segments that run ahead of a load, since those may be discarded."""
        ahead = {each.sequence.number: each for each in self._prefetches.values() if each.sequence.loading}
        if not (early := ahead and [(each, ahead[each.sequence]) for each in plan.segments if each.sequence in ahead]):
            return others(plan)
        loaded = StepPlan([each for each in plan.segments if each.sequence not in ahead])
        return PrefetchHooks(early, self._kv_spec.layers - 1, others(loaded))

    def forget(self, job_id: str) -> None:
        """End the lookup or load of a job that has ended."""
        self._lookups.pop(job_id, None)
        self._found.pop(job_id, None)
        if prefetch := self._prefetches.get(job_id):
            prefetch.finish()

    def _new_load(self, chunks: list[ChunkSource], table: BlockTable) -> ChunkLoad:
        return ChunkLoad(chunks, table, self._kv_spec, self._memory, self._clock)

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        return sequence.block_hashes(len(sequence.tokens), self._kv_spec.page_size)

    def _chunk_hashes(self, sequence: Sequence) -> list[bytes]:
        return self._hashes(sequence)[self._size - 1 :: self._size]

    def _matches(self, sequence: Sequence) -> dict[Tier, TierMatch]:
        hashes, matches = self._chunk_hashes(sequence), {}
        remote = self._found.pop(sequence.job.id, frozenset())
        for tier in (each for each in self._tiers if each.available):
            found = remote if tier.remote else frozenset(compress(hashes, tier.find(hashes)))
            matches[tier] = TierMatch(found, self._chunk_seconds(tier))
        return matches

    def _chunk_seconds(self, tier: Tier) -> float:
        return self._size * self._kv_spec.layers * self._kv_spec.layer_page_bytes * tier.seconds_per_byte(self._clock())

    def _slowest(self, chunks: list[ChunkSource]) -> Tier:
        return max((chunk.tier for chunk in chunks), key=self._tiers.index)

    def _end_lookup(self, lookup: _Lookup, found: frozenset[bytes]) -> None:
        if self._lookups.get(job_id := lookup.sequence.job.id) is lookup:
            del self._lookups[job_id]
            self._found[job_id] = found
            lookup.scheduler.wake(lookup.sequence, "tier_lookup")

    def _expire(self) -> None:
        now = self._clock()
        for lookup in [each for each in self._lookups.values() if each.deadline < now]:
            self._tiers[-1].failed("a lookup took too long", now)
            self._tiers[-1].back_off(now)
            self._end_lookup(lookup, frozenset())
        for prefetch in [each for each in self._prefetches.values() if each.deadline < now]:
            if not prefetch.load.complete:
                slowest = self._slowest(prefetch.load.chunks)
                slowest.failed("a load took longer than computing would have", now)
                slowest.back_off(now)
            prefetch.finish()

    # On other threads

    def _find(self, tier: Tier, hashes: list[bytes], lookup: _Lookup) -> None:
        found: frozenset[bytes] = frozenset()
        try:
            if tier.available and lookup.sequence.job.id in self._lookups:
                found = frozenset(compress(hashes, tier.find(hashes)))
        except StoreError as error:
            tier.failed(error, self._clock())
        self._inbox.call_soon(self._end_lookup, lookup, found)

    def _load(self, prefetch: Prefetch, lead: float) -> None:
        for _ in prefetch.load.load_layers(lead, partial(self._inbox.call_soon, prefetch.run_ahead)):
            pass
        self._inbox.call_soon(prefetch.finish)

    def _report_and_expire(self, report: Report) -> NoReturn:
        changes = self._changes
        while True:
            changes.any.clear()
            hashes = [changes.hashes.pop() for _ in range(len(changes.hashes))]
            counts = {tier.name: structs.replace(tier.counts, held_bytes=tier.held_bytes) for tier in self._tiers}
            held = {chunk_key(each): any(tier.holds(each) for tier in self._tiers) for each in hashes}
            report(counts, held)
            time.sleep(_REPORT_SECONDS)
            if self._lookups or self._prefetches:
                self._inbox.call_soon(self._expire)
            else:
                changes.any.wait()


def _run_tasks(tasks: "queue.SimpleQueue[Callable[[], None]]") -> NoReturn:
    while True:
        tasks.get()()
