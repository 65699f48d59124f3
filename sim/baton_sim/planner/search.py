"""Finds the cheapest pools that meet the targets, in few simulations. It takes it that another worker never harms.

A search yields each layout that it wants tried, and is sent the verdict. So it has no I/O, and two can run at once.
"""

import math
from collections.abc import Callable, Generator
from typing import TypeVar

from baton.config.spec import ROLES, PoolSpec
from baton_sim.planner.evaluate import Evaluation, high
from baton_sim.planner.profile import Profile
from baton_sim.planner.replay import PoolLayout
from baton_sim.planner.workload import LatencyEstimator, Workload

MAX_WORKERS = 256  # of one role
_USUAL_LOAD = 0.95  # of a worker's time, for a first guess. Too few workers are the quicker to simulate.
_CHEAP_TOKENS = 100_000  # of answers, up to which layouts of equal cost are compared too

_Found = TypeVar("_Found")
Search = Generator[PoolLayout, Evaluation, _Found]


class Planner:
    def __init__(self, spec: PoolSpec, profile: Profile, workload: Workload) -> None:
        self.verdicts: dict[PoolLayout, Evaluation] = {}
        self._spec, self._profile, self._sums = spec, profile, LatencyEstimator(spec, profile)
        sums, judged = self._sums, workload.judged
        self._requests = requests = workload.requests[judged.start : judged.stop]
        self._cached = sums.cached(workload.requests)[judged.start : judged.stop]
        streams, step = sums.full_step(requests)
        seconds = max(workload.seconds, sums.first_token) * _USUAL_LOAD
        self._reading = sum(map(sums.prompt, requests, self._cached)) / seconds  # in workers
        self._answering = sum(each.tokens_out for each in requests) * step / streams / seconds
        self._light = sum(each.tokens_out for each in workload.requests) <= _CHEAP_TOKENS
        # Far beyond the guess, workers are mostly idle and more of them would not help.
        self._ceiling = min(MAX_WORKERS, 8 + 4 * math.ceil(self._reading + self._answering))

    def obstacle(self) -> str | None:
        """Why no number of workers would do, if requests miss the targets even with a pool to themselves."""
        sums, requests = self._sums, self._requests
        step, at = sums.costs["decode"].step, high(requests)
        chunks = {role: max(self._profile.worker(role).batch_tokens, sums.batch_tokens[role]) for role in ROLES}
        gaps = sorted(step(1, each.tokens_in + each.tokens_out) if each.tokens_out > 1 else 0 for each in requests)
        firsts = sorted(
            (min(sums.costs[role].prompt(cached, each.tokens_in, chunks[role]) for role in ROLES), each.tokens_in)
            for each, cached in zip(requests, self._cached, strict=True)
        )
        reasons = []
        if firsts[at][0] > sums.first_token:
            seconds, tokens = firsts[at]
            reasons.append(f"An idle worker takes {1000 * seconds:,.0f} ms to read a prompt of {tokens:,} tokens.")
        if gaps[at] > sums.inter_token:
            reasons.append(f"A worker with only one stream takes {1000 * gaps[at]:,.1f} ms for a token.")
        return " ".join(reasons) or None

    def colocated(self) -> Search[Evaluation | None]:
        chunks, best = self._sums.chunks(), None
        if not self._light:  # So busy a pool always has streams, and pacing then keeps any larger chunk this small.
            chunks = [each for each in chunks if each <= chunks[0]]
        guess = math.ceil(self._reading + self._answering)
        for chunk in chunks:
            if best := (yield from self._fewest(_sized(PoolLayout(0, 0, chunk=chunk)), guess)):
                break
            guess = self._ceiling
        if not best:
            return None
        for chunk in chunks:  # Another size may save a worker.
            sized = _sized(PoolLayout(0, 0, chunk=chunk))
            best = (yield from self._fewest(sized, best.layout.decode - 1, best)) or best
        for chunk in chunks if self._light else ():
            yield from self._try(best.layout._replace(chunk=chunk))
        return self._best(split=False)

    def split(self) -> Search[Evaluation | None]:
        """Under `always` each role has work of its own, so a miss shows which to grow. `auto` starts from there."""
        stated = "disaggregate" in self._spec.routing.model_fields_set
        prefill, decode = (min(self._ceiling, max(1, round(each))) for each in (self._reading, self._answering))
        first = yield from self._try(
            PoolLayout(prefill, decode, self._spec.routing.disaggregate if stated else "always")
        )
        if not (enough := (yield from self._grown(first))):
            return None
        layout = yield from self._shrunk(enough.layout)
        if not stated:
            layout = yield from self._shrunk(layout._replace(disaggregate="auto"))
            if self._light:
                yield from self._try(layout)
        return self._best(split=True)

    def _best(self, split: bool) -> Evaluation:
        good = (each for each in self.verdicts.values() if each.meets and bool(each.layout.prefill) == split)
        return min(good, key=self._rank)

    def _rank(self, verdict: Evaluation) -> tuple[int, float]:
        """The cheapest first, and then the one that stays furthest from the nearer of its targets."""
        found = verdict.latencies
        assert found
        nearness = max(found.high_first_token / self._sums.first_token, found.high_longest_gap / self._sums.inter_token)
        return verdict.layout.cost(self._profile), nearness

    def _try(self, layout: PoolLayout) -> Search[Evaluation]:
        if layout not in self.verdicts:
            self.verdicts[layout] = yield layout
        return self.verdicts[layout]

    def _fewest(
        self, sized: Callable[[int], PoolLayout], guess: int, best: Evaluation | None = None
    ) -> Search[Evaluation | None]:
        """Strides double away from the guess until the answer is enclosed, and then it is bisected."""
        failing, count = 0, min(guess, self._ceiling)
        stride = 1 if best else max(1, count // 6)
        while failing < count:
            if (verdict := (yield from self._try(sized(count)))).meets:
                best = verdict
            else:
                failing = count
            if not best:
                count = min(self._ceiling, failing + stride)
            elif failing:
                count = (failing + best.layout.decode) // 2
            else:
                count = max(count - stride, count // 2)
            stride *= 2
        return best

    def _grown(self, verdict: Evaluation) -> Search[Evaluation | None]:
        strides = dict.fromkeys(ROLES, 0)
        while not verdict.meets:
            layout, misses = verdict.layout, verdict.misses
            blamed = ROLES if misses["late"] >= misses["stalled"] + misses["unadmitted"] else ROLES[::-1]
            if not (role := next((each for each in blamed if getattr(layout, each) < self._ceiling), None)):
                return None
            strides[role] = 2 * strides[role] or max(1, getattr(layout, role) // 8)
            counts = {
                each: min(self._ceiling, getattr(layout, each) + strides[role] * (each == role)) for each in ROLES
            }
            verdict = yield from self._try(layout._replace(prefill=counts["prefill"], decode=counts["decode"]))
        return verdict

    def _shrunk(self, best: PoolLayout) -> Search[PoolLayout]:
        """Drop workers of one role, or trade some for fewer of the other, for as long as that meets the targets."""
        stride = max(1, (best.prefill + best.decode) // 12)
        costs = [self._profile.worker(role).cost for role in ROLES]
        moves = [(-1, 0), (0, -1), (-1 - costs[1] // costs[0], 1), (1, -1 - costs[0] // costs[1])]
        while stride:
            for move in moves:
                counts = (count + stride * change for count, change in zip(best[:2], move, strict=True))
                layout = PoolLayout(next(counts), next(counts), best.disaggregate)
                if min(layout[:2]) < 1 or self._hopeless(layout):
                    continue
                if (yield from self._try(layout)).meets:
                    best, moves = layout, [move, *(each for each in moves if each != move)]
                    break
            else:
                stride //= 2
        return best

    def _hopeless(self, layout: PoolLayout) -> bool:
        """Whether a pool with at least as many workers of each role has failed."""
        failed = (each.layout for each in self.verdicts.values() if not each.meets)
        return any(
            each.disaggregate == layout.disaggregate and each.prefill >= layout.prefill and each.decode >= layout.decode
            for each in failed
        )


def _sized(layout: PoolLayout) -> Callable[[int], PoolLayout]:
    return lambda count: layout._replace(decode=count)
