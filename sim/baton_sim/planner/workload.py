"""Chooses the requests that each layout is simulated on: enough to show a growing queue, and few enough to be quick."""

import random
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

from baton.config.spec import ROLES, PoolSpec, Role
from baton.utils.errors import BatonError
from baton_sim.planner.profile import Profile, ProfiledCosts, attended_tokens
from baton_sim.planner.traces import BLOCK_TOKENS, TraceRequest, spread

MIN_REQUESTS, MAX_REQUESTS = 400, 20_000  # that are simulated
MAX_TOO_LONG_SHARE = 0.1
_TARGETS = 5  # The measured period is this many TTFT targets, plus the lifetime of a request.
_SHIFT_RATIO = 1.25  # A role's own peak is simulated if it has so much more work there than in the busiest stretch.
_TRIED_CHUNKS = 4  # sizes, each half the last


@dataclass(frozen=True)
class Workload:
    requests: list[TraceRequest]
    measured: range  # Those before fill the pool, and those after keep it full.
    steady_state: bool = False  # The load is meant to continue for ever.
    too_long: int = 0  # requests of the trace that were left out, since no worker would take their prompts
    peaks: dict[Role, "Workload"] = field(default_factory=dict)  # other stretches, in which one role has far more work

    @property
    def stretches(self) -> list["Workload"]:
        return [self, *self.peaks.values()]

    @property
    def seconds(self) -> float:
        """The time over which the measured requests arrive."""
        return self.requests[self.measured[-1]].seconds - self.requests[self.measured[0]].seconds


class LatencyEstimator:
    """Estimates latencies without queueing. It only guides what is simulated, and decides no result."""

    def __init__(self, spec: PoolSpec, profile: Profile) -> None:
        assert spec.targets.first_token_ms and spec.targets.inter_token_ms
        self.ttft_target, self.itl_target = spec.targets.first_token_ms / 1000, spec.targets.inter_token_ms / 1000
        self.costs = {role: ProfiledCosts(profile.worker(role)) for role in ROLES}
        self.batch_tokens = {
            role: spec.workers(role).engine.max_batch_tokens or profile.worker(role).batch_tokens for role in ROLES
        }
        self.context = min(profile.worker(role).context_limit(self.batch_tokens[role]) for role in ROLES)
        self._spec, self._decode = spec, profile.decode

    def prompt(self, request: TraceRequest, cached: int = 0) -> float:
        """The seconds to prefill the request on an idle prefill worker."""
        return self.costs["prefill"].prompt(cached, request.tokens_in, self.batch_tokens["prefill"])

    def full_step(self, requests: list[TraceRequest]) -> tuple[int, float]:
        """The most streams of these requests that a decode worker holds within the target, and their step's time."""
        held = sum(each.tokens_out * (each.tokens_in + each.tokens_out / 2) for each in requests)
        context = attended_tokens(self._decode.windows, held / sum(each.tokens_out for each in requests))
        step = self.costs["decode"].step
        limit = self._decode.request_limit(self._spec.decode.engine.max_requests)
        most = max(1, min(limit, int(self._decode.kv_tokens / context)))
        streams = max(1, bisect_left(range(1, most + 1), self.itl_target, key=lambda each: step(each, each * context)))
        return streams, step(streams, streams * context)

    def lifetime(self, requests: list[TraceRequest]) -> float:
        """The seconds to decode an average request on a full worker."""
        return self.full_step(requests)[1] * sum(each.tokens_out for each in requests) / len(requests)

    def cached(self, requests: list[TraceRequest]) -> list[int]:
        """The cached tokens of each prompt, if one prefix cache kept everything."""
        seen, found = set[int](), []
        for each in requests if self._spec.prefill.engine.prefix_cache or self._spec.decode.engine.prefix_cache else ():
            found.append(min(each.tokens_in - 1, BLOCK_TOKENS * len(seen.intersection(each.blocks))))
            seen.update(each.blocks)
        return found or [0] * len(requests)

    def chunks(self) -> list[int]:
        """The values of maxBatchTokens that may suit a colocated worker, the likeliest first."""
        default, step = self._decode.batch_tokens, self.costs["decode"].step
        sizes = [size for size in (8 << power for power in range(14)) if size < default] + [default]
        within = [size for size in sizes if step(1, 0, [(0, size - 1)]) <= self.itl_target] or sizes[:1]
        near = sizes[: len(within) + 1][-_TRIED_CHUNKS:]
        return list(dict.fromkeys([within[-1], *reversed(near), self.batch_tokens["decode"]]))


