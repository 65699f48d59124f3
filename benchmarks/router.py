"""What a router costs: the real `baton router` on one core, between mock workers and clients in this process."""

import argparse
import asyncio
import contextlib
import os
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median
from typing import cast

import aiohttp
import msgspec
import psutil

from baton.protocol.job import Job, Tokens
from baton.protocol.model_card import ModelCard
from baton.protocol.wire import LINK_PATH, CloseCall, JobDispatch, OpenCall
from baton.store.weights.checkpoint import read_checkpoint
from baton.store.weights.source import fetch_model
from baton.utils.errors import BatonError
from benchmarks.harness import servers
from benchmarks.harness.mock_worker import MockWorker
from benchmarks.loadgen.flooding import allow_open_files

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS, TOKENS = 2000, 100
BATCH = 250  # streams in one step of the mock worker
FIRST_TOKENS = 200
PAUSE_SECONDS = 0.005  # between first tokens, so that each finds the router asleep
PATIENCE_SECONDS = 300
QUESTION = "Please explain, step by step, why the sky is blue by day and red at sunset. " * 4

_EVENT = b"data: "


class _Client(asyncio.Protocol):
    """One connection, which counts server-sent events. A general HTTP client would cost more than the router does."""

    def __init__(self) -> None:
        self.on_event: Callable[[], None] = lambda: None
        self.received = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def ask(self, seed: int) -> None:
        messages = [{"role": "user", "content": QUESTION}]
        body = msgspec.json.encode({"messages": messages, "stream": True, "seed": seed})
        self.received.clear()
        self.transport.write(
            b"POST /v1/chat/completions HTTP/1.1\r\nhost: router\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )

    def data_received(self, data: bytes) -> None:
        start = max(0, len(self.received) - len(_EVENT) + 1)
        self.received += data
        for _ in range(self.received.count(_EVENT, start)):
            self.on_event()

    def check(self, tokens: int) -> None:
        if self.received.count(b'"delta":') != tokens or b"data: [DONE]" not in self.received:
            raise BatonError(f"A stream did not have {tokens} chunks and an end: {bytes(self.received[-300:])!r}")


class _Batch:
    """Clients whose events are waited for together."""

    def __init__(self, clients: list[_Client]) -> None:
        self.clients = clients
        self._owed = 0
        self._arrived = asyncio.Event()
        for client in clients:
            client.on_event = self._count

    async def receive(self, events_each: int) -> None:
        self._owed += events_each * len(self.clients)
        self._arrived.clear()
        if self._owed > 0:
            await self._arrived.wait()

    def _count(self) -> None:
        self._owed -= 1
        if not self._owed:
            self._arrived.set()


async def _connect(port: int, count: int) -> _Batch:
    loop = asyncio.get_running_loop()
    return _Batch([(await loop.create_connection(_Client, "127.0.0.1", port))[1] for _ in range(count)])


async def _answer(decode: MockWorker, batch: _Batch, calls: list[int], tokens: int) -> None:
    """A step waits until the clients have the one before. So no two tokens of a stream ever share a write."""
    words = random.Random(0).choices(range(1000, 20000), k=len(calls) + tokens)
    for step in range(2, tokens + 1):
        last = step == tokens
        await decode.send(
            [(call, Tokens([words[step + at]], "length" if last else None)) for at, call in enumerate(calls)]
        )
        await batch.receive(2 if last else 1)


async def _settle(decode: MockWorker) -> None:
    while decode.calls:
        await asyncio.sleep(PAUSE_SECONDS)


async def _relay(port: int, pid: int, decode: MockWorker, streams: int, tokens: int) -> dict[str, float]:
    batches: list[tuple[_Batch, list[int]]] = []
    for start in range(0, streams, BATCH):
        batch = await _connect(port, min(BATCH, streams - start))
        for seed, client in enumerate(batch.clients, start):
            client.ask(seed)
        await batch.receive(1)
        batches.append((batch, [call for call, sent in decode.calls.items() if sent.job.sampling.seed >= start]))
    open_streams = len(decode.calls)

    started, used = time.perf_counter(), servers.cpu_seconds(pid)
    await asyncio.gather(*(_answer(decode, batch, calls, tokens) for batch, calls in batches))
    seconds, cpu_seconds = time.perf_counter() - started, servers.cpu_seconds(pid) - used

    for batch, _ in batches:
        for client in batch.clients:
            client.check(tokens)
            client.transport.close()
    await _settle(decode)
    relayed = streams * (tokens - 1)
    return {"out_tok_s": relayed / seconds, "tok_per_cpu_s": relayed / cpu_seconds, "open_streams": open_streams}


async def _added_first_token_ms(port: int, decode: MockWorker, direct: MockWorker, count: int) -> float:
    """The direct request is already a job, so HTTP, the template and tokenising all count as the router's."""
    batch = await _connect(port, 1)
    routed, straight = [], []
    async with aiohttp.ClientSession() as http, http.ws_connect(direct.url + LINK_PATH) as link:
        for number in range(count):
            await asyncio.sleep(PAUSE_SECONDS)
            started = time.perf_counter()
            batch.clients[0].ask(number)
            await batch.receive(1)
            routed.append(time.perf_counter() - started)
            ((call, dispatch),) = decode.calls.items()
            await _answer(decode, batch, [call], 2)
            batch.clients[0].check(2)
            await _settle(decode)
            straight.append(await _first_token_seconds(link, number, dispatch.job))
    batch.clients[0].transport.close()
    return 1000 * (median(routed) - median(straight))


async def _first_token_seconds(link: aiohttp.ClientWebSocketResponse, call: int, job: Job) -> float:
    encode = msgspec.msgpack.encode
    await asyncio.sleep(PAUSE_SECONDS)
    started = time.perf_counter()
    await link.send_bytes(encode(OpenCall(call, msgspec.Raw(encode(JobDispatch(job=job))))))
    while not isinstance(msgspec.msgpack.decode(await link.receive_bytes()), list):
        pass  # a status
    seconds = time.perf_counter() - started
    await link.send_bytes(encode(CloseCall(call)))
    return seconds


def _card() -> ModelCard:
    checkpoint = read_checkpoint(fetch_model(MODEL))
    return ModelCard(
        name=MODEL,
        fingerprint="stand-in",
        context_tokens=checkpoint.config["max_position_embeddings"],
        vocab_size=checkpoint.config["vocab_size"],
        end_tokens=checkpoint.end_tokens,
        files=checkpoint.files,
    )


@contextlib.contextmanager
def _on_its_own_core(pid: int) -> Iterator[None]:
    """The kernel would otherwise wake the clients on the core that wrote to them."""
    if sys.platform != "linux":
        yield
        return
    cores = os.sched_getaffinity(0)
    theirs = {max(cores)}
    for thread in psutil.Process(pid).threads():
        os.sched_setaffinity(thread.id, theirs)
    os.sched_setaffinity(0, cores - theirs or cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


async def measure(
    repeats: int, streams: int = STREAMS, tokens: int = TOKENS, first_tokens: int = FIRST_TOKENS
) -> dict[tuple[str, str], list[float]]:
    allow_open_files(streams + 256)
    card = _card()
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    async with (
        MockWorker("prefill", card).serving() as prefill,
        MockWorker("decode", card).serving() as decode,
        MockWorker("decode", card).serving() as direct,
        servers.launch(
            [servers.BATON, "router", "--host", "127.0.0.1", "--prefill", prefill.url, "--decode", decode.url],
            {"BATON_POOL_TOKEN": "stand-in", "BATON_DISAGGREGATE": "always"},
        ) as router,
    ):
        port = int(router.client.url.rpartition(":")[2])
        for _ in range(repeats):
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    with _on_its_own_core(router.pid):
                        figures = await _relay(port, router.pid, decode, streams, tokens)
                        figures["added_ttft_ms"] = await _added_first_token_ms(port, decode, direct, first_tokens)
            except TimeoutError:
                raise BatonError(f"The router did not relay every token within {PATIENCE_SECONDS} s") from None
            for figure, value in figures.items():
                samples["router", figure].append(value)
    return dict(samples)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.router", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="default: 3")
    repeats = parser.parse_args().repeats
    if repeats < 1:
        parser.error("--repeats must be at least 1")
    try:
        samples = asyncio.run(measure(repeats))
    except BatonError as error:
        sys.exit(f"Error: {error}")
    for (_, figure), values in samples.items():
        print(f"{figure}: {median(values):,.2f} (from {min(values):,.2f} to {max(values):,.2f})")


if __name__ == "__main__":
    main()
