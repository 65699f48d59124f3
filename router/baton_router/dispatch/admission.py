"""Admission control: how many requests a router holds, the order in which they get workers, and when they time out."""

import heapq
from collections.abc import Iterator

from baton.protocol.job import Failed, Job
from baton.utils.fair_queue import FairQueue, TenantUsage
from baton_router.dispatch.queue_timeout import QueueTimeout
from baton_router.dispatch.request import Request
from baton_router.workers.registry import WorkerRegistry

MAX_OPEN_REQUESTS = 32768  # in one router. Each job of a batch counts, by its `prompt_weight`.
QUEUE_FULL = Failed("overloaded", "The sender has used up its share of this router's queue.")
_BUCKET_SECONDS = 0.25


class AdmissionQueue(FairQueue[Request]):
    """The requests that wait for workers. For fairness, an owner's held slots are its sequences on workers."""

    def __init__(self, registry: WorkerRegistry, timeout: QueueTimeout) -> None:
        super().__init__()
        self.open: dict[Request, None] = {}  # every request that has not ended, waiting or not
        self.timers = DeadlineTimers()  # for waiting requests, and for new ones in workers' queues
        self._registry, self._timeout = registry, timeout
        self._usage = TenantUsage()  # of the open requests
        self._by_model: dict[tuple[str, str, str], dict[Request, None]] = {}

    def request_to_shed(self, new: Request) -> Request | None:
        """If the tenant's share is full: its last waiting request if that is less urgent and no smaller, else `new`."""
        job = new.job
        if self._usage.allows(new.owner, job.prompt_weight, MAX_OPEN_REQUESTS):
            return None
        if not (last := self.last_of(job.tenant)) or last.job.begun:
            return new
        return last if last.job.priority > job.priority and last.job.prompt_weight >= job.prompt_weight else new

    def admit(self, request: Request) -> None:
        self.open[request] = None
        self.timers.set(request, request.waiting_since + self._timeout.seconds)
        self._usage.add(request.owner, request.job.prompt_weight)

    def release(self, request: Request) -> None:
        del self.open[request]
        self._usage.add(request.owner, -request.job.prompt_weight)
        self.discard(request)

    def enqueue(self, request: Request) -> None:
        self.add(request, request.owner, request.number, request.job.priority, request.job.begun)
        self._by_model.setdefault(_model_of(request.job), {})[request] = None
        self.timers.set(request, request.waiting_since + self._timeout.seconds)

    def discard(self, request: Request) -> None:
        if request in self:
            super().discard(request)
            del self._by_model[model := _model_of(request.job)][request]
            if not self._by_model[model]:
                del self._by_model[model]

    def dispatch_order(self) -> Iterator[Request]:
        """Yield the requests that are worth trying. The caller tries to start each before it takes the next.

        If a new request stays in the queue for lack of capacity, its tenant's others that need the same are skipped.
        """
        for requests in self.by_tenant():
            exhausted = set()
            for request in requests:
                job = request.job
                if (need := (self._registry.policy.needs_prefill(job), job.fingerprint)) in exhausted and not job.begun:
                    continue
                yield request
                if request in self and not job.begun and not self._registry.has_capacity(job.tenant, *need):
                    if not self._registry.has_capacity(job.tenant):
                        break
                    exhausted.add(need)

    def timed_out(self, now: float) -> Iterator[Request]:
        for request in self.timers.pop_due(now):
            if (deadline := self._timeout.deadline_of(request, now)) <= now:
                yield request
            else:
                self.timers.set(request, deadline)

    def outdated(self) -> Iterator[Request]:
        """The waiting requests whose weights the pool no longer serves, and which the API can still tokenise again."""
        for requests in list(self._by_model.values()):
            if self._registry.is_outdated(next(iter(requests)).job):
                yield from [each for each in requests if not each.admission_sent]


def _model_of(job: Job) -> tuple[str, str, str]:
    return job.fingerprint, job.files_digest, job.adapter


class DeadlineTimers:
    """When to check each request's deadline. Timers are kept in buckets, so that cancelling one frees its request."""

    def __init__(self) -> None:
        self._buckets: dict[int, dict[Request, None]] = {}
        self._heap: list[int] = []  # the buckets' keys
        self._keys: dict[Request, int] = {}

    def set(self, request: Request, at: float) -> None:
        self.cancel(request)
        key = self._keys[request] = int(at // _BUCKET_SECONDS)
        if key not in self._buckets:
            self._buckets[key] = {}
            heapq.heappush(self._heap, key)
        self._buckets[key][request] = None

    def cancel(self, request: Request) -> None:
        if (key := self._keys.pop(request, None)) is not None:
            del self._buckets[key][request]

    def pop_due(self, now: float) -> list[Request]:
        """The result may include requests that are due up to one bucket later."""
        due: list[Request] = []
        while self._heap and self._heap[0] * _BUCKET_SECONDS <= now:
            due += self._buckets.pop(heapq.heappop(self._heap))
        for request in due:
            del self._keys[request]
        return due
