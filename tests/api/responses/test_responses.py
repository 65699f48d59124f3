"""/v1/responses through OpenAI's SDK, on scripted output."""

import json

import openai
import pytest
from pydantic import BaseModel

from baton.api.http import streaming
from baton.api.output import content_blocks
from baton.protocol.job import Admitted, Tokens
from baton.utils.errors import RequestError, prompt_too_long
from tests.api.agents import CITY, chat_job, events_in, respond, response_events, thinking_model, tool_call
from tests.api.scripted import CONTEXT, END, NAME, SILENCE, ScriptedBackend, logprob_of, until

WEATHER = {"type": "function", "name": "weather", "description": "Look outside.", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock"}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "+"'}}
SCORED = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}


@pytest.fixture
def backend(smollm):
    return ScriptedBackend(thinking_model(smollm))


def for_chat(*tools):
    return [{"type": "function", "function": {key: tool[key] for key in tool if key != "type"}} for tool in tools]


async def test_text_and_usage(client, backend):
    tokens = backend.served.encode_text("Grüße 🌍")
    backend.follows(Admitted(cached_tokens=3), *(Tokens([token]) for token in tokens), Tokens([END], "stop"))
    reply = await respond(client, NAME, input="Hi", temperature=0.5, top_p=0.25)
    job, usage = backend.jobs[0], reply.usage
    assert (reply.output_text, reply.status, reply.model) == ("Grüße 🌍", "completed", NAME)
    assert (job.sampling.temperature, job.sampling.top_p) == (reply.temperature, reply.top_p) == (0.5, 0.25)
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (len(job.prompt), 3)
    assert (usage.output_tokens, usage.total_tokens) == (len(tokens) + 1, len(job.prompt) + len(tokens) + 1)


async def test_reasoning_text_and_calls_are_items_in_order(client, backend):
    calls = tool_call("weather", {"city": "Paris"}) + "\n" + tool_call("clock", {})
    backend.says(f"<think>\nI should look.\n</think>\n\nOne moment.\n{calls}")
    reply = await respond(client, NAME, input="Hi", tools=[WEATHER, CLOCK])
    thought, _, first, second = reply.output
    assert (thought.content[0].text, reply.output_text) == ("I should look.", "One moment.")
    assert [(call.name, json.loads(call.arguments)) for call in (first, second)] == [
        ("weather", {"city": "Paris"}),
        ("clock", {}),
    ]
    assert len({item.id for item in reply.output} | {first.call_id, second.call_id}) == 6
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens


async def test_a_call_cut_by_an_end_token_is_incomplete(client, backend):
    backend.says(tool_call("weather", {"city": "Rome"}).partition("}")[0])
    reply = await respond(client, NAME, input="Hi", tools=[WEATHER])
    assert (reply.status, reply.output[0].status) == ("incomplete", "incomplete")
    assert reply.incomplete_details.reason == "max_output_tokens"


async def test_an_output_cut_at_any_token_is_incomplete(client, backend):
    tokens = backend.says("<think>Hm</think>So" + tool_call("weather", {"city": "Rome"}))
    last_items = set()
    for limit in range(0, len(tokens), 2):
        reply = await respond(client, NAME, input="Hi", tools=[WEATHER], max_output_tokens=limit)
        assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert reply.usage.output_tokens == limit
        last_items |= {(item.type, item.status) for item in reply.output[-1:]}
    assert last_items == {(kind, "incomplete") for kind in ("reasoning", "message", "function_call")}


