"""A simulated client with one request. It checks every event against the answer of a worker without faults."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from baton.protocol.job import Admitted, Event, Failed, Job, PromptLogprobs, Tokens
from baton.protocol.output_queue import OutputQueue
from baton.utils.queue_time import QueueTimeTracker
from baton_sim.cluster import Router
from baton_sim.workers.memory import InvariantViolation
from baton_sim.workers.model import logprob_of, reference

MAX_UNREAD_EVENTS = 3  # The real limit is longer than any simulated answer, so it would never pause one.


@dataclass(frozen=True, kw_only=True)
class ClientBehavior:
    leaves_after: float | None = None
    reads_after: float = 0.0  # seconds from an event's arrival
    stops: dict[int, int] = field(default_factory=dict)  # a stop string matches at this token of this choice


class SimulatedClient:
    def __init__(
        self, router: Router, job: Job, behavior: ClientBehavior, at_end: Callable[["SimulatedClient"], None]
    ) -> None:
        self.job = job
        self.waits_since = now = router.network.clock.now  # its arrival, or that of its last token
        self.outcome: str | None = None  # "finished", "left", or an error's code
        self._router = router
        self._clock = router.network.clock
        self._behavior = behavior
        self._on_end = at_end
        self._expected = [list(reference(job, choice)) for choice in range(len(job.choices))]
        self._read: dict[int, list[int]] = {choice: [] for choice in range(len(job.choices))}  # of the open ones
        self._admitted = self._reading = False
        self._awaits_logprobs = job.scored_from

        self.request = router.dispatcher.submit(job, QueueTimeTracker(now), now)
        early, self.request.events = self.request.events, _ObservedQueue(self._on_event)
        for event in early:
            self.request.events.put(event)
        if behavior.leaves_after is not None:
            router.thread.after(behavior.leaves_after, self._end, "left")

    def _on_event(self, event: Event) -> bool:
        if self.outcome:
            self._violation(f"got {event} after its end")
        if isinstance(event, Tokens):
            self.waits_since = self._clock.now
        if not self._reading:
            self._reading = True
            self._router.thread.after(self._behavior.reads_after, self._catch_up)
        return not self._behavior.reads_after or len(self.request.events) < MAX_UNREAD_EVENTS

    def _catch_up(self) -> None:
        self._reading = False
        while self.request.events and not self.outcome:
            self._check(self.request.events.popleft())
        if self.job.finished and not self.outcome:
            self._violation("has a finished record, but not all of its tokens")
        if self.request.paused:
            self._router.dispatcher.resume(self.request, self._clock.now)

    def _check(self, event: Event) -> None:
        if isinstance(event, Failed):
            if self.request.events:
                self._violation(f"got {self.request.events[0]} after {event}")
            self._end(event.code)
        elif isinstance(event, Admitted):
            if self._admitted:
                self._violation("was admitted twice")
            self._admitted = True
        elif isinstance(event, PromptLogprobs):
            prompt, first, self._awaits_logprobs = tuple(self.job.prompt), self._awaits_logprobs, None
            if not first or event.scores != [logprob_of(prompt[: at + 1]) for at in range(first, len(prompt))]:
                self._violation("got wrong logprobs for its prompt, or got them twice")
        elif isinstance(event, Tokens):
            if not self._admitted or self._awaits_logprobs:
                self._violation("got tokens too soon")
            self._check_tokens(event)

    def _check_tokens(self, event: Tokens) -> None:
        choice, expected = event.choice, self._expected[event.choice]
        if (read := self._read.get(choice)) is None:
            if choice not in self._behavior.stops:
                self._violation(f"got {event} after that choice's end")
            return
        before = len(read)
        read += event.tokens
        if read != expected[: len(read)] or bool(event.finish) != (read == expected):
            self._violation(f"has {read} with finish {event.finish} for choice {choice}, and should get {expected}")
        if self.job.logprobs is not None and event.tokens:
            scores = [logprob_of((*self.job.prompt, *read[: at + 1])) for at in range(before, len(read))]
            if event.scores != scores:
                self._violation("got wrong scores")
        if event.finish or len(read) >= self._behavior.stops.get(choice, len(expected)):
            self.job.end(choice)
            del self._read[choice]
            if not self._read:
                self._end("finished")

    def _end(self, outcome: str) -> None:
        if not self.outcome:
            self.outcome = outcome
            self._router.dispatcher.cancel(self.request, self._clock.now)
            self._on_end(self)

    def _violation(self, message: str) -> NoReturn:
        raise InvariantViolation(f"request {self.job.id} {message}")


class _ObservedQueue(OutputQueue):
    def __init__(self, on_event: Callable[[Event], bool]) -> None:
        self._on_event = on_event

    def put(self, event: Event) -> bool:
        self.append(event)
        return self._on_event(event)
