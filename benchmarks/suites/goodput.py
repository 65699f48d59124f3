"""The suites `trace` and `shifting`: goodput, the highest request rate at which 90% of requests meet two targets.

A request's TTFT runs from when it was due to be sent. Its ITL is the longest time between two successive chunks of its
stream, which is stricter than their mean. A request that fails or does not finish is a miss.
"""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import mean
from typing import NamedTuple

import aiohttp

from baton.utils.errors import BatonError
from baton_sim.planner.traces import Format, TraceRequest
from benchmarks.harness import servers
from benchmarks.loadgen import traces
from benchmarks.loadgen.client import Client, Timing
from benchmarks.loadgen.workloads import running, warm_up
from benchmarks.reporting.results import Samples, progress

GOOD_PERCENT = 90
DRAIN_SECONDS = 30.0  # after the last arrival; what is still running then is cancelled
RATE_STEP = 1.2
RATE_EXPONENTS = range(-4, 9)  # of RATE_STEP: 0.48 to 4.3 times the first rate
AUTO = "pair, auto"


class Latency(NamedTuple):
    first_token_ms: float
    inter_token_ms: float


@dataclass(frozen=True)
class Plan:
    """The defaults suit a 135M model on two cores."""

    requests: int
    shrink: int
    max_prompt: int
    tight: Sequence[int]
    loose: Sequence[int]
    chunks: Sequence[int] = (32, 512)


PLANS: dict[Format, Plan] = {
    "azure": Plan(80, 4, 1024, tight=(2000, 50), loose=(1000, 500)),
    "mooncake": Plan(40, 16, 768, tight=(2000, 75), loose=(2000, 500)),
}
SHIFTING = Plan(48, 1, 512, tight=(2000, 50), loose=(1000, 500))
SHIFTING_REQUESTS = traces.shifting(SHIFTING.requests, phases=4, prompt_heavy=(512, 8), answer_heavy=(32, 128))


def latency(timing: Timing, due: float) -> Latency:
    longest = max((end - start for start, end in pairwise(timing.chunks)), default=0)
    return Latency(1000 * (timing.chunks[0] - due), 1000 * longest)


def met_percent(latencies: Sequence[Latency | None], target: Latency) -> float:
    met = [found for found in latencies if found and found[0] <= target[0] and found[1] <= target[1]]
    return 100 * len(met) / len(latencies)


async def replay(client: Client, requests: list[TraceRequest], shrink: int, rate: float) -> list[Latency | None]:
    """Send each request when it is due, whatever became of the earlier ones."""
    prompts, start = traces.prompts(requests, shrink), time.perf_counter()

    async def send(request: TraceRequest, prompt: list[int]) -> Latency | None:
        due = start + request.seconds / rate
        await asyncio.sleep(due - time.perf_counter())
        try:
            return latency(await client.complete(prompt, request.tokens_out), due)
        except (BatonError, aiohttp.ClientError) as error:
            progress(f"A request failed: {error}")
            return None

    with running(map(send, requests, prompts)) as tasks:
        done, _ = await asyncio.wait(tasks, timeout=requests[-1].seconds / rate + DRAIN_SECONDS)
    return [task.result() if task in done else None for task in tasks]


def next_step(met: Mapping[int, float], first: int) -> int | None:
    """The step of the rate to try next, given the percent that met the targets at each step so far.

    The search goes up while the targets are met and down while they are not, and ends where that changes.
    """
    step = first
    while step in met:
        good = met[step] >= GOOD_PERCENT
        step += 1 if good else -1
        if step not in RATE_EXPONENTS or (step in met and (met[step] >= GOOD_PERCENT) != good):
            return None
    return step


def crossing(met: Mapping[float, float]) -> float:
    """The rate at which the percent that met the targets first falls below 90, interpolated between two rates."""
    low = 0.0
    for rate in sorted(met):
        if met[rate] < GOOD_PERCENT:
            return low and low + (rate - low) * (met[low] - GOOD_PERCENT) / (met[low] - met[rate])
        low = rate
    return low


@dataclass
class GoodputSearch:
    """One server's goodput under one pair of targets."""

    client: Client
    target: Latency
    first_step: int = 0


