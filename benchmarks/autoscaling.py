"""Simulate the autoscaler over a day that is made of a trace, against a pool that is sized for that day's peak."""

import argparse
import heapq
import itertools
import math
import random
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from baton.config.spec import ROLES, PoolSpec, Role
from baton.utils.errors import BatonError
from baton_operator.settings import OperatorSettings
from baton_sim.planner.queueing_model import AutoscalingResult, QueueingPool, WorkerThroughput
from baton_sim.planner.traces import TraceRequest, read_trace

HOUR, DAY = 3600, 86400
SWING = 4
LEAST_MET, MOST_HOURS = 0.95, 0.75
START_SECONDS = 120
MAX_REPLICAS = 200


@dataclass(frozen=True)
class Case:
    name: str
    hardware: WorkerThroughput  # assumed, not measured
    first_token_ms: int
    inter_token_ms: int
    evened: bool = False  # the copies of the trace are spread over its length, which evens out its own swings


_SLOW = WorkerThroughput(3000, 0.020, 0.060, 40_000, START_SECONDS)
CASES = [
    Case("Decode bound by step time", _SLOW, 3000, 50),
    Case("The same, with the trace evened out", _SLOW, 3000, 50, evened=True),
    Case("Decode bound by KV", WorkerThroughput(3000, 0.020, 0.040, 20_000, START_SECONDS), 3000, 50),
    Case("Faster workers, and so fewer", WorkerThroughput(12_000, 0.008, 0.030, 60_000, START_SECONDS), 1000, 20),
]


def day_of(trace: list[TraceRequest], evened: bool, seconds: float = DAY) -> Iterator[TraceRequest]:
    """The trace on a loop: one copy at midnight, and SWING at noon. The last copy is thinned to follow a cosine."""
    first, length = trace[0].seconds, (trace[-1].seconds - trace[0].seconds) * len(trace) / (len(trace) - 1)

    def copy(number: int) -> Iterator[TraceRequest]:
        chance, shift = random.Random(number), number * (length / SWING if evened else 23)
        for lap, each in ((lap, each) for lap in itertools.count() for each in trace):
            if (at := lap * length + each.seconds - first - shift) >= seconds:
                return
            copies = 1 + (SWING - 1) * (1 - math.cos(2 * math.pi * at / seconds)) / 2
            if at >= 0 and chance.random() < copies - number:
                yield TraceRequest(at, max(1, each.tokens_in), max(1, each.tokens_out))

    return heapq.merge(*map(copy, range(SWING)))


def simulate(
    case: Case, requests: Iterator[TraceRequest], seconds: float, counts: dict[Role, int], scaled: bool
) -> AutoscalingResult:
    sizes = {role: {"maxReplicas": MAX_REPLICAS} if scaled else {"replicas": counts[role]} for role in ROLES}
    targets = {"firstTokenMs": case.first_token_ms, "interTokenMs": case.inter_token_ms}
    spec = PoolSpec.model_validate({"model": {"source": "simulated"}, "targets": targets} | dict(sizes.items()))
    stabilization_seconds = OperatorSettings.model_fields["scale_down_seconds"].default
    return QueueingPool(spec, case.hardware, stabilization_seconds, counts).run(requests, seconds)


def smallest_pool(case: Case, requests: list[TraceRequest]) -> dict[Role, int]:
    """The smallest pool that meets the targets for LEAST_MET of these requests, to within a worker of each role."""
    requests = [each._replace(seconds=each.seconds - requests[0].seconds) for each in requests]

    def suffices(counts: dict[Role, int]) -> bool:
        outcome = simulate(case, iter(requests), requests[-1].seconds, counts, scaled=False)
        return outcome.met >= LEAST_MET * outcome.requests

    counts = dict.fromkeys(ROLES, 1)
    while not suffices(counts):
        if (count := 2 * counts["decode"]) > MAX_REPLICAS:
            raise BatonError(f"{case.name}: no pool meets the targets on this trace")
        counts = dict.fromkeys(ROLES, count)
    # The roles shrink in turn, so that neither uses up all the misses that are allowed.
    step = max(1, counts["decode"] // 4)
    while step:
        before = counts
        for role in ROLES:
            if counts[role] > step and suffices(fewer := counts | {role: counts[role] - step}):
                counts = fewer
        step //= 2 if counts is before else 1
    return counts


def study(trace: list[TraceRequest], case: Case, seconds: float = DAY) -> tuple[dict[Role, int], AutoscalingResult]:
    """The pool for the busiest hour, and the autoscaler's day. That starts with the pool for its first hour."""
    tokens = Counter[int]()
    for each in day_of(trace, case.evened, seconds):
        tokens[int(each.seconds // HOUR)] += each.tokens_in + each.tokens_out

    def pool_for(hour: int) -> dict[Role, int]:
        until = itertools.takewhile(lambda each: each.seconds < (hour + 1) * HOUR, day_of(trace, case.evened, seconds))
        return smallest_pool(case, [each for each in until if each.seconds >= hour * HOUR])

    peak = pool_for(tokens.most_common(1)[0][0])
    return peak, simulate(case, day_of(trace, case.evened, seconds), seconds, pool_for(0), scaled=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.autoscaling", description=__doc__)
    parser.add_argument("trace", type=Path, help="in Azure's CSV or Mooncake's JSON lines format")
    try:
        _, trace = read_trace(parser.parse_args(arguments).trace)
        with ProcessPoolExecutor() as processes:
            results = list(processes.map(partial(study, trace), CASES))
    except BatonError as error:
        sys.exit(f"Error: {error}")
    print(f"| Case | Peak pool | Requests | In time ({LEAST_MET:.0%}) | Worker-hours ({MOST_HOURS:.0%}) | Changes |")
    print("|---" * 6 + "|")
    for case, (peak, day) in zip(CASES, results, strict=True):
        met, hours = day.met / day.requests, day.worker_seconds / (DAY * sum(peak.values()))
        cells = [
            case.name,
            f"{peak['prefill']} + {peak['decode']}",
            f"{day.requests:,}",
            f"{met:.1%}{'' if met >= LEAST_MET else ', missed'}",
            f"{hours:.1%}{'' if hours <= MOST_HOURS else ', missed'}",
            len(day.changes),
        ]
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
