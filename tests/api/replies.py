"""One form for the replies of both OpenAI routes, streamed or not, each checked against the SDK's own types."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from openai.types import Completion, CompletionUsage
from openai.types.chat import ChatCompletion, ChatCompletionChunk


@dataclass
class Choice:
    text: str = ""
    finish: str | None = None
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    top: list = field(default_factory=list)
    offsets: list = field(default_factory=list)  # in completions
    pieces: list = field(default_factory=list)  # in chat
    reasoning: str = ""
    calls: list = field(default_factory=list)  # each [id, name, arguments]

    def add(self, part):
        assert self.finish is None, "a choice went on after its end"
        self.finish = part["finish_reason"]
        scores = part["logprobs"] or defaultdict(list)
        if "text" in part:
            self.text += part["text"]
            self.tokens += scores["tokens"]
            self.logprobs += scores["token_logprobs"]
            self.top += scores["top_logprobs"]
            self.offsets += scores["text_offset"]
            return
        message = part.get("message") or part["delta"]
        self.text += message["content"] or ""
        self.reasoning += message.get("reasoning_content", "")
        for call in message.get("tool_calls", []):
            if "id" in call:
                assert call["type"] == "function"
                self.calls.append([call["id"], call["function"].pop("name"), ""])
            assert "name" not in call["function"] and call.get("index") in (None, len(self.calls) - 1)
            self.calls[-1][2] += call["function"]["arguments"]
        for entry in scores["content"]:
            self.tokens.append(entry["token"])
            self.logprobs.append(entry["logprob"])
            self.top.append({other["token"]: other["logprob"] for other in entry["top_logprobs"]})
            self.pieces.append(bytes(entry["bytes"]))


@dataclass
class Reply:
    choices: list[Choice]
    usage: CompletionUsage


def _validate(body):
    if body["object"] != "text_completion":
        kind = ChatCompletion if body["object"] == "chat.completion" else ChatCompletionChunk
        kind.model_validate(body, strict=True)
        return
    # Like OpenAI's replies, ours have nulls that the SDK's type leaves out: in mid-stream, and for a prompt's start.
    choices = [choice | {"finish_reason": choice["finish_reason"] or "stop"} for choice in body["choices"]]
    for choice in choices:
        if scores := choice["logprobs"]:
            choice["logprobs"] = {name: values[values[:1] == [None] :] for name, values in scores.items()}
    Completion.model_validate(body | {"choices": choices}, strict=True)


async def ask(client, stream=False, **fields):
    route = client.chat.completions if "messages" in fields else client.completions
    given = {name: fields.pop(name) for name in ("prompt", "messages") if name in fields}
    usage = {"include_usage": True} if stream else None
    response = await route.with_raw_response.create(
        model=None, stream=stream, stream_options=usage, extra_body=fields, **given
    )
    text = (await response.http_response.aread()).decode()
    if stream:
        *events, done = [line.removeprefix("data: ") for line in text.split("\n\n") if line.startswith("data: ")]
        assert done == "[DONE]", done
    bodies = [json.loads(event) for event in (events if stream else [text])]
    choices = defaultdict(Choice)
    for body in bodies:
        _validate(body)
        for part in body["choices"]:
            if "delta" in part:
                assert ("role" in part["delta"]) == (part["index"] not in choices)
            choices[part["index"]].add(part)
    ordered = [choices[index] for index in range(len(choices))]
    assert all(choice.finish for choice in ordered)
    return Reply(ordered, CompletionUsage.model_validate(bodies[-1]["usage"]))


async def ask_both_ways(client, **fields):
    whole = await ask(client, **fields)
    assert await ask(client, stream=True, **fields) == whole
    return whole
