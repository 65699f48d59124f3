"""The Responses and Messages APIs through their SDKs, on a pool of the real model."""

import asyncio
import json

import jsonschema
import pytest

from tests.api.agents import CITY, anthropic_client, gist, message, openai_client, respond
from tests.support.pool import eventually, fetch

MODEL = "model"
ASKED = [{"role": "user", "content": "What is the weather in Rome?"}]
FOR_RESPONSES = {"tools": [{"type": "function", "name": "weather", "parameters": CITY}], "temperature": 0}
FOR_MESSAGES = {"tools": [{"name": "weather", "input_schema": CITY}], "extra_body": {"temperature": 0}}
CALL_RESPONSES = FOR_RESPONSES | {"tool_choice": {"type": "function", "name": "weather"}, "max_output_tokens": 60}
CALL_MESSAGES = FOR_MESSAGES | {"tool_choice": {"type": "tool", "name": "weather"}, "max_tokens": 60}


@pytest.fixture
def tap(tool_tap):
    return tool_tap


@pytest.fixture
def pool(tool_pool):
    return tool_pool


@pytest.fixture
async def openai(pool):
    async with openai_client(pool.router.url) as client:
        yield client


@pytest.fixture
async def anthropic(pool):
    async with anthropic_client(pool.router.url) as client:
        yield client


async def test_a_tool_loop_in_responses(pool, tap, openai):
    moved = pool.moved_bytes()
    first = await respond(openai, MODEL, input=ASKED, **CALL_RESPONSES)
    (call,) = first.output
    assert (first.status, call.name) == ("completed", "weather")
    jsonschema.validate(json.loads(call.arguments), CITY)
    history = [*ASKED, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}]
    shaped = {"tool_choice": "none", "text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}}}
    second = await openai.responses.create(model=MODEL, input=history, **CALL_RESPONSES | shaped)
    jsonschema.validate(json.loads(second.output_text), CITY)
    _, prompt = fetch(pool.router.url + "/detokenize", {"tokens": tap.attempts.popitem()[0]})
    assert all(text in prompt for text in ("<tool_call>", "Sunny"))
    assert pool.moved_bytes() > moved


async def test_a_tool_loop_in_messages(pool, anthropic):
    moved = pool.moved_bytes()
    first = await message(anthropic, MODEL, messages=ASKED, **CALL_MESSAGES)
    (call,) = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "weather")
    jsonschema.validate(call.input, CITY)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    history = [*ASKED, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = await anthropic.messages.create(model=MODEL, messages=history, max_tokens=4, **FOR_MESSAGES)
    count = await anthropic.messages.count_tokens(model=MODEL, messages=history, **FOR_MESSAGES)
    assert second.usage.output_tokens > 0
    assert second.usage.cache_read_input_tokens > count.input_tokens / 2
    assert second.usage.cache_read_input_tokens + second.usage.input_tokens == count.input_tokens
    assert pool.moved_bytes() > moved


@pytest.mark.slow
async def test_streams_survive_the_death_of_the_decode_worker(pool, tap, openai, anthropic):
    async def response(**fields):
        async with openai.responses.stream(model=MODEL, **fields) as stream:
            *_, last = [event async for event in stream]
        return gist(last.response.to_dict(warnings=False)["output"]), last.response.usage.output_tokens

    async def reply(text, **fields):
        async with anthropic.messages.stream(model=MODEL, messages=[{"role": "user", "content": text}], **fields) as it:
            final = await it.get_final_message()
        return gist(final.to_dict(warnings=False)["content"]), final.usage.output_tokens

    requests = [
        lambda: response(input="Tell me about Rome.", temperature=0, max_output_tokens=10),
        lambda: response(input="Is it warm in Paris?", **CALL_RESPONSES),
        lambda: reply("Tell me about Paris.", extra_body={"temperature": 0}, max_tokens=10),
        lambda: reply("Is it warm in Rome?", **CALL_MESSAGES),
    ]
    expected, tap.limits, resumptions = [], {}, pool.resumptions()
    for request in requests:
        expected.append(await request())
        prompt, _ = tap.attempts.popitem()
        tap.limits[prompt] = expected[-1][1] - 3

    streams = asyncio.gather(*(request() for request in requests))
    await asyncio.to_thread(eventually, lambda: all(tap.withheld[prompt] for prompt in tap.limits), 120)
    pool.decode.stop()
    pool.decode.start()
    assert await streams == expected
    for prompt in tap.limits:
        _, resumed = tap.attempts[prompt]
        assert resumed.choices[0], "the kill came before the answer had begun"
    assert pool.resumptions() - resumptions == {"lost": len(requests)}
    pool.wait_until_clean()
