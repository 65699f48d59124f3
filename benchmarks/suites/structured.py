"""The suite `structured`: what jumping over forced text saves, and what a grammar costs the rest of its batch."""

import asyncio
import time
from collections import defaultdict
from statistics import mean
from typing import Any

from baton.utils.errors import BatonError
from benchmarks.harness import servers
from benchmarks.loadgen.client import PROMPT_TOKEN_IDS, Client, Timing
from benchmarks.loadgen.workloads import Figures
from benchmarks.reporting.results import Samples, progress

Schema = dict[str, Any]

ANSWERS = 2
BATCH, BATCH_TOKENS = 8, 64
_FIELDS: dict[str, Schema] = {
    "customer_account_number": {"type": "integer", "minimum": 100, "maximum": 999},
    "subscription_plan_name": {"enum": ["free", "standard", "enterprise"]},
    "email_address_is_verified": {"type": "boolean"},
    "preferred_contact_method": {"enum": ["email", "phone", "letter"]},
    "number_of_open_tickets": {"type": "integer", "minimum": 0, "maximum": 9},
    "billing_country_code": {"type": "string", "pattern": "^[A-Z]{2}$"},
    "accepts_marketing_messages": {"type": "boolean"},
    "satisfaction_score_out_of_five": {"type": "integer", "minimum": 1, "maximum": 5},
}
RECORD: Schema = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
BESIDE: dict[str, Schema] = {  # neither can end within BATCH_TOKENS
    "batch with records": {"type": "array", "items": RECORD, "minItems": 4},
    "batch with strings": {"type": "array", "items": {"type": "string"}, "minItems": 2 * BATCH_TOKENS},
}
_JUMPED = "baton_jumped_tokens_total"
NOTE = (
    f"`baton serve`, with prompts of one token. Fixed keys: {ANSWERS} seeded records of {len(_FIELDS)} fields, with "
    "jumps (on) and from a server whose steps hold one token, so that it cannot jump (off). A batch is "
    f"{BATCH} requests of {BATCH_TOKENS} tokens, timed with one of them under a schema and with none, twice in "
    "mirrored order. Records are mostly jumped over, and strings need a mask at nearly every step."
)


def jump_figures(off: list[Timing], on: list[Timing], jumped: float) -> Figures:
    slow, fast = (sum(answer.chunks[-1] - answer.sent for answer in side) for side in (off, on))
    equal = mean((ours.text, ours.tokens) == (theirs.text, theirs.tokens) for ours, theirs in zip(off, on, strict=True))
    return {
        "off_ms": 1000 * slow / len(off),
        "on_ms": 1000 * fast / len(on),
        "time_ratio": fast / slow,
        "jumped_percent": 100 * jumped / sum(answer.tokens for answer in on),
        "equal_percent": 100 * equal,
    }


async def measure(model: str, repeats: int) -> Samples:
    samples: Samples = defaultdict(list)
    async with servers.serve(model) as on, servers.serve(model, max_batch_tokens=1) as off:
        await _jumps(off.client, on.client, 0)
        await _batches(on.client, [None, *BESIDE])
        for repeat in range(repeats):
            progress(f"{repeat + 1} of {repeats}")
            for figure, value in (await _jumps(off.client, on.client, repeat)).items():
                samples["fixed keys", figure].append(value)
            seconds = await _batches(on.client, [None, *BESIDE, *reversed(BESIDE), None])
            for name in BESIDE:
                samples[name, "slower_percent"].append(100 * (seconds[name] / seconds[None] - 1))
    return dict(samples)


async def _jumps(off: Client, on: Client, repeat: int) -> Figures:
    before = await on.metric(_JUMPED)
    answers: dict[Client, list[Timing]] = {off: [], on: []}
    for seed in range(repeat * ANSWERS, (repeat + 1) * ANSWERS):
        for client in (off, on) if seed % 2 else (on, off):
            answers[client].append(await _ask(client, RECORD, seed, 256))
    if await off.metric(_JUMPED):
        raise BatonError("The server that was not to jump has jumped")
    return jump_figures(answers[off], answers[on], await on.metric(_JUMPED) - before)


async def _batches(client: Client, order: list[str | None]) -> dict[str | None, float]:
    seconds: dict[str | None, float] = defaultdict(float)
    for name in order:
        schemas, began = [BESIDE[name] if name else None, *[None] * (BATCH - 1)], time.perf_counter()
        answers = await asyncio.gather(*(_ask(client, each, seed, BATCH_TOKENS) for seed, each in enumerate(schemas)))
        seconds[name] += time.perf_counter() - began
        if any(answer.tokens != BATCH_TOKENS for answer in answers):
            raise BatonError(f"An answer in a batch did not have {BATCH_TOKENS} tokens")
    return seconds


async def _ask(client: Client, schema: Schema | None, seed: int, max_tokens: int) -> Timing:
    request = {"prompt": [PROMPT_TOKEN_IDS[seed]], "max_tokens": max_tokens, "temperature": 1, "seed": seed}
    constraint = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}
    return await client.stream("completions", request | (constraint if schema else {"ignore_eos": True}))
