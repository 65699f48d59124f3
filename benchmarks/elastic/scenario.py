"""The workers, targets and loads that every layout is given."""

import math
import random
from dataclasses import dataclass

from msgspec import structs

from baton.config.spec import PoolSpec
from baton_sim.planner.profile import PROFILE_VERSION, Profile, ProfiledCosts, WorkerProfile
from baton_sim.planner.traces import TraceRequest

WORKERS = 16
TARGETS = {"firstTokenMs": 1000, "interTokenMs": 30}  # as in examples/gpu-rdma.yaml
MAX_REQUESTS = 256  # on one worker, which is the default

# Llama-8B in bfloat16. Its steps are fitted to the H100 figures in docs/reference/benchmarks.md. Writes are assumed.
H100 = WorkerProfile(
    hardware="H100",
    gpus=1,
    cores=4,
    kv_tokens=440_000,
    context_tokens=32_768,
    batch_tokens=8192,
    page_size=16,
    kv_bytes_per_token=131_072,
    streams={1: 0.00571, 16: 0.00588, 64: 0.00603, 256: 0.00837},
    chunks={1: 0.00571, 64: 0.00603, 256: 0.00866, 2048: 0.0474, 8192: 0.1897},
    draws={1: 0.0, 256: 0.00015},
    context_seconds=4.53e-8,
    attention_seconds=7.6e-10,
    jitter=0.03,
    write_seconds=0.0001,
    write_bytes_per_second=20e9,
)

# Mean tokens in and out: of Azure's code trace of 2023, and of ShareGPT as the vLLM paper gives it.
LENGTHS = {"prefill-heavy": (2048, 28), "decode-heavy": (161, 338)}
PHASES = [("prefill-heavy", 5.0), ("decode-heavy", 15.0), ("prefill-heavy", 10.0)]  # a shift each way
_SPREAD = 0.6  # the standard deviation of the logarithm of a length
_TRACE_LEAD_SECONDS, _TRACE_SECONDS = 5.0, 10.0
TAIL_SECONDS = 2.0  # The load goes on for so long after the last measured request. Then the run ends.


@dataclass(frozen=True)
class Traffic:
    requests: list[TraceRequest]
    phases: list[str | None]  # of each request, or None if it is not measured


@dataclass(frozen=True)
class Scenario:
    """A load of 1 would keep every worker busy, if each ran only whole prefill steps and full decode batches."""

    group: int  # Requests arrive and are routed in groups of so many equal ones, each simulated as one.
    seed: int
    trace: list[TraceRequest] | None = None  # With none, the load shifts between prompts and answers.

    @property
    def spec(self) -> PoolSpec:
        role = {"engine": {"maxRequests": MAX_REQUESTS // self.group}}
        return PoolSpec.model_validate({"model": {"source": "x"}, "prefill": role, "decode": role, "targets": TARGETS})

    @property
    def profile(self) -> Profile:
        """An H100 on which each token stands for a group's. So steps and transfers take as long as the group's do."""
        group = self.group

        def points(seconds: dict[int, float]) -> dict[int, float]:
            return {max(1, count // group): each for count, each in seconds.items()}

        worker = structs.replace(
            H100,
            kv_tokens=H100.kv_tokens // group,
            batch_tokens=H100.batch_tokens // group,
            kv_bytes_per_token=H100.kv_bytes_per_token * group,
            streams=points(H100.streams),
            chunks=points(H100.chunks),
            draws=points(H100.draws),
            context_seconds=H100.context_seconds * group,
            attention_seconds=H100.attention_seconds * group,
        )
        return Profile(version=PROFILE_VERSION, settings={}, decode=worker)

    def traffic(self, load: float) -> Traffic:
        return self._steady(self.trace, load) if self.trace else self._shifting(load)

    def rate(self, load: float) -> float:
        """The measured requests a second, with every member of a group counted."""
        seconds = _TRACE_SECONDS if self.trace else sum(each for _, each in PHASES)
        return self.group * sum(map(bool, self.traffic(load).phases)) / seconds

    def _shifting(self, load: float) -> Traffic:
        """Poisson arrivals. Each phase brings the same work a second, so only the mix changes."""
        traffic, start = Traffic([], []), 0.0
        for number, (name, seconds) in enumerate([*PHASES, (PHASES[-1][0], TAIL_SECONDS)]):
            rng, at = random.Random(f"{self.seed} {number}"), start
            rate = load * WORKERS / worker_seconds(*LENGTHS[name]) / self.group
            while (at := at + rng.expovariate(rate)) < start + seconds:
                lengths = (math.ceil(each * rng.lognormvariate(-(_SPREAD**2) / 2, _SPREAD)) for each in LENGTHS[name])
                traffic.requests.append(TraceRequest(at, next(lengths), next(lengths)))
                traffic.phases.append(name if number < len(PHASES) else None)
            start += seconds
        return traffic

    def _steady(self, trace: list[TraceRequest], load: float) -> Traffic:
        """Requests that are drawn from the whole trace, with Poisson arrivals.

        Its own order and times are of no use: sped up to this pool's rate, a drift over minutes would become a burst.
        """
        rng, traffic, at = random.Random(self.seed), Traffic([], []), 0.0
        work = sum(worker_seconds(each.tokens_in, each.tokens_out) for each in trace) / len(trace)
        rate, end = load * WORKERS / work / self.group, _TRACE_LEAD_SECONDS + _TRACE_SECONDS + TAIL_SECONDS
        while (at := at + rng.expovariate(rate)) < end:
            each = rng.choice(trace)
            traffic.requests.append(TraceRequest(at, max(1, each.tokens_in), max(1, each.tokens_out)))
            traffic.phases.append("trace" if 0 <= at - _TRACE_LEAD_SECONDS < _TRACE_SECONDS else None)
        return traffic


_COSTS = ProfiledCosts(H100)


def worker_seconds(tokens_in: int, tokens_out: int) -> float:
    """A request's share of whole prefill steps and of full decode batches."""
    prompt = tokens_in * H100.chunks[H100.batch_tokens] / H100.batch_tokens + H100.attention_seconds * tokens_in**2 / 2
    step = _COSTS.step(MAX_REQUESTS, MAX_REQUESTS * (tokens_in + tokens_out / 2))
    return prompt + tokens_out * step / MAX_REQUESTS
