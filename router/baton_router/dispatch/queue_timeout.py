"""Decides whether a request has waited too long, and says why.

A configured time-out runs from the start of the wait. Without one, a request waits while workers that could serve it
make progress, and fails after QUEUE_TIMEOUT_SECONDS without any. Time in which the router was suspended never counts.
"""

import math

from baton.config.settings import QUEUE_TIMEOUT_SECONDS
from baton.protocol.job import Failed, Job
from baton.utils.clock import PauseDetector
from baton.utils.errors import ErrorCode
from baton.utils.queue_time import QueueTimeTracker
from baton_router.dispatch.request import Attempt, Request
from baton_router.status.trace import RetryCause
from baton_router.workers.registry import SUSPENDED, WorkerRegistry

MAX_LOADING_SECONDS = 3600  # the most that a loading worker adds to a request's time-out
PAUSE_SECONDS = 2.0  # a longer gap between two ticks means that the router was not running
_MAX_FINGERPRINTS = 64
_NO_PROGRESS = "without any progress towards serving it"


class QueueTimeout:
    def __init__(self, seconds: float | None, registry: WorkerRegistry) -> None:
        self.seconds, self._configured = seconds or QUEUE_TIMEOUT_SECONDS, seconds is not None
        self._registry, self._policy = registry, registry.policy
        self._pauses = PauseDetector(PAUSE_SECONDS)
        self._loading_at = -math.inf  # when a worker was last loading while none could serve
        self._progress_at: dict[tuple[str, bool], float] = {}  # by fingerprint, and by whether prefill is needed

    def tick(self, now: float) -> None:
        previous, registry = self._pauses.last_tick, self._registry
        self._pauses.tick(now)
        waits_for_loading = self._policy.waits_for_workers or not self._configured
        if waits_for_loading and any(each.status.loading for each in registry.workers) and not registry.ready():
            self._loading_at = now
        if self._configured:
            return
        for fingerprint in {each.status.fingerprint for each in registry.workers if each.last_progress_at >= previous}:
            for needs_prefill in {False, self._policy.always}:
                if registry.any_pair(needs_prefill, fingerprint):
                    self._progress_at.pop((fingerprint, needs_prefill), None)
                    self._progress_at[fingerprint, needs_prefill] = now
        while len(self._progress_at) > _MAX_FINGERPRINTS:
            del self._progress_at[next(iter(self._progress_at))]

    def deadline(self, since: float, now: float) -> float:
        """The deadline of a wait that began at `since`. Router pauses and worker loading extend it."""
        since = max(since, min(self._loading_at, since + MAX_LOADING_SECONDS))
        return since + self.seconds + self._pauses.paused_between(since, now)

    def deadline_of(self, request: Request, now: float) -> float:
        """Also moves `request.waiting_since` forward to the latest progress that counts for the request."""
        if not request.admission_sent:
            request.waiting_since = max(request.waiting_since, now - request.arrival.waited(now))
        if not self._configured and self._waits_only_for_capacity(request, now):
            job, attempt = request.job, request.attempt
            own = attempt.decode.last_progress_at if attempt else -math.inf  # Its worker may be draining.
            pool = self._progress_at.get((job.fingerprint, self._policy.needs_prefill(job)), -math.inf)
            request.waiting_since = max(request.waiting_since, own, pool)
        return self.deadline(request.waiting_since, now)

    def on_retry(self, request: Request, attempt: Attempt, cause: RetryCause, now: float) -> None:
        """Restart or extend the wait of a request whose attempt is being dropped."""
        begun, failure = request.job.begun, request.last_failure
        blocked = failure and failure.code != "overloaded" and cause != "lost"
        if attempt.running or (begun and cause in ("lost", "drain")):
            request.waiting_since = now
        elif begun:
            request.waiting_since += now - attempt.trace.started_at  # Time in a worker's queue does not count.
        elif not self._configured and (cause == "lost" or (blocked and now - request.blocked_at > self.seconds)):
            request.waiting_since = now
        if blocked:
            request.blocked_at = now

    def check(self, job: Job, since: float, now: float) -> Failed | None:
        """The error for a job that has waited in the shared queue since `since`, if that is too long."""
        if now < since + self.seconds:
            return None
        request = Request(job, 0, QueueTimeTracker(since), since, token_times=[])
        return self.failure(request) if self.deadline_of(request, now) <= now else None

    def failure(self, request: Request) -> Failed:
        """The error for a request that is past its deadline."""
        job, last, registry = request.job, request.last_failure, self._registry
        if not request.attempt and not registry.any_pair(self._policy.needs_prefill(job), job.fingerprint):
            missing = "prefill" if registry.any_pair(False, job.fingerprint) else "decode"
            cause = f"No {missing} worker is ready for this model. {registry.describe_mismatch()}".strip()
            return self.explain(SUSPENDED if registry.suspended else cause)
        if job.adapter and not registry.has_model(job):
            return self.explain("No worker has the request's adapter any more.")
        tokens = registry.required_context(job)["decode"]
        if not request.attempt and tokens > registry.longest_context("decode", job.fingerprint):
            return self.explain(f"No worker that holds {tokens} tokens is ready.")
        if last and last.code != "overloaded" and (last.code == "transfer_failed" or not request.attempt):
            return self.explain(f"No worker could take the request. {last.message}")
        return self.explain("No worker had capacity for the request.", "overloaded")

    def explain(self, cause: str, code: ErrorCode = "unavailable") -> Failed:
        limit = "which routing.queueTimeoutSeconds allows" if self._configured else _NO_PROGRESS
        return Failed(code, f"{cause} The request has waited for {self.seconds:g} s, {limit}.")

    def _waits_only_for_capacity(self, request: Request, now: float) -> bool:
        """The pool's progress does not help a request that workers keep failing, or that none of them could serve."""
        job, registry = request.job, self._registry
        if now - request.blocked_at < self.seconds:
            return False
        if request.attempt or not (longest := registry.longest_context("decode", job.fingerprint)):
            return True  # With no ready worker, the time-out runs from the pool's last progress.
        if registry.required_context(job)["decode"] > longest:
            return False
        failing = registry.circuit_breaker.open_pairs(now)
        return not (failing or job.adapter) or bool(registry.pair_with_model(job, failing))
