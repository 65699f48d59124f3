"""Draws saved results as small SVG files."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from baton.utils.errors import BatonError
from benchmarks.reporting.results import Peers, Results, Samples, progress

Bars = dict[str, list[float]]

OURS, OTHERS = "#2563eb", "#a3aab5"
# Text stays text, and drawing the same results again changes no file.
STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "baton", "font.size": 9}


def _figure(panels: dict[str, Bars], ours: tuple[str, ...], caption: str) -> Figure:
    """A panel of bars for each title: medians, with a line over the range. Names that start with `ours` stand out."""
    names = list(dict.fromkeys(name for bars in panels.values() for name in bars))
    figure = Figure(figsize=(7.2, 0.75 + 0.27 * len(names)), layout="constrained")
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, bars) in zip(grid, panels.items(), strict=True):
        for name, values in bars.items():
            row, middle = names.index(name), median(values)
            axes.barh(row, middle, height=0.68, color=OURS if name.startswith(ours) else OTHERS)
            if len(values) > 1:
                axes.hlines(row, min(values), max(values), color="#111827", linewidth=0.9)
            label = f"{middle:,.0f}" if middle >= 100 else f"{middle:.3g}"
            axes.annotate(label, (max(values), row), xytext=(4, 0), textcoords="offset points", va="center")
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.2 * max(map(max, bars.values())) or 1), ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), names, parse_math=False)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(caption, fontsize=7.5, color="#4b5563", parse_math=False)
    return figure


def _beside_peers(results: Results, peers: Peers, workload: str, figure: str) -> Bars:
    serve, pair = (results[suite].samples if suite in results else {} for suite in ("serve", "pair"))
    bars = {"Baton, colocated": serve.get((workload, figure))}
    bars |= {f"Baton pair, {mode}": pair.get((f"{mode} {workload}", figure)) for mode in ("auto", "always")}
    bars |= {name: peer.get((workload, figure)) for name, peer in peers.items()}
    return {name: values for name, values in bars.items() if values}


def _precisions(samples: Samples, peers: Peers) -> dict[str, Bars]:
    """A panel for each model, in which each of Baton's precisions is followed by its peers."""
    panels: dict[str, Bars] = {}
    for key in (key for key in samples if key[1] == "out_tok_s"):
        workload, _, model = key[0].partition(", ")
        bars = panels.setdefault(f"{model or 'single'}, tok/s", {})
        bars[f"Baton {workload.removesuffix('single') or 'bf16'}".strip()] = samples[key]
        bars |= {name: peer[key] for name, peer in peers.items() if key in peer}
    return panels


def _goodput(samples: Samples, targets: str) -> Bars:
    found = {layout: values for (layout, figure), values in samples.items() if figure == "goodput"}
    return {layout.partition(": ")[2]: values for layout, values in found.items() if layout.startswith(targets)}


def figures(results: Results, peers: Peers) -> Iterator[tuple[str, Figure]]:
    machines = "; ".join(sorted({results[suite].machine for suite in ("serve", "pair") if suite in results}))
    compared = {
        "throughput": {"single, tok/s": ("single", "out_tok_s"), "batch, tok/s": ("batch", "out_tok_s")},
        "mixed": {"stall, ms": ("mixed", "stall_ms"), "TTFT, ms": ("mixed", "ttft_ms")},
    }
    for name, keys in compared.items():
        panels = {title: bars for title, key in keys.items() if (bars := _beside_peers(results, peers, *key))}
        if machines and panels:
            yield name, _figure(panels, ("Baton",), machines)
    for title, record in results.items():
        samples = record.samples
        if title == "speculation":
            panels = {
                f"{name}, tok/s": {f"lookup {side}": samples[name, f"{side}_tok_s"] for side in ("off", "on")}
                for name in ("editing", "no hits")
            }
            yield title, _figure(panels, ("lookup on",), record.machine)
        elif title == "precisions":
            yield title, _figure(_precisions(samples, peers), ("Baton",), record.machine)
        elif title.split()[0] in ("trace", "shifting"):
            panels = {f"{name} targets, requests/s": _goodput(samples, name) for name in ("tight", "loose")}
            yield title.replace(" ", "-"), _figure(panels, ("pair",), f"Goodput. {record.machine}")


def draw(results: Results, peers: Peers, folder: Path) -> None:
    with matplotlib.rc_context(STYLE):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name, figure in figures(results, peers):
                figure.savefig(path := folder / f"{name}.svg", metadata={"Date": None})
                progress(f"Drew {path}")
        except OSError as error:
            raise BatonError(f"Cannot write to {folder}: {error.strerror}") from None
