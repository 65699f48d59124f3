"""A router's connection to a mock worker."""

import asyncio
import itertools
import time
from contextlib import asynccontextmanager

import aiohttp
import pytest
from msgspec import structs

from baton.protocol.job import Admitted, Failed, Job, Tokens
from baton.protocol.model_card import ModelCard
from baton.protocol.wire import WORKER_PROTOCOL
from baton.utils.queue_time import QueueTimeTracker
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.policy.disaggregation import RoutingConfig
from baton_router.workers import connection as module
from baton_router.workers.connection import WorkerConnection
from benchmarks import router as benchmark
from benchmarks.harness import mock_worker
from benchmarks.harness.mock_worker import FIRST_TOKEN, MockWorker
from tests.api.scripted import until

CARD = ModelCard(name="m", fingerprint="f", context_tokens=9999, vocab_size=99, end_tokens=[], files={})


@asynccontextmanager
async def connected(**status):
    dispatcher = Dispatcher(RoutingConfig(), 60, itertools.count().__next__)
    async with MockWorker("decode", CARD).serving() as mock, aiohttp.ClientSession() as http:
        mock.status = structs.replace(mock.status, **status)
        worker = WorkerConnection(mock.url, "decode", http, dispatcher)

        async def follow():
            while True:
                await worker.run(lambda *_: asyncio.sleep(0), lambda: None)
                await asyncio.sleep(0.05)

        following = asyncio.create_task(follow())
        yield dispatcher, mock
        following.cancel()
        await asyncio.wait([following])


def submit(dispatcher, prompt=(5,)):
    now = time.monotonic()
    return dispatcher.submit(
        Job(id="j", fingerprint="f", prompt=list(prompt), max_tokens=9), QueueTimeTracker(now), now
    )


async def next_event(request):
    await until(lambda: request.events)
    return request.events.popleft()


async def started(dispatcher):
    request = submit(dispatcher)
    assert [await next_event(request), await next_event(request)] == [Admitted(0), Tokens([FIRST_TOKEN])]
    return request


async def test_each_way_for_a_request_to_end_spares_the_others(monkeypatch):
    monkeypatch.setattr(module, "MAX_MESSAGE_BYTES", 1000)
    async with connected() as (dispatcher, mock):
        closed, refused, good = [await started(dispatcher) for _ in range(3)]
        calls = list(mock.calls)
        dispatcher.cancel(closed, 0)
        assert (await next_event(submit(dispatcher, [5] * 1000))).code == "request_too_large"
        await mock.send([(calls[1], Failed("invalid_request", "No."))])
        await mock.send([(call, Tokens([7])) for call in calls])

        assert await next_event(good) == Tokens([7])
        assert not closed.events and list(refused.events) == [Failed("invalid_request", "No.")]
        await until(lambda: list(mock.calls) == calls[2:])


async def test_the_next_connection_resumes_from_the_last_tokens_of_a_lost_one():
    async with connected() as (dispatcher, mock):
        request = await started(dispatcher)
        await mock.send([(request.attempt.call, Tokens([7]))])
        await mock.link.close()
        assert [await next_event(request), await next_event(request)] == [Tokens([7]), Tokens([FIRST_TOKEN])]
        assert mock.calls[request.attempt.call].job.choices == [[FIRST_TOKEN, 7]]


async def test_a_silent_worker_is_lost(monkeypatch):
    monkeypatch.setattr(module, "SILENT_SECONDS", 0.5)
    monkeypatch.setattr(mock_worker, "STATUS_INTERVAL_SECONDS", 1000)
    async with connected() as (dispatcher, _):
        request = await started(dispatcher)
        await until(lambda: request.retry_causes == ["lost"])


@pytest.mark.parametrize(
    "status", [{"protocol": WORKER_PROTOCOL - 1}, {"protocol": 99, "load": "of another shape", "role": "new"}]
)
async def test_a_worker_of_another_protocol_is_refused_in_one_line_whatever_else_its_status_holds(caplog, status):
    async with connected(**status) as (dispatcher, mock):
        await until(lambda: caplog.records)
        for _ in range(2):
            await until(lambda link=mock.link: mock.link is not link)
        [line] = caplog.messages
        assert f"it speaks protocol {status['protocol']}, and this router speaks {WORKER_PROTOCOL}" in line
        assert not dispatcher.registry.ready()


@pytest.mark.slow
async def test_the_benchmark_relays_every_token_as_its_own_chunk():
    samples = await benchmark.measure(1, streams=300, tokens=20, first_tokens=3)
    assert samples["router", "open_streams"] == [300]
    assert samples["router", "out_tok_s"][0] > 0 and len(samples["router", "added_ttft_ms"]) == 1
