"""Finds the cheapest layouts that meet the targets, in few simulations. It assumes that another worker never harms.

The caller supplies the function that simulates a layout. The colocated and the split search may run in two threads.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from baton.config.spec import ROLES, PoolSpec
from baton_sim.planner.evaluate import LayoutEvaluation, percentile_index
from baton_sim.planner.profile import Profile, attended_tokens
from baton_sim.planner.replay import PoolKind, PoolLayout
from baton_sim.planner.workload import LatencyEstimator, Workload

MAX_WORKERS = 256  # of one role
_USUAL_LOAD = 0.95  # of a worker's time, for a first guess. Too few workers are the quicker to simulate.
_ELASTIC_TRIES = 2  # larger layouts, if elastic roles fail with the best fixed split's workers
_CHEAP_TOKENS = 100_000  # Up to this many output tokens, layouts of equal cost are compared too.


class Planner:
    def __init__(
        self, spec: PoolSpec, profile: Profile, workload: Workload, simulate: Callable[[PoolLayout], LayoutEvaluation]
    ) -> None:
        self.evaluations: dict[PoolLayout, LayoutEvaluation] = {}  # Both threads add to it, so iterate over a copy.
        self._simulate = simulate
        self._spec, self._profile, self._estimator = spec, profile, LatencyEstimator(spec, profile)
        estimator, measured = self._estimator, workload.measured
        self._requests = requests = workload.requests[measured.start : measured.stop]
        self._cached = estimator.cached(workload.requests)[measured.start : measured.stop]
        streams, step = estimator.full_step(requests)
        seconds = max(workload.seconds, estimator.ttft_target) * _USUAL_LOAD
        self._prefill_load = sum(map(estimator.prompt, requests, self._cached)) / seconds  # in workers
        self._decode_load = sum(each.tokens_out for each in requests) * step / streams / seconds
        self._cheap = sum(each.tokens_out for it in workload.stretches for each in it.requests) <= _CHEAP_TOKENS
        # Far beyond the guess, workers are mostly idle and more of them would not help.
        self._ceiling = min(MAX_WORKERS, 8 + 4 * math.ceil(self._prefill_load + self._decode_load))

    def obstacle(self) -> str | None:
        """Why no number of workers would do, if requests miss the targets even with a pool to themselves."""
        estimator, requests = self._estimator, self._requests
        step, at = estimator.costs["decode"].step, percentile_index(requests)
        chunks = {role: max(self._profile.worker(role).batch_tokens, estimator.batch_tokens[role]) for role in ROLES}
        attended = partial(attended_tokens, self._profile.decode.windows)
        itls = sorted((each.tokens_out > 1) * step(1, attended(each.tokens_in + each.tokens_out)) for each in requests)
        ttfts = sorted(
            (min(estimator.costs[role].prompt(cached, each.tokens_in, chunks[role]) for role in ROLES), each.tokens_in)
            for each, cached in zip(requests, self._cached, strict=True)
        )
        reasons = []
        if ttfts[at][0] > estimator.ttft_target:
            seconds, tokens = ttfts[at]
            reasons.append(f"An idle worker takes {1000 * seconds:,.0f} ms to prefill a prompt of {tokens:,} tokens.")
        if itls[at] > estimator.itl_target:
            reasons.append(f"A worker with only one stream takes {1000 * itls[at]:,.1f} ms for a token.")
        return " ".join(reasons) or None

    def colocated(self) -> LayoutEvaluation | None:
        chunks, best = self._estimator.chunks(), None
        if not self._cheap:  # So busy a pool always has streams, and the ITL target then caps any larger chunk.
            chunks = [each for each in chunks if each <= chunks[0]]
        guess = math.ceil(self._prefill_load + self._decode_load)
        for chunk in chunks:
            if best := self._fewest(chunk, guess):
                break
            guess = self._ceiling
        if not best:
            return None
        for chunk in chunks:  # Another size may save a worker.
            best = self._fewest(chunk, best.layout.decode - 1, best) or best
        for chunk in chunks if self._cheap else ():
            self._evaluate(best.layout._replace(chunk=chunk))
        return self.best("Colocated")

    def split(self) -> LayoutEvaluation | None:
        """Under `always` each role has work of its own, so a miss shows which to grow. `auto` starts from there.

        Returns the better of the best fixed split and the best layout with elastic roles.
        """
        stated = "disaggregate" in self._spec.routing.model_fields_set
        prefill, decode = (min(self._ceiling, max(1, round(each))) for each in (self._prefill_load, self._decode_load))
        mode = self._spec.routing.disaggregate if stated else "always"
        first = self._evaluate(PoolLayout(prefill, decode, mode))
        if not (enough := self._grow(first)):
            return None
        layout = self._shrink(enough.layout)
        if not stated:
            self._grow(self._evaluate(self._shrink(layout._replace(disaggregate="auto"))), _ELASTIC_TRIES)
        return self.best("Fixed split", "Elastic roles")

    def best(self, *kinds: PoolKind) -> LayoutEvaluation | None:
        """The best layout of these kinds that has met the targets so far."""
        good = (each for each in self.evaluations.copy().values() if each.meets and each.layout.kind in kinds)
        return min(good, key=self._rank, default=None)

    def _rank(self, evaluation: LayoutEvaluation) -> tuple[int, float]:
        """The cheapest first, and then the one with the most margin on its tighter target."""
        assert evaluation.latencies
        return evaluation.layout.cost(self._profile), evaluation.latencies.slo_utilization(self._spec)

    def _evaluate(self, layout: PoolLayout) -> LayoutEvaluation:
        if layout not in self.evaluations:
            self.evaluations[layout] = self._simulate(layout)
        return self.evaluations[layout]

    def _fewest(self, chunk: int, guess: int, best: LayoutEvaluation | None = None) -> LayoutEvaluation | None:
        """Find the fewest colocated workers, by an exponential search from the guess and then bisection."""
        failing, count = 0, min(guess, self._ceiling)
        stride = 1 if best else max(1, count // 6)
        while failing < count:
            if (evaluation := self._evaluate(PoolLayout(0, count, chunk=chunk))).meets:
                best = evaluation
            else:
                failing = count
            if not best:
                count = min(self._ceiling, failing + stride)
            elif failing:
                count = (failing + best.layout.decode) // 2
            else:
                count = max(count - stride, count // 2)
            stride *= 2
        return best

    def _grow(self, evaluation: LayoutEvaluation, tries: float = math.inf) -> LayoutEvaluation | None:
        strides = dict.fromkeys(ROLES, 0)
        while not evaluation.meets:
            if (tries := tries - 1) < 0:
                return None
            layout, misses = evaluation.layout, evaluation.misses
            blamed = ROLES if misses["late"] >= misses["stalled"] + misses["unadmitted"] else ROLES[::-1]
            if not (role := next((each for each in blamed if getattr(layout, each) < self._ceiling), None)):
                return None
            strides[role] = 2 * strides[role] or max(1, getattr(layout, role) // 8)
            grown: dict[str, Any] = {role: min(self._ceiling, getattr(layout, role) + strides[role])}
            evaluation = self._evaluate(layout._replace(**grown))
        return evaluation

    def _shrink(self, best: PoolLayout) -> PoolLayout:
        """Drop workers of one role, or trade some for fewer of the other, for as long as that meets the targets."""
        stride = max(1, (best.prefill + best.decode) // 12)
        costs = [self._profile.worker(role).cost for role in ROLES]
        moves = [(-1, 0), (0, -1), (-1 - costs[1] // costs[0], 1), (1, -1 - costs[0] // costs[1])]
        while stride:
            for move in moves:
                counts = (count + stride * change for count, change in zip(best[:2], move, strict=True))
                layout = PoolLayout(next(counts), next(counts), best.disaggregate)
                if min(layout[:2]) < 1 or self._is_dominated(layout):
                    continue
                if self._evaluate(layout).meets:
                    best, moves = layout, [move, *(each for each in moves if each != move)]
                    break
            else:
                stride //= 2
        return best

    def _is_dominated(self, layout: PoolLayout) -> bool:
        """Whether a pool with at least as many workers of each role has failed."""
        failed = (each.layout for each in self.evaluations.copy().values() if not each.meets)
        return any(
            each.disaggregate == layout.disaggregate and each.prefill >= layout.prefill and each.decode >= layout.decode
            for each in failed
        )
