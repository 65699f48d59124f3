"""Each family's output is parsed alike however it is cut, and a call that is cut never looks whole."""

import itertools
import json
import random
import re
from typing import get_args

import pytest

from baton.api.output.parsers import parameter_types
from baton.api.output.parsers.base import ChatParserConfig
from baton.api.output.parsers.chat_parser import ChatParser
from baton.api.output.parsers.harmony import HarmonyParser
from baton.api.output.parsers.parameter_types import ANY_TYPE, ParameterTypes
from baton.config.settings import ParserChoice
from baton.protocol.job import Tokens
from tests.api.families import ARGUMENTS, CALLS, FAMILIES, TOOLS, TRIP, answer, calls_of, family_model, turn
from tests.api.output.reading import deltas_of, joined, outcome, output_for, read
from tests.api.scripted import END
from tests.api.turns import HI, MARKINGS, tool

XML = ["qwen3-coder", "glm-4.6", "glm-4.7", "minimax-m2"]
DISTINCT = [name for name in FAMILIES if name not in ("nemotron-3", "mistral-small-3.2")]  # the others repeat a format
OTHER_THINKERS = [name for name in DISTINCT if FAMILIES[name].thought and name not in ("qwen3.5", "gpt-oss")]


@pytest.mark.parametrize("name", FAMILIES)
def test_auto_picks_the_familys_parser(name):
    assert family_model(name).format.name == FAMILIES[name].parser
    assert family_model(name).format == family_model(name, parser=FAMILIES[name].parser).format
    assert bool(family_model(name).format.reasoning) == (bool(FAMILIES[name].thought) and name != "gpt-oss")


@pytest.mark.parametrize("parser", get_args(ParserChoice))
def test_every_parser_can_be_named_whatever_the_template(parser):
    assert family_model("kimi-k2", parser=parser).format.name == parser.replace("auto", "kimi_k2")


@pytest.mark.parametrize("marking", MARKINGS)
@pytest.mark.parametrize("name", DISTINCT)
def test_a_turn_gives_its_reasoning_text_and_calls_however_the_tokens_arrive(name, marking):
    model, text = family_model(name, marking), "" if name == "xlam" else "So"
    tokens, chance = [*model.encode_text(turn(name, text)), END], random.Random(name)
    expected = ("Hm" if FAMILIES[name].thought else "", text, calls_of(name), "tool_calls")
    for count in (0, 3, 30, len(tokens) - 1):
        cuts = [0, *sorted(chance.sample(range(1, len(tokens)), count)), len(tokens)]
        assert outcome(read(model, [tokens[start:end] for start, end in itertools.pairwise(cuts)])) == expected


@pytest.mark.parametrize("name", DISTINCT)
def test_an_answer_with_no_call_is_content_with_or_without_tools(name):
    family, text = FAMILIES[name], "a < b [1] {c} functools\n"
    for tools in (TOOLS, None):
        choice = read(family_model(name), family.thought + answer(name, text), tools=tools)
        assert outcome(choice) == ("Hm" if family.thought else "", text, [], "stop")


def parts_of(model, pieces, **settings):
    config = ChatParserConfig(model.sentinels, "possible", {"trip": TRIP, "time": {}}, **settings)
    parser = (HarmonyParser if model.format.is_harmony else ChatParser)(config)
    for piece in pieces:
        if parser.is_passthrough(piece) and not any(0xD800 <= ord(char) < 0xE000 for char in piece):
            parser.emit("reasoning" if parser.is_reasoning else "text", piece)
        else:
            parser.push(piece)
    parser.flush()
    runs = itertools.groupby(parser.parts, lambda part: part[0])
    return [(kind, "".join(text for _, text in run)) for kind, run in runs], parser.broken_call


