"""From constraints and tool choices to a job's grammar, which is tried with llguidance's own masks."""

import asyncio
import json
import threading

import pytest
from llguidance import LLMatcher

from baton.api.http import endpoint
from baton.api.input.structured_output import validation
from baton.api.input.structured_output.constraints import Constraint
from baton.api.openai.protocol import ChatRequest, CompletionRequest
from baton.engine.structured_output.forced_tokens import GrammarError, check
from baton.protocol.job import MAX_GRAMMAR_CHARACTERS
from baton.utils.errors import RequestError
from tests.api.scripted import ScriptedBackend, until
from tests.api.turns import CITY, HI, MARKINGS, TOOLS, allows, byte_model, hermes, llama, named, tool, vocabulary
from tests.support.templates import ALWAYS_THINKING, HERMES, LLAMA3, QWEN3

ROME = '{"city": "Rome"}'
WEATHER, TIME, WRONG = hermes("weather", ROME), hermes("time", "{}"), hermes("weather", '{"city": 1}')
STRICT = [tool("weather", CITY, strict=True), tool("time")]
THOUGHT = "<think>\nA <b> {\n</think>\n\n"


@pytest.fixture
def backend():
    return ScriptedBackend(byte_model(HERMES))


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}


def only(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(named, names))}}


def assert_language(model, fields, good, bad):
    request = CompletionRequest if "prompt" in fields else ChatRequest
    (task,) = request.model_validate({"messages": HI} | fields).create_output("id", model).prompts
    assert [text for text in [*good, *bad] if allows(model, task.job.grammar, text)] == good


GBNF, LARK = 'root ::= "a" item+\nitem ::= [0-9]', 'start: "a" ITEM+\nITEM: /[0-9]/'
BY_SCHEMA = [ROME], ["", "{}", '{"city":"Rome"}', '{ "city": "Rome"}', ROME + "\n", '{"city": 1}']
BY_PATTERN = ["a1", "a12"], ["a", "a1 ", "a\u0661", "b1"]
OPTIONS = ['"x" | /.*/', "a\nb\\", "🦩\x7f\0", "<|im_end|", "a", "ab", ""]
BY_CHOICE = OPTIONS, ["x", "b", "abc"]
CONSTRAINTS = [
    ({"response_format": {"type": "json_object"}}, (["{}", '{"a": [1, {"b": null}]}'], ["[]", "1", "{ }", " {}"])),
    ({"response_format": schema_format(CITY)}, BY_SCHEMA),
    ({"response_format": schema_format(CITY | {"x-guidance": {"whitespace_pattern": " *"}})}, BY_SCHEMA),
    ({"response_format": {"type": "json_object", "schema": CITY}}, BY_SCHEMA),
    ({"structured_outputs": {"json_object": True}}, (["{}"], ["[]"])),
    ({"structured_outputs": {"json": CITY}}, BY_SCHEMA),
    ({"structured_outputs": {"regex": r"a\d+"}}, BY_PATTERN),
    ({"structured_outputs": {"choice": OPTIONS}}, BY_CHOICE),
    ({"structured_outputs": {"grammar": GBNF}}, BY_PATTERN),
    ({"guided_json": CITY, "response_format": {"type": "text"}}, BY_SCHEMA),
    ({"json_schema": json.dumps(CITY)}, BY_SCHEMA),
    ({"guided_regex": r"^a\d+$"}, BY_PATTERN),
    ({"regex": "a/\nb|/"}, (["a/\nb", "/"], ["a"])),
    ({"guided_choice": OPTIONS}, BY_CHOICE),
    ({"guided_grammar": LARK}, BY_PATTERN),
    ({"ebnf": GBNF}, BY_PATTERN),
    ({"grammar": GBNF}, BY_PATTERN),
]


@pytest.mark.parametrize(("fields", "texts"), CONSTRAINTS)
def test_each_structured_output_field_works_in_both_routes_and_after_reasoning(fields, texts):
    assert_language(byte_model(HERMES), fields, *texts)
    assert_language(byte_model(QWEN3), fields | {"prompt": "Hi"}, *texts)
    for marking in MARKINGS:
        assert_language(byte_model(QWEN3, marking), fields, *([THOUGHT + text for text in each] for each in texts))


