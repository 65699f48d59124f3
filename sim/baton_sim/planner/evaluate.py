"""Whether one layout meets the targets on a workload."""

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

GOOD_PERCENT = 90  # of requests must have their first token in time, and no gap longer than the target
_GROWTH_SHARE = 0.25  # of the first-token target, by which waits may grow under a load that never lets up


def high(values: Sized) -> int:
    """The index, in order, of the value that GOOD_PERCENT of them do not pass."""
    return -(-len(values) * GOOD_PERCENT // 100) - 1


class Latencies(NamedTuple):
    """In seconds. The high ones are not passed by GOOD_PERCENT of the requests."""

    first_token: float  # the median
    high_first_token: float
    gap: float  # the median of all
    longest_gap: float  # the median of each request's longest
    high_longest_gap: float

    @classmethod
    def of(cls, deliveries: list[RequestTiming]) -> Self:
        """Gaps are those of the answers that have ended."""
        firsts = sorted(each.first_token for each in deliveries)
        gaps = [[end - start for start, end in pairwise(each.tokens)] for each in deliveries if each.ended]
        longest = sorted(max(each, default=0) for each in gaps)
        usual = median([gap for each in gaps for gap in each] or [0])
        return cls(median(firsts), firsts[high(firsts)], usual, median(longest), longest[high(longest)])


@dataclass(frozen=True)
class Evaluation:
    layout: PoolLayout
    judged: int
    misses: Counter[Miss]
    latencies: Latencies | None  # unless it was given up, for too many misses or a growing queue

    @property
    def meets(self) -> bool:
        return self.latencies is not None

    @property
    def met_share(self) -> float:
        return 1 - self.misses.total() / self.judged


def evaluate_layout(spec: PoolSpec, profile: Profile, workload: Workload, layout: PoolLayout) -> Evaluation:
    judged, replay = len(workload.judged), Replay(spec, profile, layout, workload.requests, workload.judged)
    allowed, misses = judged * (100 - GOOD_PERCENT) // 100, replay.misses

    def failed() -> bool:
        return misses.total() > allowed

    def plainly_met() -> bool:
        """Under a steady load, the streams that are still running will fare as the others did."""
        clean = misses["stalled"] <= allowed // 10 and misses.total() <= allowed // 2
        return workload.endless and clean and replay.unended <= judged // 2

    deliveries = replay.run(lambda: failed() or not replay.unanswered)
    if failed() or (workload.endless and _falls_behind(deliveries, spec)):
        return Evaluation(layout, judged, misses, None)
    replay.run(lambda: failed() or plainly_met())
    return Evaluation(layout, judged, misses, None if failed() else Latencies.of(deliveries))


def _falls_behind(deliveries: list[RequestTiming], spec: PoolSpec) -> bool:
    """Its requests may be in time, but later ones would not be."""
    third = -(-len(deliveries) // 3)
    early, late = (median(each.first_token for each in some) for some in (deliveries[:third], deliveries[-third:]))
    return late - early > _GROWTH_SHARE * (spec.targets.first_token_ms or math.inf) / 1000
