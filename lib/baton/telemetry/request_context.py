"""The timings and counts of one HTTP request, for metrics, traces and logs. They hold no prompt or output text."""

from collections import deque
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, Protocol

from baton.protocol.job import RequestLabel

Attributes = Mapping[str, str | int | float | None]  # An attribute that is None is left out.
SpanKind = Literal["server", "client", "internal"]
MAX_ITL_SAMPLES = 1 << 17  # for each tenant: four seconds of a router at full speed. Older samples are dropped.


class Span(Protocol):
    """A span of a trace. Times are from `time.monotonic`, and no method blocks."""

    sampled: bool

    @property
    def label(self) -> RequestLabel:
        """The label that makes another process's work a child of this span."""

    def child(self, name: str, at: float, kind: SpanKind = "internal") -> "Span": ...

    def end(self, at: float, attributes: Attributes, error: str | None = None) -> None: ...


class RequestHooks(Protocol):
    """Callbacks for a request's metrics. Each is called at most once for a request, `answered` at its first token."""

    def submitted(self, context: "RequestContext") -> None: ...

    def admitted(self, waited: float) -> None: ...

    def answered(self, context: "RequestContext", waited: float) -> None: ...


@dataclass(slots=True, eq=False)
class RequestContext:
    """All jobs of a batch request share one. Each timestamp is that of the first job to get there."""

    label: RequestLabel
    path: str = ""
    arrived: float = 0.0
    owner: str = ""  # a keyed hash of its API key, or empty if the server requires none
    span: Span | None = None
    hooks: RequestHooks | None = None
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
            if self.hooks:
                self.hooks.submitted(self)

    def admit(self, prompt_tokens: int, cached_tokens: int, now: float) -> None:
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
        if self.admitted is None and self.submitted is not None:
            self.admitted = now
            if self.hooks:
                self.hooks.admitted(now - self.submitted)

    def answer(self, now: float) -> None:
        if self.first_token is None:
            self.first_token = now
            if self.hooks:
                self.hooks.answered(self, now - self.arrived)


REQUEST_CONTEXT: ContextVar[RequestContext | None] = ContextVar("request_context", default=None)
"""The request that this task serves. It is a context variable so that libraries' log lines can name the request too."""


def current_context() -> RequestContext:
    """The current request's context. Outside a request, this returns a throwaway one."""
    return REQUEST_CONTEXT.get() or RequestContext(RequestLabel(""))


class ITLSamples(dict[str, deque[float]]):
    """Buffers inter-token latencies by tenant until the metrics take them, so that a token costs only one append."""

    def __missing__(self, tenant: str) -> deque[float]:
        return self.setdefault(tenant, deque(maxlen=MAX_ITL_SAMPLES))

    def append(self, seconds: float) -> None:
        """Add a sample on a server that does not distinguish tenants."""
        self[""].append(seconds)

    def take(self) -> dict[str, list[float]]:
        """Remove and return the samples, sorted. Those of one step are equal, so sorting is quick."""
        ordered = {tenant: sorted(samples) for tenant, samples in self.items()}
        self.clear()
        return ordered
