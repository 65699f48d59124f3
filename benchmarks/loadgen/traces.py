"""Loads for a small model: an excerpt of a production trace, or a made-up one that shifts."""

import random

from baton_sim.planner.traces import BLOCK_TOKENS, TraceRequest, spread
from benchmarks.loadgen.client import PROMPT_TOKEN_IDS


def excerpt(requests: list[TraceRequest], count: int, shrink: int, max_prompt: int) -> list[TraceRequest]:
    """The first `count` requests with their lengths divided by `shrink`, at an average of one a second."""
    times = [request.seconds for request in spread(requests)[:count]]
    unit = (times[-1] - times[0]) / (len(times) - 1)
    return [
        TraceRequest(
            (when - times[0]) / unit,
            min(max(1, request.tokens_in // shrink), max_prompt),
            max(1, request.tokens_out // shrink),
            request.blocks,
        )
        for when, request in zip(times, requests, strict=False)
    ]


def shifting(
    count: int, phases: int, prompt_heavy: tuple[int, int], answer_heavy: tuple[int, int]
) -> list[TraceRequest]:
    """Poisson arrivals at an average of one a second. Phases of the two (tokens in, tokens out) alternate."""
    draw = random.Random(0)
    times = sorted([0, count - 1, *(draw.uniform(0, count - 1) for _ in range(count - 2))])
    return [
        TraceRequest(when, *(answer_heavy if index * phases // count % 2 else prompt_heavy))
        for index, when in enumerate(times)
    ]


def prompts(requests: list[TraceRequest], shrink: int) -> list[list[int]]:
    """Equal hash ids give equal tokens within one call, but no two calls share a prefix."""
    size = BLOCK_TOKENS // shrink
    ids = {block for request in requests for block in request.blocks}
    blocks = {block: random.choices(PROMPT_TOKEN_IDS, k=size) for block in ids}
    made = []
    for request in requests:
        known = [token for block in request.blocks for token in blocks[block]][: request.tokens_in]
        made.append(known + random.choices(PROMPT_TOKEN_IDS, k=request.tokens_in - len(known)))
    return made
