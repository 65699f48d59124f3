"""An encoder's steps. Each packs whole jobs. API keys take turns, and so do the requests of a key."""

import queue
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NoReturn

from baton.engine.loop import Publish
from baton.engine.plan import Segment, StepPlan
from baton.engine.scheduler import step_cost_estimator
from baton.protocol.job import Admitted, Event, Job, Tokens
from baton.protocol.step_cost import StepCostModel
from baton.protocol.wire import EngineLoad, batch_events
from baton.utils.clock import active_time

Encode = Callable[[Sequence[Job]], list[list[bytes]]]


class EncoderLoop:
    """One thread runs it, and others reach it through `call_soon`."""

    def __init__(self, encode: Encode, batch_tokens: int, publish: Publish) -> None:
        self.waiting: dict[str, Job] = {}  # by id. The front bounds them.
        self.step_cost, self._estimator = StepCostModel(), step_cost_estimator.StepCostEstimator()
        self._encode, self._batch_tokens, self._publish = encode, batch_tokens, publish
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._computed = 0
        self._last_served: dict[tuple[str, str], int] = {}  # `_computed` then, for the `_owners` of waiting jobs
        self._deadline: float | None = None

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        self._inbox.put(partial(function, *arguments))

    def overdue(self) -> bool:
        return (deadline := self._deadline) is not None and active_time() > deadline

    def run(self) -> NoReturn:
        while True:
            while not self.waiting or not self._inbox.empty():
                self._inbox.get()()
                if not self.waiting and self._inbox.empty():
                    self._report([], 0)
            self.step()

    def step(self) -> None:
        jobs, tokens = list[Job](), 0
        for job in self._fair_order():
            if jobs and tokens + len(job.prompt) > self._batch_tokens:
                break
            jobs.append(self.waiting.pop(job.id))
            tokens += len(job.prompt)
        self._report([(job.id, Admitted(0)) for job in jobs], len(jobs))
        vectors = self.timed(jobs)
        self._computed += tokens
        served = self._last_served | {owner: self._computed for job in jobs for owner in _owners(job)}
        self._last_served = {owner: served.get(owner, 0) for job in self.waiting.values() for owner in _owners(job)}
        self._report([(job.id, Tokens([], "stop", hidden=own)) for job, own in zip(jobs, vectors, strict=True)], 0)

    def timed(self, jobs: list[Job]) -> list[list[bytes]]:
        plan, began = StepPlan([Segment(0, 0, job.prompt, []) for job in jobs]), active_time()
        self._deadline = began + step_cost_estimator.allowance(self.step_cost, [plan])
        vectors, self._deadline = self._encode(jobs), None
        self.step_cost = self._estimator.updated(self.step_cost, plan, active_time() - began)
        return vectors

    def _fair_order(self) -> list[Job]:
        """One job of each API key in turn. Within a key, the lower `priority`, and then one of each request in turn."""
        jobs = self._in_turns(self.waiting.values(), lambda job: job.owner)
        return self._in_turns(sorted(jobs, key=lambda job: job.priority), lambda job: (job.tenant, ""))

    def _in_turns(self, jobs: Iterable[Job], owner_of: Callable[[Job], tuple[str, str]]) -> list[Job]:
        """Every owner's first job comes before any second one. The owner that was served longest ago is first."""
        counts = Counter[tuple[str, str]]()

        def rank(job: Job) -> tuple[int, int]:
            counts[owner := owner_of(job)] += 1
            return counts[owner], self._last_served.get(owner, 0)

        return sorted(jobs, key=rank)

    def _report(self, events: list[tuple[str, Event]], running: int) -> None:
        load = EngineLoad(
            running=running,
            waiting=len(self.waiting),
            prompt_tokens_computed=self._computed,
            queued_tokens=sum(len(job.prompt) for job in self.waiting.values()),
            step_cost=self.step_cost,
        )
        for some in batch_events(events):
            self._publish(some, load)


def _owners(job: Job) -> tuple[tuple[str, str], tuple[str, str]]:
    """Its API key, and its request."""
    return (job.tenant, ""), job.owner
