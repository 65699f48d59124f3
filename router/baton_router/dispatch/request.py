"""A request in the router, and its current attempt on a pair of workers."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from baton.api.resumable_request import ResumableRequest
from baton.protocol.job import Admitted, Failed, KVTransferred
from baton.utils.fair_queue import Owner
from baton.utils.queue_time import QueueTimeTracker
from baton_router.status.trace import AttemptTrace, RequestTrace, RetryCause

if TYPE_CHECKING:
    from baton_router.workers.state import WorkerState

MAX_FAILED_ATTEMPTS = 8
MAX_CONSECUTIVE_LOSSES = 3  # workers lost in a row while they ran the request, with no token in between
SUSPECT_LOSSES = 2  # After so many, the request may be what kills its workers. No two suspects share a worker.

BlockHashes = dict[bytes, list[bytes]]  # a prompt's block hashes, by the workers' root hash


@dataclass(eq=False, slots=True)
class Move:
    """A stream's way from the prefill worker that decodes it to a decode worker. See `moves.py`."""

    source: "WorkerState"
    target: "WorkerState"
    choices: int
    started_at: float
    copied_tokens: int | None = None  # that the target will have cached of the first choice, once the copies are sent
    copies: set[int] = field(default_factory=set)  # the calls of those that have yet to land
    transfer: KVTransferred | None = None  # of those that have, together


@dataclass(eq=False, slots=True)
class Attempt:
    call: int
    decode: "WorkerState"  # a prefill worker, if the job was lent to one
    prefill: "WorkerState | None"  # None once the KV has been transferred
    prefilling: "WorkerState | None"  # whichever of the two computes the prompt, until that is done
    prompt_tokens: int  # including the answer so far
    trace: AttemptTrace
    expected_hit_tokens: int = 0
    claims: list[tuple["WorkerState", list[bytes]]] = field(default_factory=list)  # in the prefix index
    admitted_by: set["WorkerState"] = field(default_factory=set)
    admission: Admitted | None = None  # by the decode worker
    running: bool = False  # It has left both workers' queues.
    move: Move | None = None
    movable_at: float = -math.inf


@dataclass(eq=False, slots=True)
class Request(ResumableRequest):
    number: int  # in order of arrival
    arrival: QueueTimeTracker
    waiting_since: float  # The queue time-out runs from here.
    trace: RequestTrace | None = None
    block_hashes: BlockHashes = field(default_factory=dict)
    attempt: Attempt | None = None
    route: tuple[str | None, str | None] = (None, None)  # the ids of the latest prefill and decode workers
    retry_causes: list[RetryCause] = field(default_factory=list)  # only the latest few
    last_failure: Failed | None = None
    blocked_at: float = -math.inf  # when a worker last refused it, other than for overload, or a KV transfer failed
    excluded_until: dict["WorkerState", float] = field(default_factory=dict)  # the workers that have just failed it
    consecutive_losses: int = 0
    failed_attempts: int = 0

    @property
    def owner(self) -> Owner:
        return self.job.tenant, self.job.request or self.number

    @property
    def first_choice_tokens(self) -> int:
        """The prompt and the first open choice's answer so far, which is what an attempt prefills."""
        return len(self.job.prompt) + len(self.job.choices[self.job.open_choices[0]])

    def record_retry(self, cause: RetryCause) -> None:
        self.retry_causes = [*self.retry_causes[-MAX_FAILED_ATTEMPTS:], cause]

    def describe_route(self) -> str:
        pair = " > ".join(filter(None, self.route)) or "no worker"
        return f"{pair}, resumed after {', '.join(self.retry_causes)}" if self.retry_causes else pair
