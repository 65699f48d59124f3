"""Plots a plan as SVG: every layout that was simulated, and the best of each kind against the targets."""

import io
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from baton.config.spec import PoolSpec
from baton_sim.planner.evaluate import SLO_PERCENT
from baton_sim.planner.output.report import counted, milliseconds
from baton_sim.planner.parallel_search import CapacityPlan
from baton_sim.planner.profile import Profile

_COLOURS = {"Colocated": "#d97706", "Fixed split": "#2563eb", "Elastic roles": "#059669"}
_GREY, _RED = "#6b7280", "#dc2626"
# Text stays text, and the same plan gives the same file.
_STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "baton", "font.size": 9}


def draw(plan: CapacityPlan, spec: PoolSpec, profile: Profile) -> bytes:
    assert spec.targets.first_token_ms and spec.targets.inter_token_ms
    best = {str(name): (each.layout, each.latencies) for name, each in plan.best.items() if each.latencies}
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(8, 4.2), layout="constrained")
        axes = figure.subplot_mosaic("ac;af;ag")
        _map(axes["a"], plan)
        costs = {name: layout.cost(profile) for name, (layout, _) in best.items()}
        _bars(axes["c"], "Cost", {name: (cost, counted(cost, profile.decode.unit)) for name, cost in costs.items()})
        for key, title, target, values in [
            ("f", "TTFT", spec.targets.first_token_ms, [each.p90_ttft for _, each in best.values()]),
            ("g", "Highest ITL", spec.targets.inter_token_ms, [each.p90_max_itl for _, each in best.values()]),
        ]:
            bars = {name: (1000 * each, milliseconds(each)) for name, each in zip(best, values, strict=True)}
            _bars(axes[key], f"{title}, {SLO_PERCENT}th percentile", bars, target)
        figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
    return picture.getvalue()


def _map(axes: Axes, plan: CapacityPlan) -> None:
    places = {(each.layout.decode, each.layout.prefill) for each in plan.tried}
    good = {(each.layout.decode, each.layout.prefill) for each in plan.tried if each.meets}
    for label, marker, some in ("Misses", "x", places - good), ("Meets", "o", good):
        axes.plot(*([each[at] for each in sorted(some)] for at in (0, 1)), marker, color=_GREY, ms=5, label=label)
    for name, best in plan.best.items():
        prefill, decode = best.layout[:2]
        size = 7 if name == "Elastic roles" else 12  # so that it does not hide a fixed split of the same workers
        axes.plot(decode, prefill, "o", color=_COLOURS[name], ms=size, label=f"{name}: {prefill} + {decode}")
    right, top = (max(each[at] for each in places) for at in (0, 1))
    axes.set(xlabel="Decode workers", xlim=(0, 1.1 * right + 0.5))
    axes.set(ylabel="Prefill workers", ylim=(-0.05 * top - 0.2, 1.45 * top + 1))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))
    axes.set_title("Layouts that were simulated", loc="left", fontsize=9, fontweight="bold")
    axes.legend(loc="upper right", ncols=2, frameon=False, fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def _bars(axes: Axes, title: str, bars: dict[str, tuple[float, str]], target: int | None = None) -> None:
    values = [value for value, _ in bars.values()]
    drawn = axes.barh(list(bars), values, height=0.68, color=[_COLOURS[name] for name in bars])
    axes.bar_label(drawn, [label for _, label in bars.values()], padding=4, bbox={"color": "white", "pad": 0.5})
    axes.set(xticks=[], xlim=(0, 1.3 * max([*values, target or 0])))
    if target:
        axes.axvline(target, color=_RED, linewidth=1, linestyle="--", zorder=0)
        axes.set_xticks([target], [f"target: {target:,} ms"], color=_RED, fontsize=8)
    axes.invert_yaxis()
    axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
