"""Sees each request through to its end, whatever becomes of its workers. It has no I/O and no clock.

A request is in one of three places: waiting here, in an attempt on its workers, or paused for a slow client. Every
token goes into its record on arrival, so an attempt can be given up at any moment and the next carries on.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import structs

from baton.core.arrival import Arrival
from baton.core.errors import WEIGHTS_REPLACED, RequestError
from baton.core.gaps import Gaps
from baton.core.job import Admitted, Event, Failed, HandedOver, Job, Kept, PromptScores, Timed, Tokens
from baton.core.wire import MAX_WAIT_SECONDS, Close, Dispatch, EndChoice, Listed, WorkerStatus
from baton_router.itinerary import Cause, Itinerary, Leg, Progress
from baton_router.pairing import Pair
from baton_router.placement import Policy, place_job
from baton_router.request import MAX_BREAKS, Attempt, Member, Names, Request
from baton_router.roster import Roster

TICK_SECONDS = 0.25
MAX_WAITING = 4096  # requests that no worker has taken. Each worker has a queue of its own too.
MAX_HOLD_SECONDS = 3600  # beyond a request's deadline, while a worker loads
SHUN_SECONDS = 0.5  # before a request goes back to a worker that refused it
_ORPHAN_MARGIN_SECONDS = 5  # so that the router's own deadline is the one that a client meets
SHUT_DOWN = Failed("unavailable", "The router shut down before the answer was complete.")


class Dispatcher:
    def __init__(self, policy: Policy, queue_timeout: float, mint_room: Callable[[], int]) -> None:
        self.roster = Roster()
        self.resumptions: Counter[Cause] = Counter()
        self.gaps = Gaps()
        self._policy = policy
        self._queue_timeout = queue_timeout
        self._mint_room = mint_room
        self._numbers = itertools.count(1)
        self._waiting: dict[Request, None] = {}
        self._queued: dict[Request, None] = {}  # on workers, and subject to their deadlines
        self._held_until = -math.inf

    def ready(self) -> bool:
        return self.roster.any_pair(self._policy.always) is not None

    def likely_pair(self) -> Pair[Member] | None:
        """Where a request would go now, or else a decode worker that it would wait for."""
        return self.roster.any_pair(self._policy.always) or self.roster.any_pair(needs_prefill=False)

    def able_decodes(self) -> list[WorkerStatus]:
        """Those whose weights can be served now."""
        served = self.roster.served_models(self._policy.always)
        ready = (member.status for member in self.roster.members if member.ready)
        return [each for each in ready if each.role == "decode" and (each.fingerprint, each.files_digest) in served]

    def adapters(self, fingerprint: str) -> dict[str, Listed]:
        return self.roster.adapters(self._policy.always, fingerprint)

    def can_serve(self, job: Job) -> bool:
        return self.roster.can_serve(job, self._needs_prefill(job))

    def has_vacancy(self, job: Job, names: Names, now: float) -> bool:
        """`names` is filled in, to be given again."""
        request = Request(job, 0, Arrival(now), now, names=names)
        return bool(self.roster.pair_for(request, self._needs_prefill(job), now, vacant=True))

    def requests(self) -> set[Request]:
        """All but the paused ones."""
        return {*self._waiting, *(each for member in self.roster.members for each in member.calls.values())}

    def extended(self, deadline: float) -> float:
        """While nothing can serve and a worker is loading, a wait does not count."""
        return max(deadline, min(self._held_until, deadline + MAX_HOLD_SECONDS))

    # What clients do

    def submit(self, job: Job, arrival: Arrival, now: float, itinerary: Itinerary | None = None) -> Request:
        """Its `events` get an Admitted unless it has begun, then Tokens until every choice has ended, or a Failed."""
        request = Request(job, next(self._numbers), arrival, arrival.at + self._queue_timeout, announced=job.begun)
        request.itinerary, request.token_times = itinerary, [-math.inf] * len(job.choices)
        self._waiting[request] = None
        self._place(request, now)
        if len(self._waiting) > MAX_WAITING and not (last := max(self._waiting, key=_rank)).job.begun:
            self._fail(last, Failed("overloaded", f"{MAX_WAITING} requests are already waiting for a worker."), now)
        return request

    def resume(self, request: Request, now: float) -> None:
        """The client of a paused request has caught up."""
        request.paused, request.deadline = False, now + self._queue_timeout
        request.token_times = [-math.inf] * len(request.token_times)  # That gap was the client's own doing.
        self._waiting[request] = None
        self._place(request, now)

    def cancel(self, request: Request, now: float, error: str | None = None) -> None:
        """It is harmless once the request has ended. Only its timeline and its trace need the time."""
        self._waiting.pop(request, None)
        self._abandon(request, now, error=error)
        request.paused = False

    def stop(self, now: float) -> None:
        """End every request with an error, which tells a client more than a cut connection does."""
        for request in self.requests():
            self._fail(request, SHUT_DOWN, now)

    # What workers do

    def report(self, member: Member, status: WorkerStatus, now: float) -> None:
        """A member joins with its first status."""
        joins = member not in self.roster
        changed = joins or (status.ready, status.state) != (member.status.ready, member.status.state)
        if joins:
            self.roster.join(member)
        self.roster.update(member, status)
        member.heard = member.reported = now
        if status.stuck and member.calls:
            self._lose_calls(member, now)
        elif changed:
            self.tick(now)

    def lose(self, member: Member, now: float) -> None:
        """Its link has ended, or has been silent for too long."""
        self.roster.leave(member)
        self._lose_calls(member, now)

    def receive(self, member: Member, call: int, event: Event, now: float) -> None:
        request = member.calls.get(call)
        if isinstance(event, Tokens):
            if request and request.attempt:
                self._take_tokens(request, request.attempt, event, now)
        elif isinstance(event, Timed):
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
            if attempt.prefill and isinstance(event, HandedOver):
                self.roster.avoidance.worked((attempt.prefill.status.id, member.status.id))
                attempt.leg.handed_over, attempt.leg.handover = now, event
            if isinstance(event, PromptScores):
                request.job.record(event)
            if isinstance(event, Kept):
                request.route, attempt.leg.prefill = (None, member.status.id), None
            self._finish_reading(request, attempt)
            request.events.put(event)

    def tick(self, now: float) -> None:
        """Call it every TICK_SECONDS."""
        self.roster.index.tick()
        for member in self.roster.members:
            member.full = False
            if member.status.loading and self._policy.waits_for_workers and not self.ready():
                self._held_until = now + self._queue_timeout
        if self._waiting and (served := self.roster.served_models(self._policy.always)):
            self._return_outdated(served, now)
        for request in [each for each in [*self._waiting, *self._queued] if self._is_late(each, now)]:
            self._expire(request, now)
        self._place_waiting(now)
        for member in self.roster.members:
            if not member.status.ready and not member.status.paused:  # which waits for its requests
                self._relieve(member, now)

    # Starting an attempt

    def _needs_prefill(self, job: Job) -> bool:
        return not job.begun and not job.inputs and self._policy.needs_prefill(len(job.prompt))

    def _return_outdated(self, served: set[tuple[str, str]], now: float) -> None:
        """One that has been admitted waits for its own weights for as long as it may."""
        for request in list(self._waiting):
            job = request.job
            gone = not any(job.made_for(*each) for each in served) or (job.adapter and not self.roster.has_weights(job))
            if gone and (not request.announced or self._is_late(request, now)):
                request.outdated = True
                self._fail(request, Failed("unavailable", WEIGHTS_REPLACED), now)

    def _place_waiting(self, now: float) -> None:
        hopeless = set()
        for request in sorted(self._waiting, key=_rank):
            need = self._needs_prefill(request.job), request.job.fingerprint
            if need not in hopeless:
                self._place(request, now)
                if request in self._waiting and not self.roster.has_room(*need):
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

    def _pair_for(self, request: Request, now: float) -> Pair[Member] | None:
        seek = partial(self.roster.pair_for, request, self._needs_prefill(request.job), now)
        return (self._policy.seeks_vacancy and seek(vacant=True)) or seek()

    def _start(self, request: Request, pair: Pair[Member], now: float) -> None:
        job, call, decode = request.job, next(self._numbers), pair.decode.handle
        tokens = len(job.prompt) + len(job.choices[job.open_choices[0]])
        placement = place_job(job, tokens, pair, self._policy)
        prefill = pair.prefill.handle if pair.prefill and placement.has_room else None
        request.route = prefill.status.id if prefill else None, decode.status.id
        progress = Progress(job, request.token_times)
        leg = Leg(now, *request.route, progress, progress.tokens)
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
            dispatch.wait_seconds = MAX_WAIT_SECONDS if job.begun else self._queue_timeout + _ORPHAN_MARGIN_SECONDS
            self.roster.avoidance.tried((prefill.status.id, decode.status.id), now)

        del self._waiting[request]
        if not job.begun:  # A stream is at the head of its worker's queue, and waits there as a retracted one does.
            self._queued[request] = None
        request.attempt = Attempt(call, decode, prefill, prefill or decode, tokens, now, leg)
        self.roster.expect(request, pair, placement)
        for member in filter(None, [decode, prefill]):
            member.link.open(call, dispatch)
            member.calls[call] = request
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
        has_room = True
        if choice not in job.ended:
            if event.finish:
                job.record(event)
            else:  # nearly every token, which is spared a call
                job.choices[choice] += event.tokens
            before = request.token_times[choice]
            request.token_times[choice] = now
            if before <= attempt.began:
                self._note_first_token(attempt.leg, before, now)
            else:
                self.gaps.append(gap := now - before)
                if gap > attempt.leg.stall_seconds:
                    attempt.leg.stall_seconds, attempt.leg.stall_ended = gap, now
            has_room = request.events.put(event)
        elif not event.finish and not job.finished:
            attempt.decode.link.send(EndChoice(attempt.call, choice))
        if job.ended and job.finished:  # the first test spares nearly every token a call
            self._abandon(request, now)
        elif not has_room:
            self._interrupt(request, "slow_reader", now)
            request.paused = True

    def _note_first_token(self, leg: Leg, before: float, now: float) -> None:
        """Of a choice, in this attempt. Its latest came `before`, in an earlier one or never."""
        leg.first_token = leg.first_token or now
        if before > -math.inf:
            self.gaps.append(now - before)

    def _pass_queues(self, request: Request, attempt: Attempt) -> None:
        attempt.started = True
        self._queued.pop(request, None)
        # No sooner: it lets a stream's status line go, and a missed deadline could then no longer be a 429.
        if attempt.admission and not request.announced:
            request.announced = True
            request.events.put(attempt.admission)

    def _finish_reading(self, request: Request, attempt: Attempt) -> None:
        self._pass_queues(request, attempt)
        self._dismiss_prefill(attempt)

    def _dismiss_prefill(self, attempt: Attempt) -> None:
        self.roster.settle(attempt)
        if attempt.prefill:
            _close(attempt.prefill, attempt.call)
        attempt.reader = attempt.prefill = None

    # Giving it up

    def _take_failure(self, request: Request, attempt: Attempt, member: Member, failure: Failed, now: float) -> None:
        if failure.code in ("worker_lost", "transfer_failed"):
            if attempt.prefill:
                self.roster.avoidance.failed((attempt.prefill.status.id, attempt.decode.status.id), failure, now)
            request.strikes += failure.code == "worker_lost" and attempt.started  # else nothing has computed it
            request.breaks += failure.code == "worker_lost" or attempt.started
            cause: Cause = "transfer" if attempt.prefill else "lost"
        elif failure.code in ("unavailable", "overloaded"):
            cause = "refused"
        else:
            self._fail(request, failure, now)
            return
        if cause != "transfer":
            shunned = {other: until for other, until in request.shunned.items() if until > now}
            request.shunned = shunned | {member: now + SHUN_SECONDS}
        self._retry(request, attempt, cause, failure, now)
        self._place(request, now)

    def _lose_calls(self, member: Member, now: float) -> None:
        failure = Failed("worker_lost", f"The {member.status.role} worker was lost while it served this request.")
        for request in list(member.calls.values()):
            assert request.attempt
            request.strikes += member in request.attempt.admitted_by
            request.breaks += 1
            self._retry(request, request.attempt, "lost", failure, now)
        self._place_waiting(now)

    def _relieve(self, member: Member, now: float) -> None:
        """Move a draining worker's requests, if they have somewhere to go. It finishes the rest while it can."""
        for request in sorted(member.calls.values(), key=_rank):
            attempt = request.attempt
            assert attempt
            if member is attempt.prefill and attempt.started:
                continue  # A room that is under way is quicker to settle than to start again.
            with suppress(RequestError):
                if not request.job.finished and self.roster.pair_for(request, self._needs_prefill(request.job), now):
                    self._retry(request, attempt, "drain", None, now)
                    self._place(request, now)

    def _retry(self, request: Request, attempt: Attempt, cause: Cause, failure: Failed | None, now: float) -> None:
        request.last_failure = failure
        if failure and request.spent:
            spent = Failed(failure.code, f"{failure.message} It has been tried on too many workers.")
            self._fail(request, spent, now)
            return
        if attempt.started or (request.job.begun and cause in ("lost", "drain")):
            request.deadline = now + self._queue_timeout
        elif request.job.begun:
            request.deadline += now - attempt.began  # its time in a worker's queue does not count
        self._interrupt(request, cause, now)
        self._waiting[request] = None
        if self._is_late(request, now):
            self._expire(request, now)

    def _interrupt(self, request: Request, cause: Cause, now: float) -> None:
        self._abandon(request, now, cause)
        self.resumptions[cause] += 1
        if request.itinerary:
            request.itinerary.resumptions += 1
        request.interruptions = [*request.interruptions[-MAX_BREAKS:], cause]

    def _is_late(self, request: Request, now: float) -> bool:
        late = request.deadline <= now and self.extended(request.deadline) <= now
        return late and (request.announced or request.arrival.waited(now) >= self._queue_timeout)

    def _expire(self, request: Request, now: float) -> None:
        self._fail(request, self.roster.why_not(request, self._needs_prefill(request.job), self._queue_timeout), now)

    def _fail(self, request: Request, failure: Failed, now: float) -> None:
        self.cancel(request, now, failure.code)
        request.events.put(failure)

    def _abandon(self, request: Request, now: float, cause: Cause | None = None, error: str | None = None) -> None:
        """Close both halves, which cancels whatever is left of them."""
        if attempt := request.attempt:
            self._queued.pop(request, None)
            self._dismiss_prefill(attempt)
            _close(attempt.decode, attempt.call)
            attempt.leg.end(now, cause, error)
            request.attempt = None


def _close(member: Member, call: int) -> None:
    if request := member.calls.pop(call, None):
        member.choices -= len(request.job.choices)
        member.link.send(Close(call))


def _rank(request: Request) -> tuple[bool, int, int]:
    return request.rank
