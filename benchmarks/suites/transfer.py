"""How much of a KV transfer is left after the last layer, and how near the transport comes to bare NIXL."""

import asyncio
import json
import statistics
import tempfile
from collections import defaultdict
from dataclasses import replace

from baton.config.spec import API_VERSION, KIND
from baton.utils.errors import BatonError
from benchmarks.harness import servers
from benchmarks.harness.random_model import SMOLLM
from benchmarks.loadgen.client import Client, random_prompt
from benchmarks.reporting.results import Samples
from benchmarks.transfer import bandwidth, descriptors

TOKENS = 1536
TURNS = 7
_COMPUTED = "baton_prompt_tokens_computed_total"
_MOVED = "baton_kv_transfer_bytes_total"
_EXPOSED = "baton_kv_transfer_exposed_seconds_total"


async def measure(repeats: int) -> Samples:
    exposed = await measure_exposed(SMOLLM, TOKENS, repeats)
    return exposed | await asyncio.to_thread(measure_bandwidth, repeats) | measure_descriptors(repeats)


def measure_descriptors(repeats: int) -> Samples:
    workload = f"descriptors for {descriptors.TOKENS:,} tokens, unequal ranks"
    return {(workload, "build_ms"): [statistics.median(descriptors.measure_ms()) for _ in range(repeats)]}


def measure_bandwidth(repeats: int, turns: int = TURNS) -> Samples:
    samples: Samples = {}
    for path, ucx_tls in ("same host", "all"), ("TCP", "tcp"):
        rates, workload = bandwidth.compare(ucx_tls, repeats, turns), f"fragmented transfer, {path}"
        samples[workload, "baton_gb_s"] = [rate / 1e9 for rate in rates["baton"]]
        samples[workload, "bare_gb_s"] = [rate / 1e9 for rate in rates["bare"]]
        samples[workload, "of_bare_percent"] = [100 * a / b for a, b in zip(rates["baton"], rates["bare"], strict=True)]
    return samples


async def measure_exposed(model: str, tokens: int, repeats: int) -> Samples:
    """Each prompt is sent twice. The second time prefill has it cached and decode does not, so it all goes at once."""
    engine = {"kvCacheTokens": 4 * tokens, "maxBatchTokens": tokens}
    spec = {
        "model": {"source": model},
        "prefill": {"replicas": 1, "engine": engine},
        "decode": {"replicas": 1, "engine": engine | {"prefixCache": False}},
        "routing": {"disaggregate": "always"},
        "transfer": {"transport": "nixl"},
    }
    samples: Samples = defaultdict(list)
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as manifest:
        json.dump({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "bench"}, "spec": spec}, manifest)
        manifest.flush()
        async with servers.launch([servers.BATON, "up", "-f", manifest.name], {"UCX_TLS": "tcp"}) as server:
            await server.client.complete(random_prompt(tokens + 1), 1)  # connects, and touches decode's pages
            workers = {each["role"]: replace(server.client, url=each["url"]) for each in await servers.workers(server)}
            for _ in range(repeats):
                prompt = random_prompt(tokens + 1)  # the last token's KV is not handed over
                exposed, moved = await _hand_over(server.client, workers, prompt, computed=tokens)
                afterwards, moved_again = await _hand_over(server.client, workers, prompt, computed=0)
                if not 0 < moved == moved_again:
                    raise BatonError(f"The same prompt moved {moved:.0f} bytes of KV, and then {moved_again:.0f}")
                workload = f"handing over {tokens:,} tokens, TCP"
                samples[workload, "exposed_ms"].append(1000 * exposed)
                samples[workload, "afterwards_ms"].append(1000 * afterwards)
                samples[workload, "exposed_percent"].append(100 * exposed / afterwards)
    return dict(samples)


async def _hand_over(
    router: Client, workers: dict[str, Client], prompt: list[int], computed: int
) -> tuple[float, float]:
    """The seconds exposed and the bytes moved."""

    async def counters() -> list[float]:
        wanted = ("prefill", _COMPUTED), ("decode", _EXPOSED), ("decode", _MOVED)
        return [await workers[role].metric(name) for role, name in wanted]

    before = await counters()
    await router.complete(prompt, 1)
    really_computed, exposed, moved = (end - start for start, end in zip(before, await counters(), strict=True))
    if really_computed != computed:
        raise BatonError(f"The prefill worker computed {really_computed:.0f} tokens, where it should have {computed}")
    return exposed, moved


if __name__ == "__main__":
    for (workload, figure), values in asyncio.run(measure(3)).items():
        print(f"{workload}: {figure}", *(f"{value:.2f}" for value in values))
