"""Moves streams from prefill workers to decode workers, with their KV.

A room takes several steps on each worker, which is longer than a stream may pause. So the KV goes first, while the
stream runs on: for each choice, a job of the tokens so far passes through a room into decode's prefix cache. When all
these copies have landed, the dispatcher resumes the stream on decode, which computes only the latest few tokens.
Until then nothing has happened to the stream, so a move that meets any trouble is simply abandoned.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import structs

from baton.protocol.job import Event, Failed, Job, KVTransferred, SamplingParams
from baton.protocol.kv_cache_spec import state_snapshot_position
from baton.protocol.wire import MAX_WORKER_CHOICES, JobDispatch
from baton.utils.errors import RequestError
from baton_router.dispatch.request import Attempt, Move, Request
from baton_router.policy.elastic import may_move, pressure
from baton_router.workers.registry import WorkerRegistry
from baton_router.workers.state import WorkerState

MAX_INCOMING = 8  # A decode worker to which so many choices are on their way gets no further move.
MOVE_SECONDS = 5.0  # Then a move is abandoned.
RETRY_SECONDS = 2.0  # before a stream whose move was abandoned is tried again
_MAX_SOURCES = 32  # that one tick looks at
_MAX_SKIPPED = 8  # After so many streams that no worker would take, a tick leaves their source.
_MIN_REMAINING_TOKENS = 32  # A shorter rest is over before its move.
_COPY_STEPS = 4  # from sending a copy until its source admits it

MoveOutcome = Literal["moved", "abandoned"]


class StreamMover:
    def __init__(self, registry: WorkerRegistry, calls: Iterator[int], new_room: Callable[[], int]) -> None:
        self.outcomes: Counter[MoveOutcome] = Counter()
        self.bytes = 0  # of KV that copies have transferred
        self._registry, self._policy = registry, registry.policy
        self._calls, self._new_room = calls, new_room
        self._moves: dict[Move, Attempt] = {}

    def tick(self, now: float) -> None:
        for move in [each for each in self._moves if now > each.started_at + MOVE_SECONDS or not each.target.ready]:
            self.abandon(move, now)
        for source in self._registry.roles.recalled[:_MAX_SOURCES]:
            if source.status.root_hash:  # Without a prefix cache, it could not find a stream's KV again.
                self._plan(source, now)

    def advance(self, request: Request, move: Move, now: float) -> bool:
        """Call it after each of the stream's tokens. Returns whether to resume the stream on the target now."""
        if not move.target.ready or move.target.stale or not _fits(move.target, request.job):
            self.abandon(move, now)
        elif move.copied_tokens is not None:
            return not move.copies
        elif _has_fresh_snapshot(request.first_choice_tokens, move.source.status.page_size):
            try:
                self._copy(request, move, now)
            except RequestError:
                self.abandon(move, now)
        return False

    def on_event(self, move: Move, worker: WorkerState, call: int, event: Event, now: float) -> None:
        """An event of one of the move's copies."""
        ids, breaker = (move.source.status.id, move.target.status.id), self._registry.circuit_breaker
        if isinstance(event, Failed):
            if event.code in ("worker_lost", "transfer_failed"):
                breaker.record_failure(ids, event, now)
            self.abandon(move, now)
        elif isinstance(event, KVTransferred) and worker is move.target:
            breaker.record_success(ids)
            self.bytes += event.bytes
            move.transfer = structs.replace(event, bytes=event.bytes + (move.transfer.bytes if move.transfer else 0))
            self._close(move, call)

    def on_lost(self, worker: WorkerState, now: float) -> None:
        for move in [each for each in self._moves if each.target is worker]:
            self.abandon(move, now)

    def abandon(self, move: Move, now: float) -> None:
        self._moves[move].movable_at = now + RETRY_SECONDS
        self.end(move, "abandoned")

    def end(self, move: Move, outcome: MoveOutcome) -> None:
        self._moves.pop(move).move = None
        move.target.incoming_choices -= move.choices
        self.outcomes[outcome] += 1
        for call in list(move.copies):
            self._close(move, call)

    def _plan(self, source: WorkerState, now: float) -> None:
        """Give each of its streams the least loaded decode worker that can serve it, if that one has capacity."""
        requests = (each for each in source.calls.values() if _is_movable(each, source, now))
        if not (first := next(requests, None)):
            return
        registry, policy = self._registry, self._policy
        failing = registry.circuit_breaker.open_pairs(now)
        targets = sorted(
            (pressure(each, first.job, policy), number, each)
            for number, each in enumerate(registry.shortlist("decode"))
            if _may_receive(each, source) and (source.status.id, each.status.id) not in failing
        )
        skipped = 0
        for request in itertools.chain([first], requests):
            if skipped == _MAX_SKIPPED:
                return
            job, attempt = request.job, request.attempt
            assert attempt
            chosen = next((each for each in targets if _can_serve(each[2], request)), None)
            if not chosen or not may_move(job, source, chosen[2], policy, registry.roles.prompts_are_late):
                skipped += 1
                continue
            targets.remove(chosen)
            _, number, target = chosen
            attempt.move = Move(source, target, len(job.choices), now)
            self._moves[attempt.move] = attempt
            target.incoming_choices += len(job.choices)
            if target.incoming_choices < MAX_INCOMING:
                bisect.insort(targets, (pressure(target, job, policy), number, target))

    def _copy(self, request: Request, move: Move, now: float) -> None:
        job, source, target = request.job, move.source, move.target
        move.copied_tokens = state_snapshot_position(request.first_choice_tokens, source.status.page_size)
        self._registry.circuit_breaker.record_attempt((source.status.id, target.status.id), now)
        for choice in job.open_choices:
            call = next(self._calls)
            dispatch = JobDispatch(
                job=_copy_of(job, choice, call),
                bootstrap_host=source.address,
                bootstrap_port=source.status.bootstrap_port,
                bootstrap_room=self._new_room(),
                wait_seconds=2 * MOVE_SECONDS,
            )
            move.copies.add(call)
            for worker in target, source:
                worker.open_copy(call, move, dispatch)

    def _close(self, move: Move, call: int) -> None:
        move.copies.remove(call)
        for worker in move.target, move.source:
            worker.close_copy(call)