@pytest.mark.parametrize("marking", ["text", "added"])
@pytest.mark.parametrize("name", DISTINCT)
def test_a_spoilt_turn_parses_alike_however_its_text_is_cut_and_its_calls_are_json(name, marking):
    model, chance, thought = family_model(name, marking), random.Random(name), FAMILIES[name].thought
    written = as_parsed(model, "<think>" * thought.startswith("Hm") + turn(name, "So" * (name != "xlam")))
    words, calls = re.findall(r"<[^<>]*>|\[[A-Z_/]+]|\w+|.", written, re.DOTALL), 0
    for _ in range(60):
        spoilt = list(words)
        for _ in range(chance.randint(1, 3)):  # drop, repeat or move a few words
            at, source = chance.randrange(len(spoilt)), chance.randrange(len(words))
            spoilt[at : at + chance.randint(0, 2)] = words[source : source + chance.randint(0, 4)]
        text = "".join(spoilt[: chance.choice([None, None, chance.randrange(len(spoilt))])])
        settings = {"parallel": chance.random() < 0.8, "constrained": chance.random() < 0.1}
        settings["separate_reasoning"] = len(text) % 4 > 0
        parts, broken = whole = parts_of(model, [text], **settings)
        cuts = [0, *sorted(chance.choices(range(len(text) + 1), k=8)), len(text)]
        assert parts_of(model, text, **settings) == whole, text
        assert parts_of(model, [text[start:end] for start, end in itertools.pairwise(cuts)], **settings) == whole, text
        arguments = [text for kind, text in parts if kind == "arguments"]
        assert len(arguments) == sum(kind == "call" for kind, _ in parts)
        assert all(isinstance(json.loads(each), dict) for each in arguments[: -1 if broken else None])
        calls += len(arguments)
    assert calls > 10


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTINCT)
def test_a_turn_that_ends_anywhere_has_whole_calls_or_says_length(name):
    model, broken = family_model(name), 0
    tokens = model.encode_text(turn(name))
    output = output_for(model)
    for at in range(1, len(tokens)):
        choice = joined(deltas_of(output, [[*tokens[:at], END]]))
        calls = choice.calls
        whole = calls[:-1] if choice.finish == "length" else calls
        assert [(call.name, json.loads(call.arguments)) for call in whole] == CALLS[: len(whole)]
        if choice.finish == "length":
            broken += 1
            with pytest.raises(json.JSONDecodeError):
                json.loads(calls[-1].arguments)
    assert broken > 30


@pytest.mark.parametrize("marking", MARKINGS)
@pytest.mark.parametrize("name", DISTINCT)
def test_markers_and_closing_tags_in_a_string_are_part_of_it(name, marking):
    family = FAMILIES[name]
    quoted = f"{family.markers} </think> </parameter></function> a </invoke> ]</TOOLCALL> ``` }}]</tool_call>"
    choice = read(family_model(name, marking), turn(name).replace("🦩", quoted))
    calls = [("trip", ARGUMENTS | {"city": ARGUMENTS["city"].replace("🦩", quoted)}), *calls_of(name)[1:]]
    assert outcome(choice)[1:] == ("", calls, "tool_calls")


@pytest.mark.parametrize("name", DISTINCT)
def test_a_call_of_an_unknown_tool_is_content(name):
    _, text, calls, finish = outcome(read(family_model(name), turn(name), tools=[tool("other")]))
    assert (calls, finish) == ([], "stop") and "trip" in text and "🦩" in text


@pytest.mark.parametrize("name", DISTINCT)
def test_without_parallel_calls_the_turn_ends_at_the_second(name):
    choice = read(family_model(name), turn(name), parallel_tool_calls=False)
    assert outcome(choice)[1:] == ("", CALLS[:1], "tool_calls")


@pytest.mark.parametrize("name", DISTINCT)
def test_a_string_argument_is_streamed_as_it_is_written(name):
    model = family_model(name)
    tokens = model.encode_text(turn(name).partition("🦩")[0] + "abc")
    assert read(model, [[token] for token in tokens], finish=None).calls[0].arguments == r'{"city": "5 \"é\"\nabc'


NULLABLE = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize("name", XML)
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "5", "5"),
        ({"type": "string"}, '"null"', '"null"'),
        ({"type": "string"}, "\n  a\n\n", "\n  a\n\n"),
        ({"type": "string"}, "", ""),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"type": "number"}, " 1.5e3 ", 1500.0),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "five", "five"),
        ({"type": "integer"}, "null", None),
        ({"type": "boolean"}, "True", True),
        (NULLABLE, "null", None),
        (NULLABLE, "nullify", "nullify"),
        (NULLABLE, "true", "true"),
        ({"type": ["string", "integer"]}, "12 Main St", "12 Main St"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "number"]}, "12", 12),
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "7", "7"),
        ({"$ref": "#/$defs/loop"}, "7", 7),
        ({"type": "array"}, r'["\ud83d"]', r'["\ud83d"]'),
        ({"type": "object"}, '{"a": "b\nc"}', {"a": "b\nc"}),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "text", "text"),
    ],
)
def test_an_xml_value_is_typed_by_the_schema(name, schema, written, value):
    definitions = {"code": {"type": "string"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 2}}
    tools = [tool("trip", TRIP | {"properties": {"city": schema}, "$defs": definitions}), tool("time")]
    calls = outcome(read(family_model(name), turn(name).replace(ARGUMENTS["city"], written), tools=tools))[2]
    assert json.dumps(calls) == json.dumps([("trip", ARGUMENTS | {"city": value}), ("time", {})])


