"""Presents the ranks' pools to the cache tiers as one, so that a chunk is the same for any tensor-parallel size."""

import threading

import numpy as np

from baton.engine.kv_cache.tiers.base import ChunkCopier
from baton.protocol.kv_cache_spec import KVCacheSpec, heads_of
from baton.worker.tensor_parallel.leader import RankChannels, RankLeader
from baton.worker.tensor_parallel.messages import GatherPages, ScatterPages


class RankChunkCopier:
    def __init__(self, own: ChunkCopier, ranks: RankLeader, kv_spec: KVCacheSpec) -> None:
        self._own, self._ranks, self._kv_spec = own, ranks, kv_spec
        self._heads = [heads_of(kv_spec.kv_heads, rank, kv_spec.world_size) for rank in range(kv_spec.world_size)]
        self._local = threading.local()

    def gather(self, pages: list[int], chunk: memoryview) -> None:
        kv_spec, layers, distinct = self._kv_spec, self._kv_spec.pool_layers, list(dict.fromkeys(self._heads))
        own = bytearray(len(pages) * kv_spec.of_rank(0).page_bytes)
        calls = [
            GatherPages(pages) if self._heads.index(heads) == rank else None for rank, heads in enumerate(self._heads)
        ]
        with self._channels().calling(calls[1:]) as answers:
            self._own.gather(pages, memoryview(own))
        whole = np.frombuffer(chunk, np.uint8).reshape(layers, kv_spec.kv_heads, -1)
        for heads, part in zip(
            distinct, [memoryview(own), *(memoryview(each.content) for each in answers)], strict=True
        ):
            whole[:, heads.start : heads.stop] = np.frombuffer(part, np.uint8).reshape(layers, len(heads), -1)

    def scatter(self, layer: int, blocks: list[tuple[memoryview, int, list[int]]]) -> None:
        size = len(blocks[0][0]) // self._kv_spec.kv_heads
        own, *others = (
            [(block[heads.start * size : heads.stop * size], skipped, pages) for block, skipped, pages in blocks]
            for heads in self._heads
        )
        calls = [
            ScatterPages(layer, [(bytes(block), skipped, pages) for block, skipped, pages in each]) for each in others
        ]
        with self._channels().calling(calls):
            self._own.scatter(layer, own)

    def _channels(self) -> RankChannels:
        if not hasattr(self._local, "channels"):
            self._local.channels = self._ranks.open_channels()
        channels: RankChannels = self._local.channels
        return channels