@pytest.mark.parametrize("marking", MARKINGS)
def test_a_grammar_starts_where_reasoning_ends(marking):
    fields, begun = {"guided_json": CITY}, THOUGHT.removeprefix("<think>")
    bad = [THOUGHT, "<think>" + ROME, THOUGHT + THOUGHT + ROME, begun + ROME]
    assert_language(byte_model(QWEN3, marking), fields, [ROME, THOUGHT + ROME, f"<think></think>\n\n{ROME}"], bad)
    assert_language(byte_model(QWEN3, marking), fields | {"reasoning_effort": "none"}, [ROME], [THOUGHT + ROME])
    assert_language(byte_model(ALWAYS_THINKING, marking), fields, [begun + ROME], [ROME, begun])


BOTH = f"{WEATHER}\n{TIME}"
CHOICES = {
    "required": ({"tool_choice": "required"}, [WEATHER, TIME, BOTH], ["", "Hi", WRONG, "Hi" + TIME, TIME + "Hi"]),
    "no stray arguments": ({"tool_choice": "required"}, [], [hermes("time", ROME), hermes("other", "{}")]),
    "required once": ({"tool_choice": "required", "parallel_tool_calls": False}, [WEATHER, TIME], [BOTH]),
    "named": ({"tool_choice": named("time")}, [TIME], [WEATHER, f"{TIME}\n{TIME}", "Hi"]),
    "some required": ({"tool_choice": only("required", "time")}, [TIME, f"{TIME}\n{TIME}"], [WEATHER, "Hi"]),
    "some allowed": ({"tool_choice": only("auto", "time")}, ["", "a < b", f"Hi\n{TIME} x"], [WEATHER, "a" + BOTH]),
    "strict": ({"tools": STRICT}, ["Hi", f"Hi {BOTH}"], [WRONG, f"Hi {TIME}{WRONG}"]),
    "strict once": ({"tools": STRICT, "parallel_tool_calls": False}, ["Hi", "Hi" + TIME], [BOTH]),
    "a call or a schema": ({"guided_json": CITY}, [ROME, BOTH], ["Hi", ROME + TIME]),
    "a schema alone": ({"guided_json": CITY, "tool_choice": "none"}, [ROME], [TIME]),
}


@pytest.mark.parametrize("marking", MARKINGS)
@pytest.mark.parametrize("name", CHOICES)
def test_tool_choices(name, marking):
    fields, good, bad = CHOICES[name]
    fields = {"tools": TOOLS} | fields
    assert_language(byte_model(HERMES, marking), fields, good, bad)
    assert_language(byte_model(QWEN3, marking), fields, good + [THOUGHT + text for text in good], bad)
    assert_language(byte_model(QWEN3, marking), fields, [], [THOUGHT + text for text in bad])


@pytest.mark.parametrize("marking", MARKINGS)
def test_tool_choices_in_llamas_format(marking):
    model, tag = byte_model(LLAMA3, marking), "<|python_tag|>"
    right, wrong = llama("weather", ROME), llama("weather", "{}")
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert_language(model, required, [right, tag + right], ["Hi", wrong, f"{right}; {right}"])
    good = ["Hi {", right, tag + right, f"Hi {tag}{right}"]
    assert_language(model, {"tools": STRICT}, good, [wrong, " " + wrong, tag + wrong, f"Hi {tag}{wrong}"])


def test_auto_tool_choice_without_strict_tools_has_no_grammar():
    request = ChatRequest.model_validate({"messages": HI, "tools": [tool("f", {"not": {}, "type": "nonsense"})]})
    assert request.create_output("id", byte_model(QWEN3)).prompts[0].job.grammar is None


def test_a_non_strict_tool_is_constrained_as_far_as_possible():
    unique = {"properties": {"a": {"type": "array", "uniqueItems": True}}, "required": ["a"]}
    good, bad = [hermes("f", '{"a": [1, 1]}')], [hermes("f", "{}"), hermes("f", '{"a": 1}')]
    assert_language(byte_model(HERMES), {"tools": [tool("f", unique)], "tool_choice": "required"}, good, bad)


