"""Tool calls and structured output through real clients, on a pool of the real model."""

import asyncio
import json
from typing import Literal

import jsonschema
import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from tests.api.replies import ask
from tests.api.turns import named
from tests.support.pool import Server, eventually, fetch
from tests.support.templates import HERMES

MODEL = "model"
SETTINGS = {"dtype": "float32", "kv_cache_tokens": 4096, "chat_template": HERMES, "parser": "hermes", "forked": True}
QUESTION = "What is the weather in Rome?"
ASKED = [{"role": "user", "content": QUESTION}]


class Weather(BaseModel):
    """Look up the weather."""

    city: str = Field(max_length=16)
    unit: Literal["celsius", "fahrenheit"]


class Clock(BaseModel):
    """Tell the time."""

    zone: Literal["local", "UTC"]


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Clock)]
GREEDY = {"temperature": 0, "seed": 1, "max_tokens": 80}
CALL = GREEDY | {"messages": ASKED, "tools": TOOLS, "tool_choice": named("Weather")}


@pytest.fixture
def pool(tool_pool):
    return tool_pool


def client_of(server):
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=direct)


@pytest.fixture
async def client(pool):
    async with client_of(pool.router) as client:
        yield client
    pool.wait_until_clean()


async def test_a_required_call_is_valid_and_its_fixed_parts_are_jumped_forward(pool, client):
    fields = CALL | {"tool_choice": "required", "parallel_tool_calls": False}
    whole, streamed = await asyncio.gather(ask(client, **fields), ask(client, stream=True, **fields))
    assert whole.choices == streamed.choices
    (choice,) = whole.choices
    ((_, name, arguments),) = choice.calls
    assert (choice.text, choice.finish) == ("", "tool_calls")
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    jsonschema.validate(json.loads(arguments), schemas[name])
    assert whole.usage.completion_tokens_details.jumped_tokens > whole.usage.completion_tokens / 2
    eventually(lambda: pool.moved_bytes() > 0 and pool.decode.metric("baton_jumped_tokens_total") > 0)

    cut = fields | {"max_tokens": whole.usage.completion_tokens - 11}
    for reply in await asyncio.gather(ask(client, **cut), ask(client, stream=True, **cut)):
        (short,) = reply.choices
        assert short.finish == "length" and arguments.startswith(short.calls[0][2]) and short.calls[0][2] != arguments


async def test_the_sdks_helpers_run_a_tool_loop(client):
    async with client.chat.completions.stream(model=MODEL, **CALL) as stream:
        message = (await stream.get_final_completion()).choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    history = [*ASKED, message, {"role": "tool", "tool_call_id": call.id, "content": "It is 20 degrees."}]
    reply = await client.chat.completions.parse(model=MODEL, messages=history, response_format=Weather, **GREEDY)
    assert isinstance(reply.choices[0].message.parsed, Weather)


@pytest.fixture
def chain(pool):
    with openai.DefaultHttpxClient(trust_env=False) as direct:
        url = f"{pool.router.url}/v1"
        yield ChatOpenAI(model=MODEL, base_url=url, api_key="none", max_retries=0, http_client=direct, **GREEDY)


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(chain, method):
    assert isinstance(chain.with_structured_output(Weather, method=method).invoke(QUESTION), Weather)


def test_langchain_runs_a_tool_loop(chain):
    first, *rest = chain.bind_tools([Weather, Clock], tool_choice="any", parallel_tool_calls=False).stream(QUESTION)
    message = sum(rest, first)
    (call,) = message.tool_calls
    {"Weather": Weather, "Clock": Clock}[call["name"]].model_validate(call["args"])
    history = [HumanMessage(QUESTION), message, ToolMessage("It is sunny.", tool_call_id=call["id"])]
    assert chain.bind_tools([Weather, Clock]).invoke(history, max_tokens=4).content


async def test_decode_is_killed_halfway_through_a_call_and_no_client_can_tell(pool, tool_tap, client, smollm, tmp_path):
    tap, resumptions = tool_tap, pool.resumptions()
    requests = [
        CALL | {"messages": [{"role": "user", "content": f"Is it cold in {city}?"}], "stream": stream}
        for city, stream in [("Oslo", True), ("Lima", False)]
    ]
    with Server("serve", tmp_path, model=smollm, **SETTINGS) as server:
        async with client_of(server.wait_until_ready()) as reference:
            expected = await asyncio.gather(*(ask(reference, **each) for each in requests))
    prompts = [tuple(json.loads(fetch(pool.router.url + "/tokenize", each)[1])["tokens"]) for each in requests]
    tap.limits = {prompt: reply.usage.completion_tokens - 12 for prompt, reply in zip(prompts, expected, strict=True)}
    replies = asyncio.gather(*(ask(client, **each) for each in requests))
    await asyncio.to_thread(eventually, lambda: all(tap.withheld[prompt] for prompt in prompts), 120)
    pool.decode.stop()
    pool.decode.start()
    for prompt, reply, same in zip(prompts, await replies, expected, strict=True):
        assert reply.choices == same.choices and reply.choices[0].calls
        assert reply.usage.completion_tokens == same.usage.completion_tokens
        assert reply.usage.completion_tokens_details == same.usage.completion_tokens_details
        written = json.loads(fetch(pool.router.url + "/detokenize", {"tokens": tap.attempts[prompt][-1].choices[0]})[1])
        assert '"arguments": {"city"' in written["prompt"] and "}" not in written["prompt"]
    assert pool.resumptions() - resumptions == {"lost": 2}
