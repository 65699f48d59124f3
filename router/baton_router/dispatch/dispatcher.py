"""Sees each request through to its end, whatever becomes of its workers. It has no I/O and no clock.

A request is in one of three places: waiting here, in an attempt on its workers, or paused for a slow client. Every
token goes into its record on arrival, so an attempt can be given up at any moment and the next carries on.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter

from msgspec import structs

from baton.protocol.job import (
    Admitted,
    Event,
    Failed,
    Job,
    KVTransferred,
    PrefilledLocally,
    PromptLogprobs,
    StageTimings,
    Tokens,
)
from baton.protocol.output_queue import MAX_BUFFERED_EVENTS
from baton.protocol.wire import MAX_WAIT_SECONDS, CloseCall, Dispatch, EndChoice, WorkerStatus
from baton.telemetry.request_context import ITLSamples
from baton.utils.arrival import Arrival
from baton.utils.errors import WEIGHTS_REPLACED, RequestError
from baton.utils.fair_queue import TenantUsage
from baton_router.dispatch.admission import Availability
from baton_router.dispatch.request import (
    MAX_FAILED_ATTEMPTS,
    MAX_OPEN_REQUESTS,
    TOO_MANY,
    Attempt,
    Request,
    WorkerState,
)
from baton_router.dispatch.waiting import DeadlineTimers, WaitingRequests
from baton_router.policy.disaggregation import RoutingPolicy, place_job
from baton_router.policy.load_balancing import Pair
from baton_router.policy.rebalancing import requests_to_rebalance
from baton_router.status.trace import AttemptTrace, Progress, RequestTrace, RetryCause

TICK_SECONDS = 0.25
SHUN_SECONDS = 0.5  # before a request goes back to a worker that refused it
SHUT_DOWN = Failed("unavailable", "The router shut down before the answer was complete.")


class Dispatcher(Availability):
    def __init__(self, policy: RoutingPolicy, queue_timeout: float | None, mint_room: Callable[[], int]) -> None:
        super().__init__(policy, queue_timeout)
        self.resumptions: Counter[RetryCause] = Counter()
        self.gaps = ITLSamples()
        self._mint_room = mint_room
        self._numbers = itertools.count(1)
        self._open: dict[Request, None] = {}
        self._open_shares = TenantUsage()
        self._waiting = WaitingRequests()
        self._timers = DeadlineTimers()  # of the waiting requests, and of the new ones in workers' queues
        self._ticked = -math.inf

    def requests(self) -> list[Request]:
        """All but the paused ones."""
        return [request for request in self._open if not request.paused]

    # What clients do

    def submit(self, job: Job, arrival: Arrival, now: float, itinerary: RequestTrace | None = None) -> Request:
        """Its `events` get an Admitted unless it has begun, then Tokens until every choice has ended, or a Failed."""
        request = Request(job, next(self._numbers), arrival, arrival.at, announced=job.begun)
        request.itinerary, request.token_times = itinerary, [-math.inf] * len(job.choices)
        if not self._open_shares.allows(request.owner, job.prompt_weight, MAX_OPEN_REQUESTS):
            last = self._waiting.last_of(job.tenant)
            shed = last if last and _may_displace(job, last.job) else request
            self._fail(shed, TOO_MANY, now)
            if shed is request:
                return request
        self._open[request] = None
        self._open_shares.add(request.owner, job.prompt_weight)
        self._enqueue(request)
        self._place(request, now)
        return request

    def resume(self, request: Request, now: float) -> None:
        """The client of a paused request has caught up."""
        request.paused, request.since = False, now
        request.token_times = [-math.inf] * len(request.token_times)  # That gap was the client's own doing.
        self._enqueue(request)
        self._place(request, now)

    def cancel(self, request: Request, now: float, error: str | None = None) -> None:
        """It is harmless once the request has ended. Only its timeline and its trace need the time."""
        if request in self._open:
            del self._open[request]
            self._open_shares.add(request.owner, -request.job.prompt_weight)
            self._waiting.discard(request)
            self._abandon(request, now, error=error)
            request.paused = False

    def finish_streams(self, fingerprint: str, now: float) -> bool:
        """Let the answers of weights that are about to go run ahead of slow clients. Return whether all are done."""
        requests = [request for request in self._open if request.job.fingerprint == fingerprint]
        for request in requests:
            request.unread_limit = MAX_BUFFERED_EVENTS
            if request.paused and len(request.events) < MAX_BUFFERED_EVENTS:
                self.resume(request, now)
        return not any(each.attempt or (each.job.begun and each in self._waiting) for each in requests)

    def stop(self, now: float) -> None:
        """End every request with an error, which tells a client more than a cut connection does."""
        for request in self.requests():
            self._fail(request, SHUT_DOWN, now)

    # What workers do

    def report(self, member: WorkerState, status: WorkerStatus, now: float) -> None:
        """A member joins with its first status."""
        joins, before = member not in self.registry, member.status
        was_ready = member.ready and not joins
        changed = joins or (status.ready, status.state, status.paused) != (before.ready, before.state, before.paused)
        if joins:
            self.registry.join(member)
        self.registry.update(member, status)
        self.registry.circuit_breaker.record_status(status.id, now)
        member.heard = member.reported = now
        member.silent_ticks = 0
        if _work_done(status) != _work_done(before):
            member.progressed = now
        if status.stuck and member.calls:
            self._lose_calls(member, now)
        elif changed:
            for request in (
                requests_to_rebalance(member, self.registry.members) if member.ready and not was_ready else ()
            ):
                self._abandon(request, now)
                self._enqueue(request)
            self._review(now)

    def lose(self, member: WorkerState, now: float) -> None:
        """Its link has ended, or has been silent for too long."""
        self.registry.leave(member)
        self._lose_calls(member, now)

    def receive(self, member: WorkerState, call: int, event: Event, now: float) -> None:
        request = member.calls.get(call)
        if isinstance(event, Tokens):
            if request and request.attempt:
                self._take_tokens(request, request.attempt, event, now)
            return
        if isinstance(event, Admitted) and member.status.role == "prefill" and (leg := member.legs.get(call)):
            leg.prefill_admitted, leg.prefill_cached_tokens = now, event.cached_tokens  # It may follow the handover.
        if isinstance(event, StageTimings):
            if leg := member.legs.get(call):
                leg.report(member.status.role, event.stages)
        elif not request or not (attempt := request.attempt):
            return
        elif isinstance(event, Failed):
            self._take_failure(request, attempt, member, event, now)
        elif isinstance(event, Admitted):
            attempt.admitted_by.add(member)
            if member is attempt.decode:
                attempt.admission = event
                attempt.leg.admitted, attempt.leg.cached_tokens = now, event.cached_tokens
            if attempt.started or member is (attempt.prefill or attempt.decode):  # prefill admits only what decode has
                self._pass_queues(request, attempt)
        elif member is attempt.decode:
            if attempt.prefill and isinstance(event, KVTransferred):
                self.registry.circuit_breaker.record_success((attempt.prefill.status.id, member.status.id))
                attempt.leg.handed_over, attempt.leg.handover = now, event
            if isinstance(event, PromptLogprobs):
                request.job.record(event)
            if isinstance(event, PrefilledLocally):
                request.route, attempt.leg.prefill = (None, member.status.id), None
            self._finish_reading(request, attempt)
            request.events.put(event)

    def tick(self, now: float) -> None:
        """Call it every TICK_SECONDS. It visits all waiting requests only while they lack a role or a model."""
        self.registry.index.tick()
        self.timeout.tick(now)
        for member in self.registry.members:
            member.silent_ticks = 0 if member.heard > self._ticked else member.silent_ticks + 1
        self._ticked = now
        for request in self._timers.take_due(now):
            if (deadline := self._deadline(request, now)) <= now:
                self._expire(request, now)
            else:
                self._timers.set(request, deadline)
        self._review(now)

    # Starting an attempt

    def _enqueue(self, request: Request) -> None:
        self._waiting.put(request)
        self._timers.set(request, request.since + self.timeout.seconds)

    def _review(self, now: float) -> None:
        for member in self.registry.members:
            member.full, member.refused = False, {}
        for requests in self._waiting.by_model():
            if self._is_outdated(next(iter(requests)).job):
                for request in [each for each in requests if not each.announced]:  # The rest wait for their weights.
                    self._expire(request, now)
        self._place_waiting(now)
        for member in self.registry.members:
            if member.calls and not member.status.ready and not member.status.paused:  # which waits for its requests
                self._relieve(member, now)

    def _place_waiting(self, now: float) -> None:
        for requests in self._waiting.by_tenant():
            hopeless = set()
            for request in requests:
                job = request.job
                if (need := (self._needs_prefill(job), job.fingerprint)) in hopeless and not job.begun:
                    continue
                self._place(request, now)
                if request in self._waiting and not job.begun and not self.registry.has_capacity(job.tenant, *need):
                    if not self.registry.has_capacity(job.tenant):
                        break
                    hopeless.add(need)

    def _place(self, request: Request, now: float) -> None:
        if request not in self._waiting:
            return
        try:
            if request.job.finished:
                self.cancel(request, now)
            elif pair := self._pair_for(request, now):
                self._start(request, pair, now)
        except RequestError as error:
            self._fail(request, Failed.of(error), now)

    def _pair_for(self, request: Request, now: float) -> Pair[WorkerState] | None:
        seek = partial(self.registry.select_pair, request, self._needs_prefill(request.job), now)
        return (self._policy.seeks_vacancy and seek(vacant=True)) or seek()

    def _start(self, request: Request, pair: Pair[WorkerState], now: float) -> None:
        job, call, decode = request.job, next(self._numbers), pair.decode.handle
        tokens = len(job.prompt) + len(job.choices[job.open_choices[0]])
        placement = place_job(job, tokens, pair, self._policy)
        prefill = pair.prefill.handle if pair.prefill and placement.has_room else None
        request.route = prefill.status.id if prefill else None, decode.status.id
        progress = Progress(job, request.token_times)
        leg = AttemptTrace(now, *request.route, progress, progress.tokens)
        label = request.itinerary.add(job.id, leg) if request.itinerary else None
        dispatch = Dispatch(
            # A worker tells events apart by job id, and may still be winding up an earlier attempt.
            job=structs.replace(job, id=f"{job.id}.{call}", label=label),
            keep_tokens=placement.keep_tokens,
            gap_seconds=placement.gap_seconds,
            timed=leg.allowance is not None,
        )
        if prefill:
            dispatch.bootstrap_host, dispatch.bootstrap_port = prefill.address, prefill.status.bootstrap_port
            dispatch.bootstrap_room = self._mint_room()
            dispatch.wait_seconds = MAX_WAIT_SECONDS  # The router keeps the time, and closes both halves.
            self.registry.circuit_breaker.record_attempt((prefill.status.id, decode.status.id), now)

        self._waiting.discard(request)
        self._waiting.add_held_slots(request.owner, len(job.choices))
        if job.begun:  # A stream is at the head of its worker's queue, and waits there as a retracted one does.
            self._timers.cancel(request)
        request.attempt = Attempt(call, decode, prefill, prefill or decode, tokens, now, leg)
        self.registry.expect(request, pair, placement)
        for member in filter(None, [decode, prefill]):
            member.link.open(call, dispatch)
            member.calls[call] = request
            member.shares.add(request.owner, job.worker_weight)
            member.choices += len(job.choices)
            member.last_chosen = call
            if dispatch.timed:
                member.legs[call] = leg

    # Following it

    def _take_tokens(self, request: Request, attempt: Attempt, event: Tokens, now: float) -> None:
        job, choice = request.job, event.choice
        if attempt.reader:
            self._finish_reading(request, attempt)
        request.strikes = 0
        has_room, outgrown = True, False
        if choice not in job.ended:
            if event.finish:
                if outgrown := self.registry.can_continue(job, event, attempt.decode):
                    event = structs.replace(event, finish=None)
                job.record(event)
            else:  # nearly every token, which is spared a call
                job.choices[choice] += event.tokens
            before = request.token_times[choice]
            request.token_times[choice] = now
            if before <= attempt.began:
                self._note_first_token(job, attempt.leg, before, now)
            else:
                self.gaps[job.tenant].append(gap := now - before)
                if gap > attempt.leg.stall_seconds:
                    attempt.leg.stall_seconds, attempt.leg.stall_ended = gap, now
            has_room = request.events.put(event)
        elif not event.finish and not job.finished:
            attempt.decode.link.send(EndChoice(attempt.call, choice))
        if job.ended and job.finished:  # the first test spares nearly every token a call
            self.cancel(request, now)
        elif not has_room and len(request.events) >= request.unread_limit:
            self._interrupt(request, "slow_reader", now)
            request.paused = True
        elif outgrown:
            attempt.leg.culprit = "decode"
            self._retry(request, attempt, "refused", None, now)
            self._place(request, now)

    def _note_first_token(self, job: Job, leg: AttemptTrace, before: float, now: float) -> None:
        """Of a choice, in this attempt. Its latest came `before`, in an earlier one or never."""
        leg.first_token = leg.first_token or now
        if before > -math.inf:
            self.gaps[job.tenant].append(now - before)

    def _pass_queues(self, request: Request, attempt: Attempt) -> None:
        attempt.started = True
        self._timers.cancel(request)
        # No sooner: it lets a stream's status line go, and a missed deadline could then no longer be a 429.
        if attempt.admission and not request.announced:
            request.announced = True
            request.events.put(attempt.admission)

    def _finish_reading(self, request: Request, attempt: Attempt) -> None:
        self._pass_queues(request, attempt)
        self._dismiss_prefill(attempt)

    def _dismiss_prefill(self, attempt: Attempt) -> None:
        self.registry.settle(attempt)
        if attempt.prefill:
            _close(attempt.prefill, attempt.call)
        attempt.reader = attempt.prefill = None

    # Giving it up

    def _take_failure(
        self, request: Request, attempt: Attempt, member: WorkerState, failure: Failed, now: float
    ) -> None:
        if failure.code in ("worker_lost", "transfer_failed"):
            if attempt.prefill:
                self.registry.circuit_breaker.record_failure(
                    (attempt.prefill.status.id, attempt.decode.status.id), failure, now
                )
            request.strikes += failure.code == "worker_lost" and attempt.started  # else nothing has computed it
            request.breaks += failure.code == "worker_lost" or attempt.started
            cause: RetryCause = "transfer" if attempt.prefill else "lost"
        elif failure.code in ("unavailable", "overloaded"):
            cause = "refused"
        else:
            self._fail(request, failure, now)
            return
        if cause != "transfer":
            attempt.leg.culprit = member.status.role
            shunned = {other: until for other, until in request.shunned.items() if until > now}
            request.shunned = shunned | {member: now + SHUN_SECONDS}
        self._retry(request, attempt, cause, failure, now)
        self._place(request, now)

    def _lose_calls(self, member: WorkerState, now: float) -> None:
        failure = Failed("worker_lost", f"The {member.status.role} worker was lost while it served this request.")
        for request in list(member.calls.values()):
            assert request.attempt
            request.strikes += member in request.attempt.admitted_by
            request.breaks += 1
            self._retry(request, request.attempt, "lost", failure, now)
        for leg in member.legs.values():
            leg.worker_lost(member.status.role, now)
        self._place_waiting(now)

    def _relieve(self, member: WorkerState, now: float) -> None:
        """Move a draining worker's requests, if they have somewhere to go. It finishes the rest while it can."""
        has_capacity = cache(self.registry.has_capacity)
        for request in sorted(member.calls.values(), key=attrgetter("rank")):
            job, attempt = request.job, request.attempt
            assert attempt
            if member is attempt.prefill and attempt.started:
                continue  # A room that is under way is quicker to settle than to start again.
            if job.finished or not has_capacity(job.tenant, needs_prefill := self._needs_prefill(job), job.fingerprint):
                continue
            with suppress(RequestError):
                if self.registry.select_pair(request, needs_prefill, now):
                    attempt.leg.culprit = member.status.role
                    self._retry(request, attempt, "drain", None, now)
                    self._place(request, now)
                else:
                    has_capacity.cache_clear()

    def _retry(self, request: Request, attempt: Attempt, cause: RetryCause, failure: Failed | None, now: float) -> None:
        request.last_failure = failure
        if failure and request.spent:
            spent = Failed(failure.code, f"{failure.message} It has been tried on too many workers.")
            self._fail(request, spent, now)
            return
        self.timeout.note_retry(request, attempt, cause, failure, now)
        self._interrupt(request, cause, now)
        self._enqueue(request)
        if self._deadline(request, now) <= now:
            self._expire(request, now)

    def _interrupt(self, request: Request, cause: RetryCause, now: float) -> None:
        self._abandon(request, now, cause)
        self.resumptions[cause] += 1
        if request.itinerary:
            request.itinerary.resumptions += 1
        request.interruptions = [*request.interruptions[-MAX_FAILED_ATTEMPTS:], cause]

    def _expire(self, request: Request, now: float) -> None:
        if not request.attempt and self._is_outdated(request.job):
            request.outdated = True
            self._fail(request, Failed("unavailable", WEIGHTS_REPLACED), now)
        else:
            self._fail(request, self.timeout.failure(request, self._needs_prefill(request.job)), now)

    def _fail(self, request: Request, failure: Failed, now: float) -> None:
        self.cancel(request, now, failure.code)
        request.events.put(failure)

    def _abandon(self, request: Request, now: float, cause: RetryCause | None = None, error: str | None = None) -> None:
        """Close both halves, which cancels whatever is left of them."""
        self._timers.cancel(request)
        if attempt := request.attempt:
            self._waiting.add_held_slots(request.owner, -len(request.job.choices))
            self._dismiss_prefill(attempt)
            _close(attempt.decode, attempt.call)
            attempt.leg.end(now, cause, error)
            request.attempt = None


def _may_displace(job: Job, waiting: Job) -> bool:
    return not waiting.begun and waiting.priority > job.priority and waiting.prompt_weight >= job.prompt_weight


def _close(member: WorkerState, call: int) -> None:
    if request := member.calls.pop(call, None):
        member.shares.add(request.owner, -request.job.worker_weight)
        member.choices -= len(request.job.choices)
        member.link.send(CloseCall(call))


def _work_done(status: WorkerStatus) -> tuple[int, int]:
    return status.load.steps, status.load.prompt_tokens_computed
