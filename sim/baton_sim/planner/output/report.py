"""A plan in words."""

import math
from collections import Counter
from fractions import Fraction
from statistics import fmean

from rich import box
from rich.table import Table

from baton.config.spec import ROLES, PoolSpec
from baton_sim.planner.evaluate import GOOD_PERCENT, Evaluation
from baton_sim.planner.parallel_search import Plan
from baton_sim.planner.profile import Profile
from baton_sim.planner.replay import Miss, PoolLayout
from baton_sim.planner.workload import Workload

_MISSES: dict[Miss, str] = {
    "late": "first tokens come late",
    "unadmitted": "requests wait for room on a decode worker",
    "stalled": "gaps between tokens are too long",
    "refused": "requests time out in the queue",
}


def premises(spec: PoolSpec, profile: Profile, workload: Workload) -> list[str]:
    prefill, decode = (
        f"{counted(each.cost, each.unit)} ({each.hardware}), with KV for {each.kv_tokens:,} tokens."
        for each in map(profile.worker, ROLES)
    )
    lines = [f"Worker: {decode}"] if prefill == decode else [f"Prefill worker: {prefill}", f"Decode worker: {decode}"]
    judged = workload.requests[workload.judged.start : workload.judged.stop]
    rate = f" at {(len(judged) - 1) / workload.seconds:,.3g} a second" if workload.seconds else ""
    tokens_in, tokens_out = fmean(each.tokens_in for each in judged), fmean(each.tokens_out for each in judged)
    stretch = "" if workload.endless else f", the trace's busiest {workload.seconds:,.0f} s"
    lines += [
        f"Load: {counted(len(judged), 'request')}{rate}{stretch}, "
        f"with {tokens_in:,.0f} tokens in and {tokens_out:,.0f} out on average.",
        f"Targets: {GOOD_PERCENT}% of requests get a first token within {spec.targets.first_token_ms:,} ms, "
        f"and see no gap over {spec.targets.inter_token_ms:,} ms.",
    ]
    if workload.unfit:
        lines.append(f"Left out: {counted(workload.unfit, 'prompt')} too long for a worker.")
    unsimulated = {
        "speculation": spec.decode.engine.speculative_tokens,
        "cache tiers": spec.kv_cache.host_size or spec.kv_cache.disk_size or spec.kv_cache.shared,
        "adapters": spec.model.adapters,
        "the shared queue": spec.routing.shared_queue,
    }
    if names := [name for name, used in unsimulated.items() if used]:
        lines.append(f"Not simulated: {', '.join(names)}.")
    return lines


def table(plan: Plan, profile: Profile) -> Table:
    """The best of each kind side by side."""
    best = {"Colocated": plan.colocated, "Split": plan.split}
    columns = [_cells(each, profile) for each in best.values() if each]
    made = Table("", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in filter(best.get, best):
        made.add_column(name, justify="right")
    for name in columns[0]:
        made.add_row(name, *(each[name] for each in columns))
    return made


def _cells(verdict: Evaluation, profile: Profile) -> dict[str, str]:
    layout, found = verdict.layout, verdict.latencies
    assert found
    return {
        "Prefill + decode workers": f"{layout.prefill} + {layout.decode}",
        "Setting": f"disaggregate: {layout.disaggregate}" if layout.prefill else f"maxBatchTokens: {layout.chunk}",
        "Cost": counted(layout.cost(profile), profile.decode.unit),
        "Requests in time": f"{verdict.met_share:.1%}",
        "First token, median": milliseconds(found.first_token),
        f"First token, {GOOD_PERCENT}th percentile": milliseconds(found.high_first_token),
        "Gap, median": milliseconds(found.gap),
        f"Longest gap, {GOOD_PERCENT}th percentile": milliseconds(found.high_longest_gap),
    }


def conclusion(plan: Plan, profile: Profile) -> str:
    colocated, split, unit = plan.colocated, plan.split, profile.decode.unit
    if plan.obstacle:
        return f"No pool meets the targets, however many workers it has. {plan.obstacle} {_REMEDY}"
    if not plan.chosen:
        return f"No pool meets the targets. {_failure(plan, False)} {_failure(plan, True)} {_REMEDY}"
    winner = f"{'Splitting' if plan.chosen is split else 'Colocated'} wins: {described(plan.chosen.layout)}."
    if not colocated or not split:
        return f"{winner} {_failure(plan, split=not split)}"
    ours, theirs = sorted(each.layout.cost(profile) for each in (colocated, split))
    if ours == theirs:
        return f"{winner} Splitting takes as many {unit}s, so it saves nothing."
    other = "colocated" if plan.chosen is split else "split"
    return f"{winner} It takes {counted(ours, unit)}, and the best {other} pool takes {theirs}."


_REMEDY = "Loosen a target, or give each worker more or faster hardware."


def _failure(plan: Plan, split: bool) -> str:
    tried = [each for each in plan.tried if bool(each.layout.prefill) == split]
    most = max(sum(each.layout[:2]) for each in tried)
    misses = sum((each.misses for each in tried if sum(each.layout[:2]) == most), Counter())
    cause = _MISSES[misses.most_common(1)[0][0]] if misses else "the queue keeps growing"
    return f"Even with {most} {'split' if split else 'colocated'} workers, {cause}."


def described(layout: PoolLayout) -> str:
    if not layout.prefill:
        return f"{counted(layout.decode, 'worker')}, with maxBatchTokens: {layout.chunk}"
    ratio = Fraction(layout.prefill, layout.decode)
    return f"{layout.prefill} prefill and {layout.decode} decode, a ratio of {ratio.numerator}:{ratio.denominator}"


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{int(seconds < 0.1)}f} ms" if math.isfinite(seconds) else "never"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
