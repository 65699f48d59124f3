"""Run Baton's benchmark suites in turn and save their samples. With --url, measure any OpenAI-compatible server."""

import argparse
import asyncio
import math
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from baton.utils.errors import BatonError
from baton_sim.planner.traces import BLOCK_TOKENS
from benchmarks.loadgen import workloads
from benchmarks.loadgen.client import connect
from benchmarks.loadgen.workloads import WORKLOADS
from benchmarks.reporting import report, results, targets
from benchmarks.reporting.results import Peers, Results

SUITES = [
    "serve",
    "pair",
    "precisions",
    "memory",
    "speculation",
    "draft",
    "structured",
    "tiers",
    "adapters",
    "observability",
    "retrieval",
    "trace",
    "shifting",
    "scale",
    "router",
    "overload",
    "transfer",
    "scheduler",
    "host",
]


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return value


def rate(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("must be a positive number")
    return value


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"suites ({', '.join(SUITES)}) and workloads ({', '.join(WORKLOADS)}); default: all",
    )
    add("--url", help="the server's address, with or without /v1. Only workloads are run, and nothing is saved")
    add("--model", help="default: SmolLM2-135M, or random 8B weights on a GPU; with --url, the first that it lists")
    add("--peers", type=Path, metavar="FILE", help="other servers' results, as JSON lines")
    add("--repeats", type=count, default=3, help="runs of each workload; default: 3")
    add("--results", type=Path, default=Path("build/bench.json"), metavar="FILE", help="default: %(default)s")
    add("--saved", action="store_true", help="measure nothing: report all that the results file holds")
    add("--plots", action="store_true", help="draw all that the results file holds")
    add("--images", type=Path, default=Path("docs/images"), metavar="FOLDER", help="for plots; default: %(default)s")
    add = parser.add_argument_group(
        "trace",
        "The last three apply to shifting too. The defaults are in benchmarks/suites/goodput.py",
    ).add_argument
    add("--trace", type=Path, metavar="FILE", help="Azure's CSV or Mooncake's JSON lines")
    add("--requests", type=count, metavar="N", help="how many to replay, from the start")
    add("--shrink", type=count, metavar="N", help="lengths are divided by this")
    add("--max-prompt", type=count, metavar="TOKENS", help="and prompts are then cut to this")
    for name in "--tight", "--loose":
        add(name, type=count, nargs=2, metavar="MS", help="a TTFT and an ITL target")
    add("--chunks", type=count, nargs="+", metavar="TOKENS", help="each is the maxBatchTokens of a colocated server")
    options = parser.parse_intermixed_args(arguments)
    known = [*([] if options.url else SUITES), *WORKLOADS]
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"unknown name {unknown[0]}: choose from {', '.join(known)}")
    if options.url and (options.saved or options.plots or options.trace):
        parser.error("--saved, --plots and --trace do not go with --url")
    if "trace" in options.names and not options.trace:
        parser.error("the suite trace needs --trace FILE")
    if options.requests == 1 or (options.shrink or 1) > BLOCK_TOKENS:
        parser.error(f"--requests must be at least 2, and --shrink at most {BLOCK_TOKENS}")
    options.suites = [name for name in SUITES if name in options.names] or (SUITES[:2] if options.names else SUITES)
    options.workloads = [name for name in WORKLOADS if name in options.names] or list(WORKLOADS)
    return options


async def _measure_url(options: argparse.Namespace) -> results.Samples:
    async with connect(options.url, options.model) as client:
        return await workloads.measure(client, options.workloads, options.repeats)


def _print(found: Results, peers: Peers) -> None:
    for title, record in found.items():
        table = report.table("Baton", record.samples, peers)
        print(f"## {title}\n\n{' '.join([f'{record.machine}.', *record.notes])}\n\n{table}\n")
    if len(rows := targets.rows(found, peers)) > 1:
        print(f"## Targets\n\n{report.markdown(rows)}")


def _run(options: argparse.Namespace) -> None:
    peers = results.read_peers(options.peers) if options.peers else {}
    if options.url:
        samples = asyncio.run(_measure_url(options))
        print(f"Processor of this machine: {report.processor()}. Each figure is a median of {options.repeats}.\n")
        print(report.table(options.url, samples, peers))
        return
    failures: list[str] = []
    if options.saved:
        found = results.load(options.results)
    else:
        from benchmarks.suites import runner  # it imports torch, which the rest can do without

        found, failures = runner.run(options)
    _print(found, peers)
    if options.plots:
        from benchmarks.reporting import plots

        plots.draw(results.load(options.results), peers, options.images)
    if failures:
        raise BatonError("\n".join(failures))


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        _run(_parse(arguments))
    except BatonError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    main()
