"""How a router describes its workers: to clients at /workers, and to the operator in its report."""

from collections.abc import Iterable
from typing import Any

from msgspec import structs

from baton.core.report import LinkedWorker
from baton.core.wire import Load, WorkerStatus
from baton_router.worker import Worker


def linked_workers(workers: Iterable[Worker]) -> list[LinkedWorker]:
    return [
        LinkedWorker(each.member.address, _trimmed_status(each.member.status), _fault(each))
        for each in workers
        if each.member
    ]


def _fault(worker: Worker) -> str | None:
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


def describe(worker: Worker) -> dict[str, Any]:
    status = worker.member.status if worker.member else None
    load = status.load if status else Load()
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
