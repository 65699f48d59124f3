"""Kill and freeze the workers of a loaded pool, and fail if a request, a token, a page or memory is lost."""

import argparse
import asyncio
import secrets
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from baton.utils.cgroups import cpu_limit
from baton.utils.errors import BatonError
from benchmarks.chaos import checks, report
from benchmarks.chaos.record import Run
from benchmarks.chaos.run import judge_differences, measure
from benchmarks.reporting.report import processor
from benchmarks.reporting.results import progress
from benchmarks.run import count, rate

MAX_PROBLEMS_SHOWN = 30
DEFAULT_FAULTS = 112


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    add = parser.add_argument
    add("--minutes", type=rate, default=20, help="under load, at least; default: %(default)s")
    add("--faults", type=count, default=DEFAULT_FAULTS, help="about one in eleven is a SIGTERM; default: %(default)s")
    add("--seed", type=int, default=secrets.randbits(31), help="of the requests and the faults; default: a new one")
    add("--clients", type=count, default=5, help="streams at once; default: %(default)s")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--results", type=Path, default=Path("build/chaos.json"), metavar="FILE", help="default: %(default)s")
    return parser.parse_args(arguments)


def _run(options: argparse.Namespace) -> list[str]:
    run = Run(options.model, f"{processor()}, {cpu_limit():g} cores", options.seed, options.clients)
    log_path = options.results.with_name(options.results.stem + "-servers.log")
    try:
        log_path.parent.mkdir(parents=True, exist_ok=True)
        log = log_path.open("w", encoding="utf-8")
    except OSError as error:
        raise BatonError(f"Cannot write {log_path}: {error.strerror}") from None
    progress(f"Seed {run.seed}. The results go to {options.results}, and the servers' log to {log_path}")
    try:
        with log:
            asyncio.run(measure(run, 60 * options.minutes, options.faults, log))
        judge_differences(run)
    finally:
        options.results.write_bytes(msgspec.json.encode(run))  # what a broken run saw is worth most
    print(*report.lines(run), "", sep="\n")
    return checks.problems(run)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        problems = _run(_parse(arguments))
    except BatonError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    if problems:
        print(*problems[:MAX_PROBLEMS_SHOWN], sep="\n")
        sys.exit(f"Failed. Problems: {len(problems)}")
    print("Passed.")


if __name__ == "__main__":
    # As asyncio takes Ctrl-C: it cancels the run, which stops the servers.
    for stop in signal.SIGTERM, signal.SIGHUP:
        signal.signal(stop, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored
    main()
