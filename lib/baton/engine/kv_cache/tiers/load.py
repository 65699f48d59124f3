"""One sequence's chunks on their way into its pages, layer by layer. A step may run behind it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

from baton.engine.kv_cache.tiers.tier import ChunkMemory, Tier
from baton.store.kv.chunks import StoreError

CHUNKS_AT_ONCE = 32  # of which a load holds one layer, however long its prompt is


@dataclass(frozen=True)
class ChunkSource:
    tier: Tier
    name: bytes
    skipped: int  # of the chunk's first pages, which the prefix cache has supplied
    pages: list[int]  # where the next ones go


class ChunkLoad:
    """A tier is read into its own memory. Pages are written only under the lock, so `cancel` never waits for I/O."""

    def __init__(self, pieces: list[ChunkSource], layers: int, memory: ChunkMemory, clock: Callable[[], float]) -> None:
        self.pieces = pieces
        self._layers = layers
        self._memory = memory
        self._clock = clock
        self._writing = threading.Lock()  # apart from the next, since a write may wait for ranks that wait for a step
        self._progress = threading.Condition()
        self._landed = 0  # layers
        self._stopped = False

    @property
    def complete(self) -> bool:
        return self._landed == self._layers

    def land_layers(self, lead: float, nearly_done: Callable[[], None]) -> Iterator[None]:
        """It yields after each. `nearly_done` is called at most once, when the rest should take under `lead` s."""
        try:
            with ExitStack() as readers:
                yield from self._read(readers, lead, nearly_done)
        finally:
            self.cancel()

    def wait_for(self, layer: int, seconds: float) -> bool:
        with self._progress:
            self._progress.wait_for(lambda: self._landed > layer or self._stopped, seconds)
            return self._landed > layer

    def cancel(self) -> None:
        """No page is written after this."""
        with self._writing, self._progress:
            self._stopped = True
            self._progress.notify_all()

    def _read(self, readers: ExitStack, lead: float, nearly_done: Callable[[], None]) -> Iterator[None]:
        sources = [
            (tier, pieces, readers.enter_context(closing(tier.layers([piece.name for piece in pieces]))))
            for tier, pieces in self._batches()
        ]
        began = self._clock()
        for layer in range(self._layers):
            for tier, pieces, source in sources:
                if not self._land(layer, tier, pieces, source.__next__):
                    return
            with self._progress:
                self._landed += 1
                self._progress.notify_all()
            if 0 < (self._clock() - began) / self._landed * (self._layers - self._landed) < lead:
                lead = 0
                nearly_done()
            yield

    def _batches(self) -> Iterator[tuple[Tier, list[ChunkSource]]]:
        for tier in dict.fromkeys(piece.tier for piece in self.pieces):
            own = [piece for piece in self.pieces if piece.tier is tier]
            yield from ((tier, own[at : at + CHUNKS_AT_ONCE]) for at in range(0, len(own), CHUNKS_AT_ONCE))

    def _land(self, layer: int, tier: Tier, pieces: list[ChunkSource], read: Callable[[], list[memoryview]]) -> bool:
        began = self._clock()
        try:
            blocks = [] if self._stopped else read()
        except StoreError as error:
            tier.failed(error, self._clock())
            return False
        with self._writing:
            if self._stopped:
                return False
            self._memory.scatter(layer, [(b, p.skipped, p.pages) for b, p in zip(blocks, pieces, strict=True)])
        tier.measured(sum(map(len, blocks)), (now := self._clock()) - began, now)
        return True
