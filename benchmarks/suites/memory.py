"""The suite `memory`: how many copies of the weights a pair holds under `baton up`."""

from benchmarks.harness import servers
from benchmarks.harness.footprint import MB
from benchmarks.harness.random_model import SMOLLM, SMOLLM_LARGE
from benchmarks.loadgen.workloads import warm_up
from benchmarks.reporting.results import Samples, progress

NOTE = (
    "Memory is the PSS of all of a server's processes, after two short requests. Copies are what a pair grows by from "
    "SmolLM2-135M to SmolLM2-1.7B, over what `baton serve` grows by, so that the processes' own memory cancels."
)


async def measure() -> Samples:
    samples: Samples = {}
    growth = {}
    for layout, launch in ("serve", servers.serve), ("pair", lambda model: servers.pair(model, "always")):
        sizes = []
        for size, model in ("135M", SMOLLM), ("1.7B", SMOLLM_LARGE):
            progress(f"{layout}, {size}")
            async with launch(model) as server:
                await warm_up(server.client)
                sizes.append(servers.proportional_bytes(server.pid) / MB)
            samples[f"{layout}, {size}", "memory_mb"] = sizes[-1:]
        growth[layout] = sizes[1] - sizes[0]
    return samples | {("pair, 1.7B", "weight_copies"): [growth["pair"] / growth["serve"]]}
