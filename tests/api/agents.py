"""The Responses and Messages APIs through their SDKs. Every reply and event is checked against the SDK's own types."""

import functools
import json
import re

import anthropic
import openai
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from baton.api.model import ServedModel
from tests.api.scripted import NAME, card_of
from tests.support.templates import QWEN3

_RESPONSE_EVENT, _MESSAGE_EVENT = TypeAdapter(ResponseStreamEvent), TypeAdapter(RawMessageStreamEvent)
_MESSAGE_ORDER = (
    r"message_start (content_block_start (content_block_delta )*content_block_stop )*message_delta message_stop"
)
_FRESH = {"id", "call_id", "created_at"}  # these differ between two calls

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def openai_client(url, key="none"):
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=direct)


def anthropic_client(url, key="none"):
    direct = anthropic.DefaultAsyncHttpxClient(trust_env=False)
    return anthropic.AsyncAnthropic(base_url=url, api_key=key, max_retries=0, http_client=direct)


def events_in(text):
    events = []
    for lines in filter(lambda lines: lines and not lines.startswith(":"), text.split("\n\n")):
        name, data = re.fullmatch(r"event: (.*)\ndata: (.*)", lines).groups()
        events.append(json.loads(data))
        assert events[-1]["type"] == name
    return events


def gist(value):
    if isinstance(value, dict):
        return {name: gist(each) for name, each in value.items() if name not in _FRESH and each is not None}
    return list(map(gist, value)) if isinstance(value, list) else value


async def _text_of(request):
    return (await (await request).http_response.aread()).decode()


async def response_events(client, model, **fields):
    events = events_in(await _text_of(client.responses.with_raw_response.create(model=model, stream=True, **fields)))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    for event in events:
        _RESPONSE_EVENT.validate_python(event, strict=True)
    return events


def _replayed(events):
    """The output, as a client would build it from deltas alone. Each `done` event must agree."""
    items = []
    for event in events:
        kind = event["type"].removeprefix("response.")
        if kind == "output_item.added":
            assert all(item["status"] != "in_progress" for item in items)
            items.append(event["item"])
        item = items[-1]
        assert (event["output_index"], event.get("item_id", item["id"])) == (len(items) - 1, item["id"])
        field = {"function_call": "arguments", "custom_tool_call": "input"}.get(item["type"], "text")
        if kind == "content_part.added":
            item["content"].append(event["part"])
        elif kind == "content_part.done":
            assert event["part"] == item["content"][event["content_index"]]
        elif kind == "output_item.done":
            item["status"] = event["item"]["status"]
            assert event["item"] == item
        elif kind != "output_item.added":
            holder = item["content"][event["content_index"]] if field == "text" else item
            if kind.endswith(".delta"):
                holder[field] += event["delta"]
                holder.get("logprobs", []).extend(event.get("logprobs", []))
            else:
                assert (event[field], event.get("logprobs")) == (holder[field], holder.get("logprobs"))
    return items


async def respond(client, model, **fields):
    """Ask unstreamed, streamed and through the SDK's accumulator, and demand the same of each."""
    text = await _text_of(client.responses.with_raw_response.create(model=model, **fields))
    whole, expected = Response.model_validate_json(text, strict=True), _uncached(json.loads(text))
    _, _, *events, last = await response_events(client, model, **fields)
    assert last["type"] == f"response.{whole.status}"
    assert _replayed(events) == last["response"]["output"]
    assert _uncached(last["response"]) == expected
    async with client.responses.stream(model=model, **fields) as stream:
        *_, last = [event async for event in stream]
        final = await stream.get_final_response() if whole.status == "completed" else last.response
    assert _uncached(final.to_dict(warnings=False)) == expected
    return whole


def _uncached(response):
    return gist(response | {"usage": response["usage"] | {"input_tokens_details": None}})


async def message_events(client, model, **fields):
    events = events_in(await _text_of(client.messages.with_raw_response.create(model=model, stream=True, **fields)))
    for event in events:
        if event["type"] not in ("ping", "error"):
            _MESSAGE_EVENT.validate_python(event, strict=True)
    return events


async def message(client, model, max_tokens=200, **fields):
    """Ask unstreamed, streamed and through the SDK's accumulator, and demand the same of each."""
    fields |= {"model": model, "max_tokens": max_tokens}
    whole = Message.model_validate_json(await _text_of(client.messages.with_raw_response.create(**fields)), strict=True)
    events = await message_events(client, **fields)
    assert re.fullmatch(_MESSAGE_ORDER, " ".join(event["type"] for event in events if event["type"] != "ping"))
    async with client.messages.stream(**fields) as stream:
        final = await stream.get_final_message()
    assert _all_read(final) == _all_read(whole)
    return whole


def _all_read(reply):
    fields = reply.to_dict(warnings=False)
    fields["usage"]["input_tokens"] += fields["usage"].pop("cache_read_input_tokens")
    return gist(fields)


def tool_call(name, arguments):
    """As a Hermes or Qwen3 model writes it."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments, ensure_ascii=False)}}}\n</tool_call>'


async def chat_job(client, backend, **fields):
    """The job that the same request becomes as a chat completion."""
    await client.chat.completions.create(model=NAME, messages=fields.pop("messages"), extra_body=fields)
    return backend.jobs.pop()


@functools.cache
def thinking_model(folder):
    return ServedModel(card_of(folder, chat_template=QWEN3))
