"""The suite `observability`: what tracing and timelines cost a pair."""

import json
from collections import defaultdict
from contextlib import AsyncExitStack

from baton.utils.errors import BatonError
from benchmarks.harness import servers
from benchmarks.harness.otlp_collector import Collector
from benchmarks.loadgen import workloads
from benchmarks.loadgen.client import Client
from benchmarks.reporting.results import Samples, progress

KEY = "traced batch"
NOTE = (
    "Batch goes to two pairs with `disaggregate: always`. One keeps no timelines and exports nothing. The other keeps "
    "timelines, and exports every request's spans to a receiver on loopback within the run. Throughput is from "
    "runs in an order that is mirrored each time, and processor time from both pairs running at once."
)
_EXPORT_SECONDS = 1  # so that a pair's exports fall in its own run, and not in the other's


async def measure(model: str, repeats: int) -> Samples:
    samples: Samples = defaultdict(list)
    async with AsyncExitStack() as running:
        collector = running.enter_context(Collector())
        tracing = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/v1/traces"}
        settings = {
            "off": {"BATON_TIMELINES": "0", "OTEL_SDK_DISABLED": "true"},
            "on": tracing | {"OTEL_BSP_SCHEDULE_DELAY": str(1000 * _EXPORT_SECONDS)},
        }
        pairs = {
            name: await running.enter_async_context(servers.pair(model, "always", environment))
            for name, environment in settings.items()
        }
        await workloads.cpu_side_by_side(pairs, _EXPORT_SECONDS)  # The first touches new pages.
        for repeat in range(repeats):
            progress(f"Tracing and timelines, {repeat + 1} of {repeats}")
            order = list(pairs)[:: -1 if repeat % 2 else 1]
            seconds = {name: await workloads.batch_seconds(pairs[name].client, _EXPORT_SECONDS) for name in order}
            for name in pairs:
                samples[KEY, f"{name}_tok_s"].append(workloads.REQUESTS["batch"] * workloads.TOKENS_OUT / seconds[name])
            samples[KEY, "lost_percent"].append(100 * (1 - seconds["off"] / seconds["on"]))
            used = await workloads.cpu_side_by_side(pairs, _EXPORT_SECONDS)
            samples[KEY, "added_cpu_percent"].append(100 * (used["on"] / used["off"] - 1))
        await _check({name: pair.client for name, pair in pairs.items()}, collector)
    return dict(samples)


async def _check(clients: dict[str, Client], collector: Collector) -> None:
    off, on = [json.loads(await client.get("/status/requests")) for client in clients.values()]
    spans = json.loads(await clients["on"].get(f"/status/timeline?id={on[0]['id']}"))["spans"] if on else []
    if off or not {"layer", "transfer"} <= {span["kind"] for span in spans}:
        raise BatonError("One pair should have kept timelines with layers and transfers, and the other none")
    if len(services := {span.service for span in collector.spans()}) != 3:
        raise BatonError(f"A router and both workers should have sent spans, but these did: {sorted(services)}")
