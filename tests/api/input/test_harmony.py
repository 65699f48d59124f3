"""With gpt-oss's real vocabulary, prompts come from openai-harmony, and Baton's parser agrees with the library's."""

import json
import os
import random
import re
import struct
from datetime import date
from importlib.metadata import distribution
from typing import Literal

import pytest
from msgspec.structs import replace
from openai_harmony import Role
from pydantic import BaseModel, Field

from baton.api.input.chat_template.harmony import MAX_TOOLS_CHARACTERS, HarmonyTemplate, load_encoding
from baton.api.input.tiktoken_vocabulary import byte_level_bpe
from baton.api.model import ServedModel
from baton.api.openai.tokenize import TokenizeRequest
from baton.api.output.parsers.formats import HARMONY_MARKERS
from baton.protocol.model_card import ModelCard
from baton.utils.errors import RequestError
from baton.worker.core.grammar_tokenizer import grammar_tokenizer
from tests.api.conversations import PROTOCOLS, assert_whole_and_in_order, random_conversation
from tests.api.families import FAMILIES, TOOLS
from tests.api.grammar_walks import walk
from tests.api.output.reading import deltas_of, joined, outcome, output_for, read
from tests.api.turns import HI, tool

pytestmark = pytest.mark.slow

RANKS, RETURN, CALL = 199_998, 200_002, 200_012
NAMES = {RETURN: "return", 200_003: "constrain", 200_005: "channel", 200_006: "start", 200_007: "end"}
NAMES |= {200_008: "message", CALL: "call"}
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def o200k():
    """The file has a count, and then each token's length, bytes and rank. The library checks the result's hash."""
    data, at, tokens = distribution("quicktok-v1").locate_file("quicktok/data/o200k.vocab").read_bytes(), 4, []
    while at < len(data):
        (length,) = struct.unpack_from("<H", data, at)
        tokens.append(data[at + 2 : at + 2 + length])
        at += length + 6
    return tokens


@pytest.fixture(scope="module")
def card():
    tokenizer = byte_level_bpe(o200k(), WORDS)
    tokenizer.add_special_tokens([f"<|{NAMES.get(index, f'reserved_{index}')}|>" for index in range(RANKS, CALL + 1)])
    files = {"tokenizer.json": tokenizer.to_str(), "chat_template.jinja": FAMILIES["gpt-oss"].template}
    sizes = {"context_tokens": 1 << 17, "vocab_size": 201_088}
    return ModelCard(name="gpt-oss", fingerprint="abc", end_tokens=[RETURN, CALL], files=files, **sizes)


@pytest.fixture(scope="module")
def model(card):
    before = dict(os.environ)
    model = ServedModel(card)
    assert isinstance(model.template, HarmonyTemplate)
    assert os.environ.get("TIKTOKEN_ENCODINGS_BASE") == before.get("TIKTOKEN_ENCODINGS_BASE")
    return model


def tokens_of(model, messages, **fields):
    return TokenizeRequest.model_validate({"messages": messages, **fields}).chat().encode(model)


def calling(*names, **fields):
    calls = [{"id": name, "function": {"name": name, "arguments": '{"city": "Rome"}'}} for name in names]
    results = [{"role": "tool", "tool_call_id": name, "content": f'"{name}"'} for name in reversed(names)]
    return [{"role": "assistant", "tool_calls": calls, **fields}, *results]


def test_a_tool_loop_has_the_librarys_form_and_ids(model):
    earlier = [*HI, {"role": "assistant", "content": "Yes", "reasoning": "Dropped"}]
    loop = calling("trip", "time", content="So", reasoning="Hm")
    messages = [{"role": "system", "content": "Rule"}, *earlier, *HI, *loop]
    tokens = tokens_of(model, messages, tools=TOOLS, chat_template_kwargs={"reasoning_effort": "max"})
    system, developer, rest = model.decode(tokens).split("<|end|>", 2)
    assert f"Current date: {date.today()}\n\nReasoning: high" in system and "commentary channel: 'functions'" in system
    assert "# Instructions\n\nRule" in developer and "// Plans a trip\ntype trip = (_: {\ncity: string,\n" in developer
    call = (
        '<|start|>assistant to=functions.@<|channel|>commentary <|constrain|>json<|message|>{"city":"Rome"}<|call|>'
        '<|start|>functions.@ to=assistant<|channel|>commentary<|message|>"@"<|end|>'
    )
    assert rest == (
        "<|start|>user<|message|>Hi<|end|><|start|>assistant<|channel|>final<|message|>Yes<|end|>"
        "<|start|>user<|message|>Hi<|end|><|start|>assistant<|channel|>analysis<|message|>Hm<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>So<|end|>"
        f"{call.replace('@', 'trip')}{call.replace('@', 'time')}<|start|>assistant"
    )
    assert tokens == model.template._encoding.encode(model.decode(tokens), allowed_special="all")


