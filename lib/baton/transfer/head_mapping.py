"""KV transfer between workers with different tensor-parallel sizes: maps whole pages to each rank's heads."""

from dataclasses import dataclass

from baton.protocol.job import PATHS_SLOWEST_FIRST, TransferPath
from baton.protocol.kv_cache_spec import KVCacheSpec, heads_of
from baton.transfer.copy_ranges import CopyRange
from baton.transfer.transports.base import TransferError, Transport, Writer


@dataclass(frozen=True)
class HeadMapping:
    """The heads that one rank of prefill writes to one rank of decode."""

    target: int
    source_heads: range
    target_heads: range

    def spans(self, whole: list[CopyRange], kv_spec: KVCacheSpec) -> list[CopyRange]:
        """Translate spans between two unsharded pools into spans between these two ranks' pools."""
        ours, theirs = self.source_heads, self.target_heads
        plane = kv_spec.layer_page_bytes // kv_spec.planes
        head = plane // kv_spec.kv_heads
        source, target = len(ours) * head, len(theirs) * head  # the size of one plane on each side
        runs = [(each.source // plane, each.target // plane, each.length // plane) for each in whole]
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


def routes(kv_spec: KVCacheSpec, rank: int, target_size: int) -> list[HeadMapping]:
    """Every target rank gets each of its heads once. Source ranks that replicate a head divide the targets."""
    ours, copies = heads_of(kv_spec.kv_heads, rank, kv_spec.world_size), max(1, kv_spec.world_size // kv_spec.kv_heads)
    all_routes = (
        HeadMapping(target, ours, heads_of(kv_spec.kv_heads, target, target_size)) for target in range(target_size)
    )
    return [each for each in all_routes if {*ours} & {*each.target_heads} and each.target % copies == rank % copies]


def slowest(paths: list[TransferPath | None]) -> TransferPath | None:
    return min(filter(None, paths), key=PATHS_SLOWEST_FIRST.index, default=None)


class RankWriter:
    """Writes one rank's heads to each rank of a peer that needs them."""

    def __init__(
        self, transport: Transport, kv_spec: KVCacheSpec, rank: int, host: str, endpoints: list[bytes], link: str
    ) -> None:
        self.path: TransferPath | None = None
        self._kv_spec = kv_spec
        self._writers: list[tuple[HeadMapping, Writer]] = []
        try:
            for route in routes(kv_spec, rank, len(endpoints)):
                self._writers.append((route, transport.connect(host, endpoints[route.target], link)))
        except TransferError:
            self.close()
            raise

    @property
    def transport(self) -> str:
        """Only rank 0 is asked, and it always has a route. All routes use the same transport."""
        return self._writers[0][1].transport

    def write(self, spans: list[CopyRange]) -> None:
        for route, writer in self._writers:
            writer.write(route.spans(spans, self._kv_spec))
        self.path = slowest([writer.path for _, writer in self._writers])

    def close(self) -> None:
        for _, writer in self._writers:
            writer.close()
