"""How a router describes its workers: to clients at /workers, and to the operator in its report."""

from collections.abc import Collection, Iterable
from typing import Any

from msgspec import structs

from baton.protocol.job import Job
from baton.protocol.router_report import ConnectedWorker, Demand
from baton.protocol.wire import EngineLoad, WorkerStatus
from baton_router.dispatch.request import Request
from baton_router.workers.connection import WorkerConnection


def linked_workers(workers: Iterable[WorkerConnection]) -> list[ConnectedWorker]:
    return [
        ConnectedWorker(each.member.address, _trimmed_status(each.member.status), _fault(each))
        for each in workers
        if each.member
    ]


def _fault(worker: WorkerConnection) -> str | None:
    return worker.fault if worker.member and worker.member.behind else None


def _trimmed_status(status: WorkerStatus) -> WorkerStatus:
    """Of a long list of adapters, the operator needs only one that was refused."""
    refused = [(name, each) for name, each in status.adapters.items() if each.refusal]
    return structs.replace(status, adapters=dict(refused[:1]), slots=[])


def _adapters_of(status: WorkerStatus) -> list[dict[str, Any]]:
    return [
        {"name": name, "ready": bool(each.digest), "in_slot": each.digest in status.slots, "error": each.refusal}
        for name, each in status.adapters.items()
    ]


def describe(worker: WorkerConnection) -> dict[str, Any]:
    status = worker.member.status if worker.member else None
    load = status.load if status else EngineLoad()
    return {
        "id": status.id if status else None,
        "role": worker.role,
        "url": worker.url,
        "ready": bool(worker.member and worker.member.ready),
        "revision": status.revision if status else None,
        "fingerprint": (status and status.fingerprint) or None,
        "released": list(status.state.released) if status else [],
        "error": _fault(worker),
        "running": load.running,
        "waiting": load.waiting,
        "adapters": _adapters_of(status) if status else [],
        "transfer_path": status.transfer_path if status else None,
        "transfer_bytes_per_second": status.transfer_bytes_per_second if status else None,
    } | {f"pages_{state}": count for state, count in structs.asdict(load.pages).items()}


# Sorts a router's requests by what they wait for. The operator scales each role by that.


def demand_of(requests: Iterable[Request], arrivals: int, without_model: int, queued: Collection[Job] = ()) -> Demand:
    """`without_model` more have no tokens yet, since no worker has brought a tokenizer, and others are in Redis."""
    demand = Demand(arrivals=arrivals, open=without_model + len(queued))
    demand.waiting_tokens = sum(len(job.prompt) for job in queued if not job.inputs)
    inputs = [job for job in queued if job.inputs]
    for request in requests:
        attempt, job = request.attempt, request.job
        tokens = len(job.prompt) + sum(map(len, job.choices))
        demand.open += 1
        if job.inputs:
            inputs.append(job)
        elif not attempt or not attempt.admission:
            demand.waiting_tokens += tokens
        elif attempt.reader:
            demand.unread_prompts += 1
            demand.unread_tokens += attempt.tokens - attempt.admission.cached_tokens
        else:
            demand.streams += len(job.choices) - len(job.ended)
            demand.stream_tokens += tokens
    demand.input_jobs, demand.input_tokens = len(inputs), sum(len(job.prompt) for job in inputs)
    return demand