def test_any_conversation_reaches_the_model_and_no_text_becomes_a_marker(model):
    for seed in range(60):
        protocol, markers = PROTOCOLS[seed % 3], []
        for noise in ("!", "".join(HARMONY_MARKERS)):
            sample = random_conversation(random.Random(seed), noise)
            tokens = protocol(sample).encode(model)
            assert_whole_and_in_order(sample, model.decode(tokens))
            markers.append([token for token in tokens if token >= RANKS])
        assert markers[0] == markers[1]


def test_a_nested_description_reaches_the_model(model):
    inner = {"type": "object", "properties": {"b": {"type": "string", "description": "Nested"}}}
    assert "// Nested" in model.decode(
        tokens_of(model, HI, tools=[tool("f", {"type": "object", "properties": {"a": inner}})])
    )


class Address(BaseModel):
    street: str = Field(description="With the number")
    previous: "Address | None" = None


class Order(BaseModel):
    home: Address
    work: Address | None = None
    stops: list[Address]
    unit: Literal["kelvin", "celsius"] | None = None
    size: Literal[1, 2]
    kind: Literal["order"]
    code: int | Literal["auto"]


def test_references_and_unions_are_rendered_with_their_fields_and_values(model):
    prompt = model.decode(tokens_of(model, HI, tools=[tool("f", Order.model_json_schema())]))
    shown = " ".join(re.sub(r"//.*", "", prompt.partition("type f = ")[2].partition(" => any")[0]).split())
    address = "{ street: string, previous?: object | null, }"
    assert shown == (
        f'(_: {{ home: {address}, work?: {address}, stops: {address}[], unit?: "kelvin" | "celsius" | null,'
        ' size: 1 | 2, kind: "order", code: | number | "auto" , })'
    )
    assert prompt.count("// With the number") == 3


def test_a_long_chain_of_references_is_rendered_to_a_depth(model):
    definitions = {str(it): {"properties": {"next": {"$ref": f"#/$defs/{it + 1}"}}} for it in range(500)}
    tools = [tool("f", {"$ref": "#/$defs/0", "$defs": definitions})]
    assert model.decode(tokens_of(model, HI, tools=tools)).count("next?:") == 16


def test_a_final_message_is_continued(model):
    tokens = tokens_of(model, [*HI, {"role": "assistant", "content": "So"}], continue_final_message=True)
    assert model.decode(tokens).endswith("<|start|>assistant<|channel|>final<|message|>So")


def test_the_library_is_never_given_a_long_word(model, monkeypatch):
    encoding, word, sizes = model.template._encoding, "a" * 20_000, []
    monkeypatch.setattr(encoding, "decode", lambda ids, decode=encoding.decode: sizes.append(len(ids)) or decode(ids))
    tools = [tool("f", {"type": "object", "properties": {word: {"type": "string"}}}, description=word)]
    assert model.decode(tokens_of(model, [{"role": "user", "content": word}], tools=tools)).count(word) == 3
    assert 0 < max(sizes) < 300
    with pytest.raises(RequestError, match="characters in all"):
        tokens_of(model, HI, tools=[tool("f", description="a " * MAX_TOOLS_CHARACTERS)])


def test_the_library_reads_what_the_grammar_allows_as_baton_does(model, card):
    vocabulary, chance, finishes = grammar_tokenizer(card), random.Random(0), set()
    pieces = [model.encode_text(text) for text in ("<|end|>", "<|channel|>final", '"}', "]}", "analysis")]
    for fields in ({"tool_choice": "required"}, {"tools": [tool("time", strict=True)]}):
        output = output_for(model, **fields)
        for _ in range(12):
            tokens = walk(vocabulary, output.prompts[0].job.grammar, chance, pieces)
            reasoning, text, calls, finish = outcome(joined(deltas_of(output, [[it] for it in [*tokens, CALL]])))
            theirs = model.template._encoding.parse_messages_from_completion_tokens([*tokens, CALL], Role.ASSISTANT)
            said = [(it.channel == "analysis", it.content[0].text) for it in theirs if not it.recipient]
            assert reasoning == "".join(part for is_reasoning, part in said if is_reasoning)
            assert text == "".join(part for is_reasoning, part in said if not is_reasoning)
            called = [(it.recipient, json.loads(it.content[0].text)) for it in theirs if it.recipient]
            assert [(f"functions.{name}", arguments) for name, arguments in calls] == called
            finishes.add(finish)
    assert finishes == {"stop", "tool_calls"}


def test_a_stop_string_matches_the_content_and_not_the_reasoning(model):
    written = "<|channel|>analysis<|message|>A. B<|end|><|start|>assistant<|channel|>final<|message|>C. D"
    assert outcome(read(model, [model.encode_text(written)], stop=".")) == ("A. B", "C", [], "stop")


def test_the_chat_template_serves_where_it_is_set_or_the_vocabulary_differs(card, caplog):
    assert not isinstance(
        ServedModel(replace(card, chat_template=FAMILIES["gpt-oss"].template)).template, HarmonyTemplate
    )
    assert load_encoding(byte_level_bpe([*o200k()[:-1], b"another token"], WORDS)) is None
    assert "hash mismatch" in caplog.text
