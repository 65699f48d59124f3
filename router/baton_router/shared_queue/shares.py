"""How the work that a router has taken from the queue is shared between API keys, and between requests. It is pure."""

from collections import Counter

from baton.core.job import Job


class Shares:
    """Counts choices, since each takes one of a worker's slots."""

    def __init__(self) -> None:
        self._tenants: Counter[str] = Counter()
        self._requests: dict[str, Counter[str]] = {}  # by tenant

    def add(self, job: Job) -> None:
        self._tenants[job.tenant] += len(job.choices)
        self._requests.setdefault(job.tenant, Counter())[job.request or job.id] += len(job.choices)

    def remove(self, job: Job) -> None:
        requests, request = self._requests[job.tenant], job.request or job.id
        self._tenants[job.tenant] -= len(job.choices)
        requests[request] -= len(job.choices)
        if not requests[request]:
            del requests[request]
        if not requests:
            del self._requests[job.tenant], self._tenants[job.tenant]

    def rank(self, job: Job) -> tuple[int, int, int]:
        """Lowest goes first. A priority counts only among jobs of tenants that hold as much."""
        return self._tenants[job.tenant], job.priority, self._of_request(job)

    def is_owed(self, job: Job) -> bool:
        """Whether another tenant, or another request of its own, holds more than the job's would with the job."""
        if max(self._tenants.values(), default=0) > self._tenants[job.tenant] + len(job.choices):
            return True
        return max(self._requests.get(job.tenant, {}).values(), default=0) > self._of_request(job) + len(job.choices)

    def _of_request(self, job: Job) -> int:
        return self._requests[job.tenant][job.request or job.id] if job.tenant in self._requests else 0
