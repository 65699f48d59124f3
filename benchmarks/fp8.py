"""A model's perplexity with FP8 weights and with FP8 KV, beside that of its own dtype."""

import argparse
import asyncio
import json
import math
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from baton.kernels.fp8 import BLOCK, FP8, FP8_MAX
from baton.store.weights import files
from baton.store.weights.source import fetch_model
from baton.utils.errors import BatonError
from baton.utils.parsing import read_text
from benchmarks.harness import servers
from benchmarks.harness.random_model import SMOLLM
from benchmarks.loadgen.client import Client
from benchmarks.reporting import report, results
from benchmarks.run import count

WINDOW_TOKENS = 1024

Strategy = Literal["tensor", "channel", "block"]


def quantise(source: Path, target: Path, strategy: Strategy) -> Path:
    """Each layer's projections, by their largest values. Blocks are saved in Qwen's format."""
    names, tensors = files.list_folder(source), {}
    target.mkdir(exist_ok=True)
    for name in files.text_names(names, str(source)):
        shutil.copyfile(source / name, target / name)
    for path in files.weight_paths(source, names):
        for name, tensor in load_file(path).items():
            tensors[name] = tensor
            if ".layers." in name and tensor.dim() == 2 and not name.endswith(".gate.weight"):
                ending = "_scale_inv" if strategy == "block" else "_scale"
                tensors[name], tensors[name + ending] = _in_fp8(tensor.float(), strategy)
    save_file(tensors, target / files.WEIGHTS, {"format": "pt"})
    stated: dict[str, object] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
    if strategy != "block":
        group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "strategy": strategy}}
        stated = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": group}}
    config = files.read_json(source / files.CONFIG) | {"quantization_config": stated}
    (target / files.CONFIG).write_text(json.dumps(config))
    return target


def _in_fp8(weight: Tensor, strategy: Strategy) -> tuple[Tensor, Tensor]:
    rows, columns = weight.shape
    size = {"tensor": (rows, columns), "channel": (1, columns), "block": (BLOCK, BLOCK)}[strategy]
    scales = functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0].clamp_(min=1e-12) / FP8_MAX
    spread = scales.repeat_interleave(size[0], 0).repeat_interleave(size[1], 1)[:rows, :columns]
    return (weight / spread).to(FP8), scales.flatten() if strategy == "tensor" else scales


async def _perplexity(client: Client, text: str, windows: int) -> float:
    async def post(route: str, **body: object) -> dict:  # type: ignore[type-arg]
        async with client.http.post(client.url + route, json=body, raise_for_status=True) as reply:
            return dict(await reply.json())

    tokens = (await post("/tokenize", prompt=text[: 8 * WINDOW_TOKENS * windows]))["tokens"]
    if len(tokens) < windows * WINDOW_TOKENS:
        raise BatonError(f"The text has {len(tokens)} tokens, and {windows} windows take {windows * WINDOW_TOKENS}")
    scores: list[float] = []
    for start in range(0, windows * WINDOW_TOKENS, WINDOW_TOKENS):
        reply = await post(
            "/v1/completions", prompt=tokens[start : start + WINDOW_TOKENS], max_tokens=0, echo=True, logprobs=0
        )
        scores += reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    return math.exp(-sum(scores) / len(scores))


async def _measure(model: str, text: str, windows: int) -> list[list[str]]:
    source, rows = fetch_model(model, progress=True), [["weights", "KV", "perplexity"]]
    cases: list[tuple[Strategy | None, str]] = [
        (None, "auto"),
        ("channel", "auto"),
        ("block", "auto"),
        (None, "fp8"),
        ("block", "fp8"),
    ]
    for strategy, kv in cases:
        with tempfile.TemporaryDirectory() as scratch:
            folder = quantise(source, Path(scratch), strategy) if strategy else source
            async with servers.serve(str(folder), kv_dtype=kv) as server:
                perplexity = await _perplexity(server.client, text, windows)
        rows.append([f"FP8 by {strategy}" if strategy else "as saved", kv, f"{perplexity:.3f}"])
    return rows


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8", description=__doc__)
    parser.add_argument("--model", default=SMOLLM, help="default: %(default)s")
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="default: the language reference that comes with Python"
    )
    parser.add_argument("--windows", type=count, default=8, help=f"of {WINDOW_TOKENS} tokens; default: %(default)s")
    options = parser.parse_args(arguments)
    try:
        text = read_text(options.text, results.MAX_FILE_BYTES) if options.text else "\n".join(topics.values())
        print(report.markdown(asyncio.run(_measure(options.model, text, options.windows))))
    except BatonError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
