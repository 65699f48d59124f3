"""What a flood costs: a short request's wait beside one, and the router's processor time as it grows.

The model is a two-layer random Llama, so that the figures are those of the queues and not of its arithmetic.
"""

import asyncio
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from baton.api.output.processor import MAX_CONCURRENT_CHOICES
from baton.config.keys import KEYS_VARIABLE
from baton.utils.errors import BatonError
from benchmarks.harness import random_model, servers
from benchmarks.loadgen import flooding
from benchmarks.loadgen.flooding import completion
from benchmarks.reporting.results import Samples

SLOTS, FLOOD, LONG_TOKENS = 256, 2048, 4000
BURSTS = 1000, 10_000
PROBES = 15
PATIENCE_SECONDS = 300
OWN_KEY, OTHER_KEY = "own-key", "other-key"
NOTE = (
    f"A two-layer random Llama on one prefill and one decode worker with {SLOTS} slots. The full batch is {SLOTS - 1} "
    f"streams. A flood is {FLOOD} answers of {LONG_TOKENS} tokens. Bursts are of three-token requests."
)
_TWO_LAYERS = {
    "dtype": "float32",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@asynccontextmanager
async def small_pair(**engine: int) -> AsyncIterator[servers.Server]:
    """It takes OWN_KEY, which the Server's client sends, and OTHER_KEY."""
    keys = {KEYS_VARIABLE: f"{OWN_KEY},{OTHER_KEY}"}
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, keys):
        model = random_model.write_random_model(Path(scratch) / "small", random_model.LLAMA_3_8B | _TWO_LAYERS)
        role = {"replicas": 1, "engine": engine}
        async with servers.up({"model": {"source": str(model)}, "prefill": role, "decode": role}, 2) as server:
            yield server


async def _until_open(server: servers.Server, requests: int) -> None:
    while await server.client.metric("baton_open_requests") != requests:
        await asyncio.sleep(0.1)


async def _running(server: servers.Server) -> int:
    return sum(worker["running"] for worker in await servers.workers(server) if worker["role"] == "decode")


async def _wait_ms(
    server: servers.Server, load: list[dict[str, Any]], key: str, jobs: int, slots: int, probes: int
) -> float:
    """A short request's median TTFT, once that many jobs of the load are open and fill the slots."""
    async with flooding.sent(server.client.url, load, key):
        await _until_open(server, jobs)
        while await _running(server) < min(jobs, slots):
            await asyncio.sleep(0.1)
        await server.client.complete(completion(16, 0)["prompt"], 32)  # The load's prompts are prefilled meanwhile.
        waits = [(await server.client.complete(completion(16, 0)["prompt"], 3)).ttft for _ in range(probes)]
        await _until_open(server, jobs)
    await _until_open(server, 0)
    return 1000 * median(waits)


async def _burst(server: servers.Server, count: int) -> dict[str, float]:
    router = servers.worker_pid(server, "router")
    started, used = time.perf_counter(), servers.cpu_seconds(router)
    statuses = await flooding.statuses(server.client.url, [completion(3, 3) for _ in range(count)], OTHER_KEY)
    if statuses != {200: count}:
        raise BatonError(f"Of {count} requests at once, not all were served: {dict(statuses)}")
    return {"seconds": time.perf_counter() - started, "router_cpu_s": servers.cpu_seconds(router) - used}


async def measure(
    repeats: int, slots: int = SLOTS, flood: int = FLOOD, bursts: tuple[int, int] = BURSTS, probes: int = PROBES
) -> Samples:
    flooding.allow_open_files(max(flood, *bursts) + 1024)
    requests = [completion(16, LONG_TOKENS) for _ in range(flood)]
    batch = completion(16, LONG_TOKENS) | {"prompt": [each["prompt"] for each in requests]}
    loads = {
        "beside a full batch": (requests[: slots - 1], OWN_KEY, slots - 1),
        "beside one flooding request": ([batch], OWN_KEY, min(flood, MAX_CONCURRENT_CHOICES)),
        "beside a flooding key": (requests, OTHER_KEY, flood),
    }
    samples: Samples = defaultdict(list)
    async with small_pair(maxRequests=slots) as server:
        await _burst(server, bursts[0])  # to warm up
        for _ in range(repeats):
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    for name, load in loads.items():
                        samples[name, "ttft_ms"].append(await _wait_ms(server, *load, slots, probes))
                    for count in bursts:
                        for figure, value in (await _burst(server, count)).items():
                            samples[f"{count:,} at once", figure].append(value)
            except TimeoutError:
                raise BatonError(f"The floods were not over within {PATIENCE_SECONDS} s") from None
    return dict(samples)
