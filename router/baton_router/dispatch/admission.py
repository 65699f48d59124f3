"""What the pool can serve now, and whether a job has waited too long for it. Asking changes no request."""

from baton.protocol.job import Failed, Job
from baton.protocol.wire import AdapterStatus, WorkerStatus
from baton.utils.arrival import Arrival
from baton_router.dispatch.queue_timeout import QueueTimeout
from baton_router.dispatch.request import BlockHashes, Request, WorkerState
from baton_router.policy.disaggregation import RoutingPolicy
from baton_router.policy.load_balancing import Pair
from baton_router.workers.registry import WorkerRegistry


class Availability:
    def __init__(self, policy: RoutingPolicy, queue_timeout: float | None) -> None:
        self.registry = WorkerRegistry()
        self.timeout = QueueTimeout(queue_timeout, self.registry, policy)
        self._policy = policy

    def ready(self) -> bool:
        return self.registry.any_pair(self._policy.always) is not None

    def likely_pair(self) -> Pair[WorkerState] | None:
        """Where a request would go now, or else a decode worker that it would wait for."""
        return self.registry.any_pair(self._policy.always) or self.registry.any_pair(needs_prefill=False)

    def servable_decodes(self) -> list[WorkerStatus]:
        """The ready decode workers whose model the pool can serve now."""
        served = self.registry.served_models(self._policy.always)
        ready = (member.status for member in self.registry.members if member.ready)
        return [each for each in ready if each.role == "decode" and (each.fingerprint, each.files_digest) in served]

    def adapters(self, fingerprint: str) -> dict[str, AdapterStatus]:
        return self.registry.adapters(self._policy.always, fingerprint)

    def can_serve(self, job: Job) -> bool:
        return self.registry.can_serve(job, self._needs_prefill(job))

    def has_vacancy(self, job: Job, names: BlockHashes, now: float) -> bool:
        """Whether workers can admit the job now. `names` caches its block hashes for the next call."""
        request = Request(job, 0, Arrival(now), now, names=names)
        return bool(self.registry.select_pair(request, self._needs_prefill(job), now, vacant=True))

    def overdue(self, job: Job, since: float, now: float) -> Failed | None:
        """The error for a job that has waited elsewhere since that time, if it has waited too long."""
        if now < since + self.timeout.seconds:
            return None
        request, needs_prefill = Request(job, 0, Arrival(since), since), self._needs_prefill(job)
        return self.timeout.failure(request, needs_prefill) if self._deadline(request, now) <= now else None

    def _needs_prefill(self, job: Job) -> bool:
        return not job.begun and not job.inputs and self._policy.needs_prefill(len(job.prompt))

    def _is_outdated(self, job: Job) -> bool:
        if not (served := self.registry.served_models(self._policy.always)):
            return False
        return not any(job.matches_model(*each) for each in served) or bool(
            job.adapter and not self.registry.has_weights(job)
        )

    def _deadline(self, request: Request, now: float) -> float:
        return self.timeout.deadline_of(request, self._needs_prefill(request.job), now)
