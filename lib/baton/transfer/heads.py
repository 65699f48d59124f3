"""Between pools whose ranks split the KV heads differently. Rooms know only whole pages, and this is the rest."""

from dataclasses import dataclass

from baton.protocol.job import PATHS_SLOWEST_FIRST, TransferPath
from baton.protocol.kv_cache_spec import KVCacheSpec, heads_of
from baton.transfer.spans import Span
from baton.transfer.transports.base import TransferError, Transport, Writer


@dataclass(frozen=True)
class Route:
    """The heads that one rank of prefill writes to one rank of decode."""

    target: int
    ours: range
    theirs: range

    def spans(self, whole: list[Span], layout: KVCacheSpec) -> list[Span]:
        """`whole` is between two pools that would each have every head."""
        ours, theirs, page = self.ours, self.theirs, layout.layer_page_bytes
        head = page // (2 * layout.kv_heads)  # of its keys, or of its values
        source, target = len(ours) * head, len(theirs) * head
        runs = [(each.source // page * 2, each.target // page * 2, each.length // page * 2) for each in whole]
        if ours == theirs:
            return [Span(start * source, to * target, count * source) for start, to, count in runs]
        first = max(ours.start, theirs.start)
        length = (min(ours.stop, theirs.stop) - first) * head
        our_offset, their_offset = (first - ours.start) * head, (first - theirs.start) * head
        return [
            Span((start + half) * source + our_offset, (to + half) * target + their_offset, length)
            for start, to, count in runs
            for half in range(count)
        ]


def routes(layout: KVCacheSpec, rank: int, target_size: int) -> list[Route]:
    """Every target gets each of its heads once. Ranks that have copies of a head take turns."""
    ours, copies = heads_of(layout.kv_heads, rank, layout.world_size), max(1, layout.world_size // layout.kv_heads)
    all_routes = (Route(target, ours, heads_of(layout.kv_heads, target, target_size)) for target in range(target_size))
    return [each for each in all_routes if {*ours} & {*each.theirs} and each.target % copies == rank % copies]


def slowest(paths: list[TransferPath | None]) -> TransferPath | None:
    return min(filter(None, paths), key=PATHS_SLOWEST_FIRST.index, default=None)


class RankWriter:
    """One rank's way into the ranks of a peer that need its heads."""

    def __init__(
        self, transport: Transport, layout: KVCacheSpec, rank: int, host: str, endpoints: list[bytes], link: str
    ) -> None:
        self.path: TransferPath | None = None
        self._layout = layout
        self._writers: list[tuple[Route, Writer]] = []
        try:
            for route in routes(layout, rank, len(endpoints)):
                self._writers.append((route, transport.connect(host, endpoints[route.target], link)))
        except TransferError:
            self.close()
            raise

    @property
    def transport(self) -> str:
        """Of the first rank, which always has a route. A peer's ranks are all reached in the same way."""
        return self._writers[0][1].transport

    def write(self, spans: list[Span]) -> None:
        for route, writer in self._writers:
            writer.write(route.spans(spans, self._layout))
        self.path = slowest([writer.path for _, writer in self._writers])

    def close(self) -> None:
        for _, writer in self._writers:
            writer.close()
