"""Which queued requests to take back from their workers, so that a worker which has become ready gets some."""

from baton_router.dispatch.request import Request, WorkerState


def requests_to_rebalance(newcomer: WorkerState, members: list[WorkerState]) -> list[Request]:
    """The newest part of each peer's queue. Nothing has been computed for these requests."""
    kind = newcomer.status.role, newcomer.status.fingerprint
    peers = [each for each in members if each.ready and (each.status.role, each.status.fingerprint) == kind]
    surplus: list[Request] = []
    for peer in peers:
        if peer is not newcomer and peer.status.load.waiting:
            queued = [request for request in peer.calls.values() if _is_queued(request, peer)]
            surplus += queued[len(queued) - min(len(queued), peer.status.load.waiting) // len(peers) :]
    return surplus


def _is_queued(request: Request, member: WorkerState) -> bool:
    attempt = request.attempt
    return bool(attempt and not attempt.started and member not in attempt.admitted_by and not request.job.begun)
