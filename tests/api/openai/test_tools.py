"""Tools and reasoning in OpenAI's chat API, through its SDK."""

import json

import openai
import pytest
from msgspec.structs import replace

from baton.api.model import ServedModel
from baton.api.output.parsers.formats import HERMES as HERMES_CALLS
from baton.api.output.parsers.formats import LLAMA3 as LLAMA3_CALLS
from baton.protocol.job import Admitted, Tokens
from tests.api.replies import ask, ask_both_ways
from tests.api.scripted import END, NAME, ScriptedBackend, card_of
from tests.api.turns import CITY, HI, TOOLS, byte_model, hermes, llama, named, tool
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.templates import HERMES, LLAMA3, QWEN3
from tests.support.tokenizing import reference_tokenizer

ROME = '{"city": "Rome"}'
TWO_CALLS = f"{hermes('weather', ROME)}\n{hermes('time', '{}')}"


@pytest.fixture
def backend():
    return ScriptedBackend(byte_model(QWEN3, "added"))


@pytest.mark.parametrize(
    ("template", "written", "reasoning", "text"),
    [
        (HERMES, TWO_CALLS, "", ""),
        (LLAMA3, f"<|python_tag|>{llama('weather', ROME)}; {llama('time', '{}')}", "", ""),
        (QWEN3, f"<think>\nHm\n</think>\n\nWait.\n{TWO_CALLS}", "Hm", "Wait."),
    ],
)
async def test_streamed_equals_unstreamed_for_each_choice(client, backend, template, written, reasoning, text):
    backend.served = byte_model(template, "special")
    tokens = backend.says(written)
    reply = await ask_both_ways(client, messages=HI, tools=TOOLS, n=2, seed=1, logprobs=True)
    for choice in reply.choices:
        assert (choice.reasoning, choice.text, choice.finish) == (reasoning, text, "tool_calls")
        assert [call[1:] for call in choice.calls] == [["weather", ROME], ["time", "{}"]]
        assert len(choice.logprobs) == len(tokens)
    assert len({call[0] for choice in reply.choices for call in choice.calls}) == 4
    assert reply.usage.completion_tokens_details.reasoning_tokens == (12 if reasoning else 0)


async def test_arguments_are_streamed_as_they_are_written(client, backend):
    backend.says(TWO_CALLS)
    async with client.chat.completions.stream(model=NAME, messages=HI, tools=TOOLS) as stream:
        events = [event async for event in stream if event.type == "tool_calls.function.arguments.delta"]
        message = (await stream.get_final_completion()).choices[0].message
    assert [event.arguments_delta for event in events] == [*ROME, *"{}"]
    assert [call.function.arguments for call in message.tool_calls] == [ROME, "{}"]
    whole = (await client.chat.completions.create(model=NAME, messages=HI, tools=TOOLS)).choices[0].message
    assert whole.content is None and "reasoning_content" not in whole.model_extra


async def test_a_call_cut_short_is_length_in_both_modes(client, backend):
    tokens = backend.says(hermes("weather", ROME))
    (choice,) = (await ask_both_ways(client, messages=HI, tools=TOOLS, seed=1, max_tokens=len(tokens) - 8)).choices
    assert (choice.finish, choice.calls[0][1:]) == ("length", ["weather", '{"city": "Ro'])


async def test_usage_counts_jumped_tokens_up_to_the_finish(client, backend):
    first, second = backend.served.encode_text("abc"), backend.served.encode_text("defg")
    backend.follows(Admitted(0), Tokens(first, jumped=2), Tokens([*second, END], "stop", jumped=4))
    for route in ({"prompt": "Hi"}, {"messages": HI}):
        for stop, counts in [(None, (8, 6)), ("e", (5, 4))]:
            usage = (await ask_both_ways(client, stop=stop, **route)).usage
            assert (usage.completion_tokens, usage.completion_tokens_details.jumped_tokens) == counts


