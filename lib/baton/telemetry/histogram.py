"""A Prometheus histogram that takes samples in bulk. prometheus_client's takes a lock and a microsecond for each."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

_STEPS = (1, 1.5, 2, 3, 5, 7.5)


def bucket_bounds(low: float, high: float) -> list[float]:
    """Six buckets for each power of ten, so that common latency targets are bucket bounds."""
    candidates = (round(step * 10.0**power, 6) for power in range(-4, 4) for step in _STEPS)
    return [bound for bound in candidates if low <= bound <= high]


def count_by_bucket(ordered: Sequence[float], bucket_bounds: Sequence[float]) -> Iterator[tuple[int, int]]:
    """Yield (bucket, count) for each bucket that has samples. The last bound must be infinite."""
    at = 0
    while at < len(ordered):
        bucket = bisect_left(bucket_bounds, ordered[at])
        end = bisect_right(ordered, bucket_bounds[bucket], at)
        yield bucket, end - at
        at = end


class Histogram:
    def __init__(self, name: str, help_text: str, bucket_bounds: Sequence[float]) -> None:
        self._name, self._help, self._bounds = name, help_text, [*bucket_bounds, float("inf")]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, sample: float) -> None:
        self._sum += sample
        self._counts[bisect_left(self._bounds, sample)] += 1

    def add(self, ordered: Sequence[float]) -> None:
        """The samples must be in ascending order."""
        self._sum += sum(ordered)
        for bucket, count in count_by_bucket(ordered, self._bounds):
            self._counts[bucket] += count

    def family(self) -> HistogramMetricFamily:
        buckets = list(zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._help, buckets, self._sum)
