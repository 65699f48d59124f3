"""Decides how many draft tokens pay, from measured acceptance rates and step costs. It reads no clock.

A step of `n` streams that verifies `d` draft tokens, which took `p` passes of a proposer, takes

    step + d * row + p * draft_pass

A stream whose drafts are each accepted with probability `a` gains a**j tokens from its j-th. So a draft token pays if
that gain is more than the tokens that its time would have given anyway, at the step's rate of tokens a second.
"""

from collections import deque
from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple

from baton.engine.plan import StepTimes

_PRIOR_TRIALS = 4  # what a prior counts for
_MEMORY_TRIALS = 48
_RECENT_STEPS, _RECENT_DIFFERENCES = 5, 15  # Costs are medians of so many, so that a frozen step changes nothing.
_MAX_SAME_SIZE_STEPS = 32  # that may have the same number of draft tokens in a row, once `row` has been measured
_CATCH_UP_TOKENS = 8  # Fewer hide behind the reading of the weights.
_PROBE_SHARE = 0.008  # of the time
_PROBE_SAVINGS_STEPS = 4  # the most that is saved up for probes, in the time of steps


class AcceptanceRate:
    """The chance that a draft token is accepted if those before it were. Recent ones count the most."""

    __slots__ = ("_hits", "_trials")

    def __init__(self) -> None:
        self._hits = self._trials = 0.0

    def rate(self, prior: float) -> float:
        return (self._hits + _PRIOR_TRIALS * prior) / (self._trials + _PRIOR_TRIALS)

    def update(self, accepted: int, drafted: int) -> None:
        """The tokens after the first rejected one say nothing."""
        trials = min(accepted + 1, drafted)
        kept = (1 - 1 / _MEMORY_TRIALS) ** trials
        self._hits, self._trials = self._hits * kept + accepted, self._trials * kept + trials


class DraftCosts(NamedTuple):
    """In seconds. A cost is 0 until it has been measured."""

    step: float = 0.0  # without draft tokens
    row: float = 0.0  # verifying one
    draft_pass: float = 0.0
    catch_up_token: float = 0.0  # for the proposer to read one token that it has not seen


def draft_lengths(costs: DraftCosts, streams: int, rates: Sequence[float], limit: int) -> tuple[list[int], float]:
    """The number of draft tokens for each acceptance rate, and the tokens a second that the step should then give.

    The step has `streams` in all. Each further pass gains less, so the first that does not pay is the last to try.
    """
    if not costs.step:
        return [limit] * len(rates), 0.0
    lengths, tokens, seconds = [0] * len(rates), float(streams), costs.step
    for depth in range(1, limit + 1):
        speed = tokens / seconds
        gains = {at: gain for at, rate in enumerate(rates) if (gain := rate**depth) > costs.row * speed}
        gain, cost = sum(gains.values()), costs.draft_pass + len(gains) * costs.row
        if gain <= cost * speed:
            break
        tokens, seconds = tokens + gain, seconds + cost
        for at in gains:
            lengths[at] = depth
    return lengths, tokens / seconds


def net_gains(rate: float, count: int, cost_in_tokens: float) -> list[float]:
    """What each of `count` draft tokens gains, as long as it pays. `cost_in_tokens` is the cost of one, in tokens."""
    return [gain for depth in range(1, count + 1) if (gain := rate**depth - cost_in_tokens) > 0]


class ProbeBudget:
    """Time for drafts that do not seem to pay. Without them, nothing would show that they have begun to."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def earn(self, step_seconds: float, saved_steps: float) -> None:
        """After each step. What accepted tokens saved counts in full, so a probe that pays is followed by another."""
        earned = step_seconds * (_PROBE_SHARE + saved_steps)
        self._seconds = min(self._seconds + earned, _PROBE_SAVINGS_STEPS * step_seconds)

    def spend(self, seconds: float) -> bool:
        """It may go into debt, so that a probe of any cost is made in time."""
        if self._seconds <= 0:
            return False
        self._seconds -= seconds
        return True


class DraftCostEstimator:
    """Follows DraftCosts over a worker's steps.

    `row` comes from the difference between two steps in a row with the same streams, which cancels changes in the
    machine's speed. It is kept for each power of two of streams, since rows are nearly free only in small steps.
    """

    def __init__(self) -> None:
        self._steps = deque[float](maxlen=_RECENT_STEPS)
        # The zeros outvote the proposer's first passes, which are slow.
        self._passes, self._tokens = (deque([0.0] * (_RECENT_STEPS // 2), _RECENT_STEPS) for _ in range(2))
        self._rows: dict[int, deque[float]] = {}
        self._last = 0, 0, 0.0  # the streams, draft tokens and seconds of the last step
        self._same_size_steps = 0  # steps in a row that had as many draft tokens as the one before

    def costs(self, streams: int, token_seconds: float) -> DraftCosts:
        """`token_seconds`, the cost of a prompt token, stands for `row` until that has been measured."""
        if (size := streams.bit_length()) not in self._rows:
            self._rows[size] = deque([token_seconds] * (_RECENT_DIFFERENCES // 2), _RECENT_DIFFERENCES)
        return DraftCosts(*map(_typical, (self._steps, self._rows[size], self._passes, self._tokens)))

    def should_vary_draft_count(self, streams: int) -> bool:
        """Whether the next step should have fewer draft tokens, since steps that are all alike do not show `row`."""
        measured = len(self._rows[streams.bit_length()]) == _RECENT_DIFFERENCES
        return self._same_size_steps >= (_MAX_SAME_SIZE_STEPS if measured else 1)

    def record_target(self, streams: int, drafts: int, seconds: float) -> None:
        """`streams` is 0 for a step with prompt tokens, which says nothing about these costs."""
        (streams_before, drafts_before, seconds_before), self._last = self._last, (streams, drafts, seconds)
        self._same_size_steps = (
            self._same_size_steps + 1 if (streams, drafts) == (streams_before, drafts_before) and drafts else 0
        )
        if not streams or not (rows := self._rows.get(streams.bit_length())):
            return
        if streams == streams_before and drafts != drafts_before:
            rows.append((seconds - seconds_before) / (drafts - drafts_before))
        # However wrong `row` is, a draft token costs no more than a stream does.
        self._steps.append(max(seconds - drafts * _typical(rows), seconds * streams / (streams + drafts)))

    def record_proposer(self, times: StepTimes, catch_up_tokens: int) -> None:
        if catch_up_tokens >= _CATCH_UP_TOKENS:
            later_passes = (times.draft_passes - 1) * _typical(self._passes)
            self._tokens.append(max(times.draft - later_passes, times.draft / times.draft_passes) / catch_up_tokens)
        else:
            self._passes.append(times.draft / times.draft_passes)


def _typical(recent: deque[float]) -> float:
    return max(0.0, median_high(recent)) if recent else 0.0
