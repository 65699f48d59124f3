"""Sessions, in a router's memory and in Redis."""

import asyncio
import json
import signal

import aiohttp
import pytest

from baton.api.sglang import session_store
from baton.api.sglang.session_store import MemorySessionStore, StoredSession
from baton.protocol.job import Admitted, Tokens
from baton.store.redis import RedisServer
from baton.utils.errors import RequestError
from baton_router.redis_sessions import RedisSessions
from tests.api.scripted import app_of, serving
from tests.support.checkpoints import reference_tokens
from tests.support.pool import Server, eventually, fetch, prompt, running_pool


@pytest.fixture(params=["memory", "redis"])
def store(request):
    if request.param == "memory":
        return MemorySessionStore()
    return RedisSessions(RedisServer.of_pool(request.getfixturevalue("redis").url), "pool")


@pytest.fixture
async def post(backend, store):
    app = app_of(backend)
    app.state.sessions = store
    async with serving(app) as url, aiohttp.ClientSession(url) as http:

        async def post(path, key="one", **body):
            async with http.post(path, json=body, headers={"x-api-key": key}) as reply:
                return reply.status, await reply.json()

        backend.follows(Admitted(0), Tokens([8]), Tokens([9], "length"))
        assert await post("/open_session", session_id="s", capacity_of_str_len=1000) == (200, "s")
        yield post


async def turn(post, ids, rid=None, key="one", **params):
    return await post("/generate", key, input_ids=ids, rid=rid, session_params={"id": "s"} | params)


@pytest.mark.parametrize(
    ("params", "history"),
    [
        ({}, [1, 8, 9, 2, 8, 9]),
        ({"rid": "second", "replace": True}, [1, 8, 9, 2, 8, 9]),
        ({"rid": "first"}, [1, 8, 9]),
        ({"drop_previous_output": True}, [1, 8, 9, 2]),
        ({"rid": "first", "drop_previous_output": True}, [1]),
        ({"offset": -1}, [1, 8, 9, 2, 8]),
        ({"offset": 2}, [1, 8]),
        ({"offset": -(2**63)}, []),
        ({"replace": True}, []),
    ],
)
async def test_a_turn_builds_on_the_history(post, backend, params, history):
    await turn(post, [1], "first")
    await turn(post, [2], "second")
    _, reply = await post("/generate", input_ids=[3], session_params={"id": "s"} | params)
    assert backend.jobs[-1].prompt == [*history, 3] and reply["meta_info"]["prompt_tokens"] == len(history) + 1
    await turn(post, [4])
    assert backend.jobs[-1].prompt == [*history, 3, 8, 9, 4]


async def test_text_turns_are_tokenized_apart(post, backend):
    for text in ("Hello", " again"):
        await post("/generate", text=text, session_params={"id": "s"})
    encode = backend.served.encode_text
    assert backend.jobs[-1].prompt == [*encode("Hello"), 8, 9, *encode(" again", add_special_tokens=False)]


async def test_a_turn_that_fails_is_aborted_or_loses_a_race_changes_nothing(post, backend):
    backend.follows(Admitted(0), Tokens([8]), RequestError("worker_lost", "Gone."))
    assert (await turn(post, [1]))[0] == 502
    backend.follows(Admitted(0), Tokens([8]), 1.0, Tokens([9], "length"))
    aborted, slow = asyncio.create_task(turn(post, [2], "doomed")), asyncio.create_task(turn(post, [3]))
    while len(backend.jobs) < 3:
        await asyncio.sleep(0.01)
    await post("/abort_request", rid="doomed")
    assert (await aborted)[1]["meta_info"]["finish_reason"]["type"] == "abort"
    backend.follows(Admitted(0), Tokens([7], "length"))
    assert [(await each)[0] for each in (turn(post, [4]), slow, turn(post, [5]))] == [200, 409, 200]
    assert backend.jobs[-1].prompt == [4, 7, 5]


