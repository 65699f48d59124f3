"""A Prometheus histogram that takes its samples in bulk. The library's own takes a microsecond and a lock for each."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

_STEPS = (1, 1.5, 2, 3, 5, 7.5)


def bucket_bounds(least: float, most: float) -> list[float]:
    """Six to a power of ten, so that usual targets are among them."""
    every = (round(step * 10.0**power, 6) for power in range(-4, 4) for step in _STEPS)
    return [bound for bound in every if least <= bound <= most]


def count_by_bucket(ordered: Sequence[float], bucket_bounds: Sequence[float]) -> Iterator[tuple[int, int]]:
    """Each bucket that has samples, and how many. The last bound must be infinite."""
    at = 0
    while at < len(ordered):
        bucket = bisect_left(bucket_bounds, ordered[at])
        end = bisect_right(ordered, bucket_bounds[bucket], at)
        yield bucket, end - at
        at = end


class Histogram:
    def __init__(self, name: str, meaning: str, bucket_bounds: Sequence[float]) -> None:
        self._name, self._meaning, self._bounds = name, meaning, [*bucket_bounds, float("inf")]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def add(self, ordered: Sequence[float]) -> None:
        """The samples come least first."""
        self._sum += sum(ordered)
        for bucket, count in count_by_bucket(ordered, self._bounds):
            self._counts[bucket] += count

    def family(self) -> HistogramMetricFamily:
        buckets = list(zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)
