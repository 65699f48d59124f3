"""The suite `scale`: a server's time and memory at ten times the usual requests, and ten times the usual prompt."""

import asyncio
import time

from baton.store.weights.source import fetch_model
from benchmarks.harness import servers
from benchmarks.harness.footprint import MB, footprint
from benchmarks.loadgen.workloads import REQUESTS, TOKENS_IN, TOKENS_OUT, at_once, running, warm_up
from benchmarks.reporting.results import Samples, progress

LAYERS = 2
CASES = {
    "1x": (REQUESTS["batch"], TOKENS_IN),
    "10x requests": (10 * REQUESTS["batch"], TOKENS_IN),
    "10x prompt": (REQUESTS["batch"], 10 * TOKENS_IN),
}
MEMORY_INTERVAL_SECONDS = 0.5
NOTE = (
    f"`baton serve` with only the model's first {LAYERS} layers, so that overheads weigh more than usual. "
    f"1x is the workload batch. Each case runs once, on a new server whose KV pool just holds it. Memory is the most "
    f"seen on the host, in samples {MEMORY_INTERVAL_SECONDS} s apart. Attention grows with the square of a prompt."
)


async def measure(model: str) -> Samples:
    overrides = {"num_hidden_layers": LAYERS}
    kv_spec = footprint(fetch_model(model), overrides).kv_spec
    samples: Samples = {}
    for name, (requests, tokens_in) in CASES.items():
        progress(name)
        pages = requests * kv_spec.pages_for(tokens_in + TOKENS_OUT)
        async with servers.serve(
            model, config_overrides=overrides, kv_cache_tokens=pages * kv_spec.page_size
        ) as server:
            await warm_up(server.client)
            sizes: list[int] = []
            with running([_watch_memory(server, sizes)]):
                start = time.perf_counter()
                await at_once(server.client, requests, tokens_in, TOKENS_OUT)
                samples[name, "seconds"] = [time.perf_counter() - start]
            samples[name, "memory_mb"] = [max([*sizes, servers.resident_bytes(server.pid)]) / MB]
            samples[name, "kv_mb"] = [pages * kv_spec.page_bytes / MB]
        if name != "1x":
            for figure, ratio in ("seconds", "time_ratio"), ("memory_mb", "memory_ratio"):
                samples[name, ratio] = [samples[name, figure][0] / samples["1x", figure][0]]
    return samples


async def _watch_memory(server: servers.Server, sizes: list[int]) -> None:
    while True:
        await asyncio.sleep(MEMORY_INTERVAL_SECONDS)
        sizes.append(await asyncio.to_thread(servers.resident_bytes, server.pid))
