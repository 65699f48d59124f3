"""The requests, the reference server's output for them, and the clients that keep sending them."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from baton.utils.errors import BatonError
from benchmarks.chaos.record import Answer, Body, Case, Choice, Stream
from benchmarks.harness import servers
from benchmarks.loadgen.client import Client

TEXTS = Path(__file__).parents[2] / "docs"
CASES = 42
PROMPT_TOKENS = 50, 400
ANSWER_TOKENS = 30, 150
SHARED_OPENINGS = 3  # a third of the prompts begin at one of these
REFERENCE_BATCH = 4
BURST_PROMPTS, BURST_TOKENS, BURST_SECONDS = 4, 400, 6
RANDOM_TOKEN_IDS = range(3, 256)  # ordinary tokens even in a vocabulary of bytes
REQUEST_SECONDS = 240  # then a request counts as failed

KINDS: list[Body] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 50},
    {"temperature": 0.7, "frequency_penalty": 0.5, "presence_penalty": 0.3, "repetition_penalty": 1.1},
    {"temperature": 0.9, "n": 2},
    {"temperature": 0, "repetition_penalty": 1.2, "logprobs": 2},
    {"temperature": 0.8, "stop": []},  # filled in from the answer without any
]


async def make_cases(model: str, rng: random.Random) -> list[Case]:
    settings = {"BATON_DTYPE": "float32", "BATON_SPECULATIVE_TOKENS": "0", "BATON_PREFIX_CACHE": "false"}
    async with servers.launch([servers.BATON, "serve", model], settings) as server:
        client, turns = server.client, asyncio.Semaphore(REFERENCE_BATCH)

        async def answer(body: Body) -> Answer:
            async with turns:
                stream = await ask(client, body)
            if stream.error:
                raise BatonError(f"The reference server failed: {stream.error}")
            return stream.answer

        async def make_case(number: int, prompt: str, tokens: int, seed: int) -> Case:
            body = KINDS[number % len(KINDS)] | {"prompt": prompt, "max_tokens": tokens, "seed": seed}
            body["ignore_eos"] = True
            if "stop" in body:
                body["stop"] = stop_strings((await answer(body)).choices[0].text)
            return Case(body, await answer(body))

        prompts = enumerate(await _prompts(client, rng))
        return await asyncio.gather(
            *(make_case(*each, rng.randint(*ANSWER_TOKENS), rng.getrandbits(31)) for each in prompts)
        )


def stop_strings(text: str) -> list[str]:
    """One that matches late, and one that is half matched for a long while and then is not."""
    tenth = len(text) // 10
    return [text[7 * tenth : 9 * tenth], text[tenth : 5 * tenth] + "\0"]


async def _prompts(client: Client, rng: random.Random) -> list[str]:
    async def post(route: str, body: Body) -> Any:
        async with client.http.post(client.url + route, json=body, raise_for_status=True) as reply:
            return await reply.json()

    text = "\n".join(path.read_text(encoding="utf-8") for path in sorted(TEXTS.rglob("*.md")))
    tokens = (await post("/tokenize", {"prompt": text}))["tokens"]
    starts = [rng.randrange(len(tokens) - PROMPT_TOKENS[1]) for _ in range(CASES)]
    for number in rng.sample(range(CASES), CASES // 3):
        starts[number] = starts[number % SHARED_OPENINGS]
    pieces = [tokens[start : start + rng.randint(*PROMPT_TOKENS)] for start in starts]
    return [(await post("/detokenize", {"tokens": piece}))["prompt"] for piece in pieces]


def new_stream(body: Body, case: int = -1) -> Stream:
    return Stream(case, time.monotonic(), Answer([Choice() for _ in range(body.get("n", 1))]))


async def ask(client: Client, body: Body, stream: Stream | None = None, name: str = "other") -> Stream:
    """The stream is filled in as its chunks come. A failure is recorded in it, and never tried again."""
    stream = stream or new_stream(body)
    body = body | {"model": client.model, "stream": True, "stream_options": {"include_usage": True}}
    try:
        async with (
            asyncio.timeout(REQUEST_SECONDS),
            client.http.post(f"{client.url}/v1/completions", json=body, headers={"X-Request-Id": name}) as reply,
        ):
            if reply.status != 200:
                raise BatonError(f"status {reply.status}: {await reply.text():.300}")
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    _take(stream, msgspec.json.decode(line.removeprefix(b"data: ")))
        if not all(choice.finish for choice in stream.answer.choices):
            raise BatonError("the stream ended with no finish reason")
    except (BatonError, aiohttp.ClientError, TimeoutError) as error:
        stream.error = f"{type(error).__name__}: {error}"
    stream.ended = time.monotonic()
    return stream


def _take(stream: Stream, event: dict[str, Any]) -> None:
    if event.get("error"):
        raise BatonError(f"error event: {event['error']}")
    if usage := event.get("usage"):
        stream.answer.usage = usage["prompt_tokens"], usage["completion_tokens"]
    for delta in event["choices"]:
        stream.chunks.append(time.monotonic())
        choice = stream.answer.choices[delta["index"]]
        choice.text += delta["text"]
        choice.finish = delta["finish_reason"]
        if scores := delta["logprobs"]:
            choice.tokens += scores["tokens"]
            choice.logprobs += scores["token_logprobs"]


def load(
    client: Client, cases: Sequence[Case], clients: int, streams: list[Stream], rng: random.Random, name: str
) -> contextlib.AbstractAsyncContextManager[None]:
    """Each client sends its next request as its last ends. Leaving the block lets those that are open finish.

    A request's id is `name` and its place in `streams`.
    """

    async def ask_one() -> None:
        case = rng.randrange(len(cases))
        streams.append(stream := new_stream(cases[case].body, case))
        await ask(client, cases[case].body, stream, f"{name}{len(streams) - 1}")
        if stream.error:
            await asyncio.sleep(1)

    return _repeating(ask_one, clients)


def bursts(client: Client, streams: list[Stream], rng: random.Random) -> contextlib.AbstractAsyncContextManager[None]:
    """Now and then, several uncached prompts at once."""

    async def send_one() -> None:
        await asyncio.sleep(BURST_SECONDS)
        streams.extend(await asyncio.gather(*(read_prompt(client, BURST_TOKENS, rng) for _ in range(BURST_PROMPTS))))

    return _repeating(send_one, 1)


async def read_prompt(client: Client, tokens: int, rng: random.Random) -> Stream:
    """A prompt that no cache has, with an answer of one token."""
    return await ask(client, {"prompt": rng.choices(RANDOM_TOKEN_IDS, k=tokens), "max_tokens": 1})


@contextlib.asynccontextmanager
async def _repeating(action: Callable[[], Awaitable[None]], at_once: int) -> AsyncIterator[None]:
    running = True

    async def repeat() -> None:
        while running:
            await action()

    asking = asyncio.gather(*(repeat() for _ in range(at_once)))
    try:
        yield
        running = False
        await asking
    finally:
        asking.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asking
