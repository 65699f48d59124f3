"""The suite `speculation`: two servers, one with prompt lookup and one without, answer the same requests in turn."""

from collections import defaultdict
from difflib import SequenceMatcher
from statistics import mean
from typing import Any

from benchmarks.harness import servers
from benchmarks.loadgen.client import Client, Timing
from benchmarks.loadgen.edits import EDITS
from benchmarks.loadgen.workloads import Figures, warm_up
from benchmarks.reporting.results import Samples, progress

SPECULATIVE_TOKENS = 4
SAMPLING: dict[str, dict[str, Any]] = {
    "editing": {"temperature": 0, "max_tokens": 192},
    "no hits": {"temperature": 5, "max_tokens": 128, "ignore_eos": True},  # next to uniform, so nothing repeats
}
NOTE = (
    f"`baton serve` with {SPECULATIVE_TOKENS} speculative tokens (on) and none (off), one request at a time, with no "
    f"prefix cache. Each of {len(EDITS)} edits goes to both in turn. A rate is output tokens over the whole time, "
    "prompt included. The workload with no hits has the same prompts, and samples with a seed at a high temperature."
)


def figures(off: list[Timing], on: list[Timing], drafted: float, accepted: float) -> Figures:
    slow, fast = (sum(t.tokens for t in side) / sum(t.chunks[-1] - t.sent for t in side) for side in (off, on))
    equal = mean((ours.text, ours.tokens) == (theirs.text, theirs.tokens) for ours, theirs in zip(off, on, strict=True))
    found = {"off_tok_s": slow, "on_tok_s": fast, "speedup": fast / slow, "equal_percent": 100 * equal}
    return found | {"drafted": drafted} | ({"accepted_percent": 100 * accepted / drafted} if drafted else {})


async def measure(model: str, repeats: int) -> Samples:
    samples: Samples = defaultdict(list)
    async with (
        servers.serve(model, prefix_cache=False) as off,
        servers.serve(model, prefix_cache=False, speculative_tokens=SPECULATIVE_TOKENS) as on,
    ):
        await warm_up(off.client)
        await warm_up(on.client)
        for name, sampling in SAMPLING.items():
            for repeat in range(repeats):
                progress(f"{name}, {repeat + 1} of {repeats}")
                for figure, value in (await _round(off.client, on.client, sampling, repeat)).items():
                    samples[name, figure].append(value)
    return dict(samples)


async def _round(off: Client, on: Client, sampling: dict[str, Any], repeat: int) -> Figures:
    before = await _counters(on)
    answers: dict[Client, list[Timing]] = {off: [], on: []}
    for turn, (instruction, text) in enumerate(EDITS, repeat * len(EDITS)):
        request = sampling | {"seed": turn, "messages": [{"role": "user", "content": f"{instruction}\n\n{text}"}]}
        for client in (off, on) if turn % 2 else (on, off):
            answers[client].append(await client.stream("chat/completions", request))
    drafted, accepted = (now - then for now, then in zip(await _counters(on), before, strict=True))
    likeness = [
        SequenceMatcher(None, text.split(), answer.text.split(), autojunk=False).ratio()
        for (_, text), answer in zip(EDITS, answers[off], strict=True)
    ]
    return figures(answers[off], answers[on], drafted, accepted) | {"copied_percent": 100 * mean(likeness)}


async def _counters(client: Client) -> tuple[float, float]:
    drafted = await client.metric("baton_speculated_tokens_total")
    return drafted, await client.metric("baton_speculated_tokens_accepted_total")
