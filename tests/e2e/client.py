"""Runs in a pod: streams completions with no retry, and prints each outcome. It ends on SIGTERM, or by itself."""

import asyncio
import hashlib
import itertools
import json
import random
import signal
import sys
import time

import aiohttp

MOST_SECONDS = 1500


async def stream(http, prompt, max_tokens):
    body = {"model": "model", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    text = ""
    async with http.post("/v1/completions", json=body | {"stream": True}) as reply:
        if not reply.ok:
            raise ValueError(f"{reply.status}: {await reply.text()}")
        lines = [line async for line in reply.content if line.startswith(b"data: ")]
    for line in lines[:-1]:
        text += json.loads(line[6:])["choices"][0]["text"]
    if lines[-1] != b"data: [DONE]\n":
        raise ValueError(lines[-1])
    return hashlib.sha256(text.encode()).hexdigest()


async def main(url, prompts, max_tokens, clients, pause):
    """A prompt is a list of tokens, or a number of random ones."""
    loop, stop, turns = asyncio.get_running_loop(), asyncio.Event(), itertools.cycle(enumerate(prompts))
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.call_later(MOST_SECONDS, stop.set)

    async def client():
        while not stop.is_set():
            number, prompt = next(turns)
            tokens = prompt if isinstance(prompt, list) else random.choices(range(3, 259), k=prompt)
            began = time.monotonic()
            try:
                print(json.dumps({"prompt": number, "digest": await stream(http, tokens, max_tokens)}))
            except Exception as error:
                print(json.dumps({"prompt": number, "error": repr(error), "seconds": time.monotonic() - began}))
                await asyncio.sleep(1)
            await asyncio.sleep(pause)

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout()) as http:
        await asyncio.gather(*(client() for _ in range(clients)))


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))
