"""One log line and one count for each request. Neither holds any of the user's text."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter

from baton.core.errors import RequestError
from baton.core.job import Admitted, Event, HandedOver, Job, Kept, Tokens

log = logging.getLogger(__name__)


@dataclass
class Entry:
    job: Job
    prefill: str | None = None
    decode: str | None = None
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
        elif isinstance(event, Kept):
            self.prefill = None

    def mark(self, moment: str) -> None:
        self.moments[moment] = time.monotonic() - self.started

    def __str__(self) -> str:
        pair = " > ".join(filter(None, [self.prefill, self.decode])) or "no worker"
        tokens = f"{len(self.job.prompt)} in ({self.cached_tokens} cached), {self.answer_tokens} out"
        moved = f"{self.handover.bytes:,} bytes over {self.handover.transport}" if self.handover else "no transfer"
        timings = ", ".join(f"{moment} {1000 * seconds:.0f} ms" for moment, seconds in self.moments.items())
        return f"{self.job.id} {self.outcome} | {pair} | {tokens} | {moved} | {timings}"


class Journal:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.open_requests = 0
        self._requests = Counter("baton_requests", "Requests that have ended", ["outcome"], registry=registry)

    @contextmanager
    def record(self, job: Job) -> Iterator[Entry]:
        entry = Entry(job)
        self.open_requests += 1
        try:
            yield entry
        except RequestError as error:
            entry.outcome = error.code
            raise
        finally:
            self.open_requests -= 1
            entry.mark("ended")
            self._requests.labels(entry.outcome).inc()
            log.info("%s", entry)
