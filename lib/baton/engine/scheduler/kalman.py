"""A Kalman filter for a few costs, of which each measurement is a weighted sum. It holds only their covariance."""

from collections.abc import Container, Sequence
from operator import mul


class KalmanFilter:
    def __init__(self, deviations: Sequence[float]) -> None:
        self._indexes = range(len(deviations))
        self._covariance = [[each**2 * (i == j) for j in self._indexes] for i, each in enumerate(deviations)]

    def drift_each(self, deviations: Sequence[float], share: float) -> None:
        """Each cost may have changed by `share` of its deviation. Its variance stops growing at that deviation."""
        for i, deviation in enumerate(deviations):
            if self._covariance[i][i] < deviation**2:
                self._covariance[i][i] += (share * deviation) ** 2

    def drift_together(self, costs: Sequence[float], share: float) -> None:
        """All costs may have changed by one factor, whose deviation is `share`."""
        for row, cost in zip(self._covariance, costs, strict=True):
            scaled = share**2 * cost
            for j in self._indexes:
                row[j] += scaled * costs[j]

    def drift_one(self, index: int, deviation: float) -> None:
        self._covariance[index][index] += deviation**2

    def variance(self, index: int) -> float:
        return self._covariance[index][index]

    def variance_of_sum(self, weights: Sequence[float]) -> float:
        return max(0.0, sum(map(mul, self._covariances(weights), weights)))

    def corrected(
        self, costs: Sequence[float], weights: Sequence[float], error: float, variance: float, frozen: Container[int]
    ) -> list[float]:
        """The costs after a measurement that exceeded their weighted sum by `error`. Those in `frozen` do not change.

        `variance` is that of the error: of the sum and of the measurement together.
        """
        shared = self._covariances(weights)
        gains = [0.0 if i in frozen else shared[i] / variance for i in self._indexes]
        for row, gain, own in zip(self._covariance, gains, shared, strict=True):
            for j in self._indexes:  # Joseph's form, which holds for any gains
                row[j] += gain * (gains[j] * variance - shared[j]) - own * gains[j]
        return [cost + gain * error for cost, gain in zip(costs, gains, strict=True)]

    def _covariances(self, weights: Sequence[float]) -> list[float]:
        """Of each cost with the weighted sum."""
        return [sum(map(mul, row, weights)) for row in self._covariance]
