"""A worker's metrics, read from the engine's latest report when they are scraped."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import structs
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from baton.worker.frontend.frontend import Frontend

_OF_TIERS: list[tuple[str, type[CounterMetricFamily | GaugeMetricFamily], str, str]] = [
    ("baton_tier_hit_tokens", CounterMetricFamily, "hit_tokens", "Prompt tokens loaded instead of computed"),
    ("baton_tier_written_bytes", CounterMetricFamily, "written_bytes", "KV copied out for a tier"),
    ("baton_tier_failures", CounterMetricFamily, "failures", "Lookups, loads and writes that failed"),
    ("baton_tier_bytes", GaugeMetricFamily, "held_bytes", "What a tier holds"),
]


class WorkerMetrics(Collector):
    def __init__(self, front: "Frontend") -> None:
        self._front = front

    def collect(self) -> Iterator[Metric]:
        engine, started = self._front.engine, self._front.started
        load = engine.load
        yield CounterMetricFamily("baton_prompt_tokens_computed", "Prompt tokens computed", load.prompt_tokens_computed)
        yield CounterMetricFamily("baton_prompt_tokens_admitted", "Prompt tokens admitted", load.prompt_tokens_admitted)
        yield CounterMetricFamily("baton_prefix_cache_hit_tokens", "Those on the device", load.prefix_hit_tokens)
        yield CounterMetricFamily("baton_retractions", "Requests sent back to the queue for pages", load.retractions)
        yield CounterMetricFamily("baton_speculated_tokens", "Tokens guessed", load.speculated_tokens)
        yield CounterMetricFamily("baton_speculated_tokens_accepted", "Right guesses", load.speculated_tokens_accepted)
        yield CounterMetricFamily("baton_jumped_tokens", "Steps saved where a grammar forced text", load.jumped_tokens)
        yield CounterMetricFamily("baton_adapter_loads", "Adapters copied into a slot", engine.slot_fills)
        yield CounterMetricFamily("baton_vision_views", "Views that the vision tower encoded", engine.encoded_views)

        yield GaugeMetricFamily("baton_worker_queued_tokens", "Prompt tokens yet to be computed", load.queued_tokens)
        requests = GaugeMetricFamily("baton_worker_requests", "Requests in the engine", labels=["state"])
        requests.add_metric(["waiting"], load.waiting)
        requests.add_metric(["running"], load.running)
        yield requests

        pages = GaugeMetricFamily("baton_kv_pages", "KV pages", labels=["state"])
        for state, count in structs.asdict(load.pages).items():
            if state != "total":
                pages.add_metric([state], count)
        yield pages

        for name, kind, field, meaning in _OF_TIERS if engine.tiers else ():
            family = kind(name, meaning, labels=["tier"])
            for tier, counts in engine.tiers.items():
                family.add_metric([tier], getattr(counts, field))
            yield family

        if not started or not started.transport:
            return
        traffic = engine.traffic
        yield traffic.handovers.family()
        rooms = CounterMetricFamily("baton_kv_transfers", "Rooms that have ended", labels=["outcome"])
        rooms.add_metric(["committed"], traffic.committed)
        rooms.add_metric(["failed"], traffic.failed)
        yield rooms
        if traffic.path and traffic.bytes_per_second is not None:
            speed = GaugeMetricFamily("baton_kv_transfer_bytes_per_second", "Of recent WRITEs", labels=["path"])
            speed.add_metric([traffic.path], traffic.bytes_per_second)
            yield speed
        for name, meaning, field in [
            ("baton_kv_transfer_bytes", "KV bytes of committed rooms", "moved_bytes"),
            ("baton_kv_transfer_overlapped_bytes", "Those that landed as prefill computed", "overlapped_bytes"),
            ("baton_kv_transfer_exposed_seconds", "From rooms' last layers to their commits", "exposed_seconds"),
        ]:
            counter = CounterMetricFamily(name, meaning, labels=["transport"])
            for transport, totals in traffic.totals.items():
                counter.add_metric([transport], getattr(totals, field))
            yield counter