def steady(rate: float, tokens_in: int, tokens_out: int, estimator: LatencyEstimator) -> Workload:
    """Poisson arrivals of requests that all have the same lengths."""
    if (tokens := tokens_in + tokens_out) > estimator.context:
        raise BatonError(f"A prompt and its answer have {tokens} tokens, and a worker holds {estimator.context}")
    lifetime = estimator.lifetime([TraceRequest(0, tokens_in, tokens_out)])
    lead = round(rate * lifetime) + 1
    count = min(max(MIN_REQUESTS, round(rate * _measured_seconds(estimator, lifetime))), MAX_REQUESTS - 2 * lead)
    _require_enough(count >= lead)
    requests = poisson(rate, count + 2 * lead, tokens_in, tokens_out)
    return Workload(requests, range(lead, lead + count), steady_state=True)


def poisson(rate: float, count: int, tokens_in: int, tokens_out: int, seed: int = 0) -> list[TraceRequest]:
    rng = random.Random(seed)
    return sorted(TraceRequest(rng.uniform(0, count / rate), tokens_in, tokens_out) for _ in range(count))


def busiest(trace: list[TraceRequest], rate: float | None, estimator: LatencyEstimator) -> Workload:
    """The period of a trace that brings the most work, with each role's own peak if the load shifts between them.

    With a rate, the trace's times are first scaled to that average.
    """
    even = spread(trace)
    scale = (len(even) - 1) / rate / (even[-1].seconds - even[0].seconds) if rate else 1
    requests = [
        TraceRequest(scale * at, max(1, tokens_in), max(1, min(tokens_out, estimator.context - tokens_in)), blocks)
        for at, tokens_in, tokens_out, blocks in even
        if tokens_in < estimator.context
    ]
    if (too_long := len(trace) - len(requests)) > MAX_TOO_LONG_SHARE * len(trace):
        raise BatonError(
            f"{too_long:,} of the trace's {len(trace):,} prompts are too long: "
            f"a worker holds {estimator.context} tokens. See model.maxContextTokens and engine.kvCacheTokens."
        )
    times, lifetime = [each.seconds for each in requests], estimator.lifetime(requests)
    seconds = max(_measured_seconds(estimator, lifetime), MIN_REQUESTS * (times[-1] - times[0]) / len(times))
    streams, step = estimator.full_step(requests)
    before: dict[Role, list[float]] = {
        "prefill": [0.0, *accumulate(map(estimator.prompt, requests, estimator.cached(requests)))],
        "decode": [0.0, *accumulate(each.tokens_out * step / streams for each in requests)],
    }

    def work(role: Role, stretch: range) -> float:
        return before[role][stretch.stop] - before[role][stretch.start]

    stretches = [range(first, bisect_left(times, at + seconds, first + 1)) for first, at in enumerate(times)]
    if len(requests) <= 2 * MIN_REQUESTS:
        stretches = [range(len(requests))]
    peak = max(stretches, key=lambda each: work("prefill", each) + work("decode", each))
    own = {role: max(stretches, key=partial(work, role)) for role in ROLES}
    shifted = [role for role in ROLES if work(role, own[role]) > _SHIFT_RATIO * work(role, peak)]
    peaks = {role: _around(own[role], requests, lifetime) for role in shifted}
    return replace(_around(peak, requests, lifetime), too_long=too_long, peaks=peaks)


def _around(peak: range, requests: list[TraceRequest], lifetime: float) -> Workload:
    """These requests, with those before and after them that run at the same time."""
    times = [each.seconds for each in requests]
    first, end = bisect_left(times, times[peak.start] - lifetime), bisect_left(times, times[peak[-1]] + lifetime)
    if any(each.blocks for each in requests):
        first = min(first, max(0, peak.start - MIN_REQUESTS))  # They fill the caches.
    end, lead = min(max(end, peak.stop), first + MAX_REQUESTS), peak.start - first
    _require_enough(end >= peak.stop or 3 * lead <= MAX_REQUESTS)
    return Workload(requests[first:end], range(lead, min(peak.stop, end) - first))


def _measured_seconds(estimator: LatencyEstimator, lifetime: float) -> float:
    return _TARGETS * estimator.ttft_target + lifetime


def _require_enough(enough: bool) -> None:
    if not enough:
        raise BatonError(
            f"So many requests would run at once that {MAX_REQUESTS:,} cannot show how a pool fares. "
            "Plan for a part of the load, with a lower --rate."
        )
