"""Whether trained models give the greedy tokens of transformers, in float32 and through a KV handover.

A model that does not fit in memory twice runs on one worker. The exit status is 1 if any token differs.
"""

import argparse
import asyncio
import contextlib
import math
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import psutil

from baton.store.weights.checkpoint import read_checkpoint
from baton.store.weights.source import fetch_model
from baton.utils.errors import BatonError
from benchmarks.harness import servers
from benchmarks.loadgen.client import Client
from benchmarks.reporting import report
from benchmarks.run import count

MODELS = (
    "ibm-granite/granite-4.0-350m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "allenai/OLMo-2-0425-1B-Instruct",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
)
QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    f"Summarise this:\n\n{topics['assignment'][:1500]}",  # It is longer than a step, so its prefill is chunked.
)
FOLLOW_UP = "Now say that again for a child."
CONTEXT_TOKENS = 2048
WORKER_BYTES = 3 << 29  # what a worker takes beside its weights


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Comparison:
    tokens: int
    equal_tokens: int  # Each answer counts up to its first difference.
    largest_error: float  # in the logprobs of those
    moved_bytes: int  # of KV
    cached_tokens: int  # of the second turn's prompt


def reference(folder: Path, tokens: int) -> list[tuple[list[int], Answer]]:
    """Prompts, and what transformers answers. The last is a second turn, which begins as the one before it does."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config = GenerationConfig(do_sample=False, use_cache=True)  # with no end tokens or penalties

    def ask(*turns: str) -> tuple[list[int], Answer]:
        messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True)
        logprobs, best = torch.cat(output.logits).log_softmax(-1).max(-1)
        return inputs["input_ids"][0].tolist(), Answer(best.tolist(), logprobs.tolist())

    cases = [ask(question) for question in QUESTIONS]
    return [*cases, ask(QUESTIONS[-1], tokenizer.decode(cases[-1][1].tokens, skip_special_tokens=True), FOLLOW_UP)]


def errors_until_they_part(ours: Answer, theirs: Answer) -> list[float]:
    """The differences in logprob, up to the first token that differs."""
    errors = []
    for token, logprob, expected_token, expected_logprob in zip(*ours, *theirs, strict=True):
        if token != expected_token:
            break
        errors.append(abs(logprob - expected_logprob))
    return errors


async def compare(folder: Path, tokens: int, handover: bool) -> Comparison:
    # In a process of its own, so that its memory is free again before the workers start.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        cases = process.submit(reference, folder, tokens).result()
    async with _serving(folder, handover) as server:
        replies = await asyncio.gather(*(_generate(server.client, prompt, tokens) for prompt, _ in cases[:-1]))
        replies.append(await _generate(server.client, cases[-1][0], tokens))
        moved = 0.0
        for worker in await servers.workers(server) if handover else []:
            if worker["role"] == "decode":
                moved += await Client(server.client.http, worker["url"], "").metric("baton_kv_transfer_bytes_total")
    pairs = zip(replies, cases, strict=True)
    errors = [error for (ours, _), (_, theirs) in pairs for error in errors_until_they_part(ours, theirs)]
    return Comparison(len(cases) * tokens, len(errors), max(errors, default=math.nan), int(moved), replies[-1][1])


def _serving(folder: Path, handover: bool) -> contextlib.AbstractAsyncContextManager[servers.Server]:
    if not handover:
        sizes = {"max_context_tokens": CONTEXT_TOKENS, "kv_cache_tokens": CONTEXT_TOKENS, "max_batch_tokens": 256}
        return servers.serve(str(folder), dtype="float32", implementation="native", **sizes)
    model = {"source": str(folder), "dtype": "float32", "implementation": "native", "maxContextTokens": CONTEXT_TOKENS}
    role = {"replicas": 1, "engine": {"kvCacheTokens": CONTEXT_TOKENS, "maxBatchTokens": 256}}
    routing = {"disaggregate": "always", "queueTimeoutSeconds": servers.QUEUE_SECONDS}
    return servers.up({"model": model, "prefill": role, "decode": role, "routing": routing}, 2)


async def _generate(client: Client, prompt: list[int], tokens: int) -> tuple[Answer, int]:
    """The answer, and how much of the prompt was cached."""
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True, "repetition_penalty": 1}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
    async with client.http.post(f"{client.url}/generate", json=body, raise_for_status=True) as reply:
        facts = (await reply.json())["meta_info"]
    scored = facts["output_token_logprobs"]
    return Answer([each[1] for each in scored], [each[0] for each in scored]), facts["cached_tokens"]


def _fits_twice(folder: Path) -> bool:
    weights = 4 * sum(math.prod(each.shape) for each in read_checkpoint(folder).tensors.values())
    return bool(2 * (weights + WORKER_BYTES) < psutil.virtual_memory().available)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trained_models", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help="default: seven, of 17 GB in all")
    parser.add_argument("--tokens", type=count, default=48, help="of each of the four answers; default: %(default)s")
    options, all_equal = parser.parse_args(arguments), True
    rows = [["model", "equal tokens", "largest logprob error", "KV handed over", "cached in the second turn"]]
    for model in options.models:
        try:
            folder = fetch_model(model, progress=True)
            result = asyncio.run(compare(folder, options.tokens, handover := _fits_twice(folder)))
        except BatonError as error:
            sys.exit(f"Error: {error}")
        all_equal &= result.equal_tokens == result.tokens and (result.moved_bytes > 0 or not handover)
        moved = f"{result.moved_bytes / 2**20:.0f} MiB" if handover else "none: one worker"
        equal = f"{result.equal_tokens} of {result.tokens}"
        rows.append([model, equal, f"{result.largest_error:.1e}", moved, f"{result.cached_tokens} tokens"])
        print(*rows[-1], sep=", ", file=sys.stderr)
    print(report.markdown(rows))
    sys.exit(0 if all_equal else 1)


if __name__ == "__main__":
    main()
