"""What a worker's handovers have shown of the way that its KV takes."""

from collections import defaultdict, deque
from dataclasses import dataclass

from baton.protocol.job import KVTransferred, TransferPath
from baton.telemetry.histogram import Histogram, bucket_bounds
from baton.transfer.heads import slowest

RECENT_HANDOVERS = 64


@dataclass
class TransportTotals:
    """Of the committed rooms of one transport."""

    moved_bytes: int = 0
    overlapped_bytes: int = 0
    exposed_seconds: float = 0.0


class TransferStats:
    def __init__(self) -> None:
        self.committed = self.failed = 0  # rooms
        self.handovers = Histogram("baton_kv_handover_seconds", "From last layer to commit", bucket_bounds(0.0001, 10))
        self.totals = defaultdict(TransportTotals, nixl=TransportTotals(), tcp=TransportTotals())  # by transport
        self.path: TransferPath | None = None  # the slowest of the recent ones, so that one peer on TCP shows
        self.bytes_per_second: int | None = None  # on that path, while a WRITE was in flight
        self._recent: deque[KVTransferred] = deque(maxlen=RECENT_HANDOVERS)

    def add(self, handover: KVTransferred) -> None:
        self.committed += 1
        self.handovers.add([handover.exposed_seconds])
        totals = self.totals[handover.transport]
        totals.moved_bytes += handover.bytes
        totals.overlapped_bytes += handover.overlapped_bytes
        totals.exposed_seconds += handover.exposed_seconds
        if handover.path and handover.write_seconds > 0:
            self._recent.append(handover)
            self.path = slowest([each.path for each in self._recent])
            alike = [each for each in self._recent if each.path == self.path]
            self.bytes_per_second = int(sum(each.bytes for each in alike) / sum(each.write_seconds for each in alike))
