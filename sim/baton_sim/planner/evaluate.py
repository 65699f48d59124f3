"""Simulates one layout on a workload, and decides whether it meets the TTFT and ITL targets."""

import math
from collections import Counter
from collections.abc import Sized
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple, Self

from baton.config.spec import PoolSpec
from baton_sim.planner.profile import Profile
from baton_sim.planner.replay import Miss, PoolLayout, Replay, RequestTiming
from baton_sim.planner.workload import Workload

SLO_PERCENT = 90  # This share of requests must meet the TTFT target, and the ITL target at every token.
_GROWTH_SHARE = 0.25  # Under a steady load, TTFT may grow by at most this fraction of its target.


def percentile_index(values: Sized) -> int:
    """The index of the SLO_PERCENT percentile among these values, once they are sorted."""
    return -(-len(values) * SLO_PERCENT // 100) - 1


class Latencies(NamedTuple):
    ttft: float  # the median, in seconds
    p90_ttft: float
    itl: float  # the median over all tokens
    max_itl: float  # the median of each request's highest ITL
    p90_max_itl: float

    @classmethod
    def of(cls, timings: list[RequestTiming]) -> Self:
        """ITLs come only from the requests that have finished."""
        ttfts = sorted(each.ttft for each in timings)
        itls = [[end - start for start, end in pairwise(each.tokens)] for each in timings if each.ended]
        highest = sorted(max(each, default=0) for each in itls)
        itl = median([gap for each in itls for gap in each] or [0])
        p90_ttft, p90_max_itl = (each[percentile_index(each)] for each in (ttfts, highest))
        return cls(median(ttfts), p90_ttft, itl, median(highest), p90_max_itl)

    def slo_utilization(self, spec: PoolSpec) -> float:
        """The larger of the two percentiles, each as a share of its target."""
        first, inter = (each or math.inf for each in (spec.targets.first_token_ms, spec.targets.inter_token_ms))
        return 1000 * max(self.p90_ttft / first, self.p90_max_itl / inter)


@dataclass(frozen=True)
class LayoutEvaluation:
    layout: PoolLayout
    measured: int
    misses: Counter[Miss]
    latencies: Latencies | None  # None if the layout failed, by too many misses or a growing queue

    @property
    def meets(self) -> bool:
        return self.latencies is not None

    @property
    def met_share(self) -> float:
        return 1 - self.misses.total() / self.measured


def evaluate_layout(spec: PoolSpec, profile: Profile, workload: Workload, layout: PoolLayout) -> LayoutEvaluation:
    """It must meet the targets in every stretch of the workload. The figures are of the one that is nearest to them."""
    found = []
    for stretch in workload.stretches:
        evaluation = _evaluate_stretch(spec, profile, stretch, layout)
        if not (latencies := evaluation.latencies):
            return evaluation
        found.append((latencies.slo_utilization(spec), evaluation))
    return max(found, key=lambda each: each[0])[1]


def _evaluate_stretch(spec: PoolSpec, profile: Profile, workload: Workload, layout: PoolLayout) -> LayoutEvaluation:
    measured, replay = len(workload.measured), Replay(spec, profile, layout, workload.requests, workload.measured)
    allowed, misses = measured * (100 - SLO_PERCENT) // 100, replay.misses

    def failed() -> bool:
        return misses.total() > allowed

    def clearly_met() -> bool:
        """Under a steady load, the streams that are still running will fare as the others did."""
        clean = misses["stalled"] <= allowed // 10 and misses.total() <= allowed // 2
        return workload.steady_state and clean and replay.unfinished <= measured // 2

    timings = replay.run(lambda: failed() or not replay.unanswered)
    if failed() or (workload.steady_state and _falls_behind(timings, spec)):
        return LayoutEvaluation(layout, measured, misses, None)
    replay.run(lambda: failed() or clearly_met())
    return LayoutEvaluation(layout, measured, misses, None if failed() else Latencies.of(timings))


def _falls_behind(timings: list[RequestTiming], spec: PoolSpec) -> bool:
    """Whether TTFT keeps growing, so that later requests would miss the target even if these meet it."""
    third = -(-len(timings) // 3)
    early, late = (median(each.ttft for each in some) for some in (timings[:third], timings[-third:]))
    return late - early > _GROWTH_SHARE * (spec.targets.first_token_ms or math.inf) / 1000