@pytest.mark.parametrize("faulty", [{"pattern": "(?=a)"}, {"type": "any"}, {"$ref": "#/nowhere"}, "string"])
def test_an_unenforceable_property_of_a_non_strict_tool_relaxes_only_itself(faulty):
    properties = {"a": {"$ref": "#/$defs/count"}, "b": faulty, "c": {"type": "null"}, "d": {"$ref": "#/$defs/faulty"}}
    schema = {"properties": properties, "required": ["b"], "$defs": {"count": {"type": "integer"}, "faulty": faulty}}
    good = ['{"b": "x"}', '{"a": 1, "b": [], "c": null, "d": 1}']
    bad = ["{}", '{"a": "x", "b": 1}', '{"b": 1, "c": 1}', '{"b": 1, "e": 1}']
    fields = {"tools": [tool("f", schema)], "tool_choice": "required"}
    assert_language(byte_model(HERMES), fields, *([hermes("f", text) for text in each] for each in (good, bad)))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}, 1),
        ({"type": "array", "uniqueItems": False, "items": {"type": "string", "format": "path"}}, ["a", "a"], [1]),
        ({"type": "string", "format": "date"}, "2020-01-01", "a"),
        ({"anyOf": [{"not": {}}, {"type": "string", "format": "uuid4"}]}, "a", 1),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -9 * 10**18, 2**63),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, 9 * 10**18, -1),
        ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}, 2**53 - 1, 2**53),
        ({"type": "number", "exclusiveMinimum": -1e308, "exclusiveMaximum": 1e308}, -1.5, "a"),
        ({"properties": {"format": {"type": "null"}, "not": {}}}, {"format": None, "not": 1}, {"format": 1}),
        ({"const": {"format": "path", "not": {}}}, {"format": "path", "not": {}}, {"not": {}}),
        ({"enum": [{"uniqueItems": False}]}, {"uniqueItems": False}, {}),
    ],
)
def test_what_pydantic_and_zod_write_is_enforced(schema, good, bad):
    outer = {"properties": {"x": {"$ref": "#/$defs/x"}}, "$defs": {"x": schema}}
    assert_language(byte_model(HERMES), {"guided_json": outer}, [json.dumps({"x": good})], [json.dumps({"x": bad})])


def test_a_grammar_can_follow_a_prefill_only_before_the_content_begins():
    def prefilled(content):
        return {"messages": [*HI, {"role": "assistant", "content": content}], "continue_final_message": True}

    model = byte_model(QWEN3)
    assert_language(model, prefilled("<think>So") | {"guided_json": CITY}, [f"</think>\n\n{ROME}"], [ROME])
    for fields, name in [({"guided_json": CITY}, "guided_json"), ({"tools": STRICT}, "a strict tool")]:
        with pytest.raises(RequestError, match=f"continue_final_message.* cannot be combined with {name}"):
            ChatRequest.model_validate(prefilled("{") | fields).create_output("id", model)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [({"$ref": "#"}, "refers to itself"), ({"properties": {f"k{n}": {} for n in range(2000)}}, "optional properties")],
)
def test_a_worker_says_plainly_why_it_cannot_follow_a_grammar(schema, reason):
    model = byte_model(HERMES)
    matcher = LLMatcher(vocabulary(model), Constraint("json", schema, "x").grammar(), log_level=0)
    for token in model.encode_text('{"k1": 1}'):
        matcher.compute_bitmask()
        matcher.consume_token(token)
    with pytest.raises(GrammarError, match=reason):
        check(matcher)


def test_the_most_tools_and_many_choices_fit():
    tools = [tool(f"f{number}", CITY, strict=True) for number in range(512)]
    assert_language(byte_model(HERMES), {"tools": tools}, [hermes("f511", ROME)], [hermes("f512", ROME)])
    assert_language(byte_model(HERMES), {"guided_choice": list(map(str, range(5000)))}, ["4999"], ["5000"])


