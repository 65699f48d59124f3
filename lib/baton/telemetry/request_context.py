"""The timings and counts of one HTTP request, for metrics, traces and logs. They hold no prompt or output text."""

from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from baton.protocol.job import RequestLabel

if TYPE_CHECKING:
    from baton.telemetry.request_metrics import RequestMetrics
    from baton.telemetry.tracing import Span

MAX_ITL_SAMPLES = 1 << 17  # for each tenant: four seconds of a router at full speed. Older samples are dropped.


@dataclass(slots=True, eq=False)
class RequestContext:
    """All jobs of a batch request share one. Each timestamp is that of the first job to get there."""

    label: RequestLabel
    path: str = ""
    arrived: float = 0.0
    tenant: str = ""  # a keyed hash of its API key, or empty if the server requires none
    span: "Span | None" = None
    metrics: "RequestMetrics | None" = None  # told once of each of the next three timestamps
    submitted: float | None = None
    admitted: float | None = None
    first_token: float | None = None
    ended: float | None = None
    outcome: str = "closed"
    status: int | None = None  # the HTTP status, if the response was an error
    param: str | None = None  # the field that this error named. Its message may quote the prompt, so that is not kept.
    prompt_tokens: int = 0  # of the jobs that were admitted
    cached_tokens: int = 0
    output_tokens: int = 0  # of the jobs that have ended

    def submit(self, now: float) -> None:
        if self.submitted is None:
            self.submitted = now
            if self.metrics:
                self.metrics.submitted(self)

    def admit(self, prompt_tokens: int, cached_tokens: int, now: float) -> None:
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
        if self.admitted is None and self.submitted is not None:
            self.admitted = now
            if self.metrics:
                self.metrics.admitted(now - self.submitted)

    def answer(self, now: float) -> None:
        if self.first_token is None:
            self.first_token = now
            if self.metrics:
                self.metrics.answered(self, now - self.arrived)


REQUEST_CONTEXT: ContextVar[RequestContext | None] = ContextVar("request_context", default=None)
"""The request that this task serves. It is a context variable so that libraries' log lines can name the request too."""


def current_context() -> RequestContext:
    """The current request's context. Outside a request, this returns a throwaway one."""
    return REQUEST_CONTEXT.get() or RequestContext(RequestLabel(""))


class ITLSamples(dict[str, deque[float]]):
    """Buffers inter-token latencies by tenant until the metrics take them, so that a token costs only one append."""

    def __missing__(self, tenant: str) -> deque[float]:
        return self.setdefault(tenant, deque(maxlen=MAX_ITL_SAMPLES))

    def take(self) -> dict[str, list[float]]:
        """Remove and return the samples, sorted. Those of one step are equal, so sorting is quick."""
        ordered = {tenant: sorted(samples) for tenant, samples in self.items()}
        self.clear()
        return ordered
