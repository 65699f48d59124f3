"""Compares the goodput of elastic roles with that of the best fixed split and the best colocated pool."""

import argparse
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from baton.config.settings import Disaggregate
from baton.utils.errors import BatonError
from baton.utils.gc_tuning import ENGINE_GC_THRESHOLD, tune_gc
from baton_sim.planner.replay import PoolLayout
from baton_sim.planner.traces import TraceRequest, read_trace
from benchmarks.elastic.goodput import STEP, Outcome, best_layout, simulate
from benchmarks.elastic.scenario import WORKERS, Scenario
from benchmarks.reporting import report

KINDS = ELASTIC, FIXED, COLOCATED = "elastic roles", "fixed split", "colocated"
SEEDS = range(3)
SHIFTING_TARGET, TRACE_TARGET = 1.3, 0.95
_CHUNKS = 896, None, 768, 1024, 640, 512, 384, 256, 2048
# Where each search starts, as prefill workers and load. That changes only how long it takes.
_SHIFTING_STARTS = {ELASTIC: (12, 0.78), FIXED: (8, 0.55), COLOCATED: (0, 0.8)}
_TRACE_STARTS = {ELASTIC: (10, 1.0), FIXED: (10, 1.0), COLOCATED: (0, 0.9)}
_NEIGHBOURS = 2  # Later seeds try the first seed's best layout, and so many of those nearest to it.

Best = tuple[PoolLayout, int]  # and its level


def layouts_of(kind: str, likeliest: int) -> list[PoolLayout]:
    """A colocated pool either has a fixed chunk size, or is told the ITL target and sizes its own chunks."""
    if kind == COLOCATED:
        return [PoolLayout(0, WORKERS, chunk=each, paced=each is None) for each in _CHUNKS]
    prefills = sorted(range(1, WORKERS), key=lambda each: abs(each - likeliest))
    return [PoolLayout(each, WORKERS - each, "auto" if kind == ELASTIC else "always") for each in prefills]


def name_of(layout: PoolLayout) -> str:
    if layout.prefill:
        return f"{layout.prefill} + {layout.decode}"
    return f"chunks of {layout.chunk}" if layout.chunk else "chunks sized to the ITL target"


def search(
    scenarios: list[Scenario], kind: str, run: Callable[[Scenario, PoolLayout, float], Outcome] = simulate
) -> list[Best]:
    """The best layout of this kind in each scenario. The first one is searched over every layout."""

    def meets(scenario: Scenario, layout: PoolLayout, level: int) -> bool:
        return run(scenario, layout, STEP**level).meets

    prefill, load = (_TRACE_STARTS if scenarios[0].trace else _SHIFTING_STARTS)[kind]
    layouts = layouts_of(kind, prefill)
    first, level = best_layout(layouts, partial(meets, scenarios[0]), round(math.log(load, STEP)))
    layouts.sort(key=lambda each: (each != first, _distance(each, first)))
    later = (best_layout(layouts[: 1 + _NEIGHBOURS], partial(meets, each), level) for each in scenarios[1:])
    return [(first, level), *later]


def _distance(one: PoolLayout, other: PoolLayout) -> int:
    """Chunks that are sized to the ITL target count as near to every fixed size."""
    return abs(one.chunk - other.chunk) if one.chunk and other.chunk else abs(one.prefill - other.prefill)


