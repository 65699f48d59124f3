"""Each family's grammar allows what its model writes, and the parser reads whatever the grammar allows."""

import json
import random
import re
from functools import partial

import pytest
from jsonschema import Draft202012Validator as Validator

from baton.api.input.structured_output.validation import (
    QUICK_SECONDS,
    REQUEST_SECONDS,
    ValidationBudget,
    ValidationNeededError,
)
from baton.engine.structured_output.forced_tokens import CompiledGrammar, JumpForwardMatcher
from baton.utils.errors import RequestError
from tests.api.families import ARGUMENTS, FAMILIES, TRIP, answer, family_model, turn
from tests.api.grammar_walks import walk
from tests.api.output.reading import deltas_of, joined, outcome, output_for
from tests.api.scripted import END
from tests.api.turns import allows, named, tool, vocabulary

XML = ["qwen3-coder", "glm-4.6", "glm-4.7", "minimax-m2"]
DISTINCT = [name for name in FAMILIES if name not in ("nemotron-3", "mistral-small-3.2")]
STRICT = [tool("trip", TRIP, strict=True), tool("time", strict=True)]
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}


def grammar_of(model, **fields):
    return output_for(model, **fields).prompts[0].job.grammar


@pytest.mark.parametrize("marking", ["text", None])
@pytest.mark.parametrize("name", DISTINCT)
def test_the_grammar_allows_the_familys_own_turns_and_no_others(name, marking):
    model, thought, calls = family_model(name, marking), FAMILIES[name].thought, turn(name)
    plain, shaped = thought + answer(name, "Yes"), thought + answer(name, '{"a": "b"}')
    spoken = turn(name, "So" * (name != "xlam"))
    wrong = [calls.replace("trip", "trap"), calls.replace("city", "town"), re.sub(r"5(?! )", "x", calls)]
    for fields, good, bad in [
        ({"tool_choice": "required"}, [calls], [plain, *wrong]),
        ({"tools": STRICT}, [calls, spoken, plain], wrong),
        ({"response_format": FORMAT}, [calls, shaped], [plain, *wrong]),
        ({"response_format": FORMAT, "tools": None}, [shaped], [plain, calls]),
        ({"tool_choice": named("time")}, [], [calls]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [], [calls] * (name != "gpt-oss")),
    ]:
        grammar = grammar_of(model, **fields)
        assert [text for text in good + bad if allows(model, grammar, text)] == good, fields


@pytest.mark.parametrize("name", DISTINCT)
def test_an_engine_forces_the_familys_markers_as_tokens_and_lets_the_turn_end(name):
    model, forced = family_model(name), 0
    matcher = JumpForwardMatcher(CompiledGrammar(grammar_of(model, tool_choice="required"), vocabulary(model)))
    for token in [*model.encode_text(turn(name)), END]:
        while (mask := matcher.next_mask()) is None:
            pass
        assert mask >> token & 1
        forced += mask == 1 << token
        matcher.consume(token)
    assert forced > 10


def pieces_of(model, name):
    """Parts of the family's syntax, which tempt a parser and bring strings to an end."""
    written = turn(name, "So") + FAMILIES[name].thought + answer(name, "") + "<think></think>[THINK]"
    starts = [found.start() for found in re.finditer(r'\n?[<\["}\]]', written)]
    closers = re.findall(r"\n?</\w+>", written) * 4
    return [
        model.encode_text(text) for text in [*(written[at : at + 70] for at in starts), *closers, "null", "True", "1"]
    ]


def assert_read_as_valid(model, name, schemas, walks, **fields):
    output, chance, made = output_for(model, **fields), random.Random(name), 0
    pieces = pieces_of(model, name)
    for _ in range(walks):
        tokens = walk(vocabulary(model), output.prompts[0].job.grammar, chance, pieces)
        choice, shown = joined(deltas_of(output, [[*tokens, END]])), model.decode(tokens)
        assert choice.finish != "length", shown
        _, text, calls, _ = outcome(choice)
        for called, arguments in calls:
            Validator(schemas[called], format_checker=Validator.FORMAT_CHECKER).validate(arguments)
        if fields.get("tool_choice", "auto") != "auto":
            assert calls and not text, shown
        elif "response_format" in fields and not calls:
            Validator(SCHEMA).validate(json.loads(text))
        made += len(calls)
    return made


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTINCT)
def test_whatever_the_grammar_allows_is_read_as_valid_calls_or_content(name):
    model, schemas = family_model(name), {"trip": TRIP, "time": {"maxProperties": 0}}
    assert assert_read_as_valid(model, name, schemas, 10, tool_choice="required") >= 10
    assert assert_read_as_valid(model, name, {"trip": TRIP}, 10, tool_choice=named("trip")) == 10
    assert_read_as_valid(model, name, schemas, 20, tools=STRICT)
    assert_read_as_valid(model, name, schemas, 10, response_format=FORMAT)
    assert_read_as_valid(model, name, {}, 10, response_format=FORMAT, tools=None)


FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
VALUES = {
    "short": {"type": "string", "minLength": 2, "maxLength": 4},
    "code": {"type": "string", "pattern": r"^[a-c]\d$"},
    "has": {"type": "string", "pattern": "1", "maxLength": 3},
    "unit": {"enum": ["c", "1", "null", 2, None]},
    "digits": {"enum": ["1", "1x", "[x]", 2, 2.5, True, [1]]},
    "some": {"anyOf": [{"type": "string", "maxLength": 3}, {"enum": [1, None]}]},
    "fixed": {"const": "a b"},
    "maybe": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
    "flag": {"type": "boolean"},
    "count": {"type": ["integer", "null"], "minimum": 3, "maximum": 20},
    "size": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 50, "maximum": 60}]},
    "id": {"type": ["string", "integer"], "maxLength": 2},
    "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    "same": {"$ref": "#/properties/stops"},
    "names": {"type": ["string", "array"], "items": {"type": "boolean"}},
    "anything": {},
    "nothing": False,
}
RICH = {
    "type": "object",
    "properties": VALUES | {name: {"type": "string", "format": name} for name in FORMATS},
    "required": ["short", "unit"],
    "$defs": {"stop": SCHEMA},
}


@pytest.mark.slow
@pytest.mark.parametrize("marking", ["text", "added"])
@pytest.mark.parametrize("name", XML)
def test_xml_arguments_match_a_strict_schema(name, marking):
    fields = {"tools": [tool("trip", RICH, strict=True)], "tool_choice": named("trip")}
    assert assert_read_as_valid(family_model(name, marking), name, {"trip": RICH}, 25, **fields) == 25


@pytest.mark.parametrize("name", XML)
def test_an_xml_value_may_be_any_that_its_schema_allows(name):
    model = family_model(name)
    for schema, values in [
        ({"type": "string"}, ["", "\n", "<b>\n</para", "null"]),
        (VALUES["maybe"], ["null", "nulls", ""]),
        (VALUES["unit"], ["c", "2", "null"]),
        (VALUES["has"], ["a1b"]),
        (VALUES["count"], ["3", "null"]),
        (VALUES["id"], ["ab", "12345"]),
        (VALUES["flag"], ["true", "false", *["True"] * (name == "qwen3-coder")]),
        ({"type": "string", "format": "date-time"}, ["2024-02-29T23:59:00+01:00"]),
        ({}, ["text", "1.5", '{"a": [1]}']),
    ]:
        tools = [tool("trip", TRIP | {"properties": TRIP["properties"] | {"city": schema}}, strict=True), tool("time")]
        grammar = grammar_of(model, tools=tools, tool_choice="required")
        assert [it for it in values if allows(model, grammar, turn(name).replace(ARGUMENTS["city"], it))] == values


_OTHER_XML = [*((name, "added") for name in XML[1:]), ("glm-4.7", "text")]
TEXT = {"type": "string"}
ROUND_TRIPS = [
    ({"type": ["string", "null"], "enum": ["north", "south", None]}, ["north", "south", None], ["n", "east"]),
    ({"enum": ["1x", "1", "", 2, 2.5]}, ["1x", "1", "", 2, 2.5], [3]),
    ({"enum": ["true", "f", "None", False, None]}, ["true", "f", "None", False, None], ["t"]),
    ({"enum": ["[x]", [1], 1]}, ["[x]", [1], 1], [[2]]),
    ({"anyOf": [TEXT, {"const": 1}]}, ["2", "1st", 1], []),
    ({"type": ["string", "null"], "minimum": 1}, ["no", None], []),
    ({"type": ["string", "integer"], "minimum": 10}, ["12 Main St", "-", "1.5", "007", 12], [9, "9 "]),
    ({"type": ["string", "number"], "maximum": 10}, ["1.2.3", "1e", 1.5], [11, 11.5]),
    ({"anyOf": [{"enum": ["7"]}, {"type": "integer", "minimum": 10}]}, ["7", 70], [8]),
    ({"type": ["string", "number"], "maxLength": 1}, [1e-07, "a"], ["ab"]),
    ({}, ["[draft] a", '{{"name}}', "[", ["a"], {}, None], []),
    (TEXT | {"pattern": "^yes$|^no$|[|]"}, ["yes", "no", "a|b"], ["yesno"]),
    (TEXT | {"pattern": "^a|(b|c)$"}, ["ax", "xb"], ["xa", "bx"]),
]


