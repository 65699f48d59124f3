"""The suites `serve` and `pair`: the usual workloads, and what it costs to start, idle and hold a worker."""

import time
from collections import defaultdict
from collections.abc import Sequence

import torch

from baton.config.spec import ROLES
from baton.store.weights.source import fetch_model
from benchmarks.harness import hardware, servers
from benchmarks.harness.footprint import MB, footprint
from benchmarks.loadgen import workloads
from benchmarks.loadgen.client import Client, random_prompt
from benchmarks.loadgen.workloads import REQUESTS, TOKENS_IN, TOKENS_OUT
from benchmarks.reporting.results import Samples, progress

PAIR_NOTE = (
    "A `baton serve` runs single and batch in turn with each pair. A worker's memory is read after the workloads: the "
    "private pages (USS) of both of its processes, and each file's shared pages once. The weights and the KV pages "
    "that hold tokens are taken off."
)


async def serve(model: str, names: Sequence[str], repeats: int, limits: hardware.Limits) -> Samples:
    async with servers.serve(model) as server:
        return await _workloads(server, model, names, repeats, limits)


async def pair(model: str, names: Sequence[str], repeats: int, limits: hardware.Limits) -> Samples:
    fetch_model(model)  # a start is timed with the weights on disk
    samples: Samples = {("start", "seconds"): [await _start_to_first_token(model) for _ in range(repeats)]}
    for mode in "auto", "always":
        progress(f"disaggregate: {mode}")
        async with (
            servers.serve(model, kv_cache_tokens=servers.PAIR_KV_TOKENS) as baseline,
            servers.pair(model, mode) as server,
        ):
            found = await _workloads(server, model, names, repeats, limits, baseline.client)
            if not torch.cuda.is_available():  # there the weights and the pool are not in the host's memory
                found |= await _memory(server, model)
        samples |= {(f"{mode} {workload}", figure): values for (workload, figure), values in found.items()}
    return samples


async def _workloads(
    server: servers.Server,
    model: str,
    names: Sequence[str],
    repeats: int,
    limits: hardware.Limits,
    baseline: Client | None = None,
) -> Samples:
    samples = await workloads.measure(server.client, names, repeats, baseline)
    # Idleness comes last: a pool that has never paired has no transfer threads to leave spinning.
    samples["idle", "cpu_percent"] = [100 * await servers.idle_share(server)]
    samples |= _shares(samples, model, limits)
    order = [*names, "idle"]
    return dict(sorted(samples.items(), key=lambda item: order.index(item[0][0])))


def _shares(samples: Samples, model: str, limits: hardware.Limits) -> Samples:
    shares: Samples = defaultdict(list)
    for name, requests in REQUESTS.items():
        job = limits, fetch_model(model), requests, TOKENS_IN, TOKENS_OUT
        rates, firsts = (samples.get((name, figure), []) for figure in ("out_tok_s", "last_ttft_ms"))
        for rate, first_ms in zip(rates, firsts, strict=True):
            seconds = requests * TOKENS_OUT / rate
            shares[name, "limit_percent"].append(100 * hardware.ideal_seconds(*job) / seconds)
            phases = hardware.shares(*job, first_ms / 1000, seconds)
            if (
                requests > 1
            ):  # much of a batch's decoding is over before its last prompt is prefilled, which would flatter
                del phases["decode_bandwidth"]
            for phase, share in phases.items():
                shares[name, f"{phase}_percent"].append(100 * share)
    return shares


async def _start_to_first_token(model: str) -> float:
    progress("Timing a start")
    start = time.perf_counter()
    async with servers.pair(model, "always") as server:
        return (await server.client.complete(random_prompt(32), 1)).chunks[0] - start


async def _memory(server: servers.Server, model: str) -> Samples:
    weights, kv_spec = footprint(fetch_model(model))
    status = {worker["role"]: worker for worker in await servers.workers(server)}
    samples: Samples = {}
    for role in ROLES:
        resident = servers.resident_bytes(servers.worker_pid(server, role))
        # A page that was used and is free again counts against us.
        kv = (status[role]["pages_total"] - status[role]["pages_free"]) * kv_spec.page_bytes
        figures = {"memory_mb": resident, "kv_mb": kv, "overhead_mb": resident - weights - kv}
        samples |= {(f"{role} worker", figure): [size / MB] for figure, size in figures.items()}
    return samples
