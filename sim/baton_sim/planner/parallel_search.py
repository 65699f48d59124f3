"""Runs the colocated and the split search concurrently, with each simulation in a child process."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import get_args

from tqdm import tqdm

from baton.config.spec import PoolSpec
from baton.utils.errors import BatonError
from baton.utils.gc_tuning import ENGINE_GC_THRESHOLD, tune_gc
from baton_sim.planner.evaluate import LayoutEvaluation, evaluate_layout
from baton_sim.planner.profile import Profile
from baton_sim.planner.replay import PoolKind, PoolLayout
from baton_sim.planner.search import Planner
from baton_sim.planner.workload import Workload

_USUAL_LAYOUTS = 18  # the progress bar's first total


@dataclass(frozen=True)
class CapacityPlan:
    tried: list[LayoutEvaluation]
    best: dict[PoolKind, LayoutEvaluation] = field(default_factory=dict)  # of each kind that can meet the targets
    chosen: LayoutEvaluation | None = None
    obstacle: str | None = None  # why no layout can meet the targets, if none was simulated


def find_plan(spec: PoolSpec, profile: Profile, workload: Workload) -> CapacityPlan:
    def simulate(layout: PoolLayout) -> LayoutEvaluation:
        return processes.submit(evaluate_layout, spec, profile, workload, layout).result()

    planner = Planner(spec, profile, workload, simulate)
    if obstacle := planner.obstacle():
        return CapacityPlan([], obstacle=obstacle)
    processes = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), _tie_to_parent)
    bar = tqdm(desc="Simulating", total=_USUAL_LAYOUTS, unit="layout", leave=False, disable=None)
    # On Ctrl-C the processes shut down first, which ends each search at its next simulation.
    with ThreadPoolExecutor() as threads, processes, bar:
        searches = threads.submit(planner.colocated), threads.submit(planner.split)
        while running := wait(searches, timeout=0.1).not_done:
            bar.n = len(planner.evaluations)
            bar.total = max(_USUAL_LAYOUTS, bar.n + 2 * len(running))
            bar.refresh()
    try:
        colocated, split = (each.result() for each in searches)
    except BrokenProcessPool:
        raise BatonError("A simulation's process was killed, perhaps for lack of memory") from None
    # At equal cost the colocated pool comes first: it moves no KV, and has no ratio to keep right.
    chosen = min(filter(None, [colocated, split]), key=lambda each: each.layout.cost(profile), default=None)
    best = {kind: found for kind in get_args(PoolKind) if (found := planner.best(kind))}
    return CapacityPlan(sorted(planner.evaluations.values(), key=lambda each: each.layout[:3]), best, chosen)


def _tie_to_parent() -> None:
    def exit_with_it() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=exit_with_it, daemon=True).start()
    tune_gc(ENGINE_GC_THRESHOLD)
