"""Clients that send many requests at once, or leave early. A general HTTP client would cost more than the router."""

import asyncio
import random
import resource
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import msgspec

from baton.utils.errors import BatonError

TOKEN_IDS = range(3, 259)
_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def allow_open_files(count: int) -> None:
    """For this process, and for those that it starts later."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < count:
        raise BatonError(f"The benchmark needs {count} open files, and the limit is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))


def completion(tokens_in: int, tokens_out: int, **fields: Any) -> dict[str, Any]:
    prompt = random.choices(TOKEN_IDS, k=tokens_in)
    return {"prompt": prompt, "max_tokens": tokens_out, "temperature": 0, "ignore_eos": True} | fields


@asynccontextmanager
async def sent(url: str, bodies: Iterable[dict[str, Any]], key: str = "") -> AsyncIterator[list[asyncio.StreamReader]]:
    """Open a connection for each completion, and then send them all. Leaving the block disconnects."""
    address, requests = urlsplit(url), [_request(url, body, key) for body in bodies]
    connections: list[_Connection] = []
    try:
        for start in range(0, len(requests), 100):
            opening = (asyncio.open_connection(address.hostname, address.port) for _ in requests[start : start + 100])
            connections += await asyncio.gather(*opening)
        for (_, writer), request in zip(connections, requests, strict=True):
            writer.write(request)
        yield [reader for reader, _ in connections]
    finally:
        for _, writer in connections:
            writer.close()


async def statuses(url: str, bodies: Iterable[dict[str, Any]], key: str = "") -> Counter[int]:
    """Of completions that are sent at once and not streamed."""
    async with sent(url, bodies, key) as replies:
        return Counter([int((await reply.read()).split(maxsplit=2)[1]) for reply in replies])


async def churn(url: str, count: int, key: str = "") -> None:
    """Requests at once, each with a new salt. A quarter each are whole, streamed, left once begun, and left at once."""

    async def one(kind: int) -> None:
        body = completion(100, 8 if kind < 2 else 500, cache_salt=secrets.token_hex(), stream=kind in (1, 2))
        async with sent(url, [body], key) as [reply]:
            if kind == 3:
                await asyncio.sleep(random.random() / 50)
            elif b" 200 " not in (text := await (reply.read() if kind < 2 else reply.readline()))[:16]:
                raise BatonError(f"A request failed: {text[-300:]!r}")

    await asyncio.gather(*(one(number % 4) for number in range(count)))


def _request(url: str, body: dict[str, Any], key: str) -> bytes:
    content = msgspec.json.encode(body)
    lines = ["POST /v1/completions HTTP/1.1", f"host: {urlsplit(url).netloc}", "connection: close"]
    lines += ["content-type: application/json", f"content-length: {len(content)}"]
    lines += [f"authorization: Bearer {key}"] if key else []
    return "\r\n".join([*lines, "", ""]).encode() + content
