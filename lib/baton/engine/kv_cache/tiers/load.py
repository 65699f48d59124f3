"""Loads one sequence's chunks into its pages, layer by layer, so that a step can run behind the load."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

from baton.engine.kv_cache.block_table import BlockTable
from baton.engine.kv_cache.tiers.base import ChunkCopier, Tier
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.store.kv.chunks import StoreError

CHUNKS_AT_ONCE = 32  # A load holds one layer of this many chunks in memory, however long its prompt is.


@dataclass(frozen=True)
class ChunkSource:
    tier: Tier
    block_hash: bytes
    start: int  # the block table index of the chunk's first page
    pages: range  # the indices to load from it


@dataclass(frozen=True)
class _Batch:
    """Chunks of one tier, to be read for the layers of one cache group."""

    tier: Tier
    layers: tuple[int, ...]
    hashes: list[bytes]
    targets: list[tuple[int, list[int]]]  # for each chunk: how many of its pages to skip, and where the next ones go


class ChunkLoad:
    """A tier is read into a buffer, and pages are written only under a lock. So `cancel` never waits for I/O."""

    def __init__(
        self,
        chunks: list[ChunkSource],
        table: BlockTable,
        kv_spec: KVCacheSpec,
        memory: ChunkCopier,
        clock: Callable[[], float],
    ) -> None:
        """A sliding group is loaded only where the block table has pages."""
        self.chunks = chunks
        self._batches = list(_batches(chunks, table, kv_spec))
        self._layers = kv_spec.layers
        self._memory = memory
        self._clock = clock
        self._writing = threading.Lock()  # separate, since a write may wait for ranks that are waiting for a step
        self._progress = threading.Condition()
        self._loaded_layers = 0
        self._stopped = False

    @property
    def complete(self) -> bool:
        return self._loaded_layers == self._layers

    def load_layers(self, lead: float, nearly_done: Callable[[], None]) -> Iterator[None]:
        """Yield after each layer. `nearly_done` is called at most once, when under `lead` seconds should be left."""
        try:
            with ExitStack() as readers:
                yield from self._read(readers, lead, nearly_done)
        finally:
            self.cancel()

    def wait_for(self, layer: int, seconds: float) -> bool:
        with self._progress:
            self._progress.wait_for(lambda: self._loaded_layers > layer or self._stopped, seconds)
            return self._loaded_layers > layer

    def cancel(self) -> None:
        """No page is written after this returns."""
        with self._writing, self._progress:
            self._stopped = True
            self._progress.notify_all()

    def _read(self, readers: ExitStack, lead: float, nearly_done: Callable[[], None]) -> Iterator[None]:
        sources = [
            (each, readers.enter_context(closing(each.tier.read(each.hashes, each.layers)))) for each in self._batches
        ]
        began = self._clock()
        for layer in range(self._layers):
            for batch, source in sources:
                if layer in batch.layers and not self._copy(batch, layer, source):
                    return
            with self._progress:
                self._loaded_layers += 1
                self._progress.notify_all()
            if 0 < (self._clock() - began) / (layer + 1) * (self._layers - layer - 1) < lead:
                lead = 0
                nearly_done()
            yield

    def _copy(self, batch: _Batch, layer: int, source: Iterator[list[memoryview]]) -> bool:
        began = self._clock()
        try:
            blocks = [] if self._stopped else next(source)
        except StoreError as error:
            batch.tier.failed(error, self._clock())
            return False
        with self._writing:
            if self._stopped:
                return False
            copies = [(block, *target) for block, target in zip(blocks, batch.targets, strict=True)]
            self._memory.scatter(batch.layers.index(layer), copies)
        batch.tier.measured(sum(map(len, blocks)), (now := self._clock()) - began, now)
        return True


def _batches(chunks: list[ChunkSource], table: BlockTable, kv_spec: KVCacheSpec) -> Iterator[_Batch]:
    for group, own in zip(kv_spec.groups, table.groups, strict=True):
        by_tier = defaultdict[Tier, list[ChunkSource]](list)
        for chunk in chunks:
            if chunk.pages.stop > own.first:
                by_tier[chunk.tier].append(chunk)
        for tier, needed in by_tier.items():
            for batch in (needed[at : at + CHUNKS_AT_ONCE] for at in range(0, len(needed), CHUNKS_AT_ONCE)):
                targets = [
                    (max(each.pages.start, own.first) - each.start, own.between(each.pages.start, each.pages.stop))
                    for each in batch
                ]
                yield _Batch(tier, group.layers, [each.block_hash for each in batch], targets)
