"""Fits the step cost model of `baton.protocol.step_cost` to a worker's own steps.

Its five costs are tracked by a Kalman filter, not by least squares, because a worker may see only chunks of one size
or at one position for hours. Such steps cannot tell the costs apart. The filter then keeps their proportions, and
learns each cost from the first steps that can.
"""

import math
import time
from operator import mul

from msgspec import structs

from baton.engine.plan import SequenceParams, SequenceSegment, StepPlan, StepRunner
from baton.engine.scheduler.kalman import KalmanFilter
from baton.protocol.job import SamplingParams
from baton.protocol.step_cost import StepCostModel

REST_SECONDS = 5.0  # without work
FEWEST_TIMED_TOKENS = 32  # of a chunk, at start-up

_FILTERED_STEPS = 4  # after one with a chunk. Later steps only update `step_seconds`, by a moving average.
_STEP_WEIGHT = 0.5  # of the newest step in that average
_MAX_SLOWDOWN = 3  # one step counts as at most this many times the average
_POSITION_HALF_LIFE_TOKENS = 16384

# Standard deviations, as shares of a step's time or of a cost. A drift is from one step to the next.
_MIN_NOISE, _MAX_NOISE = 0.1, 0.5
_SPEED_DRIFT, _SPEED_JUMP = 0.025, 1.0  # of all costs together: usually, and after two outliers
_STEP_DRIFT = 0.01
_COST_DRIFT, _COST_JUMP = 0.01, 0.1  # of each cost alone, likewise
_NOISE_WEIGHT = 0.05  # of the newest step
_OUTLIER_DEVIATIONS = 3
_ERROR_WEIGHT = 0.03  # of the newest step in the model's `error`, which has no floor as the filter's noise has

_MIN_TOKEN_SHARE_OF_STEP = 0.05  # Tokens that take less, as after a cache hit, say nothing about their cost.
# A small chunk can hide behind the reading of the weights, and must not make a large one look free.
_HALVING_TOKENS = 128  # that steps without streams must have had for `token_seconds` to halve
_MIN_TOKEN_SHARE = 0.5  # of its value at start-up, or of the best time per token of a whole step

_MIN_TIMED_SECONDS, _MAX_TIMINGS = 0.05, 8  # for each size of step, at start-up
_COMPUTE_BOUND_SECONDS = 0.05  # a step this long is bound by arithmetic, not by reading the weights or by launches
# The position at which attention doubles a token's cost: about 3,000 in small models and 50,000 in large ones.
_ASSUMED_DOUBLING_TOKENS = 8192
_PLAUSIBLE_DOUBLING_TOKENS = 2048
_MIN_DOUBLING_TOKENS = 512

_MIN_ALLOWANCE_SECONDS = 5.0
_ALLOWED_SLOWDOWN = 20

_STEP, _TOKEN, _ATTENTION = 0, 1, 3  # among the fields of a StepCostModel


def allowance(step_cost: StepCostModel, plans: list[StepPlan]) -> float:
    """The seconds after which these steps count as stuck. No working step comes near, even on a contended core."""
    # The cost of attention may not have been measured yet.
    attention = max(step_cost.attention_seconds, step_cost.token_seconds / _MIN_DOUBLING_TOKENS)
    usual = len(plans) * (step_cost.step_seconds + step_cost.chunk_seconds)
    for segment in (segment for plan in plans for segment in plan.segments):
        count, end = len(segment.tokens), segment.start + len(segment.tokens)
        usual += count * (step_cost.token_seconds + end * attention) + segment.start * step_cost.context_seconds
    return _MIN_ALLOWANCE_SECONDS + _ALLOWED_SLOWDOWN * usual + sum(plan.extra_seconds for plan in plans)


