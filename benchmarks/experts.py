"""How fast one stream of a model with experts decodes in each weight format, beside what memory bandwidth allows."""

import argparse
import asyncio
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from baton.config.settings import WorkerSettings
from baton.engine.loader import ModelLoader, open_model
from baton.layers.embedding import VocabParallelEmbedding
from baton.layers.moe import MoE
from baton.quantization.base import WeightShard
from baton.utils.errors import BatonError
from benchmarks.harness import hardware, servers
from benchmarks.harness.compression import bfloat16_share
from benchmarks.harness.random_model import write_random_model
from benchmarks.loadgen.client import random_prompt
from benchmarks.perplexity import CASES
from benchmarks.reporting import report
from benchmarks.run import count

TOKENS_IN, TOKENS_OUT = 32, 128
TARGET_PERCENT = 70
FORMATS = "saved", "fp8-block", "load-int8", "load-int4", "compressed-int4", "compressed-mxfp4", "compressed-nvfp4"
GRANITE_1B_A400M = {
    "model_type": "granitemoe",
    "dtype": "bfloat16",
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 1024,
}


def touched_bytes(folder: Path, settings: dict[str, str]) -> float:
    """The matrices that one token reads, as they are stored: its own experts', and all others but the embedding."""
    parsed = WorkerSettings.load(model=str(folder), **settings)
    loader = ModelLoader(parsed, open_model(parsed))
    weights, total = loader.weights, 0.0
    dtype = getattr(torch, weights.dtype)

    def stored_bytes(matrix: WeightShard) -> float:
        held = weights.formats[matrix.name]
        share = bfloat16_share() if dtype == torch.bfloat16 and not held.name else 1
        return held.memory_bytes(weights.tensors, matrix, dtype) * share

    for module in loader.unloaded.modules():
        if not isinstance(module, VocabParallelEmbedding):
            size = sum(map(stored_bytes, module.matrices()))
            total += size * module.router.routing.top_k / module.router.experts if isinstance(module, MoE) else size
    return total


async def _measure(source: Path, name: str, repeats: int) -> list[str]:
    """Bandwidth is measured just before each stream, since a shared machine's speed drifts."""
    case, rates, bandwidths = CASES[name], [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name) if case.quantizer else source
        if case.quantizer:
            case.quantizer(source, folder, [])
        touched = touched_bytes(folder, case.settings)
        async with servers.serve(str(folder), kv_cache_tokens=4096, **case.settings) as server:
            await server.client.complete(random_prompt(TOKENS_IN), 4)  # This records the graph.
            for _ in range(repeats):
                bandwidths.append((await asyncio.to_thread(hardware.measure_limits)).bytes_per_second)
                chunks = (await server.client.complete(random_prompt(TOKENS_IN), TOKENS_OUT)).chunks
                rates.append((TOKENS_OUT - 1) / (chunks[-1] - chunks[0]))
    shares = [100 * rate * touched / bandwidth for rate, bandwidth in zip(rates, bandwidths, strict=True)]
    share = statistics.median(shares)
    return [
        name,
        f"{touched / 1e6:.0f}",
        report.number(statistics.median(rates)),
        report.number(statistics.median(bandwidths) / 1e9),
        f"{share:.0f}% ({min(shares):.0f} to {max(shares):.0f})",
        "met" if share >= TARGET_PERCENT else "missed",
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument(
        "--model", type=Path, metavar="FOLDER", help="default: random weights in the shape of granite-3.1-1b-a400m"
    )
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="default: all")
    parser.add_argument("--repeats", type=count, default=5, help="default: %(default)s")
    options = parser.parse_args(arguments)
    rows = [["weights", "MB a token", "tok/s", "memory, GB/s", "share of that", f"{TARGET_PERCENT}% target"]]
    try:
        with tempfile.TemporaryDirectory() as scratch:
            source = options.model or write_random_model(Path(scratch), GRANITE_1B_A400M)
            for name in options.formats:
                rows.append(asyncio.run(_measure(source.absolute(), name, options.repeats)))
                print(*rows[-1], file=sys.stderr)
    except BatonError as error:
        sys.exit(f"Error: {error}")
    print(report.markdown(rows))


if __name__ == "__main__":
    main()
