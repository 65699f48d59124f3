"""Sets measured figures beside those of other servers."""

import contextlib
import platform
import re
from pathlib import Path
from statistics import median

from benchmarks.reporting.results import Peers, Samples

LABELS = {
    "out_tok_s": "output, tok/s",
    "ttft_ms": "TTFT, ms",
    "last_ttft_ms": "highest TTFT, ms",
    "stall_ms": "stall, ms",
    "gap_ms": "ITL, ms",
    "undisturbed_gap_ms": "undisturbed ITL, ms",
    "limit_percent": "% of the machine's limit",
    "prefill_arithmetic_percent": "prefill, % of arithmetic",
    "decode_bandwidth_percent": "decode, % of bandwidth",
    "cpu_percent": "CPU, % of a core",
    "memory_mb": "memory, MB",
    "weight_copies": "copies of the weights",
    "over_serve": "over `baton serve`",
    "goodput": "goodput, requests/s",
    "auto_over_best": "`auto` over the best other",
    "kv_mb": "KV, MB",
    "overhead_mb": "less weights and KV, MB",
    "off_tok_s": "off, tok/s",
    "on_tok_s": "on, tok/s",
    "served_texts_s": "served, texts/s",
    "library_texts_s": "library, texts/s",
    "speedup": "ratio",
    "drafted": "tokens drafted",
    "accepted_percent": "% of them accepted",
    "equal_percent": "% of outputs equal",
    "copied_percent": "% like the source",
    "off_ms": "off, ms",
    "on_ms": "on, ms",
    "jumped_percent": "% of tokens jumped",
    "slower_percent": "% slower than with no schema",
    "cold_ms": "TTFT when cold, ms",
    "warm_ms": "from the tier, ms",
    "sooner": "times sooner",
    "lost_percent": "% of throughput lost",
    "added_cpu_percent": "% more processor time",
    "tok_per_cpu_s": "tokens a CPU second",
    "router_cpu_s": "router's processor time, s",
    "open_streams": "open streams",
    "added_ttft_ms": "added to TTFT, ms",
    "exposed_ms": "exposed, ms",
    "afterwards_ms": "all sent afterwards, ms",
    "exposed_percent": "exposed, % of that",
    "baton_gb_s": "Baton, GB/s",
    "bare_gb_s": "bare NIXL, GB/s",
    "of_bare_percent": "% of bare NIXL",
    "step_ms": "step, ms",
    "scheduler_ms": "scheduler and loop, ms",
    "runner_ms": "runner, ms",
    "syncs": "host syncs in a decode step",
    "launches": "launches in a step",
    "kernels": "kernels, with the graph's",
    "build_ms": "build, ms",
    "batch_ms": "building its batch, ms",
    "time_ratio": "time over the usual",
    "memory_ratio": "memory over the usual",
}
HIGHER_IS_BETTER = {"out_tok_s"}
_LEVELS = {"avx512_bf16": "AVX-512 with bf16", "avx512f": "AVX-512 without bf16", "avx2": "AVX2"}


def number(value: float) -> str:
    return f"{value:.2f}" if abs(value) < 10 else f"{value:.1f}"


def markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def peer_median(peer: Samples, workload: str, figure: str) -> float | None:
    """Our `auto batch` is their `batch`."""
    found = peer.get((re.sub("^(auto|always) ", "", workload), figure))
    return median(found) if found else None


def table(name: str, ours: Samples, peers: Peers) -> str:
    """A Markdown table of medians. The ratio is ours over the best peer's, whichever way is better."""
    peers = {server: peer for server, peer in peers.items() if any(peer_median(peer, *key) for key in ours)}
    rows = [["workload", "figure", name, "range", *peers, *(["ratio to best peer"] if peers else [])]]
    for (workload, figure), values in ours.items():
        theirs = [peer_median(peer, workload, figure) for peer in peers.values()]
        spread = f"{number(min(values))} to {number(max(values))}" if len(values) > 1 else ""
        row = [workload, LABELS.get(figure, figure), number(median(values)), spread]
        row += ["" if value is None else number(value) for value in theirs]
        if peers:
            row.append(_ratio(figure, median(values), [value for value in theirs if value is not None]))
        rows.append(row)
    return markdown(rows)


def _ratio(figure: str, ours: float, theirs: list[float]) -> str:
    if not theirs:
        return ""
    best, better = (max(theirs), "higher") if figure in HIGHER_IS_BETTER else (min(theirs), "lower")
    return f"{ours / best:.2f} ({better} is better)"


def processor(cpuinfo: Path = Path("/proc/cpuinfo")) -> str:
    """In a virtual machine the name alone may be as vague as "AMD EPYC"."""
    with contextlib.suppress(OSError, KeyError):
        fields = dict(re.findall(r"^(.+?)[ \t]*: (.*)$", cpuinfo.read_text(), re.MULTILINE))
        level = next((name for flag, name in _LEVELS.items() if flag in fields["flags"].split()), "no AVX2")
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']}, {level})"
    return platform.processor() or platform.machine()
