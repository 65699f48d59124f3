"""The workloads, and the figures that are computed from their timings."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any, TypeVar

from baton.utils.errors import BatonError
from benchmarks.harness.servers import Server, cpu_seconds
from benchmarks.loadgen.client import Client, Timing, random_prompt
from benchmarks.reporting.results import Samples, progress

T = TypeVar("T")
Figures = dict[str, float]

TOKENS_IN, TOKENS_OUT = 512, 128
REQUESTS = {"single": 1, "batch": 16}
STREAMS, STREAM_IN, STREAM_OUT = 4, 64, 4000
ARRIVALS, ARRIVAL_IN, ARRIVAL_OUT = 3, 1536, 8
ARRIVAL_PAUSE_SECONDS = 1.0
UNDISTURBED_OUT = 64


def throughput_figures(requests: list[Timing], seconds: float) -> Figures:
    return {
        "out_tok_s": TOKENS_OUT * len(requests) / seconds,
        "ttft_ms": 1000 * median(request.ttft for request in requests),
        "last_ttft_ms": 1000 * max(request.ttft for request in requests),
    }


def mixed_figures(streams: list[Timing], arrivals: list[Timing]) -> Figures:
    """An arrival's stall is the highest ITL of any stream that overlaps its wait for a first token."""
    gaps = [gap for stream in streams for gap in pairwise(stream.chunks)]
    stalls = []
    for arrival in arrivals:
        overlapping = [end - start for start, end in gaps if start < arrival.chunks[0] and end > arrival.sent]
        if not overlapping:
            raise BatonError(
                "mixed: no stream was under way while a long prompt waited, so there is no stall to measure"
            )
        stalls.append(max(overlapping))
    return {
        "stall_ms": 1000 * median(stalls),
        "gap_ms": 1000 * median(end - start for start, end in gaps),
        "ttft_ms": 1000 * median(arrival.ttft for arrival in arrivals),
    }


def undisturbed_figures(streams: list[Timing]) -> Figures:
    """The median ITL while every stream was decoding, so that no prefill ran and the batch was full."""
    first, last = max(stream.chunks[0] for stream in streams), min(stream.chunks[-1] for stream in streams)
    gaps = [end - start for stream in streams for start, end in pairwise(stream.chunks) if first <= start < end <= last]
    return {"undisturbed_gap_ms": 1000 * median(gaps)}


@contextlib.contextmanager
def running(requests: Iterable[Coroutine[Any, Any, T]]) -> Iterator[list[asyncio.Task[T]]]:
    tasks = [asyncio.create_task(request) for request in requests]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()


async def at_once(client: Client, requests: int, tokens_in: int, tokens_out: int) -> list[Timing]:
    with running(client.complete(random_prompt(tokens_in), tokens_out) for _ in range(requests)) as tasks:
        return await asyncio.gather(*tasks)


async def batch_seconds(client: Client, settle_seconds: float) -> float:
    """It returns only after the server has had that long for what it does in the background."""
    start = time.perf_counter()
    await at_once(client, REQUESTS["batch"], TOKENS_IN, TOKENS_OUT)
    seconds = time.perf_counter() - start
    await asyncio.sleep(settle_seconds)
    return seconds


async def cpu_side_by_side(servers: dict[str, Server], settle_seconds: float) -> dict[str, float]:
    """Each server's CPU time for a batch. Run at once, they meet the same drift in the machine's speed."""
    before = {name: cpu_seconds(server.pid) for name, server in servers.items()}
    await asyncio.gather(*(batch_seconds(server.client, settle_seconds) for server in servers.values()))
    return {name: cpu_seconds(server.pid) - before[name] for name, server in servers.items()}


async def _throughput(client: Client, requests: int) -> Figures:
    start = time.perf_counter()
    timings = await at_once(client, requests, TOKENS_IN, TOKENS_OUT)
    return throughput_figures(timings, time.perf_counter() - start)


async def _mixed(client: Client) -> Figures:
    streams, arrivals = [Timing() for _ in range(STREAMS)], []
    with running(client.complete(random_prompt(STREAM_IN), STREAM_OUT, stream) for stream in streams) as tasks:
        for _ in range(ARRIVALS):
            await asyncio.sleep(ARRIVAL_PAUSE_SECONDS)
            arrivals.append(await client.complete(random_prompt(ARRIVAL_IN), ARRIVAL_OUT))
        await _check_none_ended(tasks)
    return mixed_figures(streams, arrivals) | await _undisturbed(client, len(streams[0].chunks))


async def _undisturbed(client: Client, generated: int) -> Figures:
    """The streams of mixed with no arrival, around the context length that they had half way through."""
    context = STREAM_IN + max(0, generated - UNDISTURBED_OUT) // 2
    streams = [Timing() for _ in range(STREAMS)]
    with running(client.complete(random_prompt(context), STREAM_OUT, stream) for stream in streams) as tasks:
        while min(len(stream.chunks) for stream in streams) < UNDISTURBED_OUT:
            await _check_none_ended(tasks)
            await asyncio.sleep(0.1)
    return undisturbed_figures(streams)


async def _check_none_ended(streams: list[asyncio.Task[Timing]]) -> None:
    if ended := [stream for stream in streams if stream.done()]:
        await asyncio.gather(*ended)  # a failure says more than the line below
        raise BatonError(f"mixed: a stream of {STREAM_OUT} tokens ended before the measurement did")


WORKLOADS: dict[str, Callable[[Client], Awaitable[Figures]]] = {
    "single": partial(_throughput, requests=REQUESTS["single"]),
    "batch": partial(_throughput, requests=REQUESTS["batch"]),
    "mixed": _mixed,
}


async def warm_up(client: Client) -> None:
    await at_once(client, requests=2, tokens_in=64, tokens_out=4)


async def measure(client: Client, names: Iterable[str], repeats: int, baseline: Client | None = None) -> Samples:
    """`baseline` is a `baton serve`. It runs single and batch in turn with `client`, so both meet the same drift."""
    samples: Samples = defaultdict(list)
    for each in filter(None, [client, baseline]):
        await warm_up(each)
    for name in names:
        clients = [client, baseline] if baseline and name in REQUESTS else [client]
        for repeat in range(1, repeats + 1):
            progress(f"{name}, {repeat} of {repeats}")
            found = {each: await WORKLOADS[name](each) for each in (clients if repeat % 2 else reversed(clients))}
            if baseline in found:
                found[client]["over_serve"] = found[client]["out_tok_s"] / found[baseline]["out_tok_s"]
            for figure, value in found[client].items():
                samples[name, figure].append(value)
    return dict(samples)
