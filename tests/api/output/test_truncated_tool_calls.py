"""In every protocol, streamed or not, a whole call is whole and a broken one says so."""

import json

import pytest

from tests.api.agents import CITY, anthropic_client, message, respond, response_events
from tests.api.scripted import NAME, ScriptedBackend
from tests.api.turns import HI, TOOLS, byte_model, hermes
from tests.support.templates import HERMES

QUOTING = {"city": "Write </tool_call> last."}
NEXT = hermes("weather", '{"city": "Rome"}')
BROKEN = {
    "ended in a string": '<tool_call>\n{"name": "weather", "arguments": {"input": "Ro',
    "a string never closed": hermes("weather", '{"input": "Ro}'),
    "closed too soon": '<tool_call>\n{"name": "weather", "arguments": {"input": "Ro", \n</tool_call>' + NEXT,
    "opened again": '<tool_call>\n{"name": "weather", "arguments": {"input": "Ro"' + NEXT,
    "a stray quote": hermes("weather", '{"input": "5" tall"}') + NEXT,
    "not JSON": hermes("weather", "{input: Rome}") + NEXT,
}
FUNCTIONS = [{"type": "function", "name": "weather", "parameters": CITY}]
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": CITY}]


@pytest.fixture(params=["added", "special"])
def backend(request):
    return ScriptedBackend(byte_model(HERMES, request.param))


async def chat(client):
    """The finish and each call's arguments, which a stream must agree with."""
    (whole,) = (await client.chat.completions.create(model=NAME, messages=HI, tools=TOOLS)).choices
    stream = await client.chat.completions.create(model=NAME, messages=HI, tools=TOOLS, stream=True)
    chunks = [chunk.choices[0] async for chunk in stream]
    arguments = [call.function.arguments for call in whole.message.tool_calls]
    streamed = "".join(call.function.arguments for chunk in chunks for call in chunk.delta.tool_calls or ())
    assert (chunks[-1].finish_reason, streamed) == (whole.finish_reason, "".join(arguments))
    return whole.finish_reason, arguments


async def test_a_closing_tag_in_a_string_is_part_of_the_call(client, url, backend):
    backend.says(hermes("weather", json.dumps(QUOTING)))
    assert await chat(client) == ("tool_calls", [json.dumps(QUOTING)])
    response = await respond(client, NAME, input="Hi", tools=FUNCTIONS)
    assert (response.status, [json.loads(item.arguments) for item in response.output]) == ("completed", [QUOTING])
    async with anthropic_client(url) as sdk:
        reply = await message(sdk, NAME, messages=HI, tools=ANTHROPIC_TOOLS)
    assert (reply.stop_reason, [block.input for block in reply.content]) == ("tool_use", [QUOTING])


@pytest.mark.parametrize("backend", ["added"], indirect=True)
@pytest.mark.parametrize("name", BROKEN)
async def test_a_broken_call_is_the_last_and_never_looks_whole(client, http, backend, name):
    backend.says(NEXT + BROKEN[name])
    finish, arguments = await chat(client)
    assert (finish, len(arguments)) == ("length", 2)

    response = await respond(client, NAME, input="Hi", tools=FUNCTIONS)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "incomplete"]
    for tools, done in [(FUNCTIONS, ["response.output_item.done"]), ([{"type": "custom", "name": "weather"}], [])]:
        events = await response_events(client, NAME, input="Hi", tools=tools)
        kinds = [event["type"] for event in events if event.get("output_index") == 1]
        assert [kind for kind in kinds if kind.endswith(".done")] == done
        assert events[-1]["response"]["output"][1]["status"] == "incomplete"

    for stream in (False, True):
        reply = await http.post("/v1/messages", json={"messages": HI, "tools": ANTHROPIC_TOOLS, "stream": stream})
        assert '"stop_reason":"max_tokens"' in await reply.text()
