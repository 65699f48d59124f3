"""The access log: one log line and one counter increment for each job. Neither contains any user text."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import get_args

from prometheus_client import CollectorRegistry, Counter

from baton.protocol.job import Admitted, Event, Job, KVTransferred, Tokens
from baton.telemetry.logs import log_extra
from baton.telemetry.request_context import current_context
from baton.utils.errors import ErrorCode, ModelReplacedError, RequestError

log = logging.getLogger(__name__)

OUTCOMES = ("stop", "length", "closed", "replaced", *get_args(ErrorCode))


@dataclass
class AccessLogEntry:
    job: Job
    outcome: str = "closed"  # closed by the client, or by a stop string
    cached_tokens: int = 0
    output_tokens: int = 0
    handover: KVTransferred | None = None
    started: float = field(default_factory=time.monotonic)
    timings: dict[str, float] = field(default_factory=dict)

    def observe(self, event: Event) -> None:
        if isinstance(event, Tokens):
            if not self.output_tokens:
                self.mark("first token")
            self.output_tokens += len(event.tokens)
            self.outcome = event.finish or self.outcome
        elif isinstance(event, Admitted):
            self.cached_tokens = event.cached_tokens
            self.mark("admitted")
        elif isinstance(event, KVTransferred):
            self.handover = event
            self.mark("handed over")

    def mark(self, stage: str) -> None:
        self.timings[stage] = time.monotonic() - self.started

    def line(self, route: str) -> str:
        tokens = f"{len(self.job.prompt)} in ({self.cached_tokens} cached), {self.output_tokens} out"
        transfer = f"{self.handover.bytes:,} bytes over {self.handover.transport}" if self.handover else "no transfer"
        durations = ", ".join(f"{stage} {1000 * seconds:.0f} ms" for stage, seconds in self.timings.items())
        return f"{self.job.id} {self.outcome} | {route} | {tokens} | {transfer} | {durations}"

    def fields(self) -> dict[str, object]:
        durations = {f"{stage.replace(' ', '_')}_seconds": round(seconds, 4) for stage, seconds in self.timings.items()}
        return {
            "outcome": self.outcome,
            "prompt_tokens": len(self.job.prompt),
            "cached_tokens": self.cached_tokens,
            "output_tokens": self.output_tokens,
            **durations,
        }


class AccessLog:
    def __init__(self, registry: CollectorRegistry) -> None:
        requests = Counter("baton_requests", "Requests that have ended", ["outcome"], registry=registry)
        self._requests = {outcome: requests.labels(outcome) for outcome in OUTCOMES}

    @contextmanager
    def record(self, job: Job, route: Callable[[], str]) -> Iterator[AccessLogEntry]:
        """Log the job when the block ends. `route` is called then, and names the workers that served it."""
        entry, label = AccessLogEntry(job), current_context().label
        try:
            yield entry
        except RequestError as error:
            entry.outcome = "replaced" if isinstance(error, ModelReplacedError) else error.code
            raise
        finally:
            entry.mark("ended")
            self._requests[entry.outcome].inc()
            log.info("%s", entry.line(route()), extra=log_extra(label, entry.fields))
