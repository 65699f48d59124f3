"""The requests that every layout is tried on: enough to show a queue that grows, and few enough to try many."""

import random
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

from baton.config.spec import ROLES, PoolSpec
from baton.utils.errors import BatonError
from baton_sim.planner.profile import Profile, ProfiledCosts
from baton_sim.planner.traces import BLOCK_TOKENS, TraceRequest, spread

LEAST_REQUESTS, MAX_REQUESTS = 400, 20_000  # that are simulated
MAX_UNFIT_SHARE = 0.1
_TARGETS, _LIFETIMES = 5, 1  # so many first-token targets and answers' durations are judged
_TRIED_CHUNKS = 4  # sizes, each half the last


@dataclass(frozen=True)
class Workload:
    requests: list[TraceRequest]
    judged: range  # Those before fill the pool, and those after keep it full.
    endless: bool = False  # it stands for a load that never lets up
    unfit: int = 0  # requests of the trace that were left out, since no worker would take their prompts

    @property
    def seconds(self) -> float:
        """That the judged requests take to come."""
        return self.requests[self.judged[-1]].seconds - self.requests[self.judged[0]].seconds


class LatencyEstimator:
    """What a profile says of requests with no queue. It chooses what is simulated, and never whether that meets."""

    def __init__(self, spec: PoolSpec, profile: Profile) -> None:
        assert spec.targets.first_token_ms and spec.targets.inter_token_ms
        self.first_token, self.inter_token = spec.targets.first_token_ms / 1000, spec.targets.inter_token_ms / 1000
        self.costs = {role: ProfiledCosts(profile.worker(role)) for role in ROLES}
        self.batch_tokens = {
            role: spec.workers(role).engine.max_batch_tokens or profile.worker(role).batch_tokens for role in ROLES
        }
        self.context = min(min(each.context_tokens, each.kv_tokens) for each in map(profile.worker, ROLES))
        self._spec, self._decode = spec, profile.decode

    def prompt(self, request: TraceRequest, cached: int = 0) -> float:
        """Its seconds on a prefill worker."""
        return self.costs["prefill"].prompt(cached, request.tokens_in, self.batch_tokens["prefill"])

    def full_step(self, requests: list[TraceRequest]) -> tuple[int, float]:
        """The most streams of these requests that a decode worker holds within the target, and their step's time."""
        held = sum(each.tokens_out * (each.tokens_in + each.tokens_out / 2) for each in requests)
        context, step = held / sum(each.tokens_out for each in requests), self.costs["decode"].step
        most = max(1, min(self._spec.decode.engine.max_requests, int(self._decode.kv_tokens / context)))
        streams = max(1, bisect_left(range(1, most + 1), self.inter_token, key=lambda each: step(each, each * context)))
        return streams, step(streams, streams * context)

    def lifetime(self, requests: list[TraceRequest]) -> float:
        """Of an average answer on a full worker."""
        return self.full_step(requests)[1] * sum(each.tokens_out for each in requests) / len(requests)

    def cached(self, requests: list[TraceRequest]) -> list[int]:
        """Of each prompt, if one cache kept everything."""
        seen, found = set[int](), []
        for each in requests if self._spec.prefill.engine.prefix_cache or self._spec.decode.engine.prefix_cache else ():
            found.append(min(each.tokens_in - 1, BLOCK_TOKENS * len(seen.intersection(each.blocks))))
            seen.update(each.blocks)
        return found or [0] * len(requests)

    def chunks(self) -> list[int]:
        """The values of maxBatchTokens that may suit a colocated worker, the likeliest first."""
        default, step = self._decode.batch_tokens, self.costs["decode"].step
        sizes = [size for size in (8 << power for power in range(14)) if size < default] + [default]
        within = [size for size in sizes if step(1, 0, [(0, size - 1)]) <= self.inter_token] or sizes[:1]
        near = sizes[: len(within) + 1][-_TRIED_CHUNKS:]
        return list(dict.fromkeys([within[-1], *reversed(near), self.batch_tokens["decode"]]))