def test_a_json_value_may_quote_a_whole_parameter():
    quoted = "</parameter><parameter=days></parameter></function></tool_call>"
    (call, _) = outcome(read(family_model("qwen3-coder"), turn("qwen3-coder").replace('["a"', f'["{quoted}"')))[2]
    assert call == ("trip", ARGUMENTS | {"via": [quoted, {"b": None}]})


TIME, ROME = [("time", {})], [("trip", {"city": "Rome"})]
_TIME_OBJECT = '{"name": "time", "arguments": {}}'
# What trained models write beside their templates' form: the output, and then the reasoning, the text and the calls.
HABITS = [
    ("qwen3-coder", "Look.\n\n<function=time>\n</function>\n</tool_call>", "", "Look.", TIME),
    ("qwen3-coder", "<tool_call><function=trip><parameter=city>Rome</parameter></tool_call>", "", "", ROME),
    ("qwen3-coder", "Write <function=f> so", "", "Write <function=f> so", []),
    ("qwen3.5", "Hm\n<tool_call>\n<function=time>\n</function>\n</tool_call>", "Hm", "", TIME),
    (
        "glm-4.7",
        "</think><tool_call>trip\n<arg_key>city</arg_key> <arg_value>Rome</arg_value>\n</tool_call>",
        "",
        "",
        ROME,
    ),
    (
        "kimi-k2",
        "<think>Hm <|tool_calls_section_begin|> <|tool_call_begin|> time:3 <|tool_call_argument_begin|>"
        "<|tool_call_end|> <|tool_calls_section_end|>",
        "Hm ",
        "",
        TIME,
    ),
    ("mistral-small-3.2", "[TOOL_CALLS]time[CALL_ID]abc123XYZ[ARGS]{}", "", "", TIME),
    (
        "mistral-nemo",
        '[TOOL_CALLS] [{"name": "time", "arguments": {}, "id": "a}"}, ' + _TIME_OBJECT + "]",
        "",
        "",
        TIME * 2,
    ),
    ("mistral-nemo", '[TOOL_CALLS][{"arguments": {}, "id": "abc123XYZ", "name": "time"}]', "", "", TIME),
    ("smollm2", f"<tool_call>[\n{_TIME_OBJECT},\n]</tool_call>", "", "", TIME),
    ("smollm2", "No need.\n<tool_call>[]</tool_call>", "", "No need.", []),
    ("granite-3", f" [{_TIME_OBJECT}]", "", "", TIME),
    ("xlam", "[]", "", "[]", []),
    ("xlam", '[{"name": "time"}, 2]', "", '[{"name": "time"}, 2]', []),
    ("gpt-oss", "<|channel|>commentary to=functions.time <|constrain|>json<|message|>{}<|call|>more", "", "", TIME),
    ("gpt-oss", "<|channel|>analysis to=functions.time<|channel|>commentary code<|message|> {}", "", "", TIME),
    ("gpt-oss", "<|channel|>analysis to=python code<|message|>1+1<|call|>", "to=python 1+1", "", []),
    ("gpt-oss", "<|channel|>final I cannot.<|return|>more", "", "I cannot.", []),
    ("gpt-oss", "Yes", "", "Yes", []),
    ("gpt-oss", "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>fin", "A", "", []),
    ("gpt-oss", "<|channel|>analysis<|message|>A<|channel|>final<|message|>B", "A", "B", []),
    (
        "gpt-oss",
        "<|channel|>??<|message|>A<|end|> 3 <|start|><|start|>assistant<|channel|>final<|message|>B",
        "",
        "A\n\nB",
        [],
    ),
]


@pytest.mark.parametrize(("name", "written", "reasoning", "text", "calls"), HABITS)
def test_output_that_strays_from_the_template_is_still_read(name, written, reasoning, text, calls):
    assert outcome(read(family_model(name), written)) == (reasoning, text, calls, "tool_calls" if calls else "stop")


