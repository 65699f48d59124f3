"""Snapshots of the router's state: its Prometheus metrics, the /workers list, and its report to the operator."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, get_args

from msgspec import structs
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.config.spec import ROLES
from baton.protocol.job import Job
from baton.protocol.router_report import ConnectedWorker, RouterLoad
from baton.protocol.wire import EngineLoad
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.dispatch.moves import MoveOutcome
from baton_router.dispatch.request import Request
from baton_router.status.trace import RetryCause
from baton_router.workers.connection import WorkerConnection
from baton_router.workers.manager import WorkerManager


class RouterMetrics(Collector):
    def __init__(self, dispatcher: Dispatcher, manager: WorkerManager) -> None:
        self._dispatcher, self._manager = dispatcher, manager

    def collect(self) -> Iterator[Metric]:
        resumptions = CounterMetricFamily(
            "baton_resumptions", "Attempts that were dropped to be resumed", None, ["cause"]
        )
        for cause in get_args(RetryCause):
            if cause != "move":  # which is no failure
                resumptions.add_metric([cause], self._dispatcher.resumptions[cause])
        states = Counter(waiting=self._manager.waiting.total, queued=0, running=0)
        for request in self._dispatcher.active_requests():
            states["waiting" if not request.attempt else "running" if request.attempt.running else "queued"] += 1
        requests = GaugeMetricFamily("baton_open_requests", "Requests that have not ended", labels=["state"])
        for state, count in states.items():
            requests.add_metric([state], count)
        workers = GaugeMetricFamily("baton_ready_workers", "Workers that are ready for requests", labels=["role"])
        for role in ROLES:
            workers.add_metric([role], sum(each.ready for each in self._dispatcher.registry.by_role[role]))
        yield from (resumptions, requests, workers, *self._elastic_roles())

    def _elastic_roles(self) -> Iterator[Metric]:
        dispatcher = self._dispatcher
        lent = dispatcher.lent_requests
        yield CounterMetricFamily("baton_lent_requests", "Requests that a prefill worker was given to decode", lent)
        streams = sum(each.lent_choices for each in dispatcher.registry.by_role["prefill"])
        yield GaugeMetricFamily("baton_lent_streams", "Sequences that prefill workers decode for this router", streams)
        moves = CounterMetricFamily("baton_moves", "Moves of streams from prefill to decode", None, ["outcome"])
        for outcome in get_args(MoveOutcome):
            moves.add_metric([outcome], dispatcher.moves.outcomes[outcome])
        yield moves
        yield CounterMetricFamily(
            "baton_moved_bytes", "KV that moves copied, including abandoned ones", dispatcher.moves.bytes
        )


def describe_worker(connection: WorkerConnection) -> dict[str, Any]:
    """An entry of /workers."""
    status = worker.status if (worker := connection.worker) else None
    load = status.load if status else EngineLoad()
    adapters, slots = (status.adapters, status.slots) if status else ({}, [])
    return {
        "id": status and status.id,
        "role": connection.role,
        "url": connection.url,
        "ready": bool(worker and worker.ready),
        "revision": status and status.revision,
        "fingerprint": (status and status.fingerprint) or None,
        "released": list(status.state.released) if status else [],
        "error": connection.admin_error if worker and worker.behind else None,
        "running": load.running,
        "waiting": load.waiting,
        "spare": bool(worker and worker.spare),
        "lent_streams": (status and status.streams) or 0,
        "adapters": [
            {"name": name, "ready": bool(each.digest), "in_slot": each.digest in slots, "error": each.refusal}
            for name, each in adapters.items()
        ],
        "transfer_path": status and status.transfer_path,
        "transfer_bytes_per_second": status and status.transfer_bytes_per_second,
        "slow_paths": status.slow_paths if status else {},
    } | {f"pages_{state}": count for state, count in structs.asdict(load.pages).items()}


def connected_workers(manager: WorkerManager) -> list[ConnectedWorker]:
    """For the operator. Of a worker's adapters, which may be many, it needs only one that failed to load."""
    workers = []
    for connection in manager.connections.values():
        if worker := connection.worker:
            failed = [(name, each) for name, each in worker.status.adapters.items() if each.refusal]
            status = structs.replace(worker.status, adapters=dict(failed[:1]), slots=[])
            workers.append(ConnectedWorker(worker.address, status, connection.admin_error if worker.behind else None))
    return workers


def demand_of(
    requests: Iterable[Request], arrivals: int, without_model: int, in_redis: Collection[Job] = ()
) -> RouterLoad:
    """Count requests by phase, for the autoscaler. `without_model` more are waiting for a tokenizer."""
    demand = RouterLoad(arrivals=arrivals, open=without_model + len(in_redis))
    demand.waiting_tokens = sum(len(job.prompt) for job in in_redis if not job.inputs)
    pooling = [job for job in in_redis if job.inputs]
    for request in requests:
        attempt, job = request.attempt, request.job
        tokens = len(job.prompt) + sum(map(len, job.choices))
        demand.open += 1
        if job.inputs:
            pooling.append(job)
        elif not attempt or not attempt.admission:
            demand.waiting_tokens += tokens
        elif attempt.prefilling:
            demand.unread_prompts += 1
            demand.unread_tokens += (unread := attempt.prompt_tokens - attempt.admission.cached_tokens)
            demand.delayed_tokens += round(unread * (1 - attempt.prefilling.prefill_share))
        else:
            demand.streams += len(job.choices) - len(job.ended)
            demand.stream_tokens += tokens
    demand.input_jobs, demand.input_tokens = len(pooling), sum(len(job.prompt) for job in pooling)
    return demand
