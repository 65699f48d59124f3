"""Sets measured figures beside those of other servers."""

import contextlib
import json
import math
import platform
import re
from collections import defaultdict
from pathlib import Path
from statistics import median

from baton.core.errors import BatonError

# Every measurement, by server and then by (workload, figure).
Samples = dict[tuple[str, str], list[float]]
Results = dict[str, Samples]

LABELS = {
    "out_tok_s": "output, tok/s",
    "ttft_ms": "first token, ms",
    "stall_ms": "stall, ms",
    "gap_ms": "gap, ms",
    "cpu_percent": "CPU, % of a core",
}
HIGHER_IS_BETTER = {"out_tok_s"}


def read_peers(path: Path) -> Results:
    """Read JSON lines such as {"server": "vllm", "workload": "batch", "out_tok_s": 70.1}."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise BatonError(f"Cannot read {path}: {error.strerror}") from None
    peers: Results = defaultdict(lambda: defaultdict(list))
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            server, workload = str(record["server"]), str(record["workload"])
        except (ValueError, LookupError, TypeError):
            raise BatonError(f"{path}, line {number}: expected a JSON object with `server` and `workload`") from None
        for figure in LABELS.keys() & record.keys():
            if type(record[figure]) not in (int, float) or not 0 < record[figure] < math.inf:
                raise BatonError(f"{path}, line {number}: {figure} must be a positive number")
            peers[server][workload, figure].append(record[figure])
    if not peers:
        raise BatonError(f"{path} holds no results")
    return peers


def table(name: str, ours: Samples, peers: Results) -> str:
    """A Markdown table of medians. The ratio is ours over the best peer's, whichever way is better."""
    rows = [["workload", "figure", name, "range", *peers, *(["ratio to best peer"] if peers else [])]]
    for (workload, figure), values in ours.items():
        theirs = [median(found) if (found := peer.get((workload, figure))) else None for peer in peers.values()]
        spread = f"{min(values):.1f} to {max(values):.1f}" if len(values) > 1 else ""
        row = [workload, LABELS[figure], f"{median(values):.1f}", spread]
        row += ["" if value is None else f"{value:.1f}" for value in theirs]
        if peers:
            row.append(_ratio(figure, median(values), [value for value in theirs if value is not None]))
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _ratio(figure: str, ours: float, theirs: list[float]) -> str:
    if not theirs:
        return ""
    best, better = (max(theirs), "higher") if figure in HIGHER_IS_BETTER else (min(theirs), "lower")
    return f"{ours / best:.2f} ({better} is better)"


def processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()