def test_harmony_keeps_reasoning_in_the_content_on_request_and_continues_a_final_message():
    model, written = family_model("gpt-oss"), FAMILIES["gpt-oss"].thought + answer("gpt-oss", "Yes")
    assert outcome(read(model, written, separate_reasoning=False, tools=None))[:2] == ("", "Hm\n\nYes")
    prefill = {"messages": [*HI, {"role": "assistant", "content": "So"}], "continue_final_message": True}
    assert outcome(read(model, " it is<|return|>", tools=None, **prefill)) == ("", " it is", [], "stop")


def test_harmonys_reasoning_after_text_comes_in_a_later_delta():
    model = family_model("gpt-oss")
    written = f"<|channel|>commentary<|message|>So<|end|><|start|>assistant{turn('gpt-oss')}"
    deltas = deltas_of(output_for(model), [[*model.encode_text(written), END]])
    assert [(each.reasoning, each.text) for each in deltas] == [("", "So"), ("Hm", "")]


def test_the_newline_after_reasoning_that_the_prompt_closed_is_not_content():
    model = family_model("glm-4.6")
    config = ChatParserConfig(model.sentinels, model.format.reasoning_state("\n<think></think>", None), {})
    parser = ChatParser(config)
    parser.push("\nYes")
    assert config.needs_parser and parser.parts == [("text", "Yes")]


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": {"enum": ["x"] * 10**5, "anyOf": [{}] * 1000}}},
        {"properties": {"a": {"allOf": [{}] * 5000, "anyOf": [{}] * 5000}}},
        {"properties": {"a": {"$ref": "#/properties/a"}}},
        {"properties": {"a": {"$ref": "#/properties/a/$ref/x"}}},
        {"properties": {"a": {"anyOf": 1}}},
        {"properties": {"a": {"type": {}}}},
        {"properties": []},
    ],
)
def test_a_parameter_whose_schema_is_huge_or_malformed_may_have_any_type(parameters):
    assert ParameterTypes({"f": parameters}).of("f", "a") == ParameterTypes({"f": {}}).of("f", "a") == ANY_TYPE


def test_a_parameter_is_found_in_any_part_of_the_tools_schema():
    parts = [{"properties": {"a": {"type": "string"}}}, {"properties": {"b": {"const": None}}}]
    for keyword in ("allOf", "anyOf", "oneOf"):
        types = ParameterTypes({"f": {keyword: parts}})
        assert [types.of("f", name).types for name in "ab"] == [{"string"}, {"null"}]


def test_a_requests_types_are_worked_out_once_and_within_one_bound(monkeypatch):
    steps, size = [], parameter_types._size
    monkeypatch.setattr(parameter_types, "_size", lambda schema: steps.append(1) or size(schema))
    loops = {"properties": {f"a{it}": {"$ref": f"#/properties/a{it}"} for it in range(200)}}
    types = ParameterTypes({"trip": TRIP, "self": {"type": "object", "$ref": "#"}, "loops": loops})
    city, _ = types.of("trip", "city"), types.of("self", "a")
    steps.clear()
    assert all(types.of("self", f"a{it}") == ANY_TYPE for it in range(50)) and not steps
    assert all(types.of("loops", name) == ANY_TYPE for name in loops["properties"])
    assert 0 < len(steps) < 1 << 16 and types.of("trip", "city") is city and city.types == {"string"}


def test_a_strict_tools_types_are_exact_beyond_that_bound(monkeypatch):
    monkeypatch.setattr(parameter_types, "_MAX_REQUEST_WORK", 0)
    written = turn("qwen3-coder").replace(ARGUMENTS["city"], "7")
    for strict, city in [(True, "7"), (False, 7)]:
        tools = [tool("trip", TRIP, strict=strict), tool("time")]
        assert outcome(read(family_model("qwen3-coder"), written, tools=tools))[2][0][1]["city"] == city


def as_parsed(model, text):
    for marker in model.format.tokens:
        text = text.replace(marker, model.sentinels.of(marker))
    return text


def calls_however_cut(name, marking, written):
    model = family_model(name, marking)
    text = as_parsed(model, written)
    parts, broken = whole = parts_of(model, [text])
    assert parts_of(model, text) == whole and not broken and {kind for kind, _ in parts} == {"call", "arguments"}
    return [(called, json.loads(it)) for (_, called), (_, it) in zip(parts[::2], parts[1::2], strict=True)]


