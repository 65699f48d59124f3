"""Disconnects, idle streams and slow readers."""

import asyncio
import itertools
import json
import random

import aiohttp
import pytest

from baton.api.errors import error_event
from baton.api.http import streaming
from baton.api.http.streaming import EventStream
from baton.protocol.job import Admitted, Tokens
from baton.utils.errors import RequestError
from tests.api.scripted import SILENCE, app_of, serving, until

STREAM = {"prompt": [5], "stream": True}


async def send(url, body):
    """Post on a bare connection, which the test can drop or leave unread."""
    _, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    data = json.dumps(body).encode()
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: baton\r\ncontent-length: %d\r\n\r\n%b" % (len(data), data))
    return writer


@pytest.fixture
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr(streaming, "HOLD_SECONDS", 0.04)
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.02)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [[], [Admitted(0)], [Admitted(0), Tokens([100])]])
async def test_disconnect_from_an_idle_stream_closes_the_job(url, backend, stream, steps, caplog):
    backend.follows(*steps, SILENCE)
    writer = await send(url, STREAM | {"stream": stream})
    await until(lambda: backend.jobs and backend.yielded == len(steps))
    assert backend.closed == 0
    writer.close()
    await until(lambda: backend.closed == 1)
    assert not caplog.records


@pytest.mark.parametrize("stream", [False, True])
async def test_disconnect_does_not_cut_a_clean_up_short(url, backend, stream):
    backend.follows(Admitted(0), Tokens([100], "length"))
    backend.close_seconds = 0.2
    writer = await send(url, STREAM | {"stream": stream})
    await until(lambda: backend.yielded == 2)
    writer.close()
    await until(lambda: backend.closed == 1)


async def test_disconnects_at_random_moments_leave_nothing(url, backend, caplog):
    backend.script = lambda job: itertools.chain([0.05, Admitted(0)], itertools.cycle([0.01, Tokens([100])]))
    chance = random.Random(0)

    async def leave(stream, seconds):
        writer = await send(url, {"prompt": "Hi", "stream": stream})
        await asyncio.sleep(seconds)
        writer.transport.abort()

    await asyncio.sleep(0.05)  # the server starts its own tasks
    tasks = len(asyncio.all_tasks())
    await asyncio.gather(*(leave(index % 2 == 0, chance.random() ** 2) for index in range(200)))
    await until(lambda: 0 < backend.closed == len(backend.jobs) and len(asyncio.all_tasks()) <= tasks)
    assert not caplog.records


async def test_heartbeats_fill_an_idle_stream_and_a_late_rejection_is_an_event(http, backend, quick_heartbeat):
    backend.follows(0.3, RequestError("overloaded", "Busy"))
    async with http.post("/v1/completions", json=STREAM) as reply:
        assert (reply.status, reply.content_type) == (200, "text/event-stream")
        *comments, last = (await reply.text()).removesuffix("\n\n").split("\n\n")
    assert set(comments) == {": waiting"}
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == "overloaded"


async def test_heartbeats_continue_after_a_token(http, backend, quick_heartbeat):
    backend.follows(Admitted(0), Tokens([100]), SILENCE)
    async with http.post("/v1/completions", json=STREAM) as reply:
        await reply.content.readuntil(b"data: ")
        for _ in range(2):
            assert (await reply.content.readuntil(b": waiting\n\n")).endswith(b": waiting\n\n")


async def test_the_status_line_is_sent_at_admission(http, backend, monkeypatch):
    monkeypatch.setattr(streaming, "HOLD_SECONDS", 3600)
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 3600)
    backend.follows(Admitted(0), SILENCE)
    async with asyncio.timeout(20), http.post("/v1/completions", json=STREAM) as reply:
        assert reply.status == 200


async def test_many_streams_stay_open(http, backend):
    backend.follows(Admitted(0), SILENCE)
    replies = await asyncio.gather(*(http.post("/v1/completions", json=STREAM) for _ in range(200)))
    assert ({reply.status for reply in replies}, backend.closed) == ({200}, 0)
    for reply in replies:
        reply.close()
    await until(lambda: backend.closed == 200)


async def test_unread_stream_stops_pulling_and_harms_no_other(url, http, backend):
    backend.script = lambda job: itertools.chain([Admitted(0)], itertools.repeat(Tokens([100])))
    writer = await send(url, STREAM)
    await until(lambda: backend.yielded)
    seen = 0
    async with asyncio.timeout(60):
        while seen != backend.yielded:
            seen = backend.yielded
            await asyncio.sleep(0.1)
    backend.says("Fine")
    async with http.post("/v1/completions", json={"prompt": "Hi"}) as reply:
        assert (await reply.json())["choices"][0]["text"] == "Fine"
    writer.transport.abort()
    await until(lambda: backend.closed == 2)


async def test_stream_lets_finally_await_on_disconnect_and_on_stop(backend, caplog):
    app, closed = app_of(backend), []

    @app.get("/lines")
    async def lines():
        async def generate():
            try:
                yield b"one\n"
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.01)
                closed.append(True)

        return EventStream(generate(), error_event)

    async with aiohttp.ClientSession() as http:
        async with serving(app) as url:
            leaving, staying = await http.get(f"{url}/lines"), await http.get(f"{url}/lines")
            assert await leaving.content.readline() == await staying.content.readline() == b"one\n"
            leaving.close()
            await until(lambda: len(closed) == 1)
        assert len(closed) == 2
        with pytest.raises(aiohttp.ClientPayloadError):
            await staying.read()
    assert not caplog.records
