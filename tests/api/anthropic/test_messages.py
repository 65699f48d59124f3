"""/v1/messages through Anthropic's SDK, on scripted output."""

import anthropic
import pytest
from anthropic.types import ModelInfo
from anthropic.types.shared import ErrorResponse
from pydantic import BaseModel

from baton.api.http import body, streaming
from baton.protocol.job import Admitted, Tokens
from baton.utils.errors import RequestError
from tests.api.agents import CITY, anthropic_client, chat_job, message, message_events, thinking_model, tool_call
from tests.api.scripted import CONTEXT, END, NAME, ScriptedBackend, app_of, serving

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [
    {"name": "weather", "description": "Look outside.", "input_schema": CITY},
    {"name": "clock", "input_schema": {"type": "object"}},
]
CHAT_TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Look outside.", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}},
]
THINKING = {"type": "enabled", "budget_tokens": 1024}
UNTHINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CACHED = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture
def backend(smollm):
    return ScriptedBackend(thinking_model(smollm))


@pytest.fixture
async def sdk(url):
    async with anthropic_client(url) as sdk:
        yield sdk


async def test_text_and_usage(sdk, backend):
    tokens = backend.served.encode_text("Grüße 🌍")
    backend.follows(Admitted(cached_tokens=3), *(Tokens([token]) for token in tokens), Tokens([END], "stop"))
    reply = await message(sdk, NAME, messages=HI, extra_body={"temperature": 0.5, "top_k": 7})
    job, usage = backend.jobs[0], reply.usage
    assert ([block.text for block in reply.content], reply.stop_reason) == (["Grüße 🌍"], "end_turn")
    assert (job.sampling.temperature, job.sampling.top_k, job.max_tokens) == (0.5, 7, 200)
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(job.prompt) - 3, 3)
    assert usage.output_tokens == len(tokens) + 1
    start, ping, *_ = await message_events(sdk, NAME, messages=HI, max_tokens=9)
    assert (start["message"]["usage"]["cache_read_input_tokens"], ping) == (3, {"type": "ping"})


