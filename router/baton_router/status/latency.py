"""Latency percentiles over the last five minutes, from histograms of fixed size."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from baton.telemetry.histogram import count_by_bucket
from baton_router.status.schema import LatencyDistribution, Percentiles

STEP_SECONDS, STEPS = 5, 60
_RATIO = 1.04  # between two bucket bounds, so a percentile is within 2%
_BOUNDS = [*(1e-5 * _RATIO**power for power in range(530)), math.inf]  # from 10 microseconds to three hours


class LatencyWindow:
    def __init__(self) -> None:
        self._steps: dict[int, Counter[int]] = {}  # a histogram for each 5 s step, by its number

    def add(self, ordered: Sequence[float], now: float) -> None:
        if (step := int(now // STEP_SECONDS)) not in self._steps:
            self._steps = {each: counts for each, counts in self._steps.items() if each > step - STEPS}
            self._steps[step] = Counter()
        for bucket, count in count_by_bucket(ordered, _BOUNDS):
            self._steps[step][bucket] += count

    def distribution(self, now: float) -> LatencyDistribution:
        last, overall = int(now // STEP_SECONDS), Counter[int]()
        series = [self._steps.get(step, Counter()) for step in range(last - STEPS + 1, last + 1)]
        for counts in series:
            overall.update(counts)
        return LatencyDistribution(_percentiles(overall), list(map(_percentiles, series)))


def _percentiles(counts: Counter[int]) -> Percentiles:
    buckets, total = sorted(counts), counts.total()
    ranks = list(zip(buckets, accumulate(map(counts.__getitem__, buckets)), strict=True))

    def at(share: float) -> float | None:
        middles = (_BOUNDS[0] * _RATIO ** (bucket - 0.5) for bucket, rank in ranks if rank >= share * total)
        return next((round(middle, 6) for middle in middles), None)

    return Percentiles(total, at(0.5), at(0.9), at(0.99))
