"""What the dispatcher keeps of each worker, and of each request: its attempt, and how many more it may have."""

import math
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakValueDictionary

from baton.protocol.job import Admitted, Failed, Job
from baton.protocol.output_queue import OutputQueue
from baton.protocol.wire import MAX_WORKER_CHOICES, CloseCall, Dispatch, Drained, EndChoice, WorkerStatus
from baton.utils.arrival import Arrival
from baton.utils.fair_queue import Owner, TenantUsage
from baton_router.status.trace import AttemptTrace, RequestTrace, RetryCause

MAX_OPEN_REQUESTS = 32768  # of one router. Each job of a batch counts, by its `prompt_weight`.
TOO_MANY = Failed("overloaded", "The sender has used up its share of this router's queue.")
STALE_TICKS = 8  # of silence. Such a worker gets nothing new, though it is not lost yet.
MAX_CONSECUTIVE_LOSSES = 3  # workers lost in a row, with no token in between
SUSPECT_LOSSES = 2
MAX_FAILED_ATTEMPTS = 8  # attempts that broke, in all

AdmissionRank = tuple[bool, int, int]  # within a tenant: whether a job is new, its priority, and its request's choices
BlockHashes = dict[bytes, list[bytes]]  # of a prompt's pages, by the root hash of the workers that name them so


class CommandSender(Protocol):
    def open(self, call: int, dispatch: Dispatch) -> None:
        """Send the job as it is now. It raises RequestError if that is too large."""

    def send(self, command: CloseCall | EndChoice | Drained) -> None: ...


@dataclass(eq=False)
class WorkerState:
    """A worker, for as long as one link to it lasts."""

    link: CommandSender
    address: str  # that the link reached: a peer must come back to this very machine for proof of death
    status: WorkerStatus
    heard: float = 0.0
    silent_ticks: int = 0  # Silence is not counted in seconds, which may have been the router's own delay.
    progressed: float = -math.inf  # when its status last showed a new step
    listed: bool = True
    behind: bool = False  # it has yet to take an administrator's latest change
    calls: dict[int, "Request"] = field(default_factory=dict)
    shares: TenantUsage = field(default_factory=TenantUsage)  # the `worker_weight` of those calls
    choices: int = 0  # of those calls
    # By call, for as long as timelines have them: stages may come after the CloseCall.
    legs: WeakValueDictionary[int, AttemptTrace] = field(default_factory=WeakValueDictionary)
    # Until the next tick, its free places are kept for the requests that it has turned away.
    full: bool = False
    refused: dict[str, AdmissionRank] = field(default_factory=dict)  # by tenant, the best rank that it refused
    unread_tokens: int = 0  # of the prompts that this router has given it to read
    spared_tokens: int = 0  # of those, which its cache should supply
    overcounted_tokens: int = 0  # of those, in its latest status: it counts a prompt whole until it admits it
    last_chosen: int = 0
    reported: float = 0.0  # when its latest status came

    @property
    def ready(self) -> bool:
        return self.listed and self.status.ready and not self.behind

    @property
    def stale(self) -> bool:
        return self.silent_ticks > STALE_TICKS

    def has_capacity_for(self, request: "Request") -> bool:
        """A refusal is remembered, so that later requests do not pass the one that waits."""
        job, owner = request.job, request.owner
        if not self.shares.allows(owner, weight := job.worker_weight, MAX_WORKER_CHOICES):
            self.full |= self.shares.total + weight > MAX_WORKER_CHOICES
            rank = self._admission_rank(request)
            self.refused[job.tenant] = min(rank, self.refused.get(job.tenant, rank))
            return False
        ahead = self.refused.get(job.tenant)
        return not self.full and (ahead is None or self._admission_rank(request) < ahead)

    def _admission_rank(self, request: "Request") -> AdmissionRank:
        return not request.job.begun, request.job.priority, self.shares.of(request.owner)[1]


@dataclass(eq=False, slots=True)
class Attempt:
    call: int
    decode: WorkerState
    prefill: WorkerState | None  # until the handover
    reader: WorkerState | None  # whichever of them has yet to read the prompt
    tokens: int  # that it has to read
    began: float
    leg: AttemptTrace
    spared_tokens: int = 0
    claims: list[tuple[WorkerState, list[bytes]]] = field(
        default_factory=list
    )  # in the index, until the prompt is read
    admitted_by: set[WorkerState] = field(default_factory=set)
    admission: Admitted | None = None  # decode's
    started: bool = False  # it has passed every queue


@dataclass(eq=False, slots=True)
class Request:
    job: Job
    number: int  # in order of arrival
    arrival: Arrival
    since: float  # when the wait that its time-out bounds began
    events: OutputQueue = field(default_factory=OutputQueue)
    attempt: Attempt | None = None
    paused: bool = False  # until the client has read `events`
    unread_limit: int = 0  # below so many unread `events`, it is not paused although they are full
    announced: bool = False  # `events` has had its one Admitted
    outdated: bool = False  # it has failed because other weights have replaced its own
    route: tuple[str | None, str | None] = (None, None)  # the ids of the latest prefill and decode workers
    interruptions: list[RetryCause] = field(default_factory=list)  # the latest few
    last_failure: Failed | None = None
    blocked_at: float = -math.inf  # when a worker last refused it or a handover failed, other than for overload
    shunned: dict[WorkerState, float] = field(default_factory=dict)  # those that refused it, each until when
    names: BlockHashes = field(default_factory=dict)
    strikes: int = 0
    breaks: int = 0
    itinerary: RequestTrace | None = None
    token_times: list[float] = field(default_factory=list)  # when each choice's latest came

    @property
    def owner(self) -> Owner:
        return self.job.tenant, self.job.request or self.number

    @property
    def rank(self) -> tuple[bool, int, int]:
        return not self.job.begun, self.job.priority, self.number

    def describe_route(self) -> str:
        pair = " > ".join(filter(None, self.route)) or "no worker"
        return f"{pair}, resumed after {', '.join(self.interruptions)}" if self.interruptions else pair

    @property
    def suspect(self) -> bool:
        """It may be what kills its workers, or only have been beside what does. Keeping suspects apart shows which."""
        return self.strikes >= SUSPECT_LOSSES

    @property
    def spent(self) -> bool:
        return self.strikes >= MAX_CONSECUTIVE_LOSSES or self.breaks >= MAX_FAILED_ATTEMPTS
