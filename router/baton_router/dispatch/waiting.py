"""The requests that no worker has, and when to look at each request's deadline. No call here visits them all."""

import heapq
from collections.abc import Iterator

from baton.protocol.job import Job
from baton.utils.fair_queue import FairQueue
from baton_router.dispatch.request import Request

_BUCKET_SECONDS = 0.25


class WaitingRequests(FairQueue[Request]):
    """An owner's slots are the choices that it has on workers."""

    def __init__(self) -> None:
        super().__init__()
        self._by_model: dict[tuple[str, str, str], dict[Request, None]] = {}

    def put(self, request: Request) -> None:
        job = request.job
        self.add(request, request.owner, request.number, job.priority, job.begun)
        self._by_model.setdefault(_model_of(job), {})[request] = None

    def discard(self, request: Request) -> None:
        if request in self:
            super().discard(request)
            del self._by_model[model := _model_of(request.job)][request]
            if not self._by_model[model]:
                del self._by_model[model]

    def by_model(self) -> Iterator[dict[Request, None]]:
        """Groups that need the same model and adapter."""
        return iter(list(self._by_model.values()))


def _model_of(job: Job) -> tuple[str, str, str]:
    return job.fingerprint, job.files_digest, job.adapter


class DeadlineTimers:
    """When to check each request's deadline, in time buckets. Cancelling drops the reference to the request."""

    def __init__(self) -> None:
        self._buckets: dict[int, dict[Request, None]] = {}
        self._order: list[int] = []  # a heap of their keys
        self._keys: dict[Request, int] = {}

    def set(self, request: Request, at: float) -> None:
        self.cancel(request)
        key = self._keys[request] = int(at // _BUCKET_SECONDS)
        if key not in self._buckets:
            self._buckets[key] = {}
            heapq.heappush(self._order, key)
        self._buckets[key][request] = None

    def cancel(self, request: Request) -> None:
        if (key := self._keys.pop(request, None)) is not None:
            del self._buckets[key][request]

    def take_due(self, now: float) -> list[Request]:
        """It may give some that are due a little later."""
        due: list[Request] = []
        while self._order and self._order[0] * _BUCKET_SECONDS <= now:
            due += self._buckets.pop(heapq.heappop(self._order))
        for request in due:
            del self._keys[request]
        return due
