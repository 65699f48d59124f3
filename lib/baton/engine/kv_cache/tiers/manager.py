"""A worker's tiers as its engine sees them. No call here waits for one: threads do the I/O, and every wait ends."""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import NoReturn

from msgspec import structs

from baton.engine.kv_cache.tiers.load import ChunkLoad, ChunkSource
from baton.engine.kv_cache.tiers.policy import TierMatch, choose_pieces
from baton.engine.kv_cache.tiers.prefetch import Prefetch, PrefetchHooks
from baton.engine.kv_cache.tiers.tier import ChunkMemory, Tier, TierCounts
from baton.engine.kv_cache.tiers.writer import TierWriter
from baton.engine.loop import Inbox
from baton.engine.plan import LayerHooks, StepPlan
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.block_hash import chunk_key, chunk_pages
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.store.kv.chunks import StoreError
from baton.utils.clock import active_time

LOADERS = 2  # for each tier, so that one that hangs holds up no other
MAX_ERRANDS = 1024  # of lookups, and of loads, that wait for a thread
PATIENCE_SECONDS = 1.5  # with a lookup, and with a load beyond the time that computing would have taken
_REPORT_SECONDS = 0.1

Report = Callable[[dict[str, TierCounts], dict[int, bool]], None]
OnLoaded = Callable[[Sequence, float, str, int], None]  # takes when the load began, its tier, and how many tokens came


@dataclass
class _Lookup:
    scheduler: Scheduler
    sequence: Sequence
    deadline: float


class Changes:
    """The chunks that may have come to this worker's own tiers or gone, until they are reported."""

    def __init__(self) -> None:
        self.names: set[bytes] = set()
        self.any = threading.Event()

    def note(self, name: bytes) -> None:
        self.names.add(name)
        self.any.set()


