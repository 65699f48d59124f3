"""The suite `tiers`: what a cache tier saves a new worker, and what tiers cost when nothing hits."""

import asyncio
import shutil
import subprocess
import tempfile
from collections import defaultdict
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from baton.protocol.block_hash import CHUNK_TOKENS
from baton.utils.errors import BatonError
from benchmarks.harness import servers
from benchmarks.harness.redis_server import LocalRedis
from benchmarks.loadgen import workloads
from benchmarks.loadgen.client import Client, random_prompt
from benchmarks.reporting.results import Samples, progress

PROMPT_TOKENS = 2000
TIER_BYTES = 512 << 20  # two batches of SmolLM2-135M fill it, so that eviction is measured too
NOTE = (
    f"A worker reads {PROMPT_TOKENS:,}-token prompts and is stopped. Its successor gets them, in turn with new ones. "
    "The disk's files are in the kernel's page cache, and Redis is on loopback. For the cost, batch goes to servers "
    "with no tier, with each alone and with all three, in an order that is mirrored each time. Processor time is "
    "from two servers of one thread each, running at once, and includes Redis's."
)
_ROOT = Path(__file__).parents[2]
_SETTLE_SECONDS = 1.0  # for the last writes, which must not slow the next measurement


async def measure(model: str, repeats: int) -> Samples:
    if not (program := shutil.which("redis-server")):
        if subprocess.call([_ROOT / "scripts/install-test-tools.sh"]):
            raise BatonError("redis-server is not on PATH, and could not be installed")
        program = str(_ROOT / ".tools/kubernetes/bin/redis-server")
    with tempfile.TemporaryDirectory() as folder, LocalRedis(program, Path(folder)) as redis:
        tiers: dict[str, dict[str, object]] = {
            "host": {"kv_host_size": TIER_BYTES},
            "disk": {"kv_disk_size": TIER_BYTES, "kv_disk_path": folder},
            "redis": {"kv_shared": True, "kv_shared_size": TIER_BYTES, "redis_url": redis.url},
        }
        samples: Samples = {}
        for tier in ("disk", "redis"):
            samples |= await _successor(model, tier, tiers[tier], repeats)
        tiers["all"] = tiers["host"] | tiers["disk"] | tiers["redis"] | {"pool_name": "all"}
        samples |= await _cost(model, tiers, repeats)
        return samples | await _added_cpu(model, tiers["all"], redis, repeats)


async def _successor(model: str, tier: str, settings: dict[str, object], repeats: int) -> Samples:
    progress(f"A new worker, from {tier}")
    prompts, samples = [random_prompt(PROMPT_TOKENS) for _ in range(repeats)], defaultdict(list)
    async with servers.serve(model, **settings) as first:
        for prompt in prompts:
            await first.client.complete(prompt, 1)
        await asyncio.sleep(_SETTLE_SECONDS)
    async with servers.serve(model, **settings) as second:
        await workloads.warm_up(second.client)
        for prompt in prompts:
            warm = (await second.client.complete(prompt, 1)).ttft
            cold = (await second.client.complete(random_prompt(PROMPT_TOKENS), 1)).ttft
            await asyncio.sleep(_SETTLE_SECONDS)
            for figure, value in {"cold_ms": 1000 * cold, "warm_ms": 1000 * warm, "sooner": cold / warm}.items():
                samples[f"new worker, {tier}", figure].append(value)
        hits = await second.client.metric("baton_tier_hit_tokens_total")
        if hits != repeats * (PROMPT_TOKENS // CHUNK_TOKENS * CHUNK_TOKENS):
            raise BatonError(
                f"The {tier} tier supplied {hits:.0f} tokens of {repeats} prompts, and so not all it should"
            )
    return dict(samples)


async def _cost(model: str, tiers: dict[str, dict[str, object]], repeats: int) -> Samples:
    samples: Samples = defaultdict(list)
    async with AsyncExitStack() as running:
        clients = {}
        for name, settings in {"none": {}, **tiers}.items():
            server = servers.serve(model, kv_cache_tokens=servers.PAIR_KV_TOKENS, **settings)
            clients[name] = (await running.enter_async_context(server)).client
            await workloads.warm_up(clients[name])
        for repeat in range(repeats):
            progress(f"No hits, {repeat + 1} of {repeats}")
            order = list(clients)[:: -1 if repeat % 2 else 1]
            seconds = {name: await workloads.batch_seconds(clients[name], _SETTLE_SECONDS) for name in order}
            for name in tiers:
                samples[f"no hits, {name}", "lost_percent"].append(100 * (1 - seconds["none"] / seconds[name]))
        for name in tiers:
            await _require_writes(name, clients[name])
    return dict(samples)


async def _added_cpu(model: str, tiers: dict[str, object], redis: LocalRedis, repeats: int) -> Samples:
    # One thread each: a thread that spins while its partner waits for a core would count as work.
    serve = partial(servers.serve, model, kv_cache_tokens=servers.PAIR_KV_TOKENS, threads=1)
    added = []
    async with serve() as plain, serve(**tiers) as tiered:
        both = {"none": plain, "all": tiered}
        await workloads.cpu_side_by_side(both, _SETTLE_SECONDS)  # The first touches new pages.
        for repeat in range(repeats):
            progress(f"No hits, side by side, {repeat + 1} of {repeats}")
            before = servers.cpu_seconds(redis.process.pid)
            used = await workloads.cpu_side_by_side(both, _SETTLE_SECONDS)
            in_redis = servers.cpu_seconds(redis.process.pid) - before
            added.append(100 * ((used["all"] + in_redis) / used["none"] - 1))
        await _require_writes("all", tiered.client)
    return {("no hits, all", "added_cpu_percent"): added}


async def _require_writes(name: str, client: Client) -> None:
    if not await client.metric("baton_tier_written_bytes_total"):
        raise BatonError(f"The server with tiers '{name}' wrote nothing")