def _is_movable(request: Request, source: WorkerState, now: float) -> bool:
    job, attempt = request.job, request.attempt
    if not attempt or attempt.decode is not source or attempt.prefilling or attempt.move or now < attempt.movable_at:
        return False
    lengths = [len(job.choices[choice]) for choice in job.open_choices]
    return 0 < min(lengths, default=0) <= job.max_tokens - _MIN_REMAINING_TOKENS


def _may_receive(decode: WorkerState, source: WorkerState) -> bool:
    usable = decode.ready and not decode.stale and decode.version == source.version
    return usable and bool(decode.status.root_hash) and decode.incoming_choices < MAX_INCOMING


def _fits(decode: WorkerState, job: Job) -> bool:
    return job.longest + _MIN_REMAINING_TOKENS < decode.status.context_tokens and decode.has_model(job)


def _can_serve(decode: WorkerState, request: Request) -> bool:
    job = request.job
    return _fits(decode, job) and decode.usage.allows(request.owner, job.worker_weight, MAX_WORKER_CHOICES)


def _has_fresh_snapshot(length: int, page_size: int) -> bool:
    """Whether a room would hand over a recurrent state at the stream's last page boundary, the only one that is kept.

    With very small pages that never holds, and the source computes the state again.
    """
    never = not state_snapshot_position(2 * page_size - _COPY_STEPS, page_size)
    return never or state_snapshot_position(length, page_size) == (length + _COPY_STEPS - 1) // page_size * page_size


def _copy_of(job: Job, choice: int, call: int) -> Job:
    """A job with the same block hashes as this choice, and as little else as possible. Its one token is discarded."""
    answer = list(job.choices[choice])
    return structs.replace(
        job,
        id=f"{job.id}.copy{call}",
        choices=[answer],
        ended=[],
        max_tokens=len(answer) + 1,
        sampling=SamplingParams(temperature=0),
        logprobs=None,
        grammar=None,
        hidden_states=False,
        label=None,
    )
