"""The real TierManager, host tier, writers and loads, with events for threads. Redis is a dictionary."""

import random
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator

from baton.engine.kv_cache.block_table import BlockTable
from baton.engine.kv_cache.tiers.base import Tier
from baton.engine.kv_cache.tiers.host import HostTier
from baton.engine.kv_cache.tiers.load import ChunkLoad, ChunkSource
from baton.engine.kv_cache.tiers.manager import TierChanges, TierManager
from baton.engine.kv_cache.tiers.prefetch import Prefetch
from baton.engine.loop import CallQueue
from baton.store.kv.chunks import StoreError
from baton_sim.workers.memory import CheckedPool, InvariantViolation
from baton_sim.workers.process import WorkerProcessState

SHARED_CHUNKS = 24
_EXPIRY_SECONDS = 0.5


class _ChunkCopier:
    """In a chunk, the first word of each page is the number of its content."""

    def __init__(self, process: WorkerProcessState) -> None:
        assert isinstance(process.pool, CheckedPool)
        self._pool, self._contents = process.pool, process.world.stored_contents
        self._page_words = process.config.kv_spec.layer_page_bytes // 8

    def gather(self, pages: list[int], chunk: memoryview) -> None:
        pool, first = self._pool, len(self._contents)
        self._contents += [
            pool.contents[start + page] for start in range(0, len(pool.contents), pool.pages) for page in pages
        ]
        chunk.cast("q")[:: self._page_words] = array("q", range(first, len(self._contents)))

    def scatter(self, layer: int, blocks: list[tuple[memoryview, int, list[int]]]) -> None:
        for block, skipped, pages in blocks:
            if not self._pool.private_pages().issuperset(pages):
                raise InvariantViolation(f"a load writes to pages {pages}, which are no longer its sequence's own")
            for page, number in zip(pages, block.cast("q")[:: self._page_words][skipped:], strict=False):
                self._pool.contents[layer * self._pool.pages + page] = self._contents[number]


class _HostTier(HostTier):
    def failed(self, cause: object, now: float) -> None:
        """Nothing is logged."""


class _SharedTier(Tier):
    remote = True
    capacity = SHARED_CHUNKS
    held_bytes = 0

    def __init__(self, process: WorkerProcessState, chunk_bytes: int) -> None:
        super().__init__("redis", 5e8)
        self._process, self._world, self._chunks = process, process.world, process.world.shared_chunks
        self._chunk_bytes, self._layer_bytes = chunk_bytes, chunk_bytes // process.config.kv_spec.layers

    def holds(self, block_hash: bytes) -> bool:
        return False

    def find(self, hashes: list[bytes]) -> list[bool]:
        self._reach()
        return [block_hash in self._chunks for block_hash in hashes]

    def write(self, block_hash: bytes, copy: Callable[[memoryview], bool]) -> bool:
        """The thread is slow to make its copy, so the pages may have been reused by then."""
        self._process.rooms.after(self._process.network.rng.random() ** 4, self._put, block_hash, copy)
        return True

    def read(self, hashes: list[bytes], layers: Iterable[int]) -> Generator[list[memoryview], None, None]:
        for start in (layer * self._layer_bytes for layer in layers):
            if not all(self.find(hashes)):
                raise StoreError("a chunk is missing")
            yield [self._chunks[block_hash][start : start + self._layer_bytes] for block_hash in hashes]

    def failed(self, cause: object, now: float) -> None:
        self._world.tally["tier failures"] += 1

    def _put(self, block_hash: bytes, copy: Callable[[memoryview], bool]) -> None:
        if copy(chunk := memoryview(bytearray(self._chunk_bytes))):
            self._chunks[block_hash] = chunk
        if len(self._chunks) > SHARED_CHUNKS:
            del self._chunks[next(iter(self._chunks))]

    def _reach(self) -> None:
        if self._process.clock.now < self._world.redis_down_until:
            raise StoreError("Redis is down")


class _Load(ChunkLoad):
    process: WorkerProcessState
    remaining: Iterator[None] = iter(())  # each item lands a layer

    def wait_for(self, layer: int, seconds: float) -> bool:
        """A step waits. The layer comes in time, or does not."""
        in_time = self.process.network.rng.random() < 0.5
        while in_time and not super().wait_for(layer, 0) and next(self.remaining, False) is None:
            pass
        landed = super().wait_for(layer, 0)
        self.process.world.tally["layers behind a load" if landed else "void steps"] += 1
        return landed


class SimulatedTiers(TierManager):
    least_overlapped_tokens = 2

    def __init__(self, process: WorkerProcessState, inbox: CallQueue, wake_engine: Callable[[], None]) -> None:
        self._wake_engine = wake_engine
        config, self._process, self._thread = process.config, process, process.rooms
        chunk_bytes = config.kv_spec.layers * config.chunk_pages * config.kv_spec.layer_page_bytes
        tiers: list[Tier] = []
        if config.host_chunks:
            memory = memoryview(bytearray(config.host_chunks * chunk_bytes))
            tiers.append(_HostTier(memory, chunk_bytes, config.kv_spec.layers, lambda block_hash: None))
        if config.shared_tier:
            tiers.append(_SharedTier(process, chunk_bytes))
        copier, clock = _ChunkCopier(process), process.rooms.active_time
        super().__init__(
            inbox, config.kv_spec, process.pool, copier, tiers, TierChanges(), self._count, config.chunk_pages, clock
        )
        self._expiring = False

    def wake(self) -> None:
        """Start what a step has queued for the threads."""
        rng = self._process.network.rng
        for tasks in [self._finds, *self._loads.values()]:
            while not tasks.empty():
                self._thread.after(_latency(rng), self._run, tasks.get())
        for writer in self._writers:
            if writer.backlog:
                self._thread.after(_latency(rng), writer.write_next, 0)
        if (self._lookups or self._prefetches) and not self._expiring:
            self._expiring = True
            self._thread.after(_EXPIRY_SECONDS, self._run, self._expire_soon)

    def _run(self, task: Callable[[], None]) -> None:
        task()
        self._wake_engine()

    def _expire_soon(self) -> None:
        self._expiring = False
        self._inbox.call_soon(self._expire)

    def _new_load(self, chunks: list[ChunkSource], table: BlockTable) -> ChunkLoad:
        load = _Load(chunks, table, self._kv_spec, self._memory, self._clock)
        load.process = self._process
        return load

    def _load(self, prefetch: Prefetch, lead: float) -> None:
        load = prefetch.load
        assert isinstance(load, _Load)

        def land() -> None:
            if next(load.remaining, False) is None:
                self._thread.after(_latency(self._process.network.rng), self._run, land)
            else:
                self._inbox.call_soon(prefetch.finish)

        load.remaining = load.load_layers(lead, lambda: self._inbox.call_soon(prefetch.run_ahead))
        self._thread.after(1e-5, self._run, land)

    def _count(self, sequence: object, began: float, tier: str, tokens: int) -> None:
        self._process.world.tally[f"loads: {tier}" if tokens else "loads given up"] += 1


def _latency(rng: random.Random) -> float:
    """Mostly well within a step, and now and then beyond the tiers' time-out."""
    return rng.random() * rng.choice([0.001, 0.001, 0.001, 0.01, 0.01, 0.1, 0.1, 3])
