"""Runs each request in attempts on workers, and retries it when an attempt fails.

A request is always in one of three states: waiting in the admission queue, in an attempt, or paused for a slow client.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from msgspec import structs

from baton.protocol import job as events
from baton.protocol.job import Admitted, Event, Failed, Job, Tokens
from baton.protocol.step_cost import NO_TARGET
from baton.protocol.wire import MAX_WAIT_SECONDS, Drained, EndChoice, JobDispatch, WorkerStatus
from baton.telemetry.request_context import ITLSamples
from baton.utils.errors import WEIGHTS_REPLACED, RequestError
from baton.utils.queue_time import QueueTimeTracker
from baton_router.dispatch.admission import QUEUE_FULL, AdmissionQueue
from baton_router.dispatch.moves import StreamMover
from baton_router.dispatch.queue_timeout import QueueTimeout
from baton_router.dispatch.request import MAX_CONSECUTIVE_LOSSES, MAX_FAILED_ATTEMPTS, Attempt, Move, Request
from baton_router.policy.disaggregation import PrefillPlacement, RoutingConfig, place_job
from baton_router.policy.load_balancing import CandidateWorker, WorkerPair, requests_to_rebalance
from baton_router.policy.selector import PairSelector
from baton_router.status.trace import AttemptTrace, RequestTrace, RetryCause
from baton_router.workers.registry import WorkerRegistry
from baton_router.workers.state import WorkerState

TICK_SECONDS = 0.25
EXCLUDE_SECONDS = 0.5  # before a request may go back to a worker that failed it
SHUT_DOWN = Failed("unavailable", "The router shut down before the answer was complete.")


class Dispatcher:
    def __init__(self, policy: RoutingConfig, queue_timeout: float | None, new_room: Callable[[], int]) -> None:
        self.registry = WorkerRegistry(policy)
        self.selector = PairSelector(self.registry)
        self.timeout = QueueTimeout(queue_timeout, self.registry)
        self.resumptions: Counter[RetryCause] = Counter()
        self.itl = ITLSamples()
        self._policy, self._new_room = policy, new_room
        self._queue = AdmissionQueue(self.registry, self.timeout)
        self._numbers = itertools.count(1)  # for both requests and calls
        self._last_tick = -math.inf
        self.moves = StreamMover(self.registry, self._numbers, new_room)
        self.lent_requests = 0  # attempts that a prefill worker was given to decode

    def active_requests(self) -> list[Request]:
        return [request for request in self._queue.open if not request.paused]

    # Calls from the API

    def submit(self, job: Job, arrival: QueueTimeTracker, now: float, trace: RequestTrace | None = None) -> Request:
        """The request's `events` get an Admitted unless the job has begun, then all its Tokens or a Failed."""
        never = [-math.inf] * len(job.choices)
        request = Request(job, next(self._numbers), arrival, arrival.at, trace, token_times=never)
        request.admission_sent = job.begun
        if shed := self._queue.request_to_shed(request):
            self._fail(shed, QUEUE_FULL, now)
        if shed is not request:
            self._queue.admit(request)
            self._start_if_possible(request, now)  # Most requests start at once, and so never enter the queue.
            if request in self._queue.open and not request.attempt:
                self._queue.enqueue(request)
        return request

    def resume(self, request: Request, now: float) -> None:
        """Continue a paused request, whose client has caught up."""
        request.unpause()
        request.waiting_since = now
        self._queue.enqueue(request)
        self._try_start(request, now)

    def cancel(self, request: Request, now: float, error: str | None = None) -> None:
        """Does nothing if the request has already ended."""
        if request in self._queue.open:
            self._queue.release(request)
            self._end_attempt(request, now, error=error)
            request.paused = False

    def release_paused_workers(self, now: float) -> None:
        """Let decode workers change their weights, once no stream needs those or other workers still serve them."""
        paused = [each for each in self.registry.by_role["decode"] if each.status.paused]
        for fingerprint in dict.fromkeys(each.status.fingerprint for each in paused):
            if self.registry.any_pair(False, fingerprint) or self.finish_streams(fingerprint, now):
                for worker in (each for each in paused if each.status.fingerprint == fingerprint):
                    worker.sender.send(Drained(worker.status.given.generation))

    def finish_streams(self, fingerprint: str, now: float) -> bool:
        """Let streams on weights that are about to be replaced outrun their clients. Return whether all are done."""
        requests = [request for request in self._queue.open if request.job.fingerprint == fingerprint]
        for request in requests:
            if request.lift_backpressure():
                self.resume(request, now)
        return not any(each.attempt or (each.job.begun and each in self._queue) for each in requests)

    def stop(self, now: float) -> None:
        """End every request with an error, which tells a client more than a cut connection does."""
        for request in self.active_requests():
            self._fail(request, SHUT_DOWN, now)

    # Calls from worker connections, and from the timer

    def on_status(self, worker: WorkerState, status: WorkerStatus, now: float) -> None:
        """A worker's first status registers it."""
        is_new, old = worker not in self.registry, worker.status
        was_ready = worker.ready and not is_new
        self.registry.update(worker, status, now)
        if status.stuck and worker.calls:
            self._retry_all(worker, now)
        elif is_new or (status.ready, status.state, status.paused) != (old.ready, old.state, old.paused):
            if worker.ready and not was_ready:
                for request in requests_to_rebalance(worker, self.registry.workers):
                    self._end_attempt(request, now)
                    self._queue.enqueue(request)
            self._schedule(now)

    def on_disconnect(self, worker: WorkerState, now: float) -> None:
        self.registry.remove(worker)
        self.moves.on_lost(worker, now)
        self._retry_all(worker, now)

    def on_event(self, worker: WorkerState, call: int, event: Event, now: float) -> None:
        """Handles Tokens in line, since this runs once for each token."""
        request = worker.calls.get(call)
        if not isinstance(event, Tokens):
            if trace := worker.traces.get(call):
                trace.record(worker.status.id, event, now)
            if request and request.attempt:
                self._on_progress(request, request.attempt, worker, event, now)
            elif move := worker.copies.get(call):
                self.moves.on_event(move, worker, call, event, now)
            return
        if not request or not (attempt := request.attempt):
            return
        if attempt.prefilling:
            self._mark_running(request, attempt)
            self._end_prefill(attempt)
        job, outgrown, request.consecutive_losses = request.job, False, 0
        if event.choice not in job.ended:
            if event.finish and (outgrown := self._has_outgrown(worker, job, event)):
                event = structs.replace(event, finish=None)
            previous, trace = request.add_tokens(event, now), attempt.trace
            if previous > trace.started_at:
                self.itl[job.tenant].append(itl := now - previous)
                if itl > trace.stall_seconds:
                    trace.stall_seconds, trace.stall_ended_at = itl, now
            else:  # the choice's first tokens in this attempt
                trace.first_token_at = trace.first_token_at or now
                if previous > -math.inf:
                    self.itl[job.tenant].append(now - previous)
        elif not event.finish and not job.finished:  # A stop string has ended this choice.
            worker.sender.send(EndChoice(call, event.choice))
        if job.ended and job.finished:  # The first test saves a call.
            self.cancel(request, now)
        elif request.paused:
            self._interrupt(request, "slow_reader", now)
        elif outgrown:
            attempt.trace.failed_role = "decode"
            self._retry(request, attempt, "refused", None, now)
            self._try_start(request, now)
        elif (move := attempt.move) and self.moves.advance(request, move, now):
            self._finish_move(request, move, now)

    def tick(self, now: float) -> None:
        """Call this every TICK_SECONDS. It visits all waiting requests only while a role or a model is missing."""
        self.registry.prefix_index.tick()
        self.timeout.tick(now)
        for worker in self.registry.workers:
            worker.silent_ticks = 0 if worker.last_message_at > self._last_tick else worker.silent_ticks + 1
        self._last_tick = now
        for request in self._queue.timed_out(now):
            self._expire(request, now)
        self.registry.roles.tick(self.registry.by_role["prefill"], now)
        self.moves.tick(now)
        self._schedule(now)

    # Starting an attempt

    def _schedule(self, now: float) -> None:
        for worker in self.registry.workers:
            worker.full, worker.rejected = False, {}
        for request in self._queue.outdated():
            self._expire(request, now)
        for request in self._queue.dispatch_order():
            self._try_start(request, now)
        for worker in self.registry.workers:
            if worker.calls and not worker.status.ready and not worker.status.paused:  # A paused one keeps its calls.
                self._drain(worker, now)

    def _try_start(self, request: Request, now: float) -> None:
        if request in self._queue:
            self._start_if_possible(request, now)

    def _start_if_possible(self, request: Request, now: float) -> None:
        try:
            if request.job.finished:
                self.cancel(request, now)
            elif pair := self.selector.select(request, now):
                self._start(request, pair, now)
        except RequestError as error:
            self._fail(request, Failed.of(error), now)

    def _start(self, request: Request, pair: WorkerPair, now: float, placement: PrefillPlacement | None = None) -> None:
        job, call, decode = request.job, next(self._numbers), pair.decode.worker
        tokens = request.first_choice_tokens
        placement = placement or place_job(job, tokens, pair, self._policy)
        prefill = pair.prefill.worker if pair.prefill and placement.remote else None
        request.route = prefill.status.id if prefill else None, decode.status.id
        trace = AttemptTrace(now, *request.route, request, sum(map(len, job.choices)))
        label = request.trace.add(job, trace) if request.trace else None
        dispatch = JobDispatch(
            # A worker tells jobs apart by id, and may still be cleaning up an earlier attempt.
            job=structs.replace(job, id=f"{job.id}.{call}", label=label),
            max_local_tokens=placement.max_local_tokens,
            itl_target=placement.itl_target,
            timed=trace.budget is not None,
        )
        if prefill:
            dispatch.bootstrap_host, dispatch.bootstrap_port = prefill.address, prefill.status.bootstrap_port
            dispatch.bootstrap_room = self._new_room()
            dispatch.wait_seconds = MAX_WAIT_SECONDS  # The router enforces the time-out, and closes both calls.
            self.registry.circuit_breaker.record_attempt((prefill.status.id, decode.status.id), now)

        self._queue.discard(request)
        self._queue.add_held_slots(request.owner, len(job.choices))
        if job.begun:  # A resumed stream goes to the head of its worker's queue, and has no deadline there.
            self._queue.timers.cancel(request)
        request.attempt = Attempt(call, decode, prefill, prefill or decode, tokens, trace)
        if decode.status.role == "prefill":
            self.lent_requests += 1
            decode.lent_choices += len(job.choices)
        self.selector.track_prefill(request, pair, placement)
        for worker in filter(None, [decode, prefill]):
            worker.open_call(call, request, dispatch)
            if dispatch.timed:
                worker.traces[call] = trace

    def _finish_move(self, request: Request, move: Move, now: float) -> None:
        """Resume a stream where its KV has been copied. Decode declines the room, unless it has evicted that KV."""
        self.moves.end(move, "moved")
        self._end_attempt(request, now, "move")
        request.waiting_since = now
        request.record_retry("move")
        copied = move.copied_tokens or 0
        pair = WorkerPair(CandidateWorker(move.target, copied), CandidateWorker(move.source, copied))
        placement = PrefillPlacement(True, request.job.longest - copied, self._policy.itl_target or NO_TARGET)
        try:
            self._start(request, pair, now, placement)
        except RequestError as error:
            return self._fail(request, Failed.of(error), now)
        assert request.attempt
        request.attempt.trace.transfer = move.transfer

    # Following an attempt

    def _on_progress(self, request: Request, attempt: Attempt, worker: WorkerState, event: Event, now: float) -> None:
        if isinstance(event, Failed):
            self._on_failure(request, attempt, worker, event, now)
        elif isinstance(event, Admitted):
            attempt.admitted_by.add(worker)
            if worker is attempt.decode:
                attempt.admission = event
                attempt.trace.admitted_at, attempt.trace.cached_tokens = now, event.cached_tokens
            if attempt.running or worker is (attempt.prefill or attempt.decode):  # Prefill admits only after decode.
                self._mark_running(request, attempt)
        elif worker is attempt.decode and not isinstance(event, events.StageTimings):  # The prefill is done.
            if attempt.prefill and isinstance(event, events.KVTransferred):
                self.registry.circuit_breaker.record_success((attempt.prefill.status.id, worker.status.id))
                attempt.trace.transferred_at, attempt.trace.transfer = now, event
            elif isinstance(event, events.PromptLogprobs):
                request.job.record(event)
            elif isinstance(event, events.PrefilledLocally):
                request.route, attempt.trace.prefill = (None, worker.status.id), None
            self._mark_running(request, attempt)
            self._end_prefill(attempt)
            request.events.put(event)

    def _mark_running(self, request: Request, attempt: Attempt) -> None:
        attempt.running = True
        self._queue.timers.cancel(request)
        if attempt.admission:  # Not sooner: the API then sends HTTP 200, and a time-out could no longer be a 429.
            request.send_admission(attempt.admission)

    def _end_prefill(self, attempt: Attempt) -> None:
        self.selector.untrack_prefill(attempt)
        if attempt.prefill:
            attempt.prefill.close_call(attempt.call)
        attempt.prefilling = attempt.prefill = None

    def _has_outgrown(self, worker: WorkerState, job: Job, last: Tokens) -> bool:
        """Whether the answer ended only because it fills this worker's context, and another worker's is longer."""
        answer = len(job.choices[last.choice]) + len(last.tokens)
        if last.finish != "length" or answer >= job.max_tokens:
            return False
        longest = self.registry.longest_context("decode", job.fingerprint)
        return worker.status.context_tokens <= len(job.prompt) + answer < longest

    # Ending an attempt

    def _on_failure(self, request: Request, attempt: Attempt, worker: WorkerState, failure: Failed, now: float) -> None:
        cause: RetryCause = "refused"
        if failure.code in ("worker_lost", "transfer_failed"):
            cause = "transfer" if attempt.prefill else "lost"
            if attempt.prefill:
                ids = attempt.prefill.status.id, attempt.decode.status.id
                self.registry.circuit_breaker.record_failure(ids, failure, now)
            request.consecutive_losses += failure.code == "worker_lost" and attempt.running
            request.failed_attempts += failure.code == "worker_lost" or attempt.running
        elif failure.code not in ("unavailable", "overloaded"):
            return self._fail(request, failure, now)
        if cause != "transfer":
            attempt.trace.failed_role = attempt.trace.role_of(worker.status.id)
            excluded = {other: until for other, until in request.excluded_until.items() if until > now}
            request.excluded_until = excluded | {worker: now + EXCLUDE_SECONDS}
        self._retry(request, attempt, cause, failure, now)
        self._try_start(request, now)

    def _retry_all(self, worker: WorkerState, now: float) -> None:
        """Retry the requests of a worker that is lost or stuck."""
        failure = Failed("worker_lost", f"The {worker.status.role} worker was lost while it served this request.")
        for request in list(worker.calls.values()):
            assert request.attempt
            request.consecutive_losses += worker in request.attempt.admitted_by
            request.failed_attempts += 1
            self._retry(request, request.attempt, "lost", failure, now)
        for trace in worker.traces.values():
            trace.record_loss(worker.status.id, now)
        for request in self._queue.dispatch_order():
            self._try_start(request, now)

    def _drain(self, worker: WorkerState, now: float) -> None:
        """Move a draining worker's requests to other workers. It goes on serving those that fit nowhere else."""
        has_capacity = cache(self.registry.has_capacity)
        for request in sorted(worker.calls.values(), key=lambda it: (not it.job.begun, it.job.priority, it.number)):
            job, attempt = request.job, request.attempt
            assert attempt
            if worker is attempt.prefill and attempt.running:
                continue  # Finishing a prefill is quicker than starting it again.
            if job.finished or not has_capacity(job.tenant, self._policy.needs_prefill(job), job.fingerprint):
                continue
            with suppress(RequestError):
                if self.selector.select(request, now):
                    attempt.trace.failed_role = attempt.trace.role_of(worker.status.id)
                    self._retry(request, attempt, "drain", None, now)
                    self._try_start(request, now)
                else:
                    has_capacity.cache_clear()

    def _retry(self, request: Request, attempt: Attempt, cause: RetryCause, failure: Failed | None, now: float) -> None:
        """End the attempt, and queue the request again unless it is out of attempts or of time."""
        request.last_failure = failure
        spent = request.consecutive_losses >= MAX_CONSECUTIVE_LOSSES or request.failed_attempts >= MAX_FAILED_ATTEMPTS
        if failure and spent:
            message = f"{failure.message} It has been tried on too many workers."
            return self._fail(request, Failed(failure.code, message), now)
        self.timeout.on_retry(request, attempt, cause, now)
        self._interrupt(request, cause, now)
        self._queue.enqueue(request)
        if self.timeout.deadline_of(request, now) <= now:
            self._expire(request, now)

    def _interrupt(self, request: Request, cause: RetryCause, now: float) -> None:
        self._end_attempt(request, now, cause)
        self.resumptions[cause] += 1
        if request.trace:
            request.trace.resumptions += 1
        request.record_retry(cause)

    def _expire(self, request: Request, now: float) -> None:
        request.outdated = not request.attempt and self.registry.is_outdated(request.job)
        failure = Failed("unavailable", WEIGHTS_REPLACED) if request.outdated else self.timeout.failure(request)
        self._fail(request, failure, now)

    def _fail(self, request: Request, failure: Failed, now: float) -> None:
        self.cancel(request, now, failure.code)
        request.events.put(failure)

    def _end_attempt(
        self, request: Request, now: float, cause: RetryCause | None = None, error: str | None = None
    ) -> None:
        """Close the calls on both workers, which cancels any work that is left."""
        self._queue.timers.cancel(request)
        if attempt := request.attempt:
            self._queue.add_held_slots(request.owner, -len(request.job.choices))
            self._end_prefill(attempt)
            if attempt.move:
                self.moves.abandon(attempt.move, now)
            if attempt.decode.status.role == "prefill":
                attempt.decode.lent_choices -= len(request.job.choices)
            attempt.decode.close_call(attempt.call)
            attempt.trace.end(now, cause, error)
            request.attempt = None
