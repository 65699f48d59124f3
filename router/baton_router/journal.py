"""One log line and one count for each request. Neither holds any of the user's text."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import get_args

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.core.errors import RequestError
from baton.core.job import Admitted, Event, HandedOver, Tokens
from baton_router.request import Cause, Request

log = logging.getLogger(__name__)


@dataclass
class Entry:
    request: Request
    outcome: str = "closed"  # by the client, or by a stop string
    cached_tokens: int = 0
    answer_tokens: int = 0
    handover: HandedOver | None = None
    started: float = field(default_factory=time.monotonic)
    moments: dict[str, float] = field(default_factory=dict)

    def note(self, event: Event) -> None:
        if isinstance(event, Tokens):
            if not self.answer_tokens:
                self.mark("first token")
            self.answer_tokens += len(event.tokens)
            self.outcome = event.finish or self.outcome
        elif isinstance(event, Admitted):
            self.cached_tokens = event.cached_tokens
            self.mark("admitted")
        elif isinstance(event, HandedOver):
            self.handover = event
            self.mark("handed over")

    def mark(self, moment: str) -> None:
        self.moments[moment] = time.monotonic() - self.started

    def __str__(self) -> str:
        job, causes = self.request.job, self.request.interruptions
        pair = " > ".join(filter(None, self.request.route)) or "no worker"
        if causes:
            pair += f", resumed after {', '.join(causes)}"
        tokens = f"{len(job.prompt)} in ({self.cached_tokens} cached), {self.answer_tokens} out"
        moved = f"{self.handover.bytes:,} bytes over {self.handover.transport}" if self.handover else "no transfer"
        timings = ", ".join(f"{moment} {1000 * seconds:.0f} ms" for moment, seconds in self.moments.items())
        return f"{job.id} {self.outcome} | {pair} | {tokens} | {moved} | {timings}"


@dataclass(eq=False)
class _Resumptions(Collector):
    counts: Mapping[Cause, int]

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily("baton_resumptions", "Requests taken off their workers", labels=["cause"])
        for cause in get_args(Cause):
            family.add_metric([cause], self.counts.get(cause, 0))
        yield family


class Journal:
    def __init__(self, registry: CollectorRegistry, resumptions: Mapping[Cause, int]) -> None:
        registry.register(_Resumptions(resumptions))
        self.open_requests = 0
        self._requests = Counter("baton_requests", "Requests that have ended", ["outcome"], registry=registry)

    @contextmanager
    def record(self, request: Request) -> Iterator[Entry]:
        entry = Entry(request)
        self.open_requests += 1
        try:
            yield entry
        except RequestError as error:
            entry.outcome = "replaced" if request.outdated else error.code
            raise
        finally:
            self.open_requests -= 1
            entry.mark("ended")
            self._requests.labels(entry.outcome).inc()
            log.info("%s", entry)
