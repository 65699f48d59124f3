"""The step loop. One thread runs it and owns the scheduler. Other threads reach both through the inbox."""

import queue
from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic, NoReturn, Protocol, TypeVar

from baton.engine.plan import LayerHooks, StepPlan, StepResult, StepRunner
from baton.engine.scheduler.sequence import Sequence
from baton.engine.scheduler.step_cost_estimator import REST_SECONDS, StepCostEstimator, allowance
from baton.protocol.job import Event
from baton.protocol.step_cost import StepCostModel
from baton.protocol.wire import EngineLoad, batch_events
from baton.utils.clock import active_time
from baton.utils.core_table import CoreShare

MAX_COMMANDS_PER_STEP = 512  # so that a burst of new jobs does not stall the running streams

Publish = Callable[[list[tuple[str, Event]], EngineLoad], None]


class CallQueue(queue.SimpleQueue[Callable[[], object]]):
    """Calls that wait for the engine's thread. It holds a few for each live job."""

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        """Runs the function between two steps. Any thread may call this."""
        self.put(partial(function, *arguments))


class SchedulerInterface(Protocol):
    """What the loop needs of a decoder's Scheduler or an EncoderScheduler."""

    step_cost: StepCostModel
    events: list[tuple[str, Event]]
    retractions: int

    def admit(self) -> Iterable[Sequence]: ...

    def plan(self) -> StepPlan: ...

    def complete(self, plan: StepPlan, result: StepResult) -> None: ...

    def load(self) -> EngineLoad: ...


_Scheduler = TypeVar("_Scheduler", bound=SchedulerInterface)


class Engine(Generic[_Scheduler]):
    """A worker's EngineCore extends it at three points: `on_admitted`, `layer_hooks` and `on_completed`."""

    def __init__(
        self,
        scheduler: _Scheduler,
        runner: StepRunner,
        publish: Publish,
        overlap: bool = False,
        inbox: CallQueue | None = None,
        clock: Callable[[], float] = active_time,
        cores: CoreShare | None = None,
    ) -> None:
        """With `overlap`, a step is launched before the last one's tokens are read, so that a GPU never waits.

        With `cores`, other workers may use this one's cores while it has no step to run.
        """
        self.scheduler = scheduler
        self.inbox = inbox or CallQueue()
        self._runner = runner
        self._publish = publish
        self._overlap = overlap
        self._clock = clock
        self._cores = cores
        self._published = EngineLoad()
        self._estimator = StepCostEstimator()
        self._step_began = 0.0
        self._busy: tuple[float, list[StepPlan]] | None = None  # when `step` began, and the plans it may wait for
        self._in_flight: tuple[StepPlan, Callable[[], StepResult]] | None = None

    def run(self) -> NoReturn:
        initial_cost = self.scheduler.step_cost
        while True:
            if not self.step():
                self._wait_for_work(initial_cost)

    def step(self) -> bool:
        """Returns whether another step may find work without anything new in the inbox."""
        plans = [self._in_flight[0]] if self._in_flight else []
        self._busy = self._clock(), plans
        for _ in range(MAX_COMMANDS_PER_STEP):
            if self.inbox.empty():
                break
            self.inbox.get()()

        retractions = self.scheduler.retractions
        for sequence in self.scheduler.admit():
            self.on_admitted(sequence)
        plan = self.scheduler.plan()
        plans.append(plan)
        if self._cores and plan.segments:
            self._cores.hold(allowance(self.scheduler.step_cost, plans))
        elif self._cores:
            self._cores.release()
        if self.scheduler.events or not plan.segments:
            self.publish()

        if not self._in_flight:
            self._step_began = self._step_clock()
        step = (plan, self._runner.launch(plan, self.layer_hooks(plan))) if plan.segments else None
        if self._overlap:
            step, self._in_flight = self._in_flight, step
        if step:
            self._complete(*step)
        self._busy = None
        return bool(step or self._in_flight) or self.scheduler.retractions > retractions or not self.inbox.empty()

    def on_admitted(self, sequence: Sequence) -> None:
        """Called when a job's leading sequence gets its pages for the first time."""

    def layer_hooks(self, plan: StepPlan) -> LayerHooks | None:
        """Returns what the runner calls around each layer of this step."""
        return None

    def on_completed(self, plan: StepPlan) -> None:
        """Called when a step has finished and its events are published."""

    def publish(self) -> None:
        events, load = self.scheduler.events, self.scheduler.load()
        if events or load != self._published:
            self.scheduler.events, self._published = [], load
            for batch in batch_events(events):
                self._publish(batch, load)

    def overdue(self) -> bool:
        """Whether the current step has taken far longer than its work can explain. Any thread may call this."""
        busy = self._busy
        return busy is not None and self._clock() - busy[0] > allowance(self.scheduler.step_cost, busy[1])

    def _step_clock(self) -> float:
        """It times a step as if no core had been borrowed. The step cost then holds when their owners come back."""
        return self._clock() + (self._cores.saved_seconds if self._cores else 0.0)

    def _complete(self, plan: StepPlan, wait_for_result: Callable[[], StepResult]) -> None:
        result = wait_for_result()
        began, self._step_began = self._step_began, self._step_clock()
        self.scheduler.step_cost = self._estimator.updated(self.scheduler.step_cost, plan, self._step_began - began)
        self.scheduler.complete(plan, result)
        self.publish()
        self.on_completed(plan)

    def _wait_for_work(self, initial_cost: StepCostModel) -> None:
        try:
            work = self.inbox.get(timeout=REST_SECONDS)
        except queue.Empty:
            self.scheduler.step_cost = self._estimator.after_idle(self.scheduler.step_cost, initial_cost)
        else:
            work()
