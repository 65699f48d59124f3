"""The suite `precisions`: the workload single on `baton serve`, with 16-bit weights and with each quantisation."""

from collections.abc import Sequence

from baton.store.weights.source import served_name
from benchmarks.harness import servers
from benchmarks.loadgen import workloads
from benchmarks.reporting.results import QUANTIZATIONS, Samples, progress, workload_name

NOTE = "Each figure is set beside the peers that ran the same model with as many bits for a weight."


async def measure(models: Sequence[str], repeats: int) -> Samples:
    """The first model is the one that the other suites measure, so its workloads do not name it."""
    samples: Samples = {}
    for model in models:
        for quantization in None, *QUANTIZATIONS.values():
            name = workload_name("single", quantization, None if model == models[0] else served_name(model))
            progress(name)
            async with servers.serve(model, **({"quantization": quantization} if quantization else {})) as server:
                found = await workloads.measure(server.client, ["single"], repeats)
            samples |= {(name, figure): found["single", figure] for figure in ("out_tok_s", "ttft_ms")}
    return samples
