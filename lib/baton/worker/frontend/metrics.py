"""A worker's metrics, read from the engine's latest report when they are scraped."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, get_args

from msgspec import structs
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from baton.protocol.job import KVTransferred, TransferPath
from baton.telemetry.histogram import Histogram, bucket_bounds
from baton.transfer.transports.path_probe import slowest
from baton.utils.slow_paths import SlowPathKind

if TYPE_CHECKING:
    from baton.worker.frontend.frontend import Frontend

RECENT_HANDOVERS = 64

_TIER_METRICS: list[tuple[type[Counter | Gauge], str, str, str]] = [
    (Counter, "baton_tier_hit_tokens", "Prompt tokens loaded from a cache tier", "hit_tokens"),
    (Counter, "baton_tier_written_bytes", "KV bytes written to a cache tier", "written_bytes"),
    (Counter, "baton_tier_failures", "Cache tier lookups, loads and writes that failed", "failures"),
    (Gauge, "baton_tier_bytes", "KV bytes that a cache tier holds", "held_bytes"),
]
_TRANSPORT_METRICS = {  # by the field of KVTransferred that each one sums
    "bytes": ("baton_kv_transfer_bytes", "KV bytes of committed transfers"),
    "overlapped_bytes": ("baton_kv_transfer_overlapped_bytes", "KV bytes that arrived while prefill still computed"),
    "exposed_seconds": ("baton_kv_transfer_exposed_seconds", "Total time from prefill's last layer to the commit"),
}


class TransferStats:
    """Totals of a worker's KV transfers, and the path and speed of the recent ones."""

    def __init__(self) -> None:
        self.committed = self.failed = 0  # rooms
        bounds = bucket_bounds(0.0001, 10)
        self.handovers = Histogram("baton_kv_handover_seconds", "Time from prefill's last layer to the commit", bounds)
        self._totals = {field: defaultdict(float, nixl=0.0, tcp=0.0) for field in _TRANSPORT_METRICS}
        self.path: TransferPath | None = None  # the slowest of the recent ones, so that one peer on TCP shows
        self.bytes_per_second: int | None = None  # on that path, while a WRITE was in flight
        self._recent: deque[KVTransferred] = deque(maxlen=RECENT_HANDOVERS)

    def add(self, handover: KVTransferred) -> None:
        self.committed += 1
        self.handovers.add([handover.exposed_seconds])
        for field, by_transport in self._totals.items():
            by_transport[handover.transport] += getattr(handover, field)
        if handover.path and handover.write_seconds > 0:
            self._recent.append(handover)
            self.path = slowest([each.path for each in self._recent])
            alike = [each for each in self._recent if each.path == self.path]
            self.bytes_per_second = int(sum(each.bytes for each in alike) / sum(each.write_seconds for each in alike))

    def collect(self) -> Iterator[Metric]:
        yield self.handovers.family()
        outcomes = {"committed": self.committed, "failed": self.failed}
        yield _labelled(Counter, "baton_kv_transfers", "KV transfers that have ended", "outcome", outcomes)
        if self.path and self.bytes_per_second is not None:
            speed: dict[str, float] = {self.path: self.bytes_per_second}
            yield _labelled(Gauge, "baton_kv_transfer_bytes_per_second", "Speed of recent KV transfers", "path", speed)
        for field, (name, meaning) in _TRANSPORT_METRICS.items():
            yield _labelled(Counter, name, meaning, "transport", self._totals[field])


class WorkerMetrics(Collector):
    def __init__(self, frontend: "Frontend") -> None:
        self._frontend = frontend

    def collect(self) -> Iterator[Metric]:
        engine, started = self._frontend.engine, self._frontend.started
        load = engine.load
        yield Counter("baton_prompt_tokens_computed", "Prompt tokens computed", load.prompt_tokens_computed)
        yield Counter("baton_prompt_tokens_admitted", "Prompt tokens admitted", load.prompt_tokens_admitted)
        yield Counter("baton_prefix_cache_hit_tokens", "Prompt tokens in the prefix cache", load.prefix_hit_tokens)
        yield Counter("baton_retractions", "Requests sent back to the queue to free KV pages", load.retractions)
        yield Counter("baton_speculated_tokens", "Draft tokens proposed", load.speculated_tokens)
        yield Counter("baton_speculated_tokens_accepted", "Draft tokens accepted", load.speculated_tokens_accepted)
        yield Counter("baton_jumped_tokens", "Steps saved where a grammar forced text", load.jumped_tokens)
        yield Counter("baton_adapter_loads", "LoRA adapters copied into a slot", engine.slot_fills)
        yield Counter("baton_vision_views", "Image and video views encoded by the vision tower", engine.encoded_views)
        yield Gauge("baton_worker_queued_tokens", "Prompt tokens waiting to be computed", load.queued_tokens)
        requests = {"waiting": load.waiting, "running": load.running}
        yield _labelled(Gauge, "baton_worker_requests", "Requests in the engine", "state", requests)
        pages = {state: count for state, count in structs.asdict(load.pages).items() if state != "total"}
        yield _labelled(Gauge, "baton_kv_pages", "KV pages", "state", pages)
        slow = {each: int(each in engine.slow_paths) for each in get_args(SlowPathKind)}
        yield _labelled(Gauge, "baton_slow_path", "1 if the worker has fallen back to a slower path", "kind", slow)
        for kind, name, meaning, field in _TIER_METRICS if engine.tiers else ():
            by_tier = {tier: getattr(counts, field) for tier, counts in engine.tiers.items()}
            yield _labelled(kind, name, meaning, "tier", by_tier)
        if started and started.transport:
            yield from engine.transfers.collect()


def _labelled(kind: type[Counter | Gauge], name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = kind(name, meaning, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
