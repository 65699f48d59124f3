"""Random conversations in which every text is unique, and the same conversation in each protocol."""

import itertools
import json
from dataclasses import dataclass, field

from baton.api.anthropic.protocol import MessagesRequest
from baton.api.openai.tokenize import TokenizeRequest
from baton.api.responses.protocol import ResponseRequest


@dataclass
class Sample:
    messages: list = field(default_factory=list)  # as Chat Completions has them
    tools: list = field(default_factory=list)
    said: list = field(default_factory=list)  # (role, word), in the order that the model must read them
    rounds: list = field(default_factory=list)  # of each message with calls: (argument, result or None) for each


def random_conversation(chance, noise=""):
    """`noise` goes into every string that a client is free to choose."""
    sample, words = Sample(), (f"w{number}x" for number in itertools.count())

    def text(role):
        sample.said.append((role, word := next(words)))
        return f"{word}{noise}"

    def say(role):
        sample.messages.append({"role": role, "content": text("system" if role == "developer" else role)})

    def use_tools():
        message = {"role": "assistant", "content": text("assistant") if chance.random() < 0.4 else None}
        calls, results, pairs = [], [], []
        for _ in range(chance.randint(1, 3)):
            call_id, argument = f"call_{next(words)}{noise}", next(words)
            arguments = json.dumps({f"key{noise}": f"{argument}{noise}"})
            function = {"name": chance.choice(["look", "wait"]), "arguments": arguments}
            if chance.random() < 0.1:  # it was cut off
                function["arguments"] = arguments[:-2]
            calls.append({"id": call_id, "type": "function", "function": function})
            pairs.append((argument, word := next(words) if chance.random() < 0.9 else None))
            if word:
                results.append({"role": "tool", "tool_call_id": call_id, "content": f'{word}\n"{noise}'})
        chance.shuffle(results)
        sample.messages += [message | {"tool_calls": calls}, *results]
        sample.rounds.append(pairs)

    for _ in range(chance.choice([0, 1, 1, 2, 3])):
        say(chance.choice(["system", "developer"]))
    for kind in chance.choices(
        ["user", "assistant", "tools", "system", "empty"], [5, 4, 4, 1, 1], k=chance.randint(0, 7)
    ):
        if kind == "tools":
            use_tools()
        elif kind == "empty":
            sample.messages.append({"role": "assistant", "content": ""})
        else:
            say(kind)
    if not sample.messages or sample.messages[-1]["role"] != "tool":
        say("user")
    if chance.random() < 0.6:
        parameters = {"type": "object", "properties": {f"key{noise}": {"type": "string"}}}
        sample.tools = [{"name": "look", "description": f"Looks{noise}", "parameters": parameters}, {"name": "wait"}]
    return sample


def as_chat(sample):
    tools = [{"type": "function", "function": tool} for tool in sample.tools]
    return TokenizeRequest.model_validate({"messages": sample.messages, "tools": tools}).chat()


def as_response(sample):
    items = []
    for message in sample.messages:
        if message["role"] == "tool":
            output = {"call_id": message["tool_call_id"], "output": message["content"]}
            items.append({"type": "function_call_output", **output})
            continue
        items.append({"role": message["role"], "content": message["content"]})
        for call in message.get("tool_calls", []):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    tools = [{"type": "function", **tool} for tool in sample.tools]
    return ResponseRequest.model_validate({"input": items, "tools": tools}).chat()


def as_messages(sample):
    messages = []
    for message in sample.messages:
        role, blocks = message["role"].replace("developer", "system"), [{"type": "text", "text": message["content"]}]
        if role == "tool":
            role, blocks = "user", [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": blocks}]
        for call in message.get("tool_calls", []):
            name, arguments = call["function"].values()
            given = json.loads(arguments if arguments.endswith('"}') else arguments + '"}')
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": given})
        messages.append({"role": role, "content": blocks})
    tools = [tool | {"input_schema": tool.get("parameters")} for tool in sample.tools]
    return MessagesRequest.model_validate({"messages": messages, "tools": tools}).chat()


PROTOCOLS = [as_chat, as_response, as_messages]


def assert_whole_and_in_order(sample, prompt):
    for is_system in (True, False):
        places = [prompt.index(word) for role, word in sample.said if (role == "system") == is_system]
        assert places == sorted(places)
    for pairs in sample.rounds:
        calls = [prompt.index(argument) for argument, _ in pairs]
        results = [prompt.index(result) for _, result in pairs if result]
        assert calls == sorted(calls) and results == sorted(results)
        assert all(prompt.index(argument) < prompt.index(result) for argument, result in pairs if result)
    assert all(tool["name"] in prompt and tool.get("description", "")[:5] in prompt for tool in sample.tools)
