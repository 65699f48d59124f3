"""Finds the highest load at which a layout meets the targets, and the best layout of a kind."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton_sim.planner.evaluate import SLO_PERCENT
from baton_sim.planner.replay import Miss, PoolLayout, Replay
from benchmarks.elastic.scenario import Scenario

STEP = 1.025  # The loads that are tried are STEP ** level.
LOWEST_LEVEL = -100


@dataclass(frozen=True)
class Outcome:
    requests: Counter[str]  # by phase
    misses: Counter[tuple[str, Miss]]
    counts: dict[str, int]  # of resumptions by cause, of lent requests, and of moves by outcome

    def met_share(self, phase: str) -> float:
        return 1 - sum(count for (name, _), count in self.misses.items() if name == phase) / self.requests[phase]

    @property
    def meets(self) -> bool:
        """Each kind of phase counts alone, so that a pool cannot give up the one with fewer requests."""
        return all(100 * self.met_share(phase) >= SLO_PERCENT for phase in self.requests)


def simulate(scenario: Scenario, layout: PoolLayout, load: float, to_the_end: bool = False) -> Outcome:
    """Unless `to_the_end` is set, it stops as soon as too many requests have missed."""
    traffic = scenario.traffic(load)
    grouped = layout._replace(chunk=layout.chunk and layout.chunk // scenario.group)
    replay = Replay(scenario.spec, scenario.profile, grouped, traffic.requests, seed=scenario.seed)
    outcome = Outcome(Counter(filter(None, traffic.phases)), Counter(), {})

    def is_decided() -> bool:
        while replay.missed:
            number = replay.missed.pop()
            if (phase := traffic.phases[number]) and (miss := replay.timings[number].miss):
                outcome.misses[phase, miss] += 1
        return len(replay.timings) == len(traffic.requests) or not (to_the_end or outcome.meets)

    replay.run(is_decided)
    dispatcher = replay.cluster.router.dispatcher
    outcome.counts.update([*dispatcher.resumptions.items(), *dispatcher.moves.outcomes.items()])
    outcome.counts["lent"] = dispatcher.lent_requests
    return outcome


def best_layout(
    layouts: Sequence[PoolLayout], meets: Callable[[PoolLayout, int], bool], guess: int
) -> tuple[PoolLayout, int]:
    """The layout with the highest level, and that level. Put the likeliest layout first, and guess its level.

    It assumes that a layout which fails at one level fails at all higher ones. So one run rules out most layouts.
    """
    best, level = layouts[0], _highest_level(layouts[0], meets, guess)
    for layout in layouts[1:]:
        if meets(layout, level + 1):
            best, level = layout, _highest_level(layout, meets, level + 2, level + 1)
    return best, level


def _highest_level(
    layout: PoolLayout, meets: Callable[[PoolLayout, int], bool], level: int, met: int | None = None
) -> int:
    """An exponential search from `level`, and then bisection. `met` is a level that is known to be met."""
    failed, stride = None, 1
    while met is None or failed is None or failed - met > 1:
        if level <= LOWEST_LEVEL or meets(layout, level):
            met = level
        else:
            failed = level
        level = level + stride if failed is None else level - stride if met is None else (met + failed) // 2
        stride *= 2
    return met
