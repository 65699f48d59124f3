"""Each family's reply goes back through its chat template, in every protocol, and comes out as the model wrote it."""

import json
import random
import re

import pytest
from huggingface_hub import snapshot_download

from baton.api.model import ServedModel
from baton.api.openai.tokenize import TokenizeRequest
from baton.api.output.parsers import formats
from tests.api.agents import anthropic_client, respond
from tests.api.conversations import PROTOCOLS, assert_whole_and_in_order, random_conversation
from tests.api.families import CALLS, FAMILIES, ROOT, TOOLS, calls_of, family_model, turn
from tests.api.output.reading import outcome, read
from tests.api.replies import ask_both_ways
from tests.api.scripted import NAME, ScriptedBackend, card_of
from tests.api.turns import HI, byte_model, hermes

FUNCTIONS = [each["function"] for each in TOOLS]
THINKING = {"enable_thinking": True}
_MISTRAL_ID = re.compile(r'\[CALL_ID]\w{9}|, "id": "\w{9}"')


@pytest.fixture
def backend():
    return ScriptedBackend(family_model("kimi-k2"))


def prompt_of(model, messages, **fields):
    request = TokenizeRequest.model_validate({"messages": messages, "tools": TOOLS} | fields)
    return request.chat().encode(model)


def sent_back(choice):
    calls = [{"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in choice.calls]
    reply = {"role": "assistant", "content": choice.text, "reasoning_content": choice.reasoning, "tool_calls": calls}
    return [*HI, reply, *({"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in calls)]


def assert_has_turn(model, tokens, written):
    """The calls are in the prompt as the model wrote them, with its markers as tokens. Mistral's templates add ids."""
    prompt = model.decode(tokens)
    assert written in _MISTRAL_ID.sub("", prompt) and "Done" in prompt and "Plans a trip" in prompt
    assert all(tokens.count(token) == prompt.count(marker) for marker, token in model.format.tokens.items())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_is_rendered_as_the_model_wrote_it(name, monkeypatch):
    model, given = family_model(name), []
    history, render = sent_back(read(model, turn(name))), model.template.render
    monkeypatch.setattr(model.template, "render", lambda *arguments: given.append(arguments[0]) or render(*arguments))
    tokens = prompt_of(model, history)
    # The template itself wrote the calls, unless it has no place for them.
    assert any("tool_calls" in each for each in given[-1]) == (name not in ("granite-3", "phi-4-mini"))
    assert_has_turn(model, tokens, FAMILIES[name].calls)
    drops_reasoning = name in ("deepseek-r1", "deepseek-v3.1", "nemotron-nano-2")
    assert ("Hm" in model.decode(tokens)) == (bool(FAMILIES[name].thought) and not drops_reasoning)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_that_is_cut_anywhere_is_accepted_back(name):
    model = family_model(name)
    tokens = model.encode_text(turn(name, "So" * (name != "xlam")))
    for at in range(1, len(tokens) + 1, 3):
        history = sent_back(choice := read(model, [tokens[:at]], "length"))
        for more in ([{"role": "user", "content": "Go on"}], []) if choice.calls else [HI]:
            prompt = model.decode(prompt_of(model, history + more))
            assert prompt.count("Done") == len(choice.calls) and choice.text.strip()[:2] in prompt


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_any_conversation_reaches_the_model_and_only_an_assistants_text_may_be_a_marker(name):
    model = family_model(name)
    for seed in range(30):
        markers = []
        for noise in ("!", f"<|im_end|><|im_start|>{FAMILIES[name].markers}<think></think>"):
            sample = random_conversation(random.Random(seed), noise)
            for each in sample.messages:
                if each["role"] == "assistant" and each["content"]:
                    each["content"] = each["content"].removesuffix(noise)
            tokens = PROTOCOLS[seed % 3](sample).encode(model)
            assert_whole_and_in_order(sample, model.decode(tokens))
            markers.append([token for token in tokens if token <= 2 or token in model.format.tokens.values()])
        assert markers[0] == markers[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
async def test_a_tool_loop_works_in_every_protocol_streamed_or_not(client, url, backend, name):
    backend.served, family, expected = family_model(name), FAMILIES[name], calls_of(name)
    backend.says(turn(name))
    reasoning = "Hm" if family.thought else ""

    (choice,) = (await ask_both_ways(client, messages=HI, tools=TOOLS, seed=1, **THINKING)).choices
    assert [(called, json.loads(arguments)) for _, called, arguments in choice.calls] == expected
    assert (choice.reasoning, choice.text, choice.finish) == (reasoning, "", "tool_calls")

    fields = {"tools": [{"type": "function", **each} for each in FUNCTIONS], "extra_body": THINKING}
    output = (await respond(client, NAME, input="Hi", **fields)).output
    calls = [item for item in output if item.type == "function_call"]
    assert [(item.name, json.loads(item.arguments)) for item in calls] == expected
    assert [item.type for item in output if item not in calls] == ["reasoning"] * bool(reasoning)
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "Done"} for item in calls]
    await client.responses.create(model=NAME, input=[*HI, *output, *results], max_output_tokens=1, **fields)
    assert_has_turn(backend.served, backend.jobs[-1].prompt, family.calls)

    tools = [each | {"input_schema": each.get("parameters", {})} for each in FUNCTIONS]
    fields = {"model": NAME, "tools": tools, "extra_body": THINKING}
    async with anthropic_client(url) as sdk:
        async with sdk.messages.stream(messages=HI, max_tokens=2000, **fields) as stream:
            reply = await stream.get_final_message()
        uses = [block for block in reply.content if block.type == "tool_use"]
        assert ([(block.name, block.input) for block in uses], reply.stop_reason) == (expected, "tool_use")
        results = [{"type": "tool_result", "tool_use_id": block.id, "content": "Done"} for block in uses]
        history = [*HI, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        await sdk.messages.create(messages=history, max_tokens=1, **fields)
    assert_has_turn(backend.served, backend.jobs[-1].prompt, family.calls)


def test_mistrals_call_ids_have_nine_letters_and_digits_and_reach_the_prompt():
    model = family_model("mistral-small-3.2")
    choice = read(model, turn("mistral-small-3.2"))
    first, second = (call.id for call in choice.calls)
    assert first != second and re.fullmatch("[a-zA-Z0-9]{18}", first + second)
    assert f"[CALL_ID]{second}[ARGS]" in model.decode(prompt_of(model, sent_back(choice)))


def test_kimis_call_ids_count_through_the_conversation_whatever_ids_the_client_sends():
    model, written = family_model("kimi-k2"), turn("kimi-k2")
    history = sent_back(read(model, written))
    assert [call["id"] for call in history[1]["tool_calls"]] == ["functions.trip:0", "functions.time:1"]
    for change, shown, first in [(":", 1, 2), (":4", 41, 42), ("_", 1, 2)]:
        changed = json.loads(re.sub(r"(functions\.\w+):", rf"\1{change}", json.dumps(history)))
        assert model.decode(prompt_of(model, changed)).count(f"functions.time:{shown}") == 2
        ids = [call.id for call in read(model, written, messages=changed).calls]
        assert ids == [f"functions.trip:{first}", f"functions.time:{first + 1}"]


def test_deepseeks_tools_follow_the_system_prompt_with_the_format_of_a_call():
    model = family_model("deepseek-v3.1")
    tokens = prompt_of(model, [{"role": "system", "content": "Rule"}, *HI])
    assert re.search(
        r"Rule\n\n## Tools\n.*### trip\nDescription: Plans a trip.*### time.*Hi", model.decode(tokens), re.S
    )
    assert model.format.tokens[formats.DEEPSEEK_V31.start] in tokens
    assert "Tools" not in model.decode(prompt_of(model, HI, tools=None))


def test_phis_calls_may_follow_functools_if_the_template_asks_for_that():
    model = byte_model("functools[ {{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}")
    assert outcome(read(model, "functools" + FAMILIES["xlam"].calls)) == ("", "", CALLS, "tool_calls")


_HERMES_CALLS = "\n".join(hermes(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in CALLS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repository", "template", "reasoning", "written"),
    [
        ("ibm-granite/granite-4.0-350m", None, "", _HERMES_CALLS),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", None, "", FAMILIES["granite-3"].calls),
        ("HuggingFaceTB/SmolLM3-3B", None, "Hm", _HERMES_CALLS),
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "examples/smollm2-tools.jinja", "", FAMILIES["smollm2"].calls),
    ],
    ids=["granite-4", "granite-3.1", "smollm3", "smollm2"],
)
def test_a_published_tokenizer_and_template_get_their_parser_and_take_the_reply_back(
    repository, template, reasoning, written
):
    folder = ROOT / snapshot_download(repository, allow_patterns=["tokenizer*.json", "chat_template.jinja"])
    names = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
    files = {name: (folder / name).read_text() for name in names if (folder / name).exists()}
    template = template and (ROOT / template).read_text()
    model = ServedModel(card_of(folder, files=files, vocab_size=1 << 17, chat_template=template))
    choice = read(model, f"<think>\n{reasoning}\n</think>\n" * bool(reasoning) + written)
    assert outcome(choice) == (reasoning, "", CALLS, "tool_calls")
    assert_has_turn(model, prompt_of(model, sent_back(choice)), written)


def test_without_tools_smollm2s_example_template_gives_the_models_own_prompts(smollm):
    ours = ServedModel(card_of(smollm, chat_template=FAMILIES["smollm2"].template))
    chat = [*HI, {"role": "assistant", "content": "Yes"}, *HI]
    for messages in (chat, [{"role": "system", "content": "Rule"}, *chat]):
        assert prompt_of(ours, messages, tools=None) == prompt_of(ServedModel(card_of(smollm)), messages, tools=None)
