"""KV transfer between workers with different tensor-parallel sizes: maps whole pages to each rank's heads."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from baton.protocol.job import TransferPath
from baton.protocol.kv_cache_spec import KVCacheSpec, heads_of
from baton.transfer.copy_ranges import KVPoolPair
from baton.transfer.descriptors import Descriptors, Int64Array
from baton.transfer.transports.base import RankToRankWriter, TransferError, Transport
from baton.transfer.transports.path_probe import slowest


@dataclass(frozen=True)
class HeadMapping:
    """The heads that one rank of prefill writes to one rank of decode, in an array of [blocks, heads, head_bytes]."""

    target: int
    heads: int  # of all ranks
    head_bytes: int
    source_heads: range
    target_heads: range

    def descriptors(self, runs: Int64Array, offsets: tuple[int, int]) -> Descriptors:
        """Between these two ranks' arrays, which begin at `offsets` of their pools.

        `runs` are descriptors in units of blocks. Each must be one block long, unless both ranks have the same heads.
        """
        ours, theirs, head = self.source_heads, self.target_heads, self.head_bytes
        first, stop = max(ours.start, theirs.start), min(ours.stop, theirs.stop)
        mapped = runs * (head * np.array([[len(ours)], [len(theirs)], [stop - first]], np.int64))
        mapped[0] += offsets[0] + (first - ours.start) * head
        mapped[1] += offsets[1] + (first - theirs.start) * head
        return mapped


def routes(heads: int, head_bytes: int, rank: int, source_size: int, target_size: int) -> list[HeadMapping]:
    """Every target rank gets each of its heads once. Source ranks that replicate a head divide the targets."""
    ours, copies = heads_of(heads, rank, source_size), max(1, source_size // heads)
    all_routes = (
        HeadMapping(target, heads, head_bytes, ours, heads_of(heads, target, target_size))
        for target in range(target_size)
    )
    return [each for each in all_routes if {*ours} & {*each.target_heads} and each.target % copies == rank % copies]


class RankRoutes:
    """One rank's share of a WRITE. Pages are divided by KV heads, and recurrent states by their groups."""

    def __init__(self, kv_spec: KVCacheSpec, pools: KVPoolPair, rank: int, target_size: int) -> None:
        ranks, state = (rank, kv_spec.world_size, target_size), kv_spec.state
        self._kv = routes(kv_spec.kv_heads, kv_spec.layer_page_bytes // (kv_spec.planes * kv_spec.kv_heads), *ranks)
        self._state = routes(state.groups, state.layer_slot_bytes // state.groups, *ranks) if state else []
        self.targets = sorted({each.target for each in self._kv + self._state})
        self.splits_pages = _splits_blocks(self._kv)
        theirs = structs.replace(kv_spec, world_size=target_size)
        self._whole_offsets = pools.state_offsets(kv_spec, kv_spec)
        self._rank_offsets = pools.state_offsets(kv_spec.of_rank(0), theirs.of_rank(0))

    def descriptors(self, whole: Descriptors) -> Iterator[tuple[int, Descriptors]]:
        """From descriptors between two unsharded pools to each target rank and this rank's descriptors for it."""
        source, target = self._whole_offsets
        if not self._state or not (is_state := whole[0] >= source).any():
            return _mapped(self._kv, whole, (0, 0))
        by_target = dict(_mapped(self._kv, whole[:, ~is_state], (0, 0)))
        states = whole[:, is_state] - np.array([[source], [target], [0]], np.int64)
        for rank, own in _mapped(self._state, states, self._rank_offsets):
            by_target[rank] = np.concatenate([by_target[rank], own], axis=1) if rank in by_target else own
        return iter(by_target.items())


def _mapped(
    mappings: list[HeadMapping], whole: Descriptors, offsets: tuple[int, int]
) -> Iterator[tuple[int, Descriptors]]:
    if not mappings or not whole.size:
        return
    runs = whole // (mappings[0].heads * mappings[0].head_bytes)
    if _splits_blocks(mappings):
        runs = _single_blocks(runs)
    for each in mappings:
        yield each.target, each.descriptors(runs, offsets)


def _splits_blocks(mappings: list[HeadMapping]) -> bool:
    return any(each.source_heads != each.target_heads for each in mappings)


def _single_blocks(runs: Int64Array) -> Int64Array:
    counts = runs[2]
    blocks = np.repeat(runs - (np.cumsum(counts) - counts), counts, axis=1)
    blocks[:2] += np.arange(blocks.shape[1])
    blocks[2] = 1
    return blocks


class RankWriter:
    """Writes one rank's heads to each rank of a peer that needs them."""

    def __init__(
        self,
        transport: Transport,
        kv_spec: KVCacheSpec,
        pools: KVPoolPair,
        rank: int,
        host: str,
        endpoints: list[bytes],
        link: str,
    ) -> None:
        self.path: TransferPath | None = None
        self._routes = RankRoutes(kv_spec, pools, rank, len(endpoints))
        self._writers: dict[int, RankToRankWriter] = {}
        try:
            for target in self._routes.targets:
                self._writers[target] = transport.connect(host, endpoints[target], link, self._routes.splits_pages)
        except TransferError:
            self.close()
            raise

    @property
    def transport(self) -> str:
        """Only rank 0 is asked, and it always writes to rank 0. `path` shows if another route is slower."""
        return self._writers[0].transport

    def write(self, descriptors: Descriptors) -> None:
        """Posts to every target before it waits for any. Even if one fails, it returns only when all have ended."""
        with ExitStack() as waits:
            for target, own in self._routes.descriptors(descriptors):
                waits.callback(self._writers[target].post(own))
        self.path = slowest([writer.path for writer in self._writers.values()])

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
