"""Decides whether a request has waited too long. It has no clock.

A time-out that the user set runs from the start of a wait. Without one, a request waits for as long as workers that
could serve it make progress, and fails after QUEUE_TIMEOUT_SECONDS without any. A pause of the router never counts.
"""

import math
from collections import deque

from baton.config.settings import QUEUE_TIMEOUT_SECONDS
from baton.protocol.job import Failed
from baton_router.dispatch.request import Attempt, Request
from baton_router.policy.disaggregation import RoutingPolicy
from baton_router.status.trace import RetryCause
from baton_router.workers.registry import WorkerRegistry

MAX_HOLD_SECONDS = 3600  # beyond a request's deadline, while a worker loads
PAUSE_SECONDS = 2.0  # a longer gap between two ticks means that the router was not running
_REMEMBERED = 64  # pauses, and fingerprints


class QueueTimeout:
    def __init__(self, seconds: float | None, registry: WorkerRegistry, policy: RoutingPolicy) -> None:
        self.seconds = seconds or QUEUE_TIMEOUT_SECONDS
        self.is_set = seconds is not None
        self._roster, self._policy = registry, policy
        self._ticked = math.inf
        self._pauses: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED)  # the start and the end of each
        self._loading_at = -math.inf  # when a worker was last loading while none could serve
        self._progress: dict[tuple[str, bool], float] = {}  # by fingerprint, and by whether prefill is needed

    def tick(self, now: float) -> None:
        before, registry = self._ticked, self._roster
        if now - before > PAUSE_SECONDS:
            self._pauses.append((before, now))
        self._ticked = now
        holds = self._policy.waits_for_workers or not self.is_set
        if (
            holds
            and any(each.status.loading for each in registry.members)
            and not registry.any_pair(self._policy.always)
        ):
            self._loading_at = now
        if self.is_set:
            return
        for fingerprint in {each.status.fingerprint for each in registry.members if each.progressed >= before}:
            for needs_prefill in {False, self._policy.always}:
                if registry.any_pair(needs_prefill, fingerprint):
                    self._progress.pop((fingerprint, needs_prefill), None)
                    self._progress[fingerprint, needs_prefill] = now
        while len(self._progress) > _REMEMBERED:
            del self._progress[next(iter(self._progress))]

    def deadline(self, since: float, now: float) -> float:
        """The deadline of a wait that began at `since`. Router pauses and worker loading extend it."""
        since = max(since, min(self._loading_at, since + MAX_HOLD_SECONDS))
        pauses = [*self._pauses, (self._ticked, now)] if now - self._ticked > PAUSE_SECONDS else self._pauses
        return since + self.seconds + sum(end - max(start, since) for start, end in pauses if end > since)

    def deadline_of(self, request: Request, needs_prefill: bool, now: float) -> float:
        """It moves `request.since` on to the latest progress that counts for the request."""
        if not request.announced:
            request.since = max(request.since, now - request.arrival.waited(now))
        if not self.is_set and self._is_only_queued(request, needs_prefill, now):
            own = request.attempt.decode.progressed if request.attempt else -math.inf  # which may be draining
            pool = self._progress.get((request.job.fingerprint, needs_prefill), -math.inf)
            request.since = max(request.since, own, pool)
        return self.deadline(request.since, now)

    def failure(self, request: Request, needs_prefill: bool) -> Failed:
        """For a request that is past its deadline."""
        return self.explained(self._roster.timeout_cause(request, needs_prefill))

    def explained(self, cause: Failed) -> Failed:
        limit = "which routing.queueTimeoutSeconds allows" if self.is_set else "without any progress towards serving it"
        return Failed(cause.code, f"{cause.message} The request has waited for {self.seconds:g} s, {limit}.")

    def note_retry(
        self, request: Request, attempt: Attempt, cause: RetryCause, failure: Failed | None, now: float
    ) -> None:
        """Restart or extend the wait of a request whose attempt is given up."""
        begun, blocks = request.job.begun, failure and failure.code != "overloaded" and cause != "lost"
        if attempt.started or (begun and cause in ("lost", "drain")):
            request.since = now
        elif begun:
            request.since += now - attempt.began  # its time in a worker's queue does not count
        elif not self.is_set and (cause == "lost" or (blocks and now - request.blocked_at > self.seconds)):
            request.since = now
        if blocks:
            request.blocked_at = now

    def _is_only_queued(self, request: Request, needs_prefill: bool, now: float) -> bool:
        """Others' progress is of no use to a request that workers keep failing, or that none of them could take."""
        if now - request.blocked_at < self.seconds:
            return False
        if request.attempt or not self._roster.longest_context("decode", request.job.fingerprint):
            return True  # With no ready worker, the time-out runs from the pool's last progress.
        return self._roster.could_take(request.job, needs_prefill, now)
