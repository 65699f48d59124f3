"""A router's own metrics, read from the dispatcher when they are scraped."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.config.spec import ROLES
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.status.trace import RetryCause
from baton_router.workers.manager import WorkerManager


class RouterMetrics(Collector):
    def __init__(self, dispatcher: Dispatcher, fleet: WorkerManager) -> None:
        self._dispatcher, self._fleet = dispatcher, fleet

    def collect(self) -> Iterator[Metric]:
        dispatcher = self._dispatcher
        resumptions = CounterMetricFamily("baton_resumptions", "Requests taken off their workers", labels=["cause"])
        yield _filled(resumptions, get_args(RetryCause), dispatcher.resumptions)

        states = Counter(waiting=self._fleet.waiting)
        for request in dispatcher.requests():
            states["waiting" if not request.attempt else "running" if request.attempt.started else "queued"] += 1
        requests = GaugeMetricFamily("baton_open_requests", "Requests that have not ended", labels=["state"])
        yield _filled(requests, ("waiting", "queued", "running"), states)

        ready = Counter(member.status.role for member in dispatcher.registry.members if member.ready)
        yield _filled(
            GaugeMetricFamily("baton_ready_workers", "Workers that can be used", labels=["role"]), ROLES, ready
        )


def _filled(
    family: CounterMetricFamily | GaugeMetricFamily, labels: Iterable[str], counts: Mapping[Any, int]
) -> Metric:
    for label in labels:
        family.add_metric([label], counts.get(label, 0))
    return family
