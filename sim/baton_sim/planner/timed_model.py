"""A model that computes nothing, and takes as long as a measured worker would."""

import random
from collections.abc import Callable
from functools import partial

from baton.engine.plan import LayerHooks, StepPlan, StepResult
from baton_sim.planner.profile import ProfiledCosts, WorkerProfile, attended_tokens


class TimedModel:
    """A StepRunner. As on a GPU, a step that is launched early begins when the one before it ends."""

    def __init__(self, worker: WorkerProfile, layers: int, rng: random.Random) -> None:
        self.now = 0.0  # of the engine's thread, which is ahead of the clock by what it has computed
        self._costs, self._windows, self._layers = ProfiledCosts(worker), worker.windows, layers
        self._noise = partial(rng.lognormvariate, 0, worker.jitter)
        self._busy_until = 0.0

    def launch(self, plan: StepPlan, hooks: LayerHooks | None = None) -> Callable[[], StepResult]:
        contexts = [each.start for each in plan.segments if each.samples and len(each.tokens) == 1]
        others = [each for each in plan.segments if not each.samples or len(each.tokens) > 1]
        chunks, draws = [(each.start, len(each.tokens)) for each in others], sum(each.samples for each in others)
        attended = attended_tokens(self._windows, *contexts)
        seconds = self._costs.step(len(contexts), attended, chunks, draws) * self._noise()
        launched, began = self.now, max(self.now, self._busy_until)
        self._busy_until = began + seconds
        if hooks:
            for layer in range(self._layers):
                self.now = began + seconds * (layer + 1) / self._layers
                hooks.after_layer(layer, lambda: None)
                hooks.after_state(layer, lambda: None)  # Any simulated state has as many layers as the KV.
        self.now = launched
        return partial(self._wait, self._busy_until, plan)

    def _wait(self, until: float, plan: StepPlan) -> StepResult:
        self.now = max(self.now, until)
        return StepResult([[0] if each.samples else [] for each in plan.segments])