class TierManager:
    """It is built before the scheduler, which calls `store`. So the methods that need the scheduler are given it."""

    least_overlapped_tokens = 16  # fewer are not worth the extra step that the last token then takes

    def __init__(
        self,
        inbox: Inbox,
        layout: KVCacheSpec,
        memory: ChunkMemory,
        tiers: list[Tier],
        changes: Changes,
        on_loaded: OnLoaded | None = None,
        pages_per_chunk: int | None = None,
        clock: Callable[[], float] = active_time,
    ) -> None:
        """The fastest tier comes first, and at most the last is remote."""
        self._inbox, self._layout, self._memory, self._on_loaded = inbox, layout, memory, on_loaded
        self._tiers, self._changes = tiers, changes
        self._size, self._clock = pages_per_chunk or chunk_pages(layout.page_size), clock
        self._writers = [TierWriter(tier, memory, self._size, changes.any.set) for tier in tiers]
        self._finds: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._loads = {tier: queue.SimpleQueue[Callable[[], None]]() for tier in tiers}
        self._lookups: dict[str, _Lookup] = {}  # these three by job id
        self._found: dict[str, frozenset[bytes]] = {}
        self._fillings: dict[str, Prefetch] = {}

    def start(self, report: Report) -> None:
        duties: list[Callable[[], None]] = [partial(self._keep_house, report), *(each.run for each in self._writers)]
        for work in duties + [
            partial(_run_errands, each) for each in (self._finds, *[*self._loads.values()] * LOADERS)
        ]:
            threading.Thread(target=work, name="tiers", daemon=True).start()

    def look_up(self, scheduler: Scheduler, sequence: Sequence) -> None:
        """Ask a remote tier while the sequence is in the queue, where it holds no page."""
        tier, names = self._tiers[-1], self._names(sequence)
        if not tier.remote or not tier.available or self._finds.qsize() >= MAX_ERRANDS:
            return
        token_seconds = scheduler.step_cost.token_seconds_at(len(sequence.tokens) / 2)
        pays = self._chunk_seconds(tier) < self._size * self._layout.page_size * token_seconds
        if pays and not all(map(scheduler.pool.has, names)):  # all are asked for: the pool may yet lose some
            scheduler.wait(sequence, "tier_lookup")
            lookup = self._lookups[sequence.job.id] = _Lookup(scheduler, sequence, self._clock() + PATIENCE_SECONDS)
            self._finds.put(partial(self._find, tier, names, lookup))
            self._changes.any.set()

    def fill(self, scheduler: Scheduler, sequence: Sequence, keep_tokens: int, then: Callable[[], None]) -> None:
        """Load what the tiers have of a sequence that has just been admitted, and `then` go on.

        Where a peer is to send more than `keep_tokens` anyway, it reads the remote tier, and sends that part too.
        """
        page_size = self._layout.page_size
        token_seconds = scheduler.step_cost.token_seconds_at((sequence.computed + len(sequence.tokens)) / 2)
        stocks = self._stocks(sequence)
        wanted = range(
            len(sequence.block_table.path), min(sequence.skippable_tokens, len(sequence.tokens) - 1) // page_size
        )
        choose = partial(choose_pieces, self._hashes(sequence), sequence.block_table.pages, wanted)
        pieces = choose(stocks, self._size, page_size * token_seconds)
        rest = len(sequence.tokens) - sequence.computed - page_size * sum(len(piece.pages) for piece in pieces)
        if sequence.remote and rest > keep_tokens:
            local = {tier: stock for tier, stock in stocks.items() if not tier.remote}
            pieces = choose(local, self._size, page_size * token_seconds)
        if not pieces or (loads := self._loads[self._slowest(pieces)]).qsize() >= MAX_ERRANDS:
            return then()

        def settled() -> None:
            del self._fillings[sequence.job.id]
            self._changes.any.set()
            if self._on_loaded:
                tokens = load.complete * page_size * sum(len(piece.pages) for piece in pieces)
                self._on_loaded(sequence, began, self._slowest(pieces).name, tokens)
            if not sequence.ended:
                then()

        load, began = self._new_load(pieces), time.monotonic()
        deadline = self._clock() + PATIENCE_SECONDS + len(pieces) * self._size * page_size * token_seconds
        filling = self._fillings[sequence.job.id] = Prefetch(scheduler, sequence, load, deadline, settled)
        overlaps = rest >= self.least_overlapped_tokens and not sequence.remote and not sequence.rows_to_score
        lead = overlaps * min(rest, scheduler.limits.batch_tokens) * token_seconds
        loads.put(partial(self._load, filling, lead))
        self._changes.any.set()

    def hooks(self, plan: StepPlan, others: Callable[[StepPlan], LayerHooks | None]) -> LayerHooks | None:
        """The `others` hear nothing of segments that may turn out void."""
        ahead = {each.sequence.number: each for each in self._fillings.values() if each.sequence.unproven}
        if not (early := ahead and [(each, ahead[each.sequence]) for each in plan.segments if each.sequence in ahead]):
            return others(plan)
        proven = StepPlan([each for each in plan.segments if each.sequence not in ahead])
        return PrefetchHooks(early, self._layout.layers - 1, others(proven))

    def forget(self, job_id: str) -> None:
        """Its job has ended."""
        self._lookups.pop(job_id, None)
        self._found.pop(job_id, None)
        if filling := self._fillings.get(job_id):
            filling.settle()

    def _new_load(self, pieces: list[ChunkSource]) -> ChunkLoad:
        return ChunkLoad(pieces, self._layout.layers, self._memory, self._clock)

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        return sequence.block_hashes(len(sequence.tokens), self._layout.page_size)

    def _names(self, sequence: Sequence) -> list[bytes]:
        return self._hashes(sequence)[self._size - 1 :: self._size]

    def _stocks(self, sequence: Sequence) -> dict[Tier, TierMatch]:
        names, stocks = self._names(sequence), {}
        afar = self._found.pop(sequence.job.id, frozenset())
        for tier in (each for each in self._tiers if each.available):
            found = afar if tier.remote else frozenset(compress(names, tier.find(names)))
            stocks[tier] = TierMatch(found, self._chunk_seconds(tier))
        return stocks

    def _chunk_seconds(self, tier: Tier) -> float:
        return self._size * self._layout.page_bytes * tier.seconds_per_byte(self._clock())

    def _slowest(self, pieces: list[ChunkSource]) -> Tier:
        return max((piece.tier for piece in pieces), key=self._tiers.index)

    def store(self, sequence: Sequence, before: int) -> None:
        if len(path := sequence.block_table.path) // self._size > before // self._size:
            path = path.copy()
            for writer in self._writers:
                writer.offer(sequence.number, path)

    def _end_lookup(self, lookup: _Lookup, found: frozenset[bytes]) -> None:
        if self._lookups.get(job_id := lookup.sequence.job.id) is lookup:
            del self._lookups[job_id]
            self._found[job_id] = found
            lookup.scheduler.wake(lookup.sequence, "tier_lookup")

    def _expire(self) -> None:
        now = self._clock()
        for lookup in [each for each in self._lookups.values() if each.deadline < now]:
            self._tiers[-1].failed("a lookup took too long", now)
            self._tiers[-1].rest(now)
            self._end_lookup(lookup, frozenset())
        for filling in [each for each in self._fillings.values() if each.deadline < now]:
            if not filling.load.complete:
                slowest = self._slowest(filling.load.pieces)
                slowest.failed("a load took longer than computing would have", now)
                slowest.rest(now)
            filling.settle()

    # On other threads

    def _find(self, tier: Tier, names: list[bytes], lookup: _Lookup) -> None:
        found: frozenset[bytes] = frozenset()
        try:
            if tier.available and lookup.sequence.job.id in self._lookups:
                found = frozenset(compress(names, tier.find(names)))
        except StoreError as error:
            tier.failed(error, self._clock())
        self._inbox.call_soon(self._end_lookup, lookup, found)

    def _load(self, filling: Prefetch, lead: float) -> None:
        for _ in filling.load.land_layers(lead, partial(self._inbox.call_soon, filling.run_ahead)):
            pass
        self._inbox.call_soon(filling.settle)

    def _keep_house(self, report: Report) -> NoReturn:
        changes = self._changes
        while True:
            changes.any.clear()
            names = [changes.names.pop() for _ in range(len(changes.names))]
            counts = {tier.name: structs.replace(tier.counts, held_bytes=tier.held_bytes) for tier in self._tiers}
            report(counts, {chunk_key(name): any(tier.holds(name) for tier in self._tiers) for name in names})
            time.sleep(_REPORT_SECONDS)
            if self._lookups or self._fillings:
                self._inbox.call_soon(self._expire)
            else:
                changes.any.wait()


def _run_errands(errands: "queue.SimpleQueue[Callable[[], None]]") -> NoReturn:
    while True:
        errands.get()()
