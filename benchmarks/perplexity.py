"""A model's perplexity with each quantization of its weights, and with KV in FP8."""

import argparse
import asyncio
import math
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from tokenizers import Tokenizer

from baton.config.settings import WorkerSettings
from baton.engine.loader import ModelLoader, open_model
from baton.store.weights.source import fetch_model
from baton.utils.errors import BatonError
from baton.utils.parsing import read_text
from benchmarks import quantizers
from benchmarks.harness import servers
from benchmarks.harness.random_model import SMOLLM
from benchmarks.loadgen.client import Client
from benchmarks.reporting import report, results
from benchmarks.run import count

WINDOW_TOKENS = 1024
CALIBRATION = 16, 256  # samples, and the tokens of each
GROUP_SIZE = 64  # The usual 128 does not divide SmolLM2-135M's widths.

Quantizer = Callable[[Path, Path, quantizers.Samples], object]


class Case(NamedTuple):
    settings: dict[str, str] = {}  # noqa: RUF012
    quantizer: Quantizer | None = None  # saves the checkpoint that is served
    package: str = ""  # what that needs beyond the dev extra


def _compressed(scheme: str | dict[str, object]) -> Case:
    return Case(
        quantizer=lambda source, target, _: quantizers.with_compressed_tensors(source, target, {"Linear": scheme})
    )


def _modelopt(recipe: str) -> Case:
    """Its calibration sets only the activations' scales, which Baton ignores, so one sample will do."""

    def save(source: Path, target: Path, samples: quantizers.Samples) -> None:
        quantizers.with_modelopt(source, target, samples[:1], {"": recipe})

    return Case(quantizer=save, package="nvidia-modelopt")


def _awq(source: Path, target: Path, samples: quantizers.Samples) -> None:
    quantizers.with_autoawq(source, target, samples[:4], GROUP_SIZE, clip=False)  # Its search is slow on a CPU.


_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP_SIZE}
CASES = {
    "saved": Case(),
    "kv-fp8": Case({"kv_dtype": "fp8"}),
    **{f"load-{each}": Case({"quantization": each}) for each in ("int8", "fp8", "int4")},
    "fp8-block": Case(quantizer=lambda source, target, _: quantizers.quantise(source, target, "block")),
    "compressed-int8": _compressed("W8A8"),
    "compressed-int4": _compressed({"weights": _INT4}),
    "compressed-nvfp4": _compressed("NVFP4"),
    "compressed-mxfp4": _compressed("MXFP4A16"),
    "modelopt-fp8": _modelopt("FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": _modelopt("NVFP4_DEFAULT_CFG"),
    "awq": Case(quantizer=_awq, package="autoawq"),
    "gptq": Case(
        quantizer=partial(quantizers.with_gptqmodel, bits=4, group_size=GROUP_SIZE, desc_act=True), package="gptqmodel"
    ),
}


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


def _calibration(source: Path, text: str) -> quantizers.Samples:
    """From the end of the text, while the windows that are scored are at its start."""
    samples, length = CALIBRATION
    tokens = Tokenizer.from_file(str(source / "tokenizer.json")).encode(text[-8 * samples * length :]).ids
    return [tokens[len(tokens) - end : len(tokens) - end + length] for end in range(samples * length, 0, -length)]


def _weight_mebibytes(folder: Path, settings: dict[str, str]) -> float:
    """What a worker expects its weights to take, in the checkpoint's dtype."""
    parsed = WorkerSettings.load(model=str(folder), **settings)
    loader = ModelLoader(parsed, open_model(parsed))
    return loader.unloaded.weight_bytes(loader.weights, getattr(torch, loader.weights.dtype), 0) / 2**20


async def _measure(source: Path, name: str, text: str, windows: int) -> list[str]:
    case = CASES[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name) if case.quantizer else source
        try:
            if case.quantizer:
                case.quantizer(source, folder, _calibration(source, text))
        except ModuleNotFoundError as error:
            raise BatonError(
                f"The case {name} needs the package {case.package or 'compressed-tensors'}: {error}"
            ) from None
        async with servers.serve(str(folder), **case.settings) as server:
            perplexity = await _perplexity(server.client, text, windows)
        return [name, f"{_weight_mebibytes(folder, case.settings):.0f}", f"{perplexity:.3f}"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--model", default=SMOLLM, help="default: %(default)s")
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="default: the language reference that comes with Python"
    )
    parser.add_argument("--windows", type=count, default=8, help=f"of {WINDOW_TOKENS} tokens; default: %(default)s")
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=CASES,
        default=[name for name, case in CASES.items() if not case.package],
        metavar="CASE",
        help=f"of {', '.join(CASES)}; default: those that need no other package",
    )
    options = parser.parse_args(arguments)
    try:
        text = read_text(options.text, results.MAX_FILE_BYTES) if options.text else "\n".join(topics.values())
        source, rows = fetch_model(options.model, progress=True), [["case", "weights, MiB", "perplexity"]]
        for name in options.cases:
            rows.append(asyncio.run(_measure(source, name, text, options.windows)))
            print(*rows[-1], file=sys.stderr)
        print(report.markdown(rows))
    except BatonError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
