"""The suite `trace`: goodput, the highest request rate at which 90% of requests meet both of two latency targets.

A request's TTFT runs from when it was due to be sent. Its ITL is the longest time between two successive chunks of its
stream, which is stricter than their mean. A request that fails or does not finish is a miss.
"""

import asyncio
import contextlib
import time
from collections.abc import Sequence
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
MET_AT = "% met at "  # the start of a figure's name, which goes on with the rate


class Latency(NamedTuple):
    first_token_ms: float
    inter_token_ms: float


@dataclass(frozen=True)
class Plan:
    """The defaults take about six minutes with a 135M model on two cores."""

    requests: int
    shrink: int
    max_prompt: int
    rates: Sequence[float]
    tight: Sequence[int]
    loose: Sequence[int]
    chunks: Sequence[int] = (32, 512)


PLANS: dict[Format, Plan] = {
    "azure": Plan(30, 4, 1024, rates=(3.5, 2.75, 2, 1.5), tight=(5000, 75), loose=(3000, 1000)),
    "mooncake": Plan(20, 16, 768, rates=(1.6, 1.2, 0.9, 0.65), tight=(3000, 150), loose=(5000, 1000)),
}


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


async def descend(
    client: Client, requests: list[TraceRequest], plan: Plan, layout: str, targets: dict[str, Latency]
) -> Samples:
    """Try the rates from the highest down, until each target is met: the low ones take longest."""
    samples: Samples = {(f"{name}: {layout}", "goodput"): [0] for name in targets}
    for rate in sorted(set(plan.rates), reverse=True):
        if not (unmet := [name for name in targets if samples[f"{name}: {layout}", "goodput"] == [0]]):
            break
        progress(f"{layout}, {rate:g} requests/s")
        latencies = await replay(client, requests, plan.shrink, rate)
        for name in unmet:
            samples[f"{name}: {layout}", f"{MET_AT}{rate:g}/s"] = [met := met_percent(latencies, targets[name])]
            if met >= GOOD_PERCENT:
                samples[f"{name}: {layout}", "goodput"] = [rate]
        run = f"{layout}, for {' and '.join(targets)}, at {rate:g}/s"
        for index, figure in enumerate(Latency._fields):
            samples[run, figure] = [found[index] for found in latencies if found]
    return samples


async def measure(model: str, requests: list[TraceRequest], plan: Plan) -> Samples:
    targets = {"tight": Latency(*plan.tight), "loose": Latency(*plan.loose)}
    layouts: list[tuple[str, contextlib.AbstractAsyncContextManager[servers.Server], dict[str, Latency]]] = []
    for name, target in targets.items():  # `auto` acts on its targets, so each needs a pool of its own
        aim = {"firstTokenMs": target.first_token_ms, "interTokenMs": target.inter_token_ms}
        layouts.append(("pair, auto", servers.pair(model, "auto", targets=aim), {name: target}))
    layouts.append(("pair, always", servers.pair(model, "always"), targets))
    for chunk in plan.chunks:
        layouts.append((f"colocated, chunks of {chunk}", servers.serve(model, max_batch_tokens=chunk), targets))
    samples: Samples = {}
    for layout, launch, aims in layouts:
        async with launch as server:
            await warm_up(server.client)
            samples |= await descend(server.client, requests, plan, layout, aims)
    return samples


def note(requests: list[TraceRequest], plan: Plan) -> str:
    cut = sum(request.tokens_in == plan.max_prompt for request in requests)
    return (
        f"The first {len(requests)} requests, with lengths divided by {plan.shrink} and {cut} prompts cut to "
        f"{plan.max_prompt} tokens: on average {mean(request.tokens_in for request in requests):.0f} tokens in and "
        f"{mean(request.tokens_out for request in requests):.0f} out. Each rate is run once. Tight is a TTFT of "
        f"{plan.tight[0]} ms and no ITL over {plan.tight[1]} ms; loose is {plan.loose[0]} and "
        f"{plan.loose[1]} ms. Goodput is the highest rate tried at which {GOOD_PERCENT}% of requests meet both, or 0."
    )


def rates_tried(samples: Samples) -> list[float]:
    steps = {figure for _, figure in samples if figure.startswith(MET_AT)}
    return sorted((float(step.removeprefix(MET_AT).removesuffix("/s")) for step in steps), reverse=True)


def rows(samples: Samples) -> list[list[str]]:
    columns = [f"{MET_AT}{rate:g}/s" for rate in rates_tried(samples)]
    layouts = [layout for layout, figure in samples if figure == "goodput"]
    table = [["targets: layout", "goodput, requests/s", *columns]]
    for layout in sorted(layouts, key=lambda layout: not layout.startswith("tight")):
        met = [f"{samples[layout, column][0]:.0f}" if (layout, column) in samples else "" for column in columns]
        at_top = " or more" if not any(met[1:]) and samples[layout, "goodput"][0] else ""
        table.append([layout, f"{samples[layout, 'goodput'][0]:g}{at_top}", *met])
    return table