async def search_in_turn(
    searches: Mapping[str, GoodputSearch], requests: list[TraceRequest], shrink: int, base_rate: float
) -> dict[str, float]:
    """Each search's goodput. They take turns, so that all meet the same drift. Those of one server share its runs."""
    met: dict[str, dict[int, float]] = {name: {} for name in searches}
    runs: dict[tuple[Client, int], list[Latency | None]] = {}
    unfinished = dict(searches)
    while unfinished:
        for name, search in list(unfinished.items()):
            if (step := next_step(met[name], search.first_step)) is None:
                del unfinished[name]
                continue
            rate = base_rate * RATE_STEP**step
            if (search.client, step) not in runs:
                runs[search.client, step] = await replay(search.client, requests, shrink, rate)
            met[name][step] = met_percent(runs[search.client, step], search.target)
            progress(f"{name}, {rate:.2f} requests/s: {met[name][step]:.0f}% met")
    for name, search in searches.items():  # so that another round is short
        search.first_step = max((step for step in met[name] if met[name][step] >= GOOD_PERCENT), default=min(met[name]))
    return {name: crossing({base_rate * RATE_STEP**step: it for step, it in met[name].items()}) for name in searches}


async def _start_servers(model: str, plan: Plan, stack: contextlib.AsyncExitStack) -> dict[str, GoodputSearch]:
    async def start(launch: contextlib.AbstractAsyncContextManager[servers.Server]) -> Client:
        await warm_up(client := (await stack.enter_async_context(launch)).client)
        return client

    fixed = {"pair, always": await start(servers.pair(model, "always"))}
    for chunk in plan.chunks:
        launch = servers.serve(model, max_batch_tokens=chunk, kv_cache_tokens=2 * servers.PAIR_KV_TOKENS)
        fixed[f"colocated, chunks of {chunk}"] = await start(launch)
    searches: dict[str, GoodputSearch] = {}
    for name, target in ("tight", Latency(*plan.tight)), ("loose", Latency(*plan.loose)):
        aim = {"firstTokenMs": target.first_token_ms, "interTokenMs": target.inter_token_ms}
        clients = {AUTO: await start(servers.pair(model, "auto", targets=aim))} | fixed  # `auto` acts on its targets.
        searches |= {f"{name}: {layout}": GoodputSearch(client, target) for layout, client in clients.items()}
    return searches


async def measure(model: str, requests: list[TraceRequest], plan: Plan, repeats: int) -> Samples:
    samples: Samples = defaultdict(list)
    async with contextlib.AsyncExitStack() as stack:
        searches = await _start_servers(model, plan, stack)
        start = time.perf_counter()
        await replay(list(searches.values())[-1].client, requests, plan.shrink, math.inf)
        base_rate = len(requests) / (time.perf_counter() - start) / RATE_STEP  # just below what one worker can do
        for _ in range(repeats):
            found = await search_in_turn(searches, requests, plan.shrink, base_rate)
            for name, rate in found.items():
                samples[name, "goodput"].append(rate)
            for name in "tight", "loose":
                ours = found.pop(f"{name}: {AUTO}")
                if best := max(rate for layout, rate in found.items() if layout.startswith(name)):
                    samples[name, "auto_over_best"].append(ours / best)
    return dict(samples)


def note(requests: list[TraceRequest], plan: Plan) -> str:
    return (
        f"{len(requests)} requests, with lengths divided by {plan.shrink} and prompts of at most {plan.max_prompt} "
        f"tokens: on average {mean(request.tokens_in for request in requests):.0f} tokens in and "
        f"{mean(request.tokens_out for request in requests):.0f} out. Tight is a TTFT of {plan.tight[0]} ms and no ITL "
        f"over {plan.tight[1]} ms; loose is {plan.loose[0]} and {plan.loose[1]} ms. Rates go in steps of {RATE_STEP}, "
        f"and goodput is interpolated to where {GOOD_PERCENT}% of requests meet both. A layout that misses them at "
        f"{RATE_STEP**RATE_EXPONENTS.start:.2f} times the first rate gets 0."
    )