@pytest.mark.parametrize(
    ("name", "marking"), [(XML[0], "added"), *(pytest.param(*each, marks=pytest.mark.slow) for each in _OTHER_XML)]
)
def test_an_xml_value_that_its_schema_allows_is_allowed_and_read_back(name, marking):
    model = family_model(name, marking)
    properties = {f"p{number}": schema for number, (schema, _, _) in enumerate(ROUND_TRIPS)}
    output = output_for(model, tools=[tool("f", {"properties": properties}, strict=True)], tool_choice="required")
    for key, (schema, good, bad) in zip(properties, ROUND_TRIPS, strict=True):
        for number, value in enumerate(good + bad):
            calls = [("f", {key: value})]
            written = FAMILIES[name].thought + model.format.calls.write(calls)
            assert allows(model, output.prompts[0].job.grammar, written) == (number < len(good)), (schema, value)
            if number < len(good):
                found = outcome(joined(deltas_of(output, [[*model.encode_text(written), END]])))[2]
                assert json.dumps(found) == json.dumps(calls), schema


@pytest.mark.parametrize("name", ["qwen3.5", "kimi-k2"])
def test_under_a_grammar_reasoning_must_be_closed_before_a_call(name):
    model, family = family_model(name), FAMILIES[name]
    grammar = grammar_of(model, tool_choice="required")
    unclosed = family.thought.partition("</think>")[0] + family.calls
    assert allows(model, grammar, turn(name)) and not allows(model, grammar, unclosed)


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [
        (TRIP | {"patternProperties": {"^x": {}}}, "patternProperties is not supported"),
        ({"anyOf": [TRIP, SCHEMA]}, "must be one object"),
        (TRIP | {"properties": TRIP["properties"] | {"a>b": {}}}, "cannot be named 'a>b'"),
        (TRIP | {"properties": TRIP["properties"] | {"via": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
    ],
)
def test_a_schema_that_xml_cannot_enforce_is_refused_only_if_it_is_strict(parameters, reason):
    model = family_model("qwen3-coder")
    with pytest.raises(RequestError, match=f"'trip', which is strict, cannot be enforced.*{reason}"):
        grammar_of(model, tools=[tool("trip", parameters, strict=True)])
    grammar = grammar_of(model, tools=[tool("trip", parameters), tool("time")], tool_choice="required")
    assert allows(model, grammar, turn("qwen3-coder"))


def test_a_strict_tool_cannot_be_called_without_its_start_marker():
    model = family_model("qwen3-coder")
    assert not allows(model, grammar_of(model, tools=STRICT), "So <function=trip>\n</function>")


def test_constrained_content_that_quotes_a_call_is_content():
    model, written = family_model("qwen3-coder"), '{"a": "<function=time></function>"}'
    output = output_for(model, response_format=FORMAT)
    assert allows(model, output.prompts[0].job.grammar, written)
    assert outcome(joined(deltas_of(output, [[*model.encode_text(written), END]]))) == ("", written, [], "stop")


def test_the_time_to_expand_references_counts_towards_the_requests_budget():
    model, properties = family_model("qwen3-coder"), {f"p{it}": {"$ref": "#/$defs/a"} for it in range(1000)}
    parameters = {"properties": properties, "$defs": {"a": {"anyOf": [False] * 2000}}}
    work = partial(grammar_of, model, tools=[tool("trip", parameters)], tool_choice="required")
    budget = ValidationBudget(may_wait_for="none")
    with pytest.raises(ValidationNeededError):
        budget.run(work)
    assert 0 < budget.spent < QUICK_SECONDS
    with pytest.raises(RequestError, match=f"take more than {REQUEST_SECONDS} s"):
        ValidationBudget(may_wait_for="any", spent=REQUEST_SECONDS).run(work)