def steady(rate: float, tokens_in: int, tokens_out: int, sums: LatencyEstimator) -> Workload:
    """Arrivals at random, and lengths all alike."""
    if tokens_in + tokens_out > sums.context:
        raise BatonError(
            f"A prompt and its answer have {tokens_in + tokens_out} tokens, and a worker holds {sums.context}"
        )
    lifetime = sums.lifetime([TraceRequest(0, tokens_in, tokens_out)])
    lead = round(rate * lifetime) + 1
    count = min(max(LEAST_REQUESTS, round(rate * _judged_seconds(sums, lifetime))), MAX_REQUESTS - 2 * lead)
    _require_enough(count >= lead)
    requests = poisson(rate, count + 2 * lead, tokens_in, tokens_out)
    return Workload(requests, range(lead, lead + count), endless=True)


def poisson(rate: float, count: int, tokens_in: int, tokens_out: int, seed: int = 0) -> list[TraceRequest]:
    draw = random.Random(seed)
    return [
        TraceRequest(at, tokens_in, tokens_out) for at in sorted(draw.uniform(0, count / rate) for _ in range(count))
    ]


def busiest(trace: list[TraceRequest], rate: float | None, sums: LatencyEstimator) -> Workload:
    """The stretch of a trace that brings the most work. With a rate, its times are first scaled to that average."""
    even = spread(trace)
    scale = (len(even) - 1) / rate / (even[-1].seconds - even[0].seconds) if rate else 1
    requests = [
        TraceRequest(scale * at, max(1, tokens_in), max(1, min(tokens_out, sums.context - tokens_in)), blocks)
        for at, tokens_in, tokens_out, blocks in even
        if tokens_in < sums.context
    ]
    if (unfit := len(trace) - len(requests)) > MAX_UNFIT_SHARE * len(trace):
        raise BatonError(
            f"{unfit:,} of the trace's {len(trace):,} prompts are too long: a worker holds {sums.context} tokens. "
            "See model.maxContextTokens and engine.kvCacheTokens."
        )
    times, lifetime = [each.seconds for each in requests], sums.lifetime(requests)
    seconds = max(_judged_seconds(sums, lifetime), LEAST_REQUESTS * (times[-1] - times[0]) / len(times))
    streams, step = sums.full_step(requests)
    works = (
        sums.prompt(each, cached) + each.tokens_out * step / streams
        for each, cached in zip(requests, sums.cached(requests), strict=True)
    )
    before = [0.0, *accumulate(works)]
    stretches = (range(first, bisect_left(times, at + seconds, first + 1)) for first, at in enumerate(times))
    peak = max(stretches, key=lambda each: before[each.stop] - before[each.start])
    if len(requests) <= 2 * LEAST_REQUESTS:
        peak = range(len(requests))
    first, end = bisect_left(times, times[peak.start] - lifetime), bisect_left(times, times[peak[-1]] + lifetime)
    if any(each.blocks for each in requests):
        first = min(first, max(0, peak.start - LEAST_REQUESTS))  # They fill the caches.
    end, lead = min(max(end, peak.stop), first + MAX_REQUESTS), peak.start - first
    _require_enough(end >= peak.stop or 3 * lead <= MAX_REQUESTS)
    return Workload(requests[first:end], range(lead, min(peak.stop, end) - first), unfit=unfit)


def _judged_seconds(sums: LatencyEstimator, lifetime: float) -> float:
    return _TARGETS * sums.first_token + _LIFETIMES * lifetime


def _require_enough(enough: bool) -> None:
    if not enough:
        raise BatonError(
            f"So many requests would run at once that {MAX_REQUESTS:,} cannot show how a pool fares. "
            "Plan for a part of the load, with a lower --rate."
        )
