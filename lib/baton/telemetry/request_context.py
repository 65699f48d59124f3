"""One HTTP request's course, as the server that its client called sees it. It holds no text, and has no clock."""

from collections import deque
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, Protocol

from baton.protocol.job import RequestLabel

Attributes = Mapping[str, str | int | float | None]  # one that is None is left out
SpanKind = Literal["server", "client", "internal"]


class Span(Protocol):
    """Of a trace. Times go by `time.monotonic`, and no call waits."""

    sampled: bool

    @property
    def label(self) -> RequestLabel:
        """For work that is to be its child."""

    def child(self, name: str, at: float, kind: SpanKind = "internal") -> "Span": ...

    def end(self, at: float, attributes: Attributes, error: str | None = None) -> None: ...


class RequestHooks(Protocol):
    """Each is called at most once for a course."""

    def submitted(self, context: "RequestContext") -> None: ...

    def admitted(self, waited: float) -> None: ...

    def answered(self, context: "RequestContext", waited: float) -> None: ...


@dataclass(slots=True, eq=False)
class RequestContext:
    """The jobs of a batch share one. A moment is that of the first job to reach it."""

    label: RequestLabel
    path: str = ""
    arrived: float = 0.0
    owner: str = ""  # a keyed hash of its API key, or empty where none is asked for
    span: Span | None = None
    watcher: RequestHooks | None = None
    submitted: float | None = None
    admitted: float | None = None
    first_token: float | None = None
    ended: float | None = None
    outcome: str = "closed"
    status: int | None = None  # of its reply, if that was an error
    param: str | None = None  # the field that this error named. Its message may quote the prompt, so that is not kept.
    prompt_tokens: int = 0  # of the jobs that were admitted
    cached_tokens: int = 0
    output_tokens: int = 0  # of the jobs that have ended

    def submit(self, now: float) -> None:
        if self.submitted is None:
            self.submitted = now
            if self.watcher:
                self.watcher.submitted(self)

    def admit(self, prompt_tokens: int, cached_tokens: int, now: float) -> None:
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
        if self.admitted is None and self.submitted is not None:
            self.admitted = now
            if self.watcher:
                self.watcher.admitted(now - self.submitted)

    def answer(self, now: float) -> None:
        if self.first_token is None:
            self.first_token = now
            if self.watcher:
                self.watcher.answered(self, now - self.arrived)


REQUEST_CONTEXT: ContextVar[RequestContext | None] = ContextVar("course", default=None)
"""Of the request that this task serves. It is ambient so that a library's log lines can name the request too."""


def current_context() -> RequestContext:
    """Outside a request, one that nobody watches."""
    return REQUEST_CONTEXT.get() or RequestContext(RequestLabel(""))


# The times between tokens, from where tokens pass to where they are counted.

MAX_ITL_SAMPLES = 1 << 17  # of one tenant: four seconds of a router at full speed. Beyond that the oldest go uncounted.


class ITLSamples(dict[str, deque[float]]):
    """By tenant. Appending to `gaps[tenant]` is all that a token costs."""

    def __missing__(self, tenant: str) -> deque[float]:
        return self.setdefault(tenant, deque(maxlen=MAX_ITL_SAMPLES))

    def append(self, gap: float) -> None:
        """For a server that does not tell tenants apart."""
        self[""].append(gap)

    def take(self) -> dict[str, list[float]]:
        """Least first. Those of one step are equal, so sorting is quick."""
        ordered = {tenant: sorted(gaps) for tenant, gaps in self.items()}
        self.clear()
        return ordered