class StepCostEstimator:
    """Fits a StepCostModel to measured steps. It keeps the Kalman filter, and the caller keeps the model."""

    def __init__(self) -> None:
        self._filter: KalmanFilter | None = None  # from the first step with a chunk on
        self._noise = _MIN_NOISE**2  # the variance of a step's time, as a share of its square
        self._outliers = 0  # among the latest steps, in a row
        self._streams = 1  # in the latest step that had any
        self._steps_without_chunks = _FILTERED_STEPS
        self._idle_seconds = 0.0  # stands for `step_seconds` in a step that has no streams
        self._best_token_seconds = 0.0
        self._recent_tokens = 0.0  # that `mean_position` stands for

    def updated(self, step_cost: StepCostModel, plan: StepPlan, seconds: float) -> StepCostModel:
        if plan.extra_seconds or seconds <= 0:
            return step_cost
        self._idle_seconds = self._idle_seconds or step_cost.step_seconds
        chunks = [each for each in plan.segments if not each.samples or len(each.tokens) > each.drafts + 1]
        streams = len(plan.segments) - len(chunks)
        if chunks and self._filter and self._steps_without_chunks >= _FILTERED_STEPS:
            self._filter.drift_one(_STEP, step_cost.step_seconds * self._noise**0.5)  # the average has moved it
        self._steps_without_chunks = 0 if chunks else self._steps_without_chunks + 1
        if chunks or (step_cost.step_seconds and self._steps_without_chunks < _FILTERED_STEPS):
            step_cost = self._filtered(step_cost, chunks, streams, seconds)
        else:
            step_cost = self._averaged(step_cost, streams, seconds)
        self._streams = streams or self._streams
        return step_cost

    def after_idle(self, step_cost: StepCostModel, first: StepCostModel) -> StepCostModel:
        """Forget slowdowns since start-up. Otherwise a worker that looks slow gets no prompts to measure again."""
        self._filter, self._streams, self._idle_seconds = None, 1, 0.0
        speed = min(1.0, first.token_seconds / step_cost.token_seconds) if step_cost.token_seconds else 1.0
        return StepCostModel(
            min(step_cost.step_seconds, first.step_seconds),
            min(step_cost.token_seconds, first.token_seconds),
            min(step_cost.chunk_seconds, first.chunk_seconds),
            speed * step_cost.attention_seconds,
            speed * step_cost.context_seconds,
            step_cost.mean_position,
        )

    def _averaged(self, step_cost: StepCostModel, streams: int, seconds: float) -> StepCostModel:
        """Most steps have no prompt near them, and skip the filter."""
        old = step_cost.step_seconds or seconds
        limit = _MAX_SLOWDOWN * old * max(1, streams / self._streams)
        self._outliers = self._outliers + 1 if seconds > limit else 0
        if self._outliers == 1:
            return step_cost
        return structs.replace(step_cost, step_seconds=old + _STEP_WEIGHT * (min(seconds, limit) - old))

    def _filtered(
        self, step_cost: StepCostModel, chunks: list[SequenceSegment], streams: int, seconds: float
    ) -> StepCostModel:
        tokens = sum(len(each.tokens) for each in chunks)
        pairs = sum(len(each.tokens) * (each.start + len(each.tokens) / 2) for each in chunks)
        work: list[float] = [bool(streams), tokens, bool(chunks), pairs, sum(each.start for each in chunks)]
        costs = list(structs.astuple(step_cost)[: len(work)])
        position = step_cost.mean_position
        if tokens:
            costs[_TOKEN] = costs[_TOKEN] or seconds / tokens
            self._best_token_seconds = min(self._best_token_seconds or costs[_TOKEN], seconds / tokens)
            self._recent_tokens = self._recent_tokens * 0.5 ** (tokens / _POSITION_HALF_LIFE_TOKENS) + tokens
            position += (pairs - tokens * position) / self._recent_tokens
        expected = sum(map(mul, costs, work))
        if not streams:
            self._idle_seconds = min(self._idle_seconds, seconds)
            expected += self._idle_seconds

        relative_rms_error = step_cost.error
        if streams and chunks and expected:
            latest = min(abs(seconds / expected - 1), _MAX_NOISE)
            relative_rms_error = math.sqrt(relative_rms_error**2 + _ERROR_WEIGHT * (latest**2 - relative_rms_error**2))

        kalman = self._drifted(costs, streams)
        error, variance = self._error(kalman, costs, work, seconds, expected or seconds)
        frozen = [] if streams else [_STEP]
        if tokens * costs[_TOKEN] + pairs * costs[_ATTENTION] < _MIN_TOKEN_SHARE_OF_STEP * expected:
            frozen += [_TOKEN, _ATTENTION]
        corrected = [max(0.0, each) for each in kalman.corrected(costs, work, error, variance, frozen)]
        # Raising a cost to zero adds time that no step has shown.
        most = sum(map(mul, costs, work)) + max(0.0, error)
        if (fitted := sum(map(mul, corrected, work))) > most:
            corrected = [each * (most / fitted if used else 1) for each, used in zip(corrected, work, strict=True)]
        step, token, chunk, pair, context = corrected
        least = 0.0 if streams else costs[_TOKEN] * 0.5 ** (tokens / _HALVING_TOKENS)
        token = max(token, least, _MIN_TOKEN_SHARE * self._best_token_seconds)
        return StepCostModel(
            max(step, step_cost.step_seconds / 4), token, chunk, pair, context, position, relative_rms_error
        )

    def _drifted(self, costs: list[float], streams: int) -> KalmanFilter:
        step, token, chunk, attention, context = costs
        pair = max(attention, token / _PLAUSIBLE_DOUBLING_TOKENS)
        deviations = [step / 2, token / 2, max(chunk, step, 16 * token) / 2, pair, max(context, 8 * pair)]
        kalman = self._filter = self._filter or KalmanFilter([deviations[_STEP] / 4, *deviations[1:]])
        kalman.drift_each(deviations, _COST_JUMP if self._outliers > 1 else _COST_DRIFT)
        if kalman.variance(_TOKEN) < token**2:
            kalman.drift_together(costs, _SPEED_DRIFT)
        if streams:
            kalman.drift_one(_STEP, step * (_STEP_DRIFT + abs(streams - self._streams) / (streams + self._streams)))
        return kalman

    def _error(
        self, kalman: KalmanFilter, costs: list[float], work: list[float], seconds: float, expected: float
    ) -> tuple[float, float]:
        """How much longer than expected the step took, with a lone outlier clipped, and the variance of that."""
        noise = self._noise * expected**2
        error, variance = seconds - expected, kalman.variance_of_sum(work) + noise
        surprise = min(error**2 / variance, _OUTLIER_DEVIATIONS**2)
        self._noise = min(max(self._noise * (1 + _NOISE_WEIGHT * (surprise - 1)), _MIN_NOISE**2), _MAX_NOISE**2)
        # A freeze only ever makes a step longer, so a short one needs less to stand out.
        outlier = surprise == _OUTLIER_DEVIATIONS**2 or seconds < expected / 2
        self._outliers = self._outliers + 1 if outlier else 0
        if self._outliers == 1:  # It may be a freeze. If it is not, the next step will say so.
            return math.copysign(min(abs(error), noise**0.5), error), variance
        if self._outliers:
            kalman.drift_together(costs, _SPEED_JUMP)
            error, variance = min(error, (_MAX_SLOWDOWN - 1) * expected), kalman.variance_of_sum(work) + noise
        return error, variance


