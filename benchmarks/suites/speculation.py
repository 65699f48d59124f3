"""The suite `speculation`: two servers, one with draft tokens and one without, answer the same requests in turn."""

import asyncio
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Awaitable, Callable
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from safetensors.torch import load_file, save_file

from baton.config.settings import DRAFT_MODEL_TOKENS
from baton.store.weights.source import fetch_model, served_name
from benchmarks.harness import servers
from benchmarks.loadgen.client import Client, Timing
from benchmarks.loadgen.edits import EDITS
from benchmarks.loadgen.workloads import Figures, warm_up
from benchmarks.reporting.results import Samples, progress
from benchmarks.suites.chats import CHATS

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

CHATS_IN_A_ROUND = 3
GREEDY_CHAT, SAMPLED_CHAT = ({"temperature": each, "max_tokens": 128} for each in (0, 0.7))
_KV_TOKENS = 4096

Round = Callable[[Client, Client, int], Awaitable[Figures]]  # It takes the servers off and on, and its number.


def draft_model_note(model: str, draft: str) -> str:
    return (
        f"The chat workloads serve {served_name(model)} with {served_name(draft)} as its draft model (on) and with "
        f"none (off). Each round has the next {CHATS_IN_A_ROUND} of {len(CHATS)} prompts, one at a time, or all at "
        "once for the batch. The wrong draft is the same model with its logits negated."
    )


def figures(off: list[Timing], on: list[Timing], drafted: float, accepted: float) -> Figures:
    slow, fast = (sum(t.tokens for t in side) / sum(t.chunks[-1] - t.sent for t in side) for side in (off, on))
    equal = mean((ours.text, ours.tokens) == (theirs.text, theirs.tokens) for ours, theirs in zip(off, on, strict=True))
    found = {"off_tok_s": slow, "on_tok_s": fast, "speedup": fast / slow, "equal_percent": 100 * equal}
    return found | {"drafted": drafted} | ({"accepted_percent": 100 * accepted / drafted} if drafted else {})


async def measure(model: str, repeats: int) -> Samples:
    """Prompt lookup."""
    rounds: dict[str, Round] = {name: partial(_edit, sampling) for name, sampling in SAMPLING.items()}
    async with servers.serve(model, prefix_cache=False) as off:
        return await _compare(off.client, model, rounds, repeats, speculative_tokens=SPECULATIVE_TOKENS)


async def measure_draft_model(model: str, draft: str, repeats: int) -> Samples:
    right: dict[str, Round] = {
        "chat, greedy": partial(_chat, GREEDY_CHAT),
        "chat, sampled": partial(_chat, SAMPLED_CHAT),
        "chat, batch": _batch,
    }
    wrong: dict[str, Round] = {"chat, wrong draft": partial(_chat, GREEDY_CHAT)}
    async with servers.serve(model, prefix_cache=False, kv_cache_tokens=_KV_TOKENS) as off:
        compare = partial(
            _compare, off.client, model, kv_cache_tokens=_KV_TOKENS, speculative_tokens=DRAFT_MODEL_TOKENS
        )
        samples = await compare(right, repeats, draft_model=draft)
        with tempfile.TemporaryDirectory() as scratch:
            return samples | await compare(wrong, repeats, draft_model=negated(draft, Path(scratch)))


def negated(model: str, folder: Path) -> Path:
    """A copy of a small Llama that picks the least likely token."""
    source = fetch_model(model)
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    tensors = load_file(source / "model.safetensors")
    save_file(tensors | {"model.norm.weight": -tensors["model.norm.weight"]}, folder / "model.safetensors")
    return folder


async def _compare(off: Client, model: str, rounds: dict[str, Round], repeats: int, **settings: object) -> Samples:
    samples: Samples = defaultdict(list)
    async with servers.serve(model, prefix_cache=False, **settings) as on:
        await warm_up(off)
        await warm_up(on.client)
        for name, run in rounds.items():
            for repeat in range(repeats):
                progress(f"{name}, {repeat + 1} of {repeats}")
                for figure, value in (await run(off, on.client, repeat)).items():
                    samples[name, figure].append(value)
    return dict(samples)


async def _edit(sampling: dict[str, Any], off: Client, on: Client, repeat: int) -> Figures:
    prompts = [[f"{instruction}\n\n{text}"] for instruction, text in EDITS]
    found, answers = await _in_turn(off, on, sampling, prompts, repeat)
    likeness = [
        SequenceMatcher(None, text.split(), answer.text.split(), autojunk=False).ratio()
        for (_, text), answer in zip(EDITS, answers, strict=True)
    ]
    return found | {"copied_percent": 100 * mean(likeness)}


async def _chat(sampling: dict[str, Any], off: Client, on: Client, repeat: int) -> Figures:
    prompts = [[CHATS[(repeat * CHATS_IN_A_ROUND + turn) % len(CHATS)]] for turn in range(CHATS_IN_A_ROUND)]
    return (await _in_turn(off, on, sampling, prompts, repeat))[0]


async def _batch(off: Client, on: Client, repeat: int) -> Figures:
    """Its rates are those of one stream."""
    return (await _in_turn(off, on, GREEDY_CHAT | {"max_tokens": 64}, [CHATS], repeat))[0]


async def _in_turn(
    off: Client, on: Client, sampling: dict[str, Any], turns: list[list[str]], repeat: int
) -> tuple[Figures, list[Timing]]:
    """A turn's prompts go to one server at once, and then to the other. Also returns the answers without drafts."""
    before = await _counters(on)
    answers: dict[Client, list[Timing]] = {off: [], on: []}
    for turn, prompts in enumerate(turns, repeat * len(turns)):
        requests = [sampling | {"seed": turn, "messages": [{"role": "user", "content": each}]} for each in prompts]
        for client in (off, on) if turn % 2 else (on, off):
            answers[client] += await asyncio.gather(*(client.stream("chat/completions", each) for each in requests))
    drafted, accepted = (now - then for now, then in zip(await _counters(on), before, strict=True))
    return figures(answers[off], answers[on], drafted, accepted), answers[off]


async def _counters(client: Client) -> tuple[float, float]:
    drafted = await client.metric("baton_speculated_tokens_total")
    return drafted, await client.metric("baton_speculated_tokens_accepted_total")
