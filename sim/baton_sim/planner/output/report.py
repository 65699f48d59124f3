"""The text that `baton plan` prints."""

import math
from collections import Counter
from fractions import Fraction
from statistics import fmean

from rich import box
from rich.table import Column, Table

from baton.config.spec import ROLES, PoolSpec
from baton_sim.planner.evaluate import SLO_PERCENT, LayoutEvaluation
from baton_sim.planner.parallel_search import CapacityPlan
from baton_sim.planner.profile import Profile
from baton_sim.planner.replay import Miss, PoolKind, PoolLayout
from baton_sim.planner.workload import Workload

_ADVICE = "Loosen a target, or give each worker more or faster hardware."
_POOLS: dict[PoolKind, str] = {
    "Colocated": "colocated pool",
    "Fixed split": "fixed split",
    "Elastic roles": "pool with elastic roles",
}
_MISSES: dict[Miss, str] = {
    "late": "TTFT is too high",
    "unadmitted": "requests wait to be admitted by a decode worker",
    "stalled": "ITL is too high",
    "refused": "requests time out in the queue",
}


def assumptions(spec: PoolSpec, profile: Profile, workload: Workload) -> list[str]:
    prefill, decode = (
        f"{counted(each.cost, each.unit)} ({each.hardware}), with KV for {each.kv_tokens:,} tokens."
        for each in map(profile.worker, ROLES)
    )
    lines = [f"Worker: {decode}"] if prefill == decode else [f"Prefill worker: {prefill}", f"Decode worker: {decode}"]
    stretch = "" if workload.steady_state else f", the trace's busiest {workload.seconds:,.0f} s"
    lines += [
        f"Load: {_load(workload, stretch)}",
        *(f"Peak of {role}: {_load(each)}" for role, each in workload.peaks.items()),
        f"Targets: {SLO_PERCENT}% of requests have a TTFT within {spec.targets.first_token_ms:,} ms, "
        f"and no ITL over {spec.targets.inter_token_ms:,} ms.",
    ]
    if workload.too_long:
        lines.append(f"Left out: {counted(workload.too_long, 'prompt')} too long for a worker.")
    unsimulated = {
        "speculation": spec.decode.engine.speculative_tokens,
        "cache tiers": spec.kv_cache.host_size or spec.kv_cache.disk_size or spec.kv_cache.shared,
        "adapters": spec.model.adapters,
        "the shared queue": spec.routing.shared_queue,
    }
    if names := [name for name, used in unsimulated.items() if used]:
        lines.append(f"Not simulated: {', '.join(names)}.")
    return lines


def _load(workload: Workload, stretch: str = "") -> str:
    measured = workload.requests[workload.measured.start : workload.measured.stop]
    rate = f" at {(len(measured) - 1) / workload.seconds:,.3g} a second" if workload.seconds else ""
    tokens_in, tokens_out = fmean(each.tokens_in for each in measured), fmean(each.tokens_out for each in measured)
    lengths = f"{tokens_in:,.0f} tokens in and {tokens_out:,.0f} out"
    return f"{counted(len(measured), 'request')}{rate}{stretch}, with {lengths} on average."


def table(plan: CapacityPlan, profile: Profile) -> Table:
    """The best layout of each kind, side by side."""
    columns = {name: _cells(each, profile) for name, each in plan.best.items()}
    made = Table("", *(Column(name, justify="right") for name in columns), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in next(iter(columns.values())):
        made.add_row(row, *(each[row] for each in columns.values()))
    return made


def _cells(evaluation: LayoutEvaluation, profile: Profile) -> dict[str, str]:
    layout, found = evaluation.layout, evaluation.latencies
    assert found
    return {
        "Prefill + decode workers": f"{layout.prefill} + {layout.decode}",
        "disaggregate": layout.disaggregate if layout.prefill else "",
        "maxBatchTokens": str(layout.chunk or ""),
        "Cost": counted(layout.cost(profile), profile.decode.unit),
        "Requests in time": f"{evaluation.met_share:.1%}",
        "TTFT, median": milliseconds(found.ttft),
        f"TTFT, {SLO_PERCENT}th percentile": milliseconds(found.p90_ttft),
        "ITL, median": milliseconds(found.itl),
        f"Highest ITL, {SLO_PERCENT}th percentile": milliseconds(found.p90_max_itl),
    }


def conclusion(plan: CapacityPlan, profile: Profile) -> str:
    if plan.obstacle:
        return f"No pool meets the targets, however many workers it has. {plan.obstacle} {_ADVICE}"
    if not plan.chosen:
        return f"No pool meets the targets. {_failure(plan, False)} {_failure(plan, True)} {_ADVICE}"
    layout, unit = plan.chosen.layout, profile.decode.unit
    ours, others = layout.cost(profile), {kind: each.layout.cost(profile) for kind, each in plan.best.items()}
    del others[layout.kind]
    said = [f"{'Splitting' if layout.prefill else 'Colocated'} wins: {described(layout)}."]
    if not layout.prefill and ours in others.values():
        said.append(f"Splitting takes as many {unit}s, so it saves nothing.")
    elif others:
        costs = ", and ".join(f"the best {_POOLS[kind]} takes {cost}" for kind, cost in others.items())
        said.append(f"It takes {counted(ours, unit)}{', and' if len(others) == 1 else ':'} {costs}.")
    if "Colocated" not in plan.best or not (layout.prefill or others):
        said.append(_failure(plan, split=not layout.prefill))
    elif "Elastic roles" not in plan.best and (tried := [it for it in plan.tried if it.layout.kind == "Elastic roles"]):
        said.append(f"Elastic roles missed the targets with up to {max(sum(it.layout[:2]) for it in tried)} workers.")
    return " ".join(said)


def _failure(plan: CapacityPlan, split: bool) -> str:
    tried = [each for each in plan.tried if bool(each.layout.prefill) == split]
    most = max(sum(each.layout[:2]) for each in tried)
    misses = sum((each.misses for each in tried if sum(each.layout[:2]) == most), Counter())
    cause = _MISSES[misses.most_common(1)[0][0]] if misses else "the queue keeps growing"
    return f"Even with {most} {'split' if split else 'colocated'} workers, {cause}."


def described(layout: PoolLayout) -> str:
    if not layout.prefill:
        return f"{counted(layout.decode, 'worker')}, with maxBatchTokens: {layout.chunk}"
    ratio = Fraction(layout.prefill, layout.decode)
    sizes = f"{layout.prefill} prefill and {layout.decode} decode, a ratio of {ratio.numerator}:{ratio.denominator}"
    return f"{sizes}, {'with elastic roles' if layout.kind == 'Elastic roles' else 'as a fixed split'}"


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{int(seconds < 0.1)}f} ms" if math.isfinite(seconds) else "never"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