def initial_step_cost(runner: StepRunner, page_size: int, max_tokens: int, cache_groups: int = 1) -> StepCostModel:
    """Time a few steps on the pool's first pages, so that the first request is placed as well as any."""

    greedy = SequenceParams(SamplingParams(temperature=0))

    def timed(tokens: int, samples: bool = False) -> float:
        pages, started = [list(range(-(-tokens // page_size)))] * cache_groups, time.perf_counter()
        runner.launch(StepPlan([SequenceSegment(0, 0, [0] * tokens, pages, samples, params=greedy)]))()
        return time.perf_counter() - started

    def fastest(tokens: int, samples: bool = False) -> float:
        """Short steps are timed more often, since one preemption multiplies their time."""
        times = [timed(tokens, samples), timed(tokens, samples)]  # The first may be cold.
        while len(times) < _MAX_TIMINGS and len(times) * min(times) < _MIN_TIMED_SECONDS:
            times.append(timed(tokens, samples))
        return min(times)

    step = fastest(1, samples=True)  # A prefill worker has no streams, so it never measures this again.
    tokens = min(FEWEST_TIMED_TOKENS, max_tokens)
    seconds = shortest = fastest(tokens)
    while seconds < _COMPUTE_BOUND_SECONDS and 2 * tokens <= max_tokens:
        tokens *= 2
        seconds = fastest(tokens)
    runner.launch(StepPlan([], finished=[0]))()
    token, chunk = split_cost(step, shortest, seconds, tokens)
    return StepCostModel(step, token, chunk, token / _ASSUMED_DOUBLING_TOKENS)


def split_cost(step: float, shortest: float, longest: float, tokens: int) -> tuple[float, float]:
    """`token_seconds` and `chunk_seconds`, from the times of a chunk of FEWEST_TIMED_TOKENS and of one of `tokens`."""
    more = tokens - FEWEST_TIMED_TOKENS
    slope = (longest - shortest) / more if more > 0 else (longest - step) / tokens
    token = min(max(slope, longest / tokens / 4), longest / tokens)
    return token, max(0.0, longest - step - tokens * token)
