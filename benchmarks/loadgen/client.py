"""Timed requests to an OpenAI-compatible server."""

import contextlib
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from baton.config.keys import client_headers
from baton.utils.errors import BatonError

PROMPT_TOKEN_IDS = range(1000, 20000)  # ordinary tokens in any usual vocabulary
SILENCE_SECONDS = 300


@dataclass
class Timing:
    """When a request was sent and when each of its chunks came. It is filled in as they come."""

    sent: float = 0.0
    chunks: list[float] = field(default_factory=list)
    text: str = ""
    tokens: int = 0  # by the server's count, which comes last

    @property
    def ttft(self) -> float:
        return self.chunks[0] - self.sent


@dataclass(frozen=True)
class Client:
    http: aiohttp.ClientSession
    url: str
    model: str

    async def complete(self, prompt: list[int], tokens_out: int, timing: Timing | None = None) -> Timing:
        """Stream exactly `tokens_out` greedy tokens."""
        request = {"prompt": prompt, "max_tokens": tokens_out, "temperature": 0, "ignore_eos": True}
        timing = await self.stream("completions", request, timing)
        if timing.tokens != tokens_out:
            raise BatonError(f"Asked for {tokens_out} tokens, but the server's usage reports {timing.tokens}")
        return timing

    async def stream(self, route: str, request: dict[str, Any], timing: Timing | None = None) -> Timing:
        request = request | {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        timing = timing or Timing()
        timing.sent = time.perf_counter()
        async with self.http.post(f"{self.url}/v1/{route}", json=request) as reply:
            await _check(reply)
            async for line in reply.content:
                data = line.removeprefix(b"data:").strip()
                if not data.startswith(b"{"):
                    continue
                event = msgspec.json.decode(data)
                if event.get("error"):
                    raise BatonError(f"A stream failed: {event['error']}")
                if event.get("choices"):
                    timing.chunks.append(time.perf_counter())
                    choice = event["choices"][0]
                    timing.text += choice.get("text") or choice.get("delta", {}).get("content") or ""
                if event.get("usage"):
                    timing.tokens = event["usage"]["completion_tokens"]
        return timing

    async def get(self, path: str) -> str:
        async with self.http.get(self.url + path) as reply:
            await _check(reply)
            return await reply.text()

    async def metric(self, name: str) -> float:
        """Summed over its labels."""
        families = text_string_to_metric_families(await self.get("/metrics"))
        return float(sum(sample.value for family in families for sample in family.samples if sample.name == name))


def random_prompt(tokens: int) -> list[int]:
    """New each time, so that no prefix cache helps."""
    return random.choices(PROMPT_TOKEN_IDS, k=tokens)


async def _check(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        raise BatonError(f"{reply.url} answered {reply.status}: {await reply.text(errors='replace'):.500}")


async def _first_model(http: aiohttp.ClientSession, url: str) -> str:
    async with http.get(f"{url}/v1/models") as reply:
        await _check(reply)
        try:
            return str(msgspec.json.decode(await reply.read())["data"][0]["id"])
        except (msgspec.DecodeError, LookupError, TypeError):
            raise BatonError(f"{reply.url} lists no model: name one with --model") from None


@contextlib.asynccontextmanager
async def connect(url: str, model: str | None) -> AsyncIterator[Client]:
    """Without `model`, the first that the server lists is used."""
    url = url.rstrip("/").removesuffix("/v1")
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=SILENCE_SECONDS)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=client_headers()) as http:
        try:
            yield Client(http, url, model or await _first_model(http, url))
        except (aiohttp.ClientError, msgspec.DecodeError) as error:
            raise BatonError(f"A request to {url} failed: {type(error).__name__}: {error}") from None