@pytest.mark.parametrize("marking", ["text", "added"])
@pytest.mark.parametrize("name", XML)
def test_an_xml_value_ends_without_its_closing_tag(name, marking):
    syntax = family_model(name).format.calls
    closer = syntax.xml.padding + syntax.xml.value_end
    for calls in (CALLS, CALLS[::-1], [("trip", {"city": "", "days": 5})], [("trip", {"days": 5, "city": "a\n"})]):
        first, *rest = syntax.write(calls).split(closer)
        for closers in itertools.product([closer, ""], repeat=len(rest)):
            written = first + "".join(map("".join, zip(closers, rest, strict=True)))
            assert calls_however_cut(name, marking, written) == calls, written


@pytest.mark.parametrize("name", XML)
def test_a_string_may_quote_a_tag_that_cannot_come_next(name):
    syntax = family_model(name).format.calls
    unknown, given, lacking = (f"a\n{key.join(syntax.xml.key)}\nb" for key in ("town", "city", "days"))
    cities = [unknown, given, f"a\n{syntax.tail}\n{syntax.end}\nb", f"a\n{syntax.tail}{syntax.end}"]
    cities += ["Use <parameter=days> so"] * (name == "qwen3-coder")
    for arguments in [*({"city": city} for city in cities), {"via": [lacking], "days": 5}]:
        calls = [("trip", arguments)]
        assert calls_however_cut(name, "added", syntax.write(calls)) == calls
    calls = [("trip", {"city": lacking})]  # No tag is missing under a grammar.
    written = FAMILIES[name].thought + syntax.write(calls)
    assert outcome(read(family_model(name), written, tool_choice="required"))[2] == calls


@pytest.mark.parametrize("fields", [{}, {"response_format": {"type": "json_object"}}])
@pytest.mark.parametrize("name", ["qwen3.5", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_THINKERS)])
def test_reasoning_that_stays_in_the_content_is_still_parsed(name, fields):
    model, family = family_model(name, "added"), FAMILIES[name]
    choice = read(model, turn(name), separate_reasoning=False, **fields)
    assert outcome(choice) == ("", family.thought, CALLS, "tool_calls")
    drafted = family.thought.replace("Hm", f"Hm {family.calls} no") + "{}"
    assert outcome(read(model, drafted, separate_reasoning=False, **fields)) == ("", drafted, [], "stop")


@pytest.mark.parametrize("name", ["qwen3.5", "kimi-k2"])
def test_calls_end_open_reasoning_only_if_they_end_the_output(name):
    model, family = family_model(name), FAMILIES[name]
    opened = family.thought.partition("Hm")[0] + "Hm"
    for ending in ("", "\n", "\n</think>\n"):
        assert outcome(read(model, opened + family.calls + ending)) == ("Hm", "", CALLS, "tool_calls")
    for draft in (family.calls, f"{family.calls} no", f"{model.format.calls.start} no"):
        output = output_for(model)
        tokens = model.encode_text(f"{opened}{draft}</think>")
        (processor,) = output._create_choices(0)
        choice = joined([processor.read(Tokens([*tokens, *model.encode_text("Yes"), END], "stop"))])
        assert outcome(choice) == (f"Hm{draft}", "Yes", [], "stop") and processor.reasoning_tokens >= len(tokens)


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("glm-4.6", ""),
        ("glm-4.6", "<think>Hm"),
        ("qwen3-coder", ""),
        ("qwen3-coder", "So"),
        ("qwen3-coder", "<tool_call>"),
        ("qwen3-coder", "<tool_call><function=trip><parameter=city>a</parameter>"),
        ("qwen3-coder", "<tool_call><function=trip><parameter=city>a</function>"),
        ("gpt-oss", ""),
    ],
)
def test_a_long_run_of_newlines_is_neither_scanned_nor_copied_for_each_token(name, before):
    model = family_model(name)
    config = ChatParserConfig(model.sentinels, "possible", {"trip": TRIP})
    parser = (HarmonyParser if model.format.is_harmony else ChatParser)(config)
    parser.push(as_parsed(model, before))
    for _ in range(1000):
        parser.push("\n" * 4)
    assert len(parser.cursor.text) < 50 and max(map(len, parser._whitespace), default=0) < 50
