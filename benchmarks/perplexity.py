"""A model's perplexity with each quantization of its weights, with KV in FP8, and as GGUF files on a peer."""

import argparse
import asyncio
import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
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
Windows = list[list[int]]


class Score(NamedTuple):
    name: str
    mebibytes: float
    logprobs: list[float]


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


def _windows(source: Path, text: str, count: int) -> Windows:
    tokens = _tokenize(source, text[: 8 * WINDOW_TOKENS * count])
    if len(tokens) < count * WINDOW_TOKENS:
        raise BatonError(f"The text has {len(tokens)} tokens, and {count} windows take {count * WINDOW_TOKENS}")
    return [tokens[start : start + WINDOW_TOKENS] for start in range(0, count * WINDOW_TOKENS, WINDOW_TOKENS)]


def _tokenize(source: Path, text: str) -> list[int]:
    return list(Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids)


async def _logprobs(client: Client, windows: Windows) -> list[float]:
    """Of each token but a window's first."""
    logprobs: list[float] = []
    for window in windows:
        body = {"prompt": window, "max_tokens": 0, "echo": True, "logprobs": 0}
        async with client.http.post(client.url + "/v1/completions", json=body, raise_for_status=True) as reply:
            logprobs += (await reply.json())["choices"][0]["logprobs"]["token_logprobs"][1:]
    return logprobs


def _calibration(source: Path, text: str) -> quantizers.Samples:
    """From the end of the text, while the windows that are scored are at its start."""
    samples, length = CALIBRATION
    tokens = _tokenize(source, text[-8 * samples * length :])
    return [tokens[len(tokens) - end : len(tokens) - end + length] for end in range(samples * length, 0, -length)]


def _weight_mebibytes(folder: Path, settings: dict[str, str]) -> float:
    """What a worker expects its weights to take, in the checkpoint's dtype."""
    parsed = WorkerSettings.load(model=str(folder), **settings)
    loader = ModelLoader(parsed, open_model(parsed))
    return loader.unloaded.weight_bytes(loader.weights, getattr(torch, loader.weights.dtype), 0) / 2**20


async def _measure(source: Path, name: str, text: str, windows: Windows) -> Score:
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
            logprobs = await _logprobs(server.client, windows)
        return Score(name, _weight_mebibytes(folder, case.settings), logprobs)


def _measure_gguf(python: Path, file: Path, windows: Windows) -> Score:
    command = [python, Path(__file__).with_name("gguf_logprobs.py"), file]
    try:
        mebibytes = file.stat().st_size / 2**20
        done = subprocess.run(command, input=json.dumps(windows), capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BatonError(f"{file} could not be scored: {error}") from None
    if done.returncode:
        raise BatonError(f"{python} could not score {file}: {done.stderr.strip()[-500:]}")
    reply = json.loads(done.stdout.splitlines()[-1])
    return Score(f"{reply['peer']} {file.name}", mebibytes, reply["logprobs"])


def _row(score: Score, first: Score) -> list[str]:
    """Errors of both signs cancel in a perplexity. They do not in the distance from the first row's logprobs."""
    distance = statistics.fmean(abs(own - other) for own, other in zip(score.logprobs, first.logprobs, strict=True))
    return [
        score.name,
        f"{score.mebibytes:.0f}",
        f"{math.exp(-statistics.fmean(score.logprobs)):.3f}",
        f"{distance:.4f}",
    ]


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
    parser.add_argument(
        "--gguf",
        nargs=2,
        type=Path,
        action="append",
        default=[],
        metavar=("PYTHON", "FILE"),
        help="also score a GGUF file of the model, with a Python that has llama-cpp-python or ik-llama-cpp-python",
    )
    options = parser.parse_args(arguments)
    try:
        text = read_text(options.text, results.MAX_FILE_BYTES) if options.text else "\n".join(topics.values())
        source, scores = fetch_model(options.model, progress=True), []
        windows = _windows(source, text, options.windows)
        for score in chain(
            (asyncio.run(_measure(source, name, text, windows)) for name in options.cases),
            (_measure_gguf(python, file, windows) for python, file in options.gguf),
        ):
            scores.append(score)
            print(*_row(score, scores[0]), file=sys.stderr)
        heading = ["case", "weights, MiB", "perplexity", f"mean logprob distance from {scores[0].name}"]
        print(report.markdown([heading, *(_row(each, scores[0]) for each in scores)]))
    except BatonError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
