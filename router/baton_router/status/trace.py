"""What the dispatcher notes of a request's attempts, for its timeline and its trace. It has no I/O and no clock."""

from dataclasses import dataclass, field
from typing import Literal

from baton.config.spec import Role
from baton.protocol.job import Job, KVTransferred, RequestLabel
from baton.telemetry.request_context import RequestContext, Span

MAX_LEGS = 16  # that are kept, of all of a request's jobs
MAX_STAGE_BYTES = 64 << 10  # likewise, of what their workers report: about 2,000 stages
_LOSS_SECONDS = 15  # after a failed transfer, within which the loss of one of its workers explains it

RetryCause = Literal["lost", "transfer", "drain", "refused", "slow_reader"]


@dataclass(slots=True, eq=False)
class Progress:
    """A job's answer, for as long as the job has a leg that is open."""

    job: Job
    token_times: list[float]  # when each choice's latest came

    @property
    def tokens(self) -> int:
        return sum(map(len, self.job.choices))


@dataclass(slots=True, weakref_slot=True, eq=False)
class AttemptTrace:
    """What is left of an attempt when it is over. It then holds no token."""

    began: float
    prefill: str | None
    decode: str
    progress: Progress | None
    earlier_tokens: int
    job_number: int = 0
    span: Span | None = None
    admitted: float | None = None  # by decode
    cached_tokens: int = 0
    prefill_admitted: float | None = None
    prefill_cached_tokens: int | None = None
    handed_over: float | None = None
    handover: KVTransferred | None = None
    first_token: float | None = None
    last_token: float = 0.0
    tokens: int = 0
    stall_seconds: float = 0.0  # its longest gap between tokens
    stall_ended: float = 0.0
    ended: float | None = None
    interruption: RetryCause | None = None
    culprit: Role | None = None  # the worker that was lost, was draining or refused it, if that is known
    reports: list[tuple[Role, bytes]] = field(default_factory=list)  # packed stages
    allowance: "TraceBudget | None" = None  # only if it is kept, and so worth its workers' timing

    def catch_up(self) -> None:
        """Counting as tokens pass would cost each of them."""
        if self.progress:
            self.tokens, self.last_token = self.progress.tokens - self.earlier_tokens, max(self.progress.token_times)

    def report(self, role: Role, stages: bytes) -> None:
        if self.allowance and self.allowance.take(len(stages)):
            self.reports.append((role, stages))

    def worker_lost(self, role: Role, now: float) -> None:
        """The other worker of a pair often reports a failed transfer before the router notices the loss."""
        recent = self.ended is not None and now - self.ended < _LOSS_SECONDS
        involved = role == "decode" or (self.prefill and not self.handed_over)
        if recent and involved and self.interruption in ("lost", "transfer") and not self.culprit:
            self.interruption, self.culprit = "lost", role

    def end(self, now: float, interruption: RetryCause | None = None, error: str | None = None) -> None:
        self.catch_up()
        self.ended, self.interruption, self.progress = now, interruption, None
        if self.span and self.span.sampled:
            attributes = {
                "baton.prefill": self.prefill,
                "baton.decode": self.decode,
                "baton.resumed_at_token": self.earlier_tokens or None,
                "baton.interruption": interruption,
                "gen_ai.usage.output_tokens": self.tokens,
            }
            self.span.end(now, attributes, interruption if interruption in ("lost", "transfer") else error)
        self.span = None


@dataclass(slots=True)
class TraceBudget:
    """What one request's timeline may yet hold."""

    stage_bytes: int = MAX_STAGE_BYTES
    exceeded: bool = False

    def take(self, size: int) -> bool:
        fits = size <= self.stage_bytes
        self.stage_bytes -= size * fits
        self.exceeded |= not fits
        return fits


@dataclass(slots=True, eq=False)
class RequestTrace:
    """The jobs of a batch share one."""

    context: RequestContext
    number: int | None = None  # among its tenant's timelines. Without one it is not kept, and serves only the trace.
    generates: bool = True  # tokens, and not vectors or scores
    legs: list[AttemptTrace] = field(default_factory=list)
    allowance: TraceBudget = field(default_factory=TraceBudget)
    resumptions: int = 0
    _jobs: dict[str, int] = field(default_factory=dict)  # their numbers, by id

    def add(self, job_id: str, leg: AttemptTrace) -> RequestLabel:
        """Return the label for its workers."""
        if leg.progress and leg.progress.job.inputs:
            self.generates = False
        if self.number is not None and len(self.legs) < MAX_LEGS:
            leg.allowance, leg.job_number = self.allowance, self._jobs.setdefault(job_id, len(self._jobs))
            self.legs.append(leg)
        else:
            self.allowance.exceeded = True
        if not self.context.span:
            return self.context.label
        leg.span = self.context.span.child("attempt", leg.began, "client")
        return leg.span.label