async def test_each_way_to_stop(sdk, backend):
    backend.says("One, two, three, four.")
    reply = await message(sdk, NAME, messages=HI, stop_sequences=["four", "", "o, th"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("One, tw", "stop_sequence", "o, th")
    reply = await message(sdk, NAME, messages=HI, max_tokens=2)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("One,", "max_tokens", None)
    reply = await message(sdk, NAME, messages=HI, max_tokens=0)
    assert (reply.content, reply.stop_reason) == ([], "max_tokens")
    long = [{"role": "user", "content": "Hi" + " word" * (CONTEXT - len(backend.jobs[0].prompt) - 2)}]
    reply = await sdk.messages.create(model=NAME, messages=long, max_tokens=9)
    assert (reply.content[0].text, reply.stop_reason) == ("One,", "model_context_window_exceeded")


async def test_a_tool_loop_gives_the_prompt_that_chat_would(sdk, client, backend):
    backend.says("<think>Look.</think>Wait." + tool_call("weather", {"city": "Rome"}) + tool_call("clock", {}))
    system = [{"type": "text", "text": "Be kind.", **CACHED}, {"type": "text", "text": "Be brief."}]
    fields = {"tools": TOOLS, "thinking": THINKING, "system": system}
    reply = await message(sdk, NAME, messages=HI, **fields)
    thought, text, first, second = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Look.", "Wait.", "tool_use")
    assert [(call.name, call.input) for call in (first, second)] == [("weather", {"city": "Rome"}), ("clock", {})]
    assert thought.signature and reply.usage.output_tokens_details.thinking_tokens > 0

    results = [
        {"type": "tool_result", "tool_use_id": first.id, "content": [{"type": "text", "text": "Sunny"}], **CACHED},
        {"type": "tool_result", "tool_use_id": second.id, "content": "No clock", "is_error": True},
    ]
    fields["messages"] = [*HI, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    backend.says("Sunny.")
    assert (await message(sdk, NAME, **fields)).content[0].text == "Sunny."
    calls = [{"id": call.id, "function": {"name": call.name, "arguments": call.input}} for call in (first, second)]
    messages = [
        {"role": "system", "content": "Be kind.\n\nBe brief."},
        *HI,
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Look.", "tool_calls": calls},
        {"role": "tool", "content": "Sunny", "tool_call_id": first.id},
        {"role": "tool", "content": "Error: No clock", "tool_call_id": second.id},
    ]
    expected = await chat_job(client, backend, messages=messages, tools=CHAT_TOOLS)
    assert backend.jobs[-1].prompt == expected.prompt
    assert all(word in backend.served.decode(expected.prompt) for word in ("Look.", "Look outside.", "Rome", "Sunny"))
    assert (await sdk.messages.count_tokens(model=NAME, **fields)).input_tokens == len(expected.prompt)


async def test_a_call_cut_at_any_token_keeps_its_whole_arguments(sdk, backend):
    tokens = backend.says(tool_call("clock", {"zone": "far east", "at": ["noon"]}))
    inputs = []
    for limit in range(1, len(tokens), 2):
        reply = await message(sdk, NAME, messages=HI, tools=TOOLS, max_tokens=limit)
        assert reply.stop_reason == "max_tokens"
        inputs += [block.input for block in reply.content if block.type == "tool_use"]
    assert all(each in inputs for each in ({}, {"zone": "far east"}, {"zone": "far east", "at": ["noon"]}))


@pytest.mark.parametrize(
    ("fields", "in_chat"),
    [
        ({"tool_choice": {"type": "auto"}}, {}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tool_choice": {"type": "tool", "name": "clock"}},
            {"tool_choice": {"type": "function", "function": {"name": "clock"}}},
        ),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": CITY}, "effort": "high"}},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}},
        ),
        ({"thinking": {"type": "disabled"}}, {}),
        ({"thinking": {"type": "adaptive"}}, {"chat_template_kwargs": {"enable_thinking": True}}),
    ],
)
async def test_choices_and_formats_give_the_job_that_chat_would(sdk, client, backend, fields, in_chat):
    expected = await chat_job(client, backend, messages=HI, tools=CHAT_TOOLS, **UNTHINKING | in_chat)
    await sdk.messages.create(model=NAME, messages=HI, tools=TOOLS, max_tokens=9, **fields)
    assert (backend.jobs[0].prompt, backend.jobs[0].grammar) == (expected.prompt, expected.grammar)


async def test_the_sdk_parses_into_a_model(sdk, backend):
    class Place(BaseModel):
        city: str

    backend.says('{"city": "Rome"}')
    reply = await sdk.messages.parse(model=NAME, messages=HI, max_tokens=20, output_format=Place)
    assert reply.parsed_output == Place(city="Rome")
    assert backend.jobs[0].grammar


async def test_a_last_message_of_the_assistant_is_continued(sdk, backend):
    backend.says(" blue.")
    reply = await message(sdk, NAME, messages=[*HI, {"role": "assistant", "content": "The sky is"}])
    assert reply.content[0].text == " blue."
    assert backend.served.decode(backend.jobs[0].prompt).endswith("The sky is")


@pytest.mark.parametrize("nothing", ["", [], [{"type": "text", "text": ""}]])
async def test_an_empty_message_is_a_turn_unless_it_is_a_prefill(sdk, client, backend, nothing):
    def turns(texts, empty):
        return [{"role": ("user", "assistant")[at % 2], "content": text or empty} for at, text in enumerate(texts)]

    for given, kept in [(["Hi", "Hello", ""], 3), (["Hi", "", "Well?"], 3), (["Hi", ""], 1)]:
        expected = await chat_job(client, backend, messages=turns(given[:kept], ""), **UNTHINKING)
        await sdk.messages.create(model=NAME, messages=turns(given, nothing), max_tokens=9)
        assert backend.jobs[-1].prompt == expected.prompt


async def test_repaired_arguments_are_parsed_and_can_be_sent_back(sdk, backend):
    backend.says(tool_call("clock", {"zone": "a@"}).replace("@", "\n\\ud83d"))
    reply = await message(sdk, NAME, messages=HI, tools=TOOLS)
    assert reply.content[0].input == {"zone": "a\n\ufffd"}
    await message(sdk, NAME, messages=[*HI, {"role": "assistant", "content": reply.content}], tools=TOOLS)


async def test_a_call_cut_by_an_end_token_does_not_end_the_turn(sdk, backend):
    backend.says(tool_call("clock", {"zone": "far"}).partition("}")[0])
    assert (await message(sdk, NAME, messages=HI, tools=TOOLS)).stop_reason == "max_tokens"


async def test_requests_shaped_like_those_of_claude_code_share_their_prefix(sdk, backend):
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {"url": {"type": "string", "format": "uri"}, "more": {"propertyNames": {"type": "string"}}},
    }
    for checksum in ("fa690", "0b1c2"):
        stream = await sdk.beta.messages.create(
            model=NAME,
            max_tokens=32000,
            stream=True,
            betas=["interleaved-thinking-2025-05-14"],
            system=[
                {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={checksum};", "Code.")
            ],
            messages=[*HI, {"role": "system", "content": [{"type": "text", "text": "Remember.", **CACHED}]}],
            tools=[{"name": f"mcp__web__fetch-{number}", "input_schema": schema} for number in range(40)],
            extra_query={"beta": "true"},
            metadata={"user_id": "someone"},
            thinking={"type": "adaptive"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )
        assert [event.type async for event in stream][-1] == "message_stop"
    assert backend.jobs[0].prompt == backend.jobs[1].prompt
    assert all(text in backend.served.decode(backend.jobs[0].prompt) for text in ("Code.", "Remember.", "fetch-39"))


async def test_the_model_is_listed(sdk):
    (model,) = [model async for model in sdk.models.list()]
    assert ModelInfo.model_validate(model.to_dict()).id == NAME
    assert model.max_input_tokens == CONTEXT


async def refusal(sdk, **fields):
    with pytest.raises(anthropic.APIStatusError) as caught:
        await sdk.messages.create(model=NAME, messages=HI, max_tokens=9, stream=True, extra_body=fields)
    error = caught.value
    assert error.request_id == error.response.headers["x-request-id"]
    if error.status_code != 413:  # its type is documented, but the SDK lacks it
        ErrorResponse.model_validate(error.body, strict=True)
    return error.status_code, error.body["error"]["type"], error.body["error"]["message"]


def from_user(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (from_user({"type": "image"}), "messages.0.content.0: source is required"),
        (from_user({"type": "document", "source": {"type": "base64", "data": "JVBE"}}), "reads no PDF"),
        (from_user({"type": "server_tool_use"}), "'server_tool_use' is not supported"),
        (from_user({"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}]}), "source is required"),
        (from_user({"type": "tool_result"}), "tool_use_id is required"),
        (from_user({"type": "tool_use", "id": "1", "name": "f"}), "belongs to the assistant"),
        ({"messages": [{"role": "user", "content": ""}]}, "messages: must have some content"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305' is not"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "other"),
        ({"mcp_servers": [{"name": "far"}]}, "mcp_servers: "),
        ({"output_format": {"type": "json_schema", "json_schema": CITY}}, "output_format: 'json_schema' is not"),
        (
            {"messages": [*HI, {"role": "assistant", "content": "{"}], "tools": TOOLS, "tool_choice": {"type": "any"}},
            "messages: a prefill",
        ),
        ({"stop_sequences": [1]}, "stop_sequences.0: "),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "what"}}}}, "output_config.format: "),
    ],
)
async def test_rejections_name_their_cause(sdk, backend, fields, named):
    status, kind, text = await refusal(sdk, **fields)
    assert (status, kind, backend.jobs) == (400, "invalid_request_error", [])
    assert named in text


async def test_a_long_prompt_is_counted_and_rejected_in_the_words_that_agents_match(sdk):
    messages = [{"role": "user", "content": "word " * CONTEXT}]
    count = (await sdk.messages.count_tokens(model=NAME, messages=messages)).input_tokens
    assert (await refusal(sdk, messages=messages))[2] == f"prompt is too long: {count} tokens > {CONTEXT - 1} maximum"
    assert (await refusal(sdk, system="word " * 50 * CONTEXT))[2].startswith("prompt is too long: ")


async def test_every_other_error_has_anthropics_format(sdk, http, backend, monkeypatch):
    for error, expected in [
        (RequestError("overloaded", "Full."), (429, "rate_limit_error")),
        (RequestError("worker_lost", "Gone."), (502, "api_error")),
        (RequestError("unavailable", "None."), (503, "overloaded_error")),
        (ValueError(), (500, "api_error")),
    ]:
        backend.follows(error)
        assert (await refusal(sdk))[:2] == expected
    for path, expected in [("", (405, "invalid_request_error")), ("/batches", (404, "not_found_error"))]:
        reply = await http.get("/v1/messages" + path)
        assert (reply.status, ErrorResponse.model_validate(await reply.json()).error.type) == expected
    async with serving(app_of(backend, "secret")) as url, anthropic_client(url) as stranger:
        assert (await refusal(stranger))[:2] == (401, "authentication_error")
    async with anthropic_client(str(sdk.base_url)) as fresh:  # a 500 ends its connection
        assert (await refusal(fresh, model="other"))[:2] == (404, "not_found_error")
        monkeypatch.setattr(body, "MAX_BODY_BYTES", 10)
        assert (await refusal(fresh))[:2] == (413, "request_too_large")


async def test_pings_fill_a_silence_and_a_failure_is_the_last_event(sdk, backend, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.01)
    text = Tokens(backend.served.encode_text("So far"))
    backend.follows(Admitted(cached_tokens=0), text, 0.2, RequestError("worker_lost", "Gone."))
    *_, ping, last = await message_events(sdk, NAME, messages=HI, max_tokens=9)
    assert (ping, last) == ({"type": "ping"}, {"type": "error", "error": {"type": "api_error", "message": "Gone."}})
    with pytest.raises(anthropic.APIStatusError, match="Gone"):
        async with sdk.messages.stream(model=NAME, messages=HI, max_tokens=9) as stream:
            await stream.until_done()
