"""Chooses the steps that are timed for a profile, and fits the profile's cost terms to their times."""

import math
from collections.abc import Callable, Iterator
from statistics import fmean, median
from typing import NamedTuple, Self

from baton_sim.planner.evaluate import Latencies
from baton_sim.planner.profile import (
    MAX_SLOWDOWN,
    MIN_SLOWDOWN,
    PiecewiseLinear,
    Slowdown,
    attended_pairs,
    attended_tokens,
)
from baton_sim.planner.replay import RequestTiming

_SHORT_TOKENS = 16  # a context that is short enough for its attention to cost almost nothing
_MIXED_TOKENS = 32
_CORRECTIONS = 6
_LONGEST_STREAMS_SECONDS, _LONGEST_CHUNK_SECONDS = 0.15, 0.5  # Beyond these, time is extrapolated linearly.


class StepShape(NamedTuple):
    """One step to time: some decoding streams, and some prefill chunks."""

    streams: int = 0
    context: int = 0  # the tokens of each stream
    chunks: tuple[tuple[int, int], ...] = ()  # each a start and a length

    @property
    def tokens(self) -> int:
        return self.streams + sum(length for _, length in self.chunks)

    def attended(self, windows: tuple[int, ...]) -> float:
        return self.streams * attended_tokens(windows, self.context)

    def pairs(self, windows: tuple[int, ...]) -> float:
        return sum(attended_pairs(windows, *chunk) for chunk in self.chunks)


class ProbeLimits(NamedTuple):
    """The largest steps that are timed on a worker."""

    streams: int
    batch_tokens: int
    piece: int  # the longest prompt of a probe. A larger step is made of several.
    wide: StepShape  # many streams with long contexts
    deep: StepShape  # a chunk far into its prompt

    @classmethod
    def of(cls, on_gpu: bool, context_tokens: int, kv_tokens: int, batch_tokens: int, requests: int) -> Self:
        streams, context, length, start = (64, 2048, 1024, 6144) if on_gpu else (8, 1024, 64, 1536)
        streams, length = min(streams, _floor_power(requests)), _floor_power(min(length, context_tokens // 4))
        wide = StepShape(streams, max(2 * _SHORT_TOKENS, min(context, context_tokens - 2, kv_tokens // streams - 1)))
        deep = StepShape(chunks=((min(start, context_tokens - length - 1), length),))
        return cls(min(requests, batch_tokens), batch_tokens, min(1024, context_tokens // 2), wide, deep)

    @property
    def tokens(self) -> int:
        """The most tokens of KV that any probe reads."""
        return max(self.wide.streams * (self.wide.context + 256), sum(self.deep.chunks[0]))

    def prompts(self, tokens: int) -> StepShape:
        return StepShape(chunks=tuple((0, min(self.piece, tokens - at)) for at in range(0, tokens, self.piece)))


class CostTerms(NamedTuple):
    """The fitted fields of a WorkerProfile."""

    streams: dict[int, float]
    chunks: dict[int, float]
    draws: dict[int, float]
    context_seconds: float
    attention_seconds: float
    jitter: float


def probes(limits: ProbeLimits, time: Callable[[StepShape], float]) -> list[StepShape]:
    """Choose the probes. Each is run once with `time`, which also warms it up."""

    def up_to(seconds: float, growing: Iterator[StepShape]) -> Iterator[StepShape]:
        for number, probe in enumerate(growing):
            yield probe
            if time(probe) > seconds and number:
                return

    streams = [
        *up_to(_LONGEST_STREAMS_SECONDS, (StepShape(each, _SHORT_TOKENS) for each in _doubling(1, limits.streams)))
    ]
    chunks = [*up_to(_LONGEST_CHUNK_SECONDS, map(limits.prompts, _doubling(4, limits.batch_tokens)))]
    chunk = limits.prompts(_MIXED_TOKENS).chunks
    mixed = [each._replace(chunks=chunk) for each in streams[::2] if each.streams + _MIXED_TOKENS <= chunks[-1].tokens]
    others = [*(mixed or [streams[0]._replace(chunks=chunk)]), *_compared(limits)]
    for probe in others:
        time(probe)
    return list(dict.fromkeys([*streams, *chunks, *others]))


def fit(limits: ProbeLimits, rounds: list[dict[StepShape, list[float]]], windows: tuple[int, ...] = (0,)) -> CostTerms:
    """A round has a few times for each probe. The median over the rounds counts."""
    seconds = {probe: median(fmean(each[probe]) for each in rounds) for probe in rounds[0]}
    narrow, wide, shallow, deep = _compared(limits)
    context = max(0, seconds[wide] - seconds[narrow]) / (wide.attended(windows) - narrow.attended(windows) or math.inf)
    attention = max(0, seconds[deep] - seconds[shallow]) / (deep.pairs(windows) - shallow.pairs(windows))
    bare = {
        probe: max(whole / 2, whole - context * probe.attended(windows) - attention * probe.pairs(windows))
        for probe, whole in seconds.items()
        if probe not in (wide, deep)
    }
    streams = {probe.streams: each for probe, each in bare.items() if not probe.chunks}
    chunks = PiecewiseLinear({probe.tokens: each for probe, each in bare.items() if not probe.streams})
    points, mixed = dict(chunks), [probe for probe in bare if probe.streams and probe.chunks]
    draws = {probe.streams: max(0, bare[probe] - chunks[probe.tokens]) for probe in mixed}
    repeats = [times for each in rounds for times in each.values() if len(times) > 2]
    squared_errors = [math.log(one / median(times)) ** 2 for times in repeats for one in times]
    jitter = round(min(1, math.sqrt(fmean(squared_errors or [0]))), 3)
    return CostTerms(_tidy(streams), _tidy(points), _tidy(draws), _rounded(context), _rounded(attention), jitter)


def fit_slowdown(real: list[RequestTiming], simulate: Callable[[Slowdown], list[RequestTiming]]) -> Slowdown:
    """Find the slowdown with which a simulated burst has the real one's median ITL and highest TTFT."""

    def figures(timings: list[RequestTiming]) -> tuple[float, float]:
        return Latencies.of(timings).itl, max(each.ttft for each in timings)

    found, wanted = Slowdown(), figures(real)
    for _ in range(_CORRECTIONS):
        factors = zip((found.streams, found.chunks), wanted, figures(simulate(found)), strict=True)
        corrected = (factor * theirs / ours for factor, theirs, ours in factors)
        found = Slowdown(*(round(min(MAX_SLOWDOWN, max(MIN_SLOWDOWN, each)), 3) for each in corrected))
    return found


def _compared(limits: ProbeLimits) -> list[StepShape]:
    """The wide and the deep probe, each preceded by the same step with no context."""
    return [limits.wide._replace(context=_SHORT_TOKENS), limits.wide, limits.prompts(limits.deep.tokens), limits.deep]


def _doubling(first: int, last: int) -> Iterator[int]:
    while first < last:
        yield first
        first *= 2
    yield last


def _floor_power(count: int) -> int:
    return 1 << count.bit_length() - 1


def _tidy(points: dict[int, float]) -> dict[int, float]:
    return {count: _rounded(points[count]) for count in sorted(points)}


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")
