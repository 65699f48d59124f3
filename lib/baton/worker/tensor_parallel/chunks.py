"""Presents the ranks' pools to the cache tiers as one, so that a chunk is the same for any tensor-parallel size."""

import threading

import numpy as np

from baton.engine.kv_cache.tiers.base import ChunkCopier
from baton.protocol.kv_cache_spec import KVCacheSpec, heads_of
from baton.worker.tensor_parallel.leader import RankChannels, RankLeader
from baton.worker.tensor_parallel.messages import Gather, Scatter


class RankChunkCopier:
    def __init__(self, own: ChunkCopier, ranks: RankLeader, layout: KVCacheSpec) -> None:
        self._own, self._ranks, self._layout = own, ranks, layout
        self._heads = [heads_of(layout.kv_heads, rank, layout.world_size) for rank in range(layout.world_size)]
        self._local = threading.local()

    def gather(self, pages: list[int], chunk: memoryview) -> None:
        layout, layers, distinct = self._layout, self._layout.pool_layers, list(dict.fromkeys(self._heads))
        own = bytearray(len(pages) * layout.of_rank(0).page_bytes)
        calls = [Gather(pages) if self._heads.index(heads) == rank else None for rank, heads in enumerate(self._heads)]
        with self._channels().calling(calls[1:]) as answers:
            self._own.gather(pages, memoryview(own))
        whole = np.frombuffer(chunk, np.uint8).reshape(layers, layout.kv_heads, -1)
        for heads, part in zip(
            distinct, [memoryview(own), *(memoryview(each.content) for each in answers)], strict=True
        ):
            whole[:, heads.start : heads.stop] = np.frombuffer(part, np.uint8).reshape(layers, len(heads), -1)

    def scatter(self, layer: int, blocks: list[tuple[memoryview, int, list[int]]]) -> None:
        size = len(blocks[0][0]) // self._layout.kv_heads
        own, *others = (
            [(block[heads.start * size : heads.stop * size], skipped, pages) for block, skipped, pages in blocks]
            for heads in self._heads
        )
        calls = [Scatter(layer, [(bytes(block), skipped, pages) for block, skipped, pages in each]) for each in others]
        with self._channels().calling(calls):
            self._own.scatter(layer, own)

    def _channels(self) -> RankChannels:
        if not hasattr(self._local, "channels"):
            self._local.channels = self._ranks.open_channels()
        channels: RankChannels = self._local.channels
        return channels
