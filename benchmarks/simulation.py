"""Run the simulator over many seeds, or replay one with every event printed."""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

from tqdm import tqdm

from baton_sim.trials.trial import TrialFailed, run_trial

SEEDS_AT_ONCE = 100
MAX_FAILURES_SHOWN = 20


def _run(seeds: range) -> tuple[Counter[str], list[TrialFailed]]:
    tally, failures = Counter[str](), []
    for seed in seeds:
        try:
            tally.update(run_trial(seed))
        except TrialFailed as failure:
            failures.append(failure)
    return tally, failures


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=100_000, help="how many; default: %(default)s")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="default: %(default)s")
    parser.add_argument("--processes", type=int, help="default: one for each core")
    parser.add_argument("--replay", type=int, metavar="SEED")
    options = parser.parse_args(arguments)
    if options.replay is not None:
        run_trial(options.replay, print)
        return
    if options.seeds < 1 or (options.processes is not None and options.processes < 1):
        parser.error("--seeds and --processes must be at least 1")

    began, seeds = time.monotonic(), range(options.first, options.first + options.seeds)
    parts = [seeds[start : start + SEEDS_AT_ONCE] for start in range(0, len(seeds), SEEDS_AT_ONCE)]
    tally, failures = Counter[str](), list[TrialFailed]()
    with ProcessPoolExecutor(options.processes) as pool:
        for counts, failed in tqdm(pool.map(_run, parts), total=len(parts), disable=None):
            tally.update(counts)
            for failure in failed[: max(0, MAX_FAILURES_SHOWN - len(failures))]:
                tqdm.write(str(failure), sys.stderr)
            failures += failed
    for name, count in sorted(tally.items()):
        print(f"{count:12,} {name}")
    print(f"{len(seeds) - len(failures):,} of {len(seeds):,} seeds passed in {time.monotonic() - began:.0f} s")
    if failures:
        sys.exit(1)


if __name__ == "__main__":
    main()
