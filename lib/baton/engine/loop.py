"""The engine's step loop. One thread runs it and owns the scheduler; other threads reach both through `call_soon`."""

import queue
from collections.abc import Callable
from functools import partial
from typing import NoReturn, Protocol

from baton.engine.plan import LayerHooks, StepPlan, StepResult, StepRunner
from baton.engine.scheduler import step_cost_estimator
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.job import Event
from baton.protocol.step_cost import StepCostModel
from baton.protocol.wire import EngineLoad, batch_events
from baton.utils.clock import active_time

MAX_COMMANDS_PER_STEP = 512  # so that a burst of new jobs does not stall the running streams

Publish = Callable[[list[tuple[str, Event]], EngineLoad], None]


class Observer(Protocol):
    """How a worker's role takes part in the loop."""

    def admitted(self, sequence: Sequence) -> None:
        """A job's leading sequence has its pages, for the first time."""

    def hooks(self, plan: StepPlan) -> LayerHooks | None:
        """What to call around each layer of this step."""


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        publish: Publish,
        overlap: bool = False,
        clock: Callable[[], float] = active_time,
    ) -> None:
        """With `overlap`, a step is launched before the last one's tokens are read, so that a GPU never waits."""
        self.scheduler = scheduler
        self.completed: Callable[[StepPlan], None] | None = None  # told of each step, once its events are out
        self._runner = runner
        self._publish = publish
        self._overlap = overlap
        self._clock = clock
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()  # a few entries for each live job
        self._published = EngineLoad()
        self._estimator = step_cost_estimator.StepCostEstimator()
        self._step_began = 0.0
        self._busy: tuple[float, list[StepPlan]] | None = None  # since when `step` has run, and what it may wait for
        self._in_flight: tuple[StepPlan, Callable[[], StepResult]] | None = None

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        """From any thread: run the function between two steps."""
        self._inbox.put(partial(function, *arguments))

    def emit(self, job_id: str, event: Event) -> None:
        self.scheduler.events.append((job_id, event))

    def overdue(self) -> bool:
        """From any thread: whether the current step has taken far longer than its work can explain."""
        busy = self._busy
        return busy is not None and self._clock() - busy[0] > step_cost_estimator.allowance(
            self.scheduler.step_cost, busy[1]
        )

    def run(self, observer: Observer) -> NoReturn:
        first_pace = self.scheduler.step_cost
        while True:
            if not self.step(observer):
                self._rest(first_pace)

    def step(self, observer: Observer) -> bool:
        """Return whether another step may find work without anything new in the inbox."""
        plans = [self._in_flight[0]] if self._in_flight else []
        self._busy = self._clock(), plans
        for _ in range(MAX_COMMANDS_PER_STEP):
            if self._inbox.empty():
                break
            self._inbox.get()()

        retractions = self.scheduler.retractions
        for sequence in self.scheduler.admit():
            observer.admitted(sequence)
        plan = self.scheduler.plan()
        plans.append(plan)
        if self.scheduler.events or not plan.segments:
            self.publish()

        if not self._in_flight:
            self._step_began = self._clock()
        step = (plan, self._runner.launch(plan, observer.hooks(plan))) if plan.segments else None
        if self._overlap:
            step, self._in_flight = self._in_flight, step
        if step:
            self._complete(*step)
        self._busy = None
        return bool(step or self._in_flight) or self.scheduler.retractions > retractions or not self._inbox.empty()

    def _rest(self, first_pace: StepCostModel) -> None:
        try:
            work = self._inbox.get(timeout=step_cost_estimator.REST_SECONDS)
        except queue.Empty:
            self.scheduler.step_cost = self._estimator.after_idle(self.scheduler.step_cost, first_pace)
        else:
            work()

    def _complete(self, plan: StepPlan, result: Callable[[], StepResult]) -> None:
        drawn = result()
        began, self._step_began = self._step_began, self._clock()
        self.scheduler.step_cost = self._estimator.updated(self.scheduler.step_cost, plan, self._step_began - began)
        self.scheduler.complete(plan, drawn)
        self.publish()
        if self.completed:
            self.completed(plan)

    def publish(self) -> None:
        events, load = self.scheduler.events, self.scheduler.load()
        if events or load != self._published:
            self.scheduler.events, self._published = [], load
            for some in batch_events(events):
                self._publish(some, load)