def history(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    asked = {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [call]}
    return [*HI, asked, {"role": "tool", "tool_call_id": "1", "content": "Sunny"}]


async def test_tools_and_their_history_give_the_prompt_that_transformers_gives(client, http, backend, smollm):
    theirs, arguments = reference_tokenizer(smollm), {"city": "a < b & café"}
    tools = [tool("weather", CITY), tool("time", description="It's <now>")]
    for template in (QWEN3, LLAMA3):
        backend.served = ServedModel(card_of(smollm, chat_template=template))
        fields = {"messages": history(json.dumps(arguments)), "tools": tools}
        await ask(client, **fields)
        expected = theirs.apply_chat_template(
            history(arguments), tools, chat_template=template, add_generation_prompt=True
        ).input_ids
        async with http.post("/tokenize", json=fields) as reply:
            assert backend.jobs[-1].prompt == (await reply.json())["tokens"] == expected


@pytest.mark.parametrize("kept", ["in files", "in the config"])
async def test_a_checkpoints_template_for_tools_is_used_for_tools_alone(client, backend, kept):
    card, for_tools = byte_model(None).card, f"For tools{HERMES}"
    files = {"chat_template.jinja": CHAT_TEMPLATE, "additional_chat_templates/tool_use.jinja": for_tools}
    if kept == "in the config":
        templates = [{"name": "default", "template": CHAT_TEMPLATE}, {"name": "tool_use", "template": for_tools}]
        files = {"tokenizer_config.json": json.dumps({"chat_template": templates})}
    backend.served = ServedModel(replace(card, files=card.files | files))
    backend.says(TWO_CALLS)
    assert len((await ask(client, messages=HI, tools=TOOLS)).choices[0].calls) == 2
    assert backend.served.decode(backend.jobs[-1].prompt).startswith("For tools")
    await ask(client, messages=history(ROME))
    assert backend.served.decode(backend.jobs[-1].prompt).startswith("<|im_start|>user")


@pytest.mark.parametrize(
    ("template", "parser", "calls", "reasons"),
    [
        (HERMES, "auto", HERMES_CALLS, False),
        (QWEN3, "auto", HERMES_CALLS, True),
        (LLAMA3, "auto", LLAMA3_CALLS, False),
        (CHAT_TEMPLATE + "<think>", "auto", None, True),
        (HERMES + "<function=", "auto", None, False),
        (None, "auto", None, False),
        (QWEN3, "llama3", LLAMA3_CALLS, False),
        (QWEN3, "none", None, False),
    ],
)
def test_the_format_is_named_or_follows_from_the_template(template, parser, calls, reasons):
    form = byte_model(template, parser=parser).format
    assert (form.calls, bool(form.reasoning)) == (calls, reasons)


@pytest.mark.parametrize(
    ("template", "parser", "reason"),
    [
        (CHAT_TEMPLATE, "hermes", "no place for tools"),
        (
            "{% if messages[0].role == 'system' %}{{ tools }}{% endif %}{{ messages }}<tool_call>",
            "auto",
            "no place for tools",
        ),
        ("{{ tools }}{{ messages }}", "auto", "Set the model's parser"),
        (HERMES, "none", "Set the model's parser"),
    ],
)
async def test_tools_are_never_dropped_in_silence(client, backend, template, parser, reason):
    backend.served = byte_model(template, parser=parser)
    with pytest.raises(openai.BadRequestError, match=reason) as caught:
        await ask(client, messages=HI, tools=TOOLS)
    assert caught.value.param == "tools"
    assert (await ask(client, messages=HI, tools=TOOLS, tool_choice="none")).choices[0].finish == "stop"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0.type"),
        ({"tools": [tool('f" | "g')]}, "tools"),
        ({"tools": [tool("f"), tool("f")]}, "tools"),
        ({"tools": [tool(f"f{number}") for number in range(513)]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"functions": [{"name": "f"}]}, "functions"),
    ],
)
async def test_bad_tools_are_rejected_by_name(client, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        await ask(client, messages=HI, **fields)
    assert caught.value.param == param
