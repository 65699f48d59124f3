"""What the router knows about one connected worker."""

import math
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakValueDictionary

from baton.protocol.job import Job
from baton.protocol.wire import MAX_WORKER_CHOICES, CloseCall, Drained, EndChoice, JobDispatch, WorkerStatus
from baton.utils.fair_queue import TenantUsage
from baton_router.dispatch.request import Move, Request
from baton_router.status.trace import AttemptTrace

STALE_TICKS = 8  # A worker that is silent for longer gets no new requests, although it does not yet count as lost.


class CommandSender(Protocol):
    def open(self, call: int, dispatch: JobDispatch) -> None:
        """Send the job as it is now. Raises RequestError if it is too large."""

    def send(self, command: CloseCall | EndChoice | Drained) -> None: ...


@dataclass(eq=False)
class WorkerState:
    """Lasts as long as one connection to the worker. A call is one attempt of a request on that connection."""

    sender: CommandSender
    address: str  # the IP address, not a name: decode must reconnect to the same machine to learn that prefill died
    status: WorkerStatus
    last_message_at: float = 0.0
    last_status_at: float = 0.0
    last_progress_at: float = -math.inf  # when its status last showed a new engine step
    silent_ticks: int = 0  # counted in ticks, so that a delay of the router's own makes no worker stale
    discovered: bool = True  # Discovery still lists its address.
    behind: bool = False  # It has not yet applied the latest admin state.
    calls: dict[int, Request] = field(default_factory=dict)
    last_call: int = 0
    usage: TenantUsage = field(default_factory=TenantUsage)  # the `worker_weight` of the calls
    choices: int = 0  # the number of sequences in the calls
    # By call. A trace stays for as long as a timeline holds it, since stage timings may arrive after the call's end.
    traces: WeakValueDictionary[int, AttemptTrace] = field(default_factory=WeakValueDictionary)
    # Until the next tick, capacity that becomes free is reserved for the requests that did not fit.
    full: bool = False
    rejected: dict[str, tuple[bool, int, int]] = field(default_factory=dict)  # by tenant, the best rank of those
    unstarted: int = 0  # of the calls that it is to decode, those whose prompts are not yet prefilled
    prefill_tokens: int = 0  # of this router's prompts that it has yet to prefill
    expected_hit_tokens: int = 0  # the part of those that should hit its prefix cache
    overcounted_tokens: int = 0  # the expected hits that its status counts as queued, as it has not admitted them yet
    # Elastic roles
    lent_choices: int = 0  # those of `choices` that a prefill worker decodes
    incoming_choices: int = 0  # of the streams that are being moved to it
    copies: dict[int, Move] = field(default_factory=dict)  # by call: the rooms of moves, which are not in `calls`
    spare: bool = False  # Prompts do not need this prefill worker, so it may take streams.
    prefill_share: float = 1.0  # the part of a prefill worker's time that its streams leave for prompts
    counted_tokens: int | None = None  # its `prompt_tokens_computed` at the last tick

    @property
    def ready(self) -> bool:
        return self.discovered and self.status.ready and not self.behind

    @property
    def stale(self) -> bool:
        return self.silent_ticks > STALE_TICKS

    @property
    def version(self) -> tuple[str, str, str]:
        """Two workers can pair only if this is equal."""
        return self.status.revision, self.status.fingerprint, self.status.files_digest

    @property
    def requests(self) -> int:
        """The worker's count includes other routers' requests, and ours includes those that it has not yet reported."""
        return max(self.choices + self.incoming_choices, self.status.load.running + self.status.load.waiting)

    @property
    def streams(self) -> int:
        """The sequences that a prefill worker decodes, by the larger of the two counts."""
        return max(self.lent_choices, self.status.streams or 0)

    @property
    def queued_tokens(self) -> int:
        """The prompt tokens that it has yet to compute, by the larger of the two counts."""
        ours = self.prefill_tokens - self.expected_hit_tokens
        return max(ours, self.status.load.queued_tokens - self.overcounted_tokens)

    def set_status(self, status: WorkerStatus, now: float) -> None:
        old, new = self.status.load, status.load
        if (new.steps, new.prompt_tokens_computed) != (old.steps, old.prompt_tokens_computed):
            self.last_progress_at = now
        self.status, self.last_status_at, self.last_message_at, self.silent_ticks = status, now, now, 0
        attempts = (each.attempt for each in self.calls.values() if each.attempt)
        queued = (each for each in attempts if each.prefilling is self and self not in each.admitted_by)
        self.overcounted_tokens = self.expected_hit_tokens and sum(each.expected_hit_tokens for each in queued)
        if self.copies and status.role == "prefill" and new.waiting:
            self.overcounted_tokens += sum(move.copied_tokens or 0 for move in self.copies.values())

    def shares_cores_with(self, other: "WorkerState") -> bool:
        return bool(self.status.core_group) and self.status.core_group == other.status.core_group

    def has_model(self, job: Job) -> bool:
        """Whether it has the job's weights, tokenizer files and LoRA adapter."""
        if not job.matches_model(self.status.fingerprint, self.status.files_digest):
            return False
        return not job.adapter or any(each.digest == job.adapter for each in self.status.adapters.values())

    def has_capacity_for(self, request: Request) -> bool:
        """A request that does not fit is remembered, so that later ones do not overtake it."""
        job = request.job
        if not self.usage.allows(request.owner, weight := job.worker_weight, MAX_WORKER_CHOICES):
            self.full |= self.usage.total + weight > MAX_WORKER_CHOICES
            rank = self._rank(request)
            self.rejected[job.tenant] = min(rank, self.rejected.get(job.tenant, rank))
            return False
        ahead = self.rejected.get(job.tenant)
        return not self.full and (ahead is None or self._rank(request) < ahead)

    def open_call(self, call: int, request: Request, dispatch: JobDispatch) -> None:
        self.sender.open(call, dispatch)
        self.calls[call], self.last_call = request, call
        self.usage.add(request.owner, request.job.worker_weight)
        self.choices += len(request.job.choices)

    def close_call(self, call: int) -> None:
        if request := self.calls.pop(call, None):
            self.usage.add(request.owner, -request.job.worker_weight)
            self.choices -= len(request.job.choices)
            self.sender.send(CloseCall(call))

    def open_copy(self, call: int, move: Move, dispatch: JobDispatch) -> None:
        self.sender.open(call, dispatch)
        self.copies[call] = move

    def close_copy(self, call: int) -> None:
        if self.copies.pop(call, None):
            self.sender.send(CloseCall(call))

    def _rank(self, request: Request) -> tuple[bool, int, int]:
        """Within a tenant, the lower rank goes first."""
        return not request.job.begun, request.job.priority, self.usage.of(request.owner)[1]
