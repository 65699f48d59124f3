"""Measures a worker's pace from its own steps. The scheduler sizes chunks by it, and routers place prompts by it."""

import time

from baton.core.job import Sampling
from baton.core.pace import Pace
from baton.engine.plan import Draw, Segment, StepPlan, StepRunner

REST_SECONDS = 5.0  # without work

_STEP_WEIGHT = 0.5  # of the newest step of streams alone
_LEAST_CHUNK_WEIGHT = 0.05
_HALF_LIFE_TOKENS = 256
_TELLING_SECONDS = 0.05  # a step this long is bound by arithmetic, not by reading the weights or by launches

_LEAST_ALLOWANCE_SECONDS = 5.0
_ALLOWED_SLOWDOWN = 20
_DOUBLING_CONTEXT_TOKENS = 512  # at which attention may cost a token as much as all else. Real models need thousands.


def allowance(pace: Pace, plans: list[StepPlan]) -> float:
    """The seconds after which these steps count as stuck. No honest step comes near, even on a contended core."""
    segments = [segment for plan in plans for segment in plan.segments]
    tokens = sum(len(s.tokens) * (1 + (s.start + len(s.tokens)) / _DOUBLING_CONTEXT_TOKENS) for s in segments)
    usual = len(plans) * pace.step_seconds + tokens * pace.token_seconds
    return _LEAST_ALLOWANCE_SECONDS + _ALLOWED_SLOWDOWN * usual + sum(plan.extra_seconds for plan in plans)


def updated(pace: Pace, plan: StepPlan, seconds: float) -> Pace:
    if plan.extra_seconds:
        return pace
    prompts = [len(each.tokens) for each in plan.segments if not each.draw or len(each.tokens) > each.drafts + 1]
    if not prompts:
        return Pace(_blend(pace.step_seconds, seconds, _STEP_WEIGHT), pace.token_seconds)
    if len(prompts) < len(plan.segments):
        seconds = max(seconds - pace.step_seconds, seconds / 10)
    elif pace.token_seconds and seconds < 2 * pace.step_seconds:
        # What a cache hit leaves costs about what any step does, and does not show that tokens have become dearer.
        seconds = min(seconds, pace.token_seconds * sum(prompts))
    weight = max(1 - 0.5 ** (sum(prompts) / _HALF_LIFE_TOKENS), _LEAST_CHUNK_WEIGHT)
    return Pace(pace.step_seconds, _blend(pace.token_seconds, seconds / sum(prompts), weight))


def rested(pace: Pace, first: Pace) -> Pace:
    """A worker that one freeze has made look slow gets no prompts, and so would never measure itself again."""
    return Pace(min(pace.step_seconds, first.step_seconds), min(pace.token_seconds, first.token_seconds))


def first_pace(runner: StepRunner, page_size: int, most_tokens: int) -> Pace:
    """Time a few steps on the pool's first pages, so that the first request is placed as well as any."""

    def timed(tokens: int, draw: Draw | None = None) -> float:
        started = time.perf_counter()
        runner.launch(StepPlan([Segment(0, 0, [0] * tokens, list(range(-(-tokens // page_size))), draw)]))()
        return time.perf_counter() - started

    step = min(timed(1, Draw(Sampling(temperature=0), 0, 0)) for _ in range(2))
    tokens = min(32, most_tokens)
    while (seconds := min(timed(tokens), timed(tokens))) < _TELLING_SECONDS and 2 * tokens <= most_tokens:
        tokens *= 2
    return Pace(step, seconds / tokens)


def _blend(old: float, new: float, weight: float) -> float:
    return old + weight * (new - old) if old else new
