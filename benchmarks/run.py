"""Measure an OpenAI-compatible server. Without --url, start `baton serve` and measure that, and idle CPU use too."""

import argparse
import asyncio
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from baton.core.errors import BatonError
from benchmarks import report, servers
from benchmarks.load import connect
from benchmarks.workloads import WORKLOADS, warm_up

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


async def measure(url: str, model: str | None, workloads: Sequence[str], repeats: int) -> report.Samples:
    samples: report.Samples = defaultdict(list)
    async with connect(url, model) as client:
        await warm_up(client)
        for name in workloads:
            for repeat in range(1, repeats + 1):
                _progress(f"{name}, {repeat} of {repeats}")
                for figure, value in (await WORKLOADS[name](client)).items():
                    samples[name, figure].append(value)
    return samples


async def measure_baton(model: str, workloads: Sequence[str], repeats: int) -> report.Samples:
    _progress("Starting baton serve")
    async with servers.launch([servers.BATON, "serve", model]) as server:
        samples = await measure(server.url, None, workloads, repeats)
        samples["idle baton serve", "cpu_percent"] = [100 * await servers.idle_share(server)]
    _progress("Starting baton up")
    async with servers.launch([servers.BATON, "up", *([] if model == MODEL else [model])]) as server:
        async with connect(server.url, None) as client:
            await warm_up(client)  # a pool that has never paired has no transfer threads to leave spinning
        samples["idle baton up", "cpu_percent"] = [100 * await servers.idle_share(server)]
    return samples


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--url", help="the server's address, with or without /v1")
    parser.add_argument("--model", help=f"default: the first that the server lists; without --url, {MODEL}")
    parser.add_argument("--peers", type=Path, metavar="FILE", help="other servers' results, as JSON lines")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each workload; default: 3")
    options = parser.parse_intermixed_args(arguments)
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]}: choose from {', '.join(WORKLOADS)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    workloads = list(dict.fromkeys(options.workloads or WORKLOADS))
    try:
        peers = report.read_peers(options.peers) if options.peers else {}
        if options.url:
            samples = asyncio.run(measure(options.url, options.model, workloads, options.repeats))
        else:
            samples = asyncio.run(measure_baton(options.model or MODEL, workloads, options.repeats))
    except BatonError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(
        f"Processor of this machine: {report.processor()}. Each workload's figure is a median of {options.repeats}.\n"
    )
    print(report.table(options.url or "Baton", samples, peers))


if __name__ == "__main__":
    main()
