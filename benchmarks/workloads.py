"""The workloads, and the figures that are drawn from their timings."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

from baton.core.errors import BatonError
from benchmarks.load import Client, Timing

Figures = dict[str, float]

TOKENS_IN, TOKENS_OUT = 512, 128
BATCH_REQUESTS = 16
STREAMS, STREAM_IN, STREAM_OUT = 4, 64, 4000
ARRIVALS, ARRIVAL_IN, ARRIVAL_OUT = 3, 1536, 8
ARRIVAL_PAUSE_SECONDS = 1.0


def throughput_figures(requests: list[Timing], seconds: float) -> Figures:
    return {
        "out_tok_s": TOKENS_OUT * len(requests) / seconds,
        "ttft_ms": 1000 * median(request.first_token for request in requests),
    }


def mixed_figures(streams: list[Timing], arrivals: list[Timing]) -> Figures:
    """An arrival's stall is the longest gap in any stream that overlaps its wait for a first token."""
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
        "ttft_ms": 1000 * median(arrival.first_token for arrival in arrivals),
    }


@contextlib.contextmanager
def _running(requests: Iterable[Coroutine[Any, Any, Timing]]) -> Iterator[list[asyncio.Task[Timing]]]:
    tasks = [asyncio.create_task(request) for request in requests]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()


async def _at_once(client: Client, requests: int, tokens_in: int, tokens_out: int) -> list[Timing]:
    with _running(client.complete(tokens_in, tokens_out) for _ in range(requests)) as tasks:
        return await asyncio.gather(*tasks)


async def _throughput(client: Client, requests: int) -> Figures:
    start = time.perf_counter()
    timings = await _at_once(client, requests, TOKENS_IN, TOKENS_OUT)
    return throughput_figures(timings, time.perf_counter() - start)


async def _mixed(client: Client) -> Figures:
    streams, arrivals = [Timing() for _ in range(STREAMS)], []
    with _running(client.complete(STREAM_IN, STREAM_OUT, stream) for stream in streams) as tasks:
        for _ in range(ARRIVALS):
            await asyncio.sleep(ARRIVAL_PAUSE_SECONDS)
            arrivals.append(await client.complete(ARRIVAL_IN, ARRIVAL_OUT))
        if ended := [task for task in tasks if task.done()]:
            await asyncio.gather(*ended)  # a failure says more than the line below
            raise BatonError(f"mixed: a stream of {STREAM_OUT} tokens ended before the last long prompt did")
    return mixed_figures(streams, arrivals)


WORKLOADS: dict[str, Callable[[Client], Awaitable[Figures]]] = {
    "single": partial(_throughput, requests=1),
    "batch": partial(_throughput, requests=BATCH_REQUESTS),
    "mixed": _mixed,
}


async def warm_up(client: Client) -> None:
    await _at_once(client, requests=2, tokens_in=64, tokens_out=4)
