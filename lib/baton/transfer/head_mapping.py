"""KV transfer between workers with different tensor-parallel sizes: maps whole pages to each rank's heads."""

from dataclasses import dataclass

from msgspec import structs

from baton.protocol.job import PATHS_SLOWEST_FIRST, TransferPath
from baton.protocol.kv_cache_spec import KVCacheSpec, heads_of
from baton.transfer.copy_ranges import CopyRange, KVPoolPair
from baton.transfer.transports.base import TransferError, Transport, Writer


@dataclass(frozen=True)
class HeadMapping:
    """The heads that one rank of prefill writes to one rank of decode, in an array of [blocks, heads, head_bytes]."""

    target: int
    heads: int  # of all ranks
    head_bytes: int
    source_heads: range
    target_heads: range

    def spans(self, whole: list[CopyRange]) -> list[CopyRange]:
        """Translate spans between two unsharded arrays into spans between these two ranks' arrays."""
        ours, theirs, head = self.source_heads, self.target_heads, self.head_bytes
        block, source, target = self.heads * head, len(ours) * head, len(theirs) * head
        runs = [(each.source // block, each.target // block, each.length // block) for each in whole]
        if ours == theirs:
            return [CopyRange(start * source, to * target, count * source) for start, to, count in runs]
        first = max(ours.start, theirs.start)
        length = (min(ours.stop, theirs.stop) - first) * head
        our_offset, their_offset = (first - ours.start) * head, (first - theirs.start) * head
        return [
            CopyRange((start + index) * source + our_offset, (to + index) * target + their_offset, length)
            for start, to, count in runs
            for index in range(count)
        ]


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
        theirs = structs.replace(kv_spec, world_size=target_size)
        self._whole_offsets = pools.state_offsets(kv_spec, kv_spec)
        self._rank_offsets = pools.state_offsets(kv_spec.of_rank(0), theirs.of_rank(0))

    def spans(self, whole: list[CopyRange]) -> dict[int, list[CopyRange]]:
        """From spans between two unsharded pools to this rank's spans for each target rank."""
        source, target = self._whole_offsets
        pages = [each for each in whole if each.source < source] if self._state else whole
        spans = {route.target: route.spans(pages) for route in self._kv}
        if len(pages) < len(whole):
            states = _shifted([each for each in whole if each.source >= source], -source, -target)
            for route in self._state:
                spans.setdefault(route.target, []).extend(_shifted(route.spans(states), *self._rank_offsets))
        return spans


def _shifted(spans: list[CopyRange], source: int, target: int) -> list[CopyRange]:
    return [CopyRange(each.source + source, each.target + target, each.length) for each in spans]


def slowest(paths: list[TransferPath | None]) -> TransferPath | None:
    return min(filter(None, paths), key=PATHS_SLOWEST_FIRST.index, default=None)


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
        self._writers: dict[int, Writer] = {}
        try:
            for target in self._routes.targets:
                self._writers[target] = transport.connect(host, endpoints[target], link)
        except TransferError:
            self.close()
            raise

    @property
    def transport(self) -> str:
        """Only rank 0 is asked, and it always writes to rank 0. All routes use the same transport."""
        return self._writers[0].transport

    def write(self, spans: list[CopyRange]) -> None:
        for target, own in self._routes.spans(spans).items():
            if own:
                self._writers[target].write(own)
        self.path = slowest([writer.path for writer in self._writers.values()])

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