async def test_rejections_name_their_cause(post, backend):
    async def refusal(call):
        status, reply = await call
        return status, reply["error"]["param"]

    assert await refusal(post("/open_session", session_id="s")) == (409, "session_id")
    assert await refusal(turn(post, [1], key="two")) == (400, "session_params.id")
    assert await post("/close_session", "two", session_id="s") == (200, {"closed": False})
    assert await refusal(turn(post, [[1], [2]])) == (400, "session_params")
    assert await refusal(post("/generate", input_ids=[1], session_params={"id": "s", "rid": "x"})) == (
        400,
        "session_params.rid",
    )
    await turn(post, [1] * 5000)
    assert (await turn(post, [1] * 5000))[1]["error"]["code"] == "context_length_exceeded"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend.served, "tokenizer_digest", lambda: "other")
        assert "tokenizer has changed" in (await turn(post, [1]))[1]["error"]["message"]
    assert await post("/close_session", session_id="s") == (200, {"closed": True})
    assert await refusal(turn(post, [1])) == (400, "session_params.id")


async def test_sessions_are_bounded_and_expire(store, monkeypatch):
    for name, value in {"MAX_SESSIONS": 2, "MAX_SESSION_BYTES": 10, "IDLE_SECONDS": 2}.items():
        monkeypatch.setattr(session_store, name, value)
    assert await store.put("a", StoredSession("1", b"1234"), None) and await store.put(
        "b", StoredSession("1", b"1234"), None
    )
    for key, value, over in [("c", b"1", None), ("a", b"1234567", "1")]:
        with pytest.raises(RequestError, match="Close some"):
            await store.put(key, StoredSession("2", value), over)
    for _ in range(7):
        assert await store.get("a") == StoredSession("1", b"1234")
        await asyncio.sleep(0.5)
    assert await store.get("b") is None and await store.put("c", StoredSession("1", b"123456"), None)


def test_any_router_takes_the_next_turn_and_its_history_is_cached(numbered_model, redis, tmp_path):
    def post(router, path, **body):
        status, text = fetch(router.url + path, body)
        assert status == 200, text
        return json.loads(text)

    sampling = {"max_new_tokens": 20, "temperature": 0, "ignore_eos": True}
    with (
        running_pool(numbered_model, tmp_path, forked=True, router={"redis_url": redis.url}) as pool,
        Server("router", tmp_path, forked=True, decode=pool.decode.url, redis_url=redis.url) as other,
    ):
        params, history = {"id": post(pool.router, "/open_session")}, []
        for seed, router in enumerate([pool.router, other.wait_until_ready(), pool.router]):
            reply = post(
                router, "/generate", input_ids=prompt(30, seed), sampling_params=sampling, session_params=params
            )
            assert reply["meta_info"]["cached_tokens"] == len(history) // 16 * 16
            history += prompt(30, seed)
            assert reply["output_ids"] == reference_tokens(numbered_model, history, 20)
            history += reply["output_ids"]
        redis.kill()
        assert fetch(other.url + "/generate", {"input_ids": [5], "session_params": params})[0] == 503
        eventually(lambda: other.complete([5], 1))


async def test_a_write_that_timed_out_does_not_land_when_redis_thaws(redis):
    store = RedisSessions(RedisServer.of_pool(redis.url), "pool")
    run = store._run

    async def freeze_before_the_write(body, *arguments):
        if "HSET" in body:
            redis.process.send_signal(signal.SIGSTOP)
        return await run(body, *arguments)

    store._run = freeze_before_the_write
    with pytest.raises(RequestError, match="cannot be used now"):
        await store.put("a", StoredSession("1", b"turn"), None)
    redis.process.send_signal(signal.SIGCONT)
    eventually(lambda: redis.client.info("commandstats")["cmdstat_eval"]["calls"] == 2)
    assert await store.get("a") is None