def chained(length):
    links = {str(number): {"items": {"$ref": f"#/$defs/{number + 1}"}} for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def test_long_but_sane_schemas_pass():
    assert Constraint("json", chained(50), "x").grammar()
    assert Constraint("json", {"properties": {f"key{number}": {} for number in range(1000)}}, "x").grammar()


REFUSED = [
    ("response_format", schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
    ("response_format", schema_format({"propertyNames": {"maxLength": 1}}), "propertyNames"),
    ("response_format", {"type": "json_schema", "json_schema": CITY}, "A schema goes in `schema`"),
    ("response_format", schema_format(CITY) | {"type": "json_object"}, "needs the type json_schema"),
    ("structured_outputs", {"json_schema": CITY}, "'json_schema' is not a field here. A schema goes in `json`"),
    ("response_format", schema_format({"type": "integer", "minimum": 3, "maximum": 2}), "Unsatisfiable"),
    ("response_format", schema_format({"$ref": "other.json"}), "other.json"),
    ("response_format", schema_format({"const": float("nan")}), "not finite"),
    ("response_format", schema_format({"description": "a" * MAX_GRAMMAR_CHARACTERS}), "at most 524288 characters"),
    ("response_format", schema_format(chained(5000)), "too deeply"),  # which overflows llguidance's stack
    ("response_format", {"type": "json_schema"}, "needs json_schema.schema"),
    ("response_format", {"type": "structural_tag"}, "json_object"),
    ("guided_json", "{", "not valid JSON"),
    ("guided_json", "[" * 100_000, "not valid JSON"),
    ("guided_json", "[]", "must be a JSON object"),
    ("guided_json", r'{"const": "\ud800"}', "surrogate"),
    ("guided_regex", "(?=a)", "look-around"),
    ("guided_regex", "a" * (MAX_GRAMMAR_CHARACTERS + 1), "too large"),
    ("guided_choice", [1], "string"),
    ("guided_grammar", "start: missing", "missing"),
    ("ebnf", "root ::= missing", "missing"),
    ("ebnf", "root ::= " + "(" * 5000, "not GBNF"),
    ("structured_outputs", {"regex": "a", "choice": ["a"]}, "cannot be combined"),
    ("structured_outputs", {"structural_tag": "{}"}, "structural_tag"),
    ("tools", [tool("f", {"not": {}}, strict=True)], "the parameters of 'f', which is strict, cannot be enforced"),
]


async def test_a_constraint_that_cannot_be_enforced_is_a_400_that_says_why(http, backend):
    for name, value, reason in REFUSED:
        async with http.post("/v1/chat/completions", json={"messages": HI, "stream": True, name: value}) as reply:
            error = (await reply.json())["error"]
        assert (reply.status, error["param"].partition(".")[0]) == (400, name), error
        assert reason in error["message"] and len(error["message"]) < 700, error
    assert backend.jobs == []


@pytest.mark.slow
def test_a_grammar_that_takes_too_long_is_stopped_and_the_next_is_checked():
    rules = "".join(f'r{number} ::= r{number + 1} "a"\n' for number in range(20_000))
    with pytest.raises(RequestError, match="takes more than 5 s"):
        Constraint("grammar", f'root ::= r0\n{rules}r20000 ::= "a"', "ebnf").grammar()
    assert Constraint("regex", "after the slow one", "regex").grammar()


def test_a_batch_has_a_bound_on_its_grammars():
    request = CompletionRequest.model_validate({"prompt": ["a"] * 200, "guided_json": {"title": "a" * 100_000}})
    with pytest.raises(RequestError, match="characters of grammar"):
        request.create_output("id", byte_model(HERMES))


async def test_only_a_new_grammar_waits_for_the_check(client, monkeypatch):
    def complete(**fields):
        return client.completions.create(model=None, prompt="Hi", extra_body=fields)

    await complete(regex="known")
    running, release, waiting = validation._quick_validator._running, threading.Event(), []
    monkeypatch.setattr(
        validation._quick_validator, "_running", lambda: waiting.append(1) or (release.wait(20) and running())
    )
    new = asyncio.ensure_future(complete(regex="never seen before"))
    await until(lambda: waiting)
    await asyncio.gather(complete(), complete(regex="known"))
    assert not new.done()
    release.set()
    await new


def new_tools(title):
    tools = [tool(f"f{number}", {"title": f"{title} {number}"}) for number in range(200)]
    return {"messages": HI, "tools": tools, "tool_choice": "required"}


async def test_the_checks_of_a_request_share_one_budget(http, monkeypatch):
    monkeypatch.setattr(validation, "REQUEST_SECONDS", 0.001)
    async with http.post("/v1/chat/completions", json=new_tools("budget")) as reply:
        error = (await reply.json())["error"]
    assert (reply.status, error["param"]) == (400, "tools") and "more than 0.001 s to check" in error["message"]
    async with http.post("/v1/completions", json={"prompt": "Hi", "regex": "a budget of its own"}) as reply:
        assert reply.status == 200


async def test_checks_stop_when_the_client_leaves(http, monkeypatch):
    running, release, asked = validation._quick_validator._running, threading.Event(), []
    monkeypatch.setattr(
        validation._quick_validator,
        "_running",
        lambda: asked.append(validation._budget.get()) or (release.wait(20) and running()),
    )
    request = asyncio.ensure_future(http.post("/v1/chat/completions", json=new_tools("left")))
    await until(lambda: asked)
    request.cancel()
    await until(lambda: asked[0].abandoned)
    release.set()
    assert await asyncio.wrap_future(endpoint._quick_grammar_pool.submit("", 0, lambda: len(asked))) == 1
