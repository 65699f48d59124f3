"""What Baton aims for, and whether the saved figures meet it."""

import itertools
import operator
from collections.abc import Callable
from statistics import median
from typing import Literal, NamedTuple

from benchmarks.reporting.report import peer_median
from benchmarks.reporting.results import Peers, Results, Samples

COMPARE = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


class Target(NamedTuple):
    suite: str
    what: str
    key: tuple[str, str]
    rule: Literal["at least", "at most", "under"]
    bound: float
    over: tuple[str, str] | Literal["best peer", "vllm"] | None = None  # what the figure is divided by
    summary: Callable[[list[float]], float] = median


_STALL = "auto mixed", "stall_ms"
_HAND_OVER = "handing over 1,536 tokens, TCP"
_DECODE_STEP = "256 sampled, penalised streams of 4,000 tokens"
_DESCRIPTORS = "descriptors for 8,192 tokens, unequal ranks"
_FULL_BATCH = "beside a full batch", "ttft_ms"
_SMALL_BURST, _LARGE_BURST = (("1,000 at once", "router_cpu_s"), ("10,000 at once", "router_cpu_s"))
_PRECISIONS = {
    "int8 single": 1.4,
    "int4 single": 1.4,
    "single, SmolLM2-1.7B-Instruct": 1.35,
    "int8 single, SmolLM2-1.7B-Instruct": 1.25,
    "int4 single, SmolLM2-1.7B-Instruct": 1.25,
}
_DRAFTS = {"chat, greedy": 1.5, "chat, sampled": 1.5, "chat, wrong draft": 0.97, "chat, batch": 0.97}
TARGETS = [
    Target("serve", "single: tok/s over the best peer's", ("single", "out_tok_s"), "at least", 1.8, "best peer"),
    Target("serve", "batch: tok/s over the best peer's", ("batch", "out_tok_s"), "at least", 2, "best peer"),
    *(
        Target("precisions", f"{name}: over the best peer", (name, "out_tok_s"), "at least", bound, "best peer")
        for name, bound in _PRECISIONS.items()
    ),
    Target("memory", "copies of the weights in a pair", ("pair, 1.7B", "weight_copies"), "at most", 1.1),
    Target("pair", "single: tok/s over `baton serve`'s", ("auto single", "over_serve"), "at least", 0.9),
    Target("pair", "batch: tok/s over `baton serve`'s", ("auto batch", "over_serve"), "at least", 0.95),
    Target("pair", "batch: tok/s over the best peer's", ("auto batch", "out_tok_s"), "at least", 1.2, "best peer"),
    Target("pair", "mixed: stall over vLLM's", _STALL, "at most", 1 / 8, "vllm"),
    Target("pair", "mixed: stall over the undisturbed ITL", _STALL, "at most", 2, ("auto mixed", "undisturbed_gap_ms")),
    Target("pair", "mixed: TTFT over vLLM's", ("auto mixed", "ttft_ms"), "at most", 1.6, "vllm"),
    Target("pair", "start to first token, s", ("start", "seconds"), "under", 10),
    Target("pair", "prefill worker less weights and KV, MB", ("always prefill worker", "overhead_mb"), "at most", 600),
    Target("pair", "decode worker less weights and KV, MB", ("auto decode worker", "overhead_mb"), "at most", 600),
    *(
        Target(suite, f"{name} targets: `auto` over the best other", (name, "auto_over_best"), "at least", 0.95)
        for suite in ("shifting", "trace")
        for name in ("tight", "loose")
    ),
    Target("speculation", "editing: on over off", ("editing", "speedup"), "at least", 1.5),
    Target("speculation", "no hits: on over off", ("no hits", "speedup"), "at least", 0.97),
    Target("speculation", "editing: % of outputs equal", ("editing", "equal_percent"), "at least", 100, summary=min),
    Target("speculation", "no hits: % of outputs equal", ("no hits", "equal_percent"), "at least", 100, summary=min),
    *(Target("draft", f"{name}: on over off", (name, "speedup"), "at least", bound) for name, bound in _DRAFTS.items()),
    *(
        Target("draft", f"{name}: % of outputs equal", (name, "equal_percent"), "at least", 100, summary=min)
        for name in _DRAFTS
        if name != "chat, batch"
    ),
    Target("structured", "fixed keys: time with jumps over without", ("fixed keys", "time_ratio"), "at most", 0.5),
    Target("structured", "fixed keys: % equal", ("fixed keys", "equal_percent"), "at least", 100, summary=min),
    Target("structured", "batch with records: % slower", ("batch with records", "slower_percent"), "under", 10),
    Target("structured", "batch with strings: % slower", ("batch with strings", "slower_percent"), "under", 10),
    Target("tiers", "a new worker, from disk: times sooner", ("new worker, disk", "sooner"), "at least", 5),
    Target("tiers", "a new worker, from Redis: times sooner", ("new worker, redis", "sooner"), "at least", 5),
    Target("tiers", "all three, no hits: % of throughput lost", ("no hits, all", "lost_percent"), "under", 3),
    Target("tiers", "their added processor time, %", ("no hits, all", "added_cpu_percent"), "under", 3),
    Target("adapters", "four of rank 16 over the base model", ("batch over adapters", "speedup"), "at least", 0.8),
    Target("observability", "traces and timelines: % lost", ("traced batch", "lost_percent"), "under", 2),
    Target("observability", "their added processor time, %", ("traced batch", "added_cpu_percent"), "under", 2),
    Target("retrieval", "embeddings over sentence-transformers'", ("embeddings", "speedup"), "at least", 1),
    Target("router", "added to TTFT, ms", ("router", "added_ttft_ms"), "at most", 2),
    Target("router", "streamed tok/s on one core", ("router", "out_tok_s"), "at least", 30000),
    Target("router", "open streams", ("router", "open_streams"), "at least", 2000, summary=min),
    *(
        Target("overload", f"TTFT {flood} over a full batch", (flood, "ttft_ms"), "at most", 3, _FULL_BATCH)
        for flood in ("beside one flooding request", "beside a flooding key")
    ),
    Target("overload", "router's time for 10,000 at once over 1,000", _LARGE_BURST, "at most", 12, _SMALL_BURST),
    Target("transfer", "exposed, % of sending it afterwards", (_HAND_OVER, "exposed_percent"), "under", 25),
    *(
        Target(
            "transfer", f"{path}: % of bare NIXL", (f"fragmented transfer, {path}", "of_bare_percent"), "at least", 80
        )
        for path in ("same host", "TCP")
    ),
    Target("transfer", "descriptors between unequal ranks, ms", (_DESCRIPTORS, "build_ms"), "under", 5),
    Target(
        "scheduler", "a step of 256 requests, less its runner, ms", ("scheduling 256 requests", "step_ms"), "under", 2
    ),
    Target("host", "a GPU's decode step for 256 streams, ms", (_DECODE_STEP, "step_ms"), "under", 1.5),
    *(
        Target("host", f"host syncs, all {what}", (what, "syncs"), "at most", 0)
        for what in ("architectures", "formats")
    ),
    *(
        Target("host", f"kernels with {many} over {few}", (many, "kernels"), "at most", 1, (few, "kernels"))
        for few, many in (("experts: 8", "experts: 128"), ("adapters: 1", "adapters: 8"))
    ),
]


def _divisor(target: Target, ours: Samples, peers: Peers) -> float | None:
    if target.over is None:
        return 1
    if isinstance(target.over, tuple):
        return median(ours[target.over]) if target.over in ours else None
    named = [peer for name, peer in peers.items() if target.over in ("best peer", name.lower())]
    return max(filter(None, (peer_median(peer, *target.key) for peer in named)), default=None)


def rows(results: Results, peers: Peers) -> list[list[str]]:
    """A header, and a row for each target of the suites that were run."""
    table = [["suite", "what", "measured", "target", "verdict"]]
    for target, title in itertools.product(TARGETS, results):
        if title.split()[0] != target.suite:  # A trace's title goes on with its file's name.
            continue
        ours = results[title].samples
        if target.key not in ours:
            measured, verdict = "", "not measured"
        elif not (divisor := _divisor(target, ours, peers)):
            measured, verdict = "", "nothing to compare with"
        else:
            value = target.summary(ours[target.key]) / divisor
            measured = f"{value:.3g}" if value < 100 else f"{value:.0f}"
            verdict = "met" if COMPARE[target.rule](value, target.bound) else "MISSED"
        table.append([title, target.what, measured, f"{target.rule} {round(target.bound, 3):g}", verdict])
    return table
