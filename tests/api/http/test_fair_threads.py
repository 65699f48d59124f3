"""Work that waits for the API's threads: a flood of it keeps neither small requests nor other keys waiting."""

import asyncio
import threading

import aiohttp
import pytest

from baton.api.input.structured_output import validation
from baton.api.input.structured_output.constraints import Constraint
from baton.api.model import ServedModel
from tests.api.scripted import ScriptedBackend, app_of, serving, until
from tests.api.turns import byte_model
from tests.support.templates import HERMES


@pytest.fixture
def backend():
    return ScriptedBackend(byte_model(HERMES))


@pytest.mark.parametrize(("key", "characters"), [("flooder", 3000), ("other", 9000)], ids=["smaller", "another key"])
async def test_a_prompt_overtakes_a_flood_that_waits_for_the_tokenizer(backend, monkeypatch, key, characters):
    arrived, begun, turns = [], [], threading.Semaphore(0)
    named, encode = ServedModel.named, ServedModel.encode_text

    def held(model, text, *more):
        begun.append(text[0])
        turns.acquire(timeout=20)
        return encode(model, text, *more)

    monkeypatch.setattr(ServedModel, "named", lambda *given: arrived.append(1) or named(*given))
    monkeypatch.setattr(ServedModel, "encode_text", held)
    async with serving(app_of(backend, api_keys="flooder,other")) as url, aiohttp.ClientSession(url) as http:

        def send(key, text):
            body, headers = {"prompt": text, "max_tokens": 1}, {"authorization": f"Bearer {key}"}
            return asyncio.ensure_future(http.post("/v1/completions", json=body, headers=headers))

        requests = [send("flooder", "f" * 6000) for _ in range(20)]
        await until(lambda: (len(arrived), len(begun)) == (20, 4))
        requests.append(send(key, "o" * characters))
        await until(lambda: len(arrived) == 21)
        turns.release(2)
        await until(lambda: len(begun) == 6)
        overtook = "o" in begun
        turns.release(19)
        assert overtook & ({reply.status for reply in await asyncio.gather(*requests)} == {200})


async def test_a_small_grammar_does_not_wait_for_the_check_of_a_large_one(http, monkeypatch):
    def send(**fields):
        return http.post("/v1/completions", json={"prompt": "Hi"} | fields)

    running, release, waiting = validation._slow_validator._running, threading.Event(), []
    monkeypatch.setattr(
        validation._slow_validator, "_running", lambda: waiting.append(1) or (release.wait(20) and running())
    )
    large = asyncio.ensure_future(send(guided_json={"title": "a" * validation.QUICK_CHARACTERS}))
    await until(lambda: waiting)
    assert (await send(regex="small and new")).status == 200 and not large.done()
    release.set()
    assert (await large).status == 200


async def test_a_small_grammar_that_proves_slow_moves_to_the_slow_validator(http, monkeypatch):
    running, asked = validation._slow_validator._running, []
    monkeypatch.setattr(validation._slow_validator, "_running", lambda: asked.append(1) or running())
    monkeypatch.setattr(validation._quick_validator, "_limit_seconds", 0.001)
    schemas = [{"properties": {f"{name}{number}": {} for number in range(1000)}} for name in "ab"]
    assert (await http.post("/v1/completions", json={"prompt": "Hi", "guided_json": schemas[0]})).status == 200
    assert Constraint("json", schemas[1], "outside a request").grammar() and len(asked) == 2
