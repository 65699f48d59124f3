"""The step cost model. The scheduler sizes chunks by it, and routers place prompts by it.

A step that decodes the running streams and prefills a chunk of n prompt tokens, from position p on, takes

    step_seconds + chunk_seconds + p * context_seconds + n * (token_seconds + (p + n / 2) * attention_seconds)
"""

import math
from collections.abc import Collection

from msgspec import Struct

NO_TARGET = 0.0
"""The ITL target of a stream that has none. Its steps may then take twice as long as a decode-only step."""

_MIN_BUDGET, _MAX_BUDGET = 0.6, 0.85
_BUDGET_DEVIATIONS = 6  # One step over the target spoils a whole answer, and real errors have a long tail.
INITIAL_ERROR = (1 / _MIN_BUDGET - 1) / _BUDGET_DEVIATIONS
_MIN_PREFILL_SHARE = 0.1  # of a step's time, so that prefill progresses however tight the target is


class StepCostModel(Struct, frozen=True):
    """The terms of the formula above. A term is 0 until it has been measured."""

    step_seconds: float = 0.0  # a decode-only step
    token_seconds: float = 0.0  # each prompt token, without attention
    chunk_seconds: float = 0.0  # added to a step that has any prompt tokens, however few
    attention_seconds: float = 0.0  # each pair of a prompt token and a token before it
    context_seconds: float = 0.0  # each token of KV that a chunk reads, however short the chunk is
    mean_position: float = 0.0  # the mean position of recently prefilled tokens
    error: float = INITIAL_ERROR  # the relative RMS error of the formula, in recent steps with streams and chunks

    @property
    def itl_budget_fraction(self) -> float:
        """The fraction of an ITL target to plan a step for, which is 1 / (1 + 6 * error) within bounds."""
        return min(max(1 / (1 + _BUDGET_DEVIATIONS * self.error), _MIN_BUDGET), _MAX_BUDGET)

    @property
    def mean_token_seconds(self) -> float:
        """The cost of a token whose position is unknown, such as one in a queue."""
        return self.token_seconds_at(self.mean_position)

    def token_seconds_at(self, position: float) -> float:
        return self.token_seconds + position * self.attention_seconds

    def span_seconds(self, start: int, count: int) -> float:
        """The cost of `count` prompt tokens from position `start` on, without the fixed cost of their steps."""
        return count * self.token_seconds_at(start + count / 2)

    def fixed_seconds(self, start: int) -> float:
        """What a chunk at position `start` adds to a step, whatever its size."""
        return self.chunk_seconds + start * self.context_seconds

    def tokens_after(self, start: int, seconds: float) -> int:
        """The most tokens from position `start` on whose `span_seconds` is within `seconds`."""
        return _solve(self.token_seconds_at(start), self.attention_seconds, seconds)

    def tokens_before(self, end: int, seconds: float) -> int:
        """The most tokens that end at position `end` and are within `seconds`. It exceeds `end` if all of them are."""
        if (spare := seconds - self.span_seconds(0, end)) >= 0:
            return end + _solve(self.token_seconds_at(end), 0, spare)
        return _solve(self.token_seconds_at(end), -self.attention_seconds, seconds)

    def allows_chunks(self, itl_target: float, start: int) -> bool:
        """Whether streams with this ITL target, in seconds, can share a step with a chunk at position `start`."""
        if itl_target == NO_TARGET:
            return True
        return self.step_seconds < min(self.itl_budget_fraction * itl_target, itl_target - self.fixed_seconds(start))

    def prompt_seconds_within(self, itl_target: float, start: int) -> float:
        """The time that a step may spend on prompt tokens, beyond its streams and the chunk's fixed cost.

        A smaller chunk pays the same fixed cost. So the tokens get at least as much time as that cost, even beyond
        the budget, while they take no more than half of what is left of the target.
        """
        fixed = self.fixed_seconds(start)
        taken = self.step_seconds + fixed
        budget, limit = self.itl_budget_fraction * itl_target, itl_target
        if itl_target == NO_TARGET:
            budget, limit = 2 * self.step_seconds, math.inf
        return max(budget - taken, min(fixed, (limit - taken) / 2), _MIN_PREFILL_SHARE * taken)


class ChunkBudget:
    """Sizes the prefill chunks of one step, so that the step meets the ITL target of each of its streams."""

    __slots__ = ("_itl_targets", "_seconds", "_step_cost")

    def __init__(self, step_cost: StepCostModel, itl_targets: Collection[float]) -> None:
        self._step_cost, self._itl_targets = step_cost, itl_targets
        self._seconds: float | None = None  # the time that is left, once the step has a chunk

    def take(self, start: int, count: int) -> int:
        """How many of `count` tokens from position `start` on fit. The step's first chunk gets at least one."""
        if not self._itl_targets:
            return count
        step_cost = self._step_cost
        if self._seconds is None:
            least, seconds = 1, min(step_cost.prompt_seconds_within(each, start) for each in self._itl_targets)
        else:
            least, seconds = 0, self._seconds - start * step_cost.context_seconds
        fitting = max(least, step_cost.tokens_after(start, seconds))
        self._seconds = seconds - step_cost.span_seconds(start, count)
        return min(count, fitting)


def _solve(first: float, growth: float, seconds: float) -> int:
    """The largest n with n * (first + growth * n / 2) <= seconds, or 0 if nothing has been measured."""
    if seconds <= 0 or not first:
        return 0
    return int(2 * seconds / (first + math.sqrt(max(0.0, first * first + 2 * growth * seconds))))
