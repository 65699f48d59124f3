"""A router's end of the link, against a stand-in worker."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
import pytest

from baton.core.card import ModelCard
from baton.core.errors import RequestError
from baton.core.job import Admitted, Failed, Job, Tokens
from baton.core.wire import Dispatch
from baton_router import worker as module
from baton_router.worker import Call, Worker
from benchmarks import router as benchmark
from benchmarks import router_stand_in
from benchmarks.router_stand_in import FIRST_TOKEN, StandIn
from tests.api.scripted import until

CARD = ModelCard(name="m", fingerprint="f", context_tokens=99, vocab_size=99, end_tokens=[], files={})


@asynccontextmanager
async def linked():
    async with StandIn("decode", CARD).serving() as stand_in, aiohttp.ClientSession() as http:
        worker = Worker(stand_in.url, "decode", http)

        async def follow():
            while True:
                await worker.watch(lambda *_: asyncio.sleep(0), lambda: None)
                await asyncio.sleep(0.05)

        following = asyncio.create_task(follow())
        await until(lambda: worker.ready)
        yield worker, stand_in
        following.cancel()
        await asyncio.wait([following])


def call_on(worker, prompt=(5,)):
    return Call(worker, Dispatch(job=Job(id="j", fingerprint="f", prompt=list(prompt), max_tokens=9)))


async def started(worker):
    call = call_on(worker)
    assert [await call.next_event(), await call.next_event()] == [Admitted(0), Tokens([FIRST_TOKEN])]
    return call


async def code_raised(call):
    with pytest.raises(RequestError) as raised:
        await call.next_event()
    return raised.value.code


async def test_a_call_that_is_not_read_holds_up_no_other_and_loses_nothing():
    async with linked() as (worker, stand_in):
        slow, fast = await started(worker), await started(worker)
        for token in range(100):
            await stand_in.send([(slow.number, Tokens([token]))] * 500 + [(fast.number, Tokens([token]))])
            assert await fast.next_event() == Tokens([token])
        assert [(await slow.next_event()).tokens[0] for _ in range(50_000)] == sorted([*range(100)] * 500)


async def test_each_way_for_a_call_to_end_spares_the_others(monkeypatch):
    monkeypatch.setattr(module, "MAX_MESSAGE_BYTES", 1000)
    async with linked() as (worker, stand_in):
        closed, failed, refused, good = [await started(worker) for _ in range(4)]
        closed.close()
        failed.fail(RequestError("overloaded", "Too late."))
        assert await code_raised(call_on(worker, [5] * 1000)) == "request_too_large"
        await stand_in.send([(refused.number, Failed("invalid_request", "No."))])
        await stand_in.send([(call.number, Tokens([7])) for call in (closed, failed, good)])

        assert await good.next_event() == Tokens([7])
        assert [await code_raised(failed), await code_raised(refused)] == ["overloaded", "invalid_request"]
        await until(lambda: stand_in.calls.keys() == {refused.number, good.number})


async def test_a_lost_link_fails_its_calls_after_their_last_tokens_and_the_next_link_serves():
    async with linked() as (worker, stand_in):
        call = await started(worker)
        await stand_in.send([(call.number, Tokens([7]))])
        await stand_in.link.close()
        await until(lambda: not worker.ready)
        assert await code_raised(call_on(worker)) == "worker_lost"
        assert await call.next_event() == Tokens([7])
        assert await code_raised(call) == "worker_lost"
        await until(lambda: worker.ready)
        await started(worker)


async def test_a_silent_worker_is_lost(monkeypatch):
    monkeypatch.setattr(module, "SILENT_SECONDS", 1)
    monkeypatch.setattr(router_stand_in, "STATUS_INTERVAL_SECONDS", 1000)
    async with linked() as (worker, _):
        call = await started(worker)
        assert await code_raised(call) == "worker_lost"


async def test_the_benchmark_relays_every_token_as_its_own_chunk():
    samples = await benchmark.measure(1, streams=300, tokens=20, first_tokens=3)
    assert samples["router", "open_streams"] == [300]
    assert samples["router", "out_tok_s"][0] > 0 and len(samples["router", "added_ttft_ms"]) == 1