def comparison(scenarios: list[Scenario], found: dict[str, list[Best]]) -> str:
    """Ratios are taken within a seed, and then their median."""
    rows = [["pool", "best layout, by seed", "load, by seed", "requests/s", "elastic roles over it"]]

    def ratio(*kinds: str) -> float:
        others = (max(found[kind][seed][1] for kind in kinds) for seed in range(len(scenarios)))
        return statistics.median(
            STEP ** (ours - other) for (_, ours), other in zip(found[ELASTIC], others, strict=True)
        )

    for kind, bests in found.items():
        loads = [STEP**level for _, level in bests]
        rate = statistics.median(each.rate(load) for each, load in zip(scenarios, loads, strict=True))
        layouts = ", ".join(name_of(layout) for layout, _ in bests)
        rows.append([kind, layouts, ", ".join(f"{each:.2f}" for each in loads), f"{rate:.0f}", f"{ratio(kind):.2f}"])
    if scenarios[0].trace:
        title, targets = "The trace", {"the better one": (ratio(FIXED, COLOCATED), TRACE_TARGET)}
    else:
        title, targets = "The shifting load", {each: (ratio(each), SHIFTING_TARGET) for each in (FIXED, COLOCATED)}
    verdicts = [
        f"Over {name}: {value:.2f}, which {'meets' if value >= target else 'MISSES'} the target of {target}."
        for name, (value, target) in targets.items()
    ]
    return "\n\n".join([title, report.markdown(rows), *verdicts])


def one_run(scenario: Scenario, layout: PoolLayout, load: float) -> str:
    outcome = simulate(scenario, layout, load, to_the_end=True)
    lines = [f"{name_of(layout)} at a load of {load}: {'meets' if outcome.meets else 'misses'} the targets"]
    for phase, count in outcome.requests.items():
        misses = ", ".join(f"{each} {miss}" for (name, miss), each in sorted(outcome.misses.items()) if name == phase)
        lines.append(f"  {phase}: {outcome.met_share(phase):.1%} of {count} met them. Misses: {misses or 'none'}")
    return "\n".join([*lines, "  " + ", ".join(f"{count} {name}" for name, count in outcome.counts.items())])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.elastic", description=__doc__)
    add = parser.add_argument
    add("trace", nargs="?", type=Path, help="an Azure or Mooncake trace, whose lengths make the steady load")
    add("--group", type=int, choices=[1, 2, 4, 8], default=4, help="requests simulated as one; default: %(default)s")
    quick = parser.add_argument_group("one run, of the trace if there is one, in place of the comparison").add_argument
    quick("--load", type=float, help="where 1 is all that the workers could compute")
    quick("--prefill", type=int, choices=range(WORKERS), default=12, metavar="N", help="default: %(default)s")
    quick("--always", action="store_true", help="a fixed split")
    quick("--no-lending", action="store_true", help="`auto`, but with no streams on prefill workers")
    quick("--chunk", type=int, metavar="TOKENS", help="a fixed chunk size for decode workers")
    quick("--seed", type=int, default=0, help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.load is not None and not 0.01 <= options.load <= 2:
        parser.error("--load must be from 0.01 to 2")
    if options.chunk is not None and options.chunk < options.group:
        parser.error("--chunk must be at least --group")
    try:
        trace: list[TraceRequest] | None = read_trace(options.trace)[1] if options.trace else None
    except BatonError as error:
        sys.exit(f"Error: {error}")

    tune_gc(ENGINE_GC_THRESHOLD)
    if options.load:
        mode: Disaggregate = "always" if options.always else "auto"
        layout = PoolLayout(options.prefill, WORKERS - options.prefill, mode, options.chunk)
        layout = layout._replace(paced=not options.chunk, elastic=not options.no_lending)
        print(one_run(Scenario(options.group, options.seed, trace), layout, options.load))
        return
    loads = [[Scenario(options.group, seed, each) for seed in SEEDS] for each in ([None, trace] if trace else [None])]
    with ProcessPoolExecutor(initializer=tune_gc, initargs=(ENGINE_GC_THRESHOLD,)) as pool:
        searches = [{kind: pool.submit(search, scenarios, kind) for kind in KINDS} for scenarios in loads]
        for scenarios, futures in zip(loads, searches, strict=True):
            print(comparison(scenarios, {kind: each.result() for kind, each in futures.items()}), end="\n\n")


if __name__ == "__main__":
    main()