async def test_a_tool_loop_gives_the_prompt_that_chat_would(client, backend):
    backend.says("<think>Look.</think>Wait." + tool_call("weather", {"city": "Rome"}) + tool_call("clock", {}))
    history = [
        {"role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    ]
    fields = {"tools": [WEATHER, CLOCK], "instructions": "Be kind."}
    output = (await client.responses.create(model=NAME, input=history, **fields)).output
    first, second = output[2:]
    history += [
        *output,
        {"type": "function_call_output", "call_id": first.call_id, "output": "Sunny"},
        {"type": "function_call_output", "call_id": second.call_id, "output": [{"type": "input_text", "text": "Noon"}]},
    ]
    backend.says("Sunny at noon.")
    assert (await respond(client, NAME, input=history, **fields)).output_text == "Sunny at noon."
    calls = [{"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}} for call in output[2:]]
    messages = [
        {"role": "system", "content": "Be kind.\n\nBe brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Look.", "tool_calls": calls},
        {"role": "tool", "content": "Sunny", "tool_call_id": first.call_id},
        {"role": "tool", "content": "Noon", "tool_call_id": second.call_id},
    ]
    expected = await chat_job(client, backend, messages=messages, tools=for_chat(WEATHER, CLOCK))
    assert backend.jobs[-1].prompt == expected.prompt
    assert all(word in backend.served.decode(expected.prompt) for word in ("Look.", "Look outside.", "Rome", "Noon"))


ONLY_CLOCK = {"mode": "required", "tools": [CLOCK]}
SCHEMA = {"name": "city", "schema": CITY}


@pytest.mark.parametrize(
    ("fields", "in_chat"),
    [
        ({"tool_choice": "none"}, {"tool_choice": "none"}),
        ({"tool_choice": "required"}, {"tool_choice": "required"}),
        ({"tool_choice": "required", "parallel_tool_calls": False},) * 2,
        ({"tool_choice": CLOCK}, {"tool_choice": for_chat(CLOCK)[0]}),
        (
            {"tool_choice": {"type": "allowed_tools", **ONLY_CLOCK}, "parallel_tool_calls": False},
            {"tool_choice": for_chat(CLOCK)[0]},
        ),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        (
            {"text": {"format": {"type": "json_schema", **SCHEMA}}},
            {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        ),
        ({"reasoning": {"effort": "none"}}, {"chat_template_kwargs": {"enable_thinking": False}}),
    ],
)
async def test_choices_and_formats_give_the_job_that_chat_would(client, backend, fields, in_chat):
    asked = {"messages": [{"role": "user", "content": "Hi"}], "tools": for_chat(WEATHER, CLOCK)}
    plain, expected = await chat_job(client, backend, **asked), await chat_job(client, backend, **asked, **in_chat)
    reply = await respond(client, NAME, input="Hi", tools=[WEATHER, CLOCK], **fields)
    job = backend.jobs[0]
    assert (job.prompt, job.grammar) == (expected.prompt, expected.grammar)
    assert (job.prompt, job.grammar) != (plain.prompt, plain.grammar) or fields == {"tool_choice": "none"}
    assert reply.to_dict()["tool_choice"] == fields.get("tool_choice", "auto")


async def test_the_sdk_parses_into_a_model(client, backend):
    class Place(BaseModel):
        city: str

    backend.says('{"city": "Rome"}')
    assert (await client.responses.parse(model=NAME, input="Hi", text_format=Place)).output_parsed == Place(city="Rome")
    assert backend.jobs[0].grammar


async def test_a_request_shaped_like_those_of_codex(client, backend):
    patch = '*** Begin\n+ "é" \\\n'
    backend.says(tool_call("patch", {"input": patch}) + tool_call("sky__weather", {"city": "Rome"}))
    sky = {"type": "namespace", "name": "sky", "description": "Above.", "tools": [WEATHER]}
    fields = {
        "tools": [CLOCK | {"strict": False}, PATCH, sky, {"type": "web_search", "external_web_access": False}],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "extra_body": {"client_metadata": {"window": "1"}},
    }
    history = [{"role": "user", "content": "Hi"}, {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"}]
    reply = await respond(client, NAME, input=history, **fields)
    custom, member = reply.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", patch)
    assert (member.type, member.namespace, member.name) == ("function_call", "sky", "weather")
    assert [tool.name for tool in reply.tools] == ["clock", "patch", "sky"]
    history += [custom, member, {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Patched"}]
    await client.responses.create(model=NAME, input=history, **fields)
    prompt = backend.served.decode(backend.jobs[-1].prompt)
    assert all(text in prompt for text in (json.dumps({"input": patch}, ensure_ascii=False), "start: ", "Patched"))
    assert (prompt.count("sky__weather"), prompt.count("web_search")) == (2, 0)


async def test_logprobs_spell_the_text(client, backend, monkeypatch):
    *tokens, _ = backend.says("Hi 🌍 there")
    (part,) = (await respond(client, NAME, input="Hi", **SCORED)).output[0].content
    assert b"".join(bytes(entry.bytes) for entry in part.logprobs).decode() == part.text == "Hi 🌍 there"
    assert [entry.logprob for entry in part.logprobs] == [logprob_of(token, 0).logprob for token in tokens]
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {2}
    monkeypatch.setattr(content_blocks, "MAX_BUFFERED_LOGPROBS", 5)
    with pytest.raises(openai.BadRequestError, match="at most 5 logprobs"):
        await client.responses.create(model=NAME, input="Hi", **SCORED)


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"prompt": {"id": "p"}}, "prompt", "stores nothing"),
        ({"truncation": "auto"}, "truncation", "disabled"),
        ({"n": 2}, "n", "1"),
        ({"input": ""}, "input", "required"),
        ({"input": [{"type": "reasoning"}]}, "input", "must have some content"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input.0.type", "item_reference"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0", "call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content.0", "input_image"),
        ({"tools": [{"type": "file_search"}]}, "tools.0.type", "file_search"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type", "web_search"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "tool"),
        ({"tools": [CLOCK], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice", "other"),
        ({"text": {"format": {"type": "json_schema", "json_schema": SCHEMA}}}, "text.format", "goes in `schema`"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "what"}}}}, "text.format", "what"),
        ({"input": "word " * CONTEXT, "stream": False}, "input", f"maximum context length is {CONTEXT} tokens"),
        ({"input": "word " * 50 * CONTEXT, "stream": False}, "input", f"maximum context length is {CONTEXT} tokens"),
    ],
)
async def test_rejections_name_their_cause(http, backend, fields, param, named):
    reply = await http.post("/v1/responses", json={"input": "Hi", "stream": True, "background": False} | fields)
    error = (await reply.json())["error"]
    assert (reply.status, error["param"], backend.jobs) == (400, param, [])
    assert named in error["message"]


@pytest.mark.parametrize("error", [RequestError("worker_lost", "Gone."), ValueError("secret")])
async def test_a_failure_in_mid_stream(client, backend, error):
    backend.follows(Admitted(cached_tokens=0), Tokens(backend.served.encode_text("So far")), error)
    *_, told, failed = await response_events(client, NAME, input="Hi")
    response = failed["response"]
    assert (told["type"], failed["type"], response["status"]) == ("error", "response.failed", "failed")
    assert told["code"] == getattr(error, "code", "internal_error")
    assert response["error"] == {"code": "server_error", "message": told["message"]}
    assert "secret" not in told["message"]
    assert response["output"][0]["content"][0]["text"] == "So far"
    with pytest.raises(openai.APIError, match=told["message"]):
        [event async for event in await client.responses.create(model=NAME, input="Hi", stream=True)]


async def test_a_rejection_after_a_long_wait_is_an_event(http, backend, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(streaming, "HOLD_SECONDS", 0.02)
    backend.follows(0.1, RequestError("overloaded", "Full."))
    reply = await http.post("/v1/responses", json={"input": "Hi", "stream": True})
    _, _, told, failed = events_in(await reply.text())
    assert (told["code"], failed["response"]["error"]["code"]) == ("overloaded", "rate_limit_exceeded")


@pytest.mark.parametrize("words", [1, CONTEXT, 50 * CONTEXT])
async def test_a_stream_that_overflows_the_context_fails_in_the_words_that_codex_knows(http, client, backend, words):
    backend.follows(prompt_too_long(9, 8))  # a worker may hold less than the model's context
    reply = await http.post("/v1/responses", json={"input": "word " * words, "stream": True})
    assert (reply.status, len(backend.jobs)) == (200, words == 1)
    events = events_in(await reply.text())
    assert [event["type"] for event in events] == [
        *("response.created", "response.in_progress", "error", "response.failed")
    ]
    response = events[-1]["response"]
    assert (response["status"], response["model"], response["output"]) == ("failed", NAME, [])
    assert response["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="maximum context length"):
        [event async for event in await client.responses.create(model=NAME, input="word " * words, stream=True)]


async def test_leaving_ends_the_job(client, backend):
    backend.follows(Admitted(cached_tokens=0), SILENCE)
    async with await client.responses.create(model=NAME, input="Hi", stream=True) as stream:
        assert (await anext(stream)).type == "response.created"
    await until(lambda: backend.closed == 1)
