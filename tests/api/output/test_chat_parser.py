"""Scripted output in each format, chunked at every position, is parsed into reasoning, content and tool calls."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.api.openai.protocol import ChatRequest
from baton.api.output.parsers.base import ChatParserConfig
from baton.api.output.parsers.chat_parser import ChatParser
from baton.protocol.job import Admitted, Tokens
from tests.api.scripted import END, ScriptedBackend
from tests.api.turns import HI, MARKERS, MARKINGS, TOOLS, byte_model, hermes, llama, spelled
from tests.support.templates import ALWAYS_THINKING, HERMES, LLAMA3, QWEN3

ROME, AWKWARD = '{"city": "Rome"}', r'{"city": "é🦩 \"} <b>; \\", "more": {"a": [{}]}}'
WEATHER, TIME = ("weather", ROME), ("time", "{}")
RAW = '{\n"a\tb": "\n\0\\\n' + r' \uD83D\ud83d\uDE00\ude00 \\ud83d \u00e9\ud83d\"\ud83d"}'
MENDED = "{\n" + r'"a\tb": "\n\u0000\\\n \ufffd\ud83d\uDE00\ufffd \\ud83d \u00e9\ufffd\"\ufffd"}'
QUOTED = '{"city": "a</tool_call>b; <tool_call></think><|python_tag|>"}'
TEXT = object()  # the whole turn comes back as text

# The template, what the model writes, and then the reasoning, the text and the calls.
TURNS = {
    "no call": (HERMES, " 1 < 2 <tool {} \n", "", TEXT, []),
    "ends like a marker": (HERMES, "a <tool_c", "", TEXT, []),
    "one call": (HERMES, hermes(*WEATHER) + "\n", "", "", [WEATHER]),
    "awkward strings": (HERMES, hermes("weather", AWKWARD), "", "", [("weather", AWKWARD)]),
    "text and two calls": (HERMES, f"Wait.\n\n{hermes(*WEATHER)}\n{hermes(*TIME)}", "", "Wait.", [WEATHER, TIME]),
    "text between": (HERMES, f"A{hermes(*TIME)} B {hermes(*TIME)} C", "", "A B C", [TIME, TIME]),
    "tight": (HERMES, '<tool_call>{"name":"time","arguments":{ }}</tool_call>', "", "", [("time", "{ }")]),
    "never closed": (HERMES, hermes(*WEATHER).removesuffix("</tool_call>"), "", "", [WEATHER]),
    "a brace short": (HERMES, hermes(*WEATHER).replace("}}", "}"), "", "", [WEATHER]),
    "arguments first": (
        HERMES,
        f'<tool_call>{{"arguments": {ROME}, "name": "weather"}}</tool_call>',
        "",
        "",
        [WEATHER],
    ),
    "arguments in a string": (HERMES, hermes("weather", r'"{\"city\": \"Rome\"}"'), "", "", [WEATHER]),
    "no arguments": (HERMES, '<tool_call>\n{"name": "time"}\n</tool_call>', "", "", [TIME]),
    "unknown tool": (HERMES, "So\n" + hermes("launch", ROME), "", TEXT, []),
    "not JSON": (HERMES, "<tool_call>\nweather(Rome)\n</tool_call> x", "", TEXT, []),
    "bad JSON": (HERMES, '<tool_call>{"name": weather}</tool_call>', "", TEXT, []),
    "arguments in a list": (HERMES, hermes("weather", "[1]"), "", TEXT, []),
    "broken off": (HERMES, 'a <tool_call>\n{"name": "wea', "", TEXT, []),
    "second try": (HERMES, '<tool_call>{"name"' + hermes(*TIME), "", '<tool_call>{"name"', [TIME]),
    "markers in a string": (QWEN3, hermes("weather", QUOTED) + hermes(*TIME), "", "", [("weather", QUOTED), TIME]),
    "markers in a string, before the name": (
        HERMES,
        f'<tool_call>{{"arguments": {QUOTED}, "name": "weather"}}</tool_call>',
        "",
        "",
        [("weather", QUOTED)],
    ),
    "a tag in a bare call": (LLAMA3, llama("weather", QUOTED), "", "", [("weather", QUOTED)]),
    "more keys": (HERMES, '<tool_call>{"name": "time", "arguments": {}, "a": 1}', "", ', "a": 1}', [TIME]),
    "more keys, closed": (HERMES, hermes("time", '{}, "id": "1"') + "A", "", "A", [TIME]),
    "a brace too many": (HERMES, hermes("time", "{}}") + hermes(*WEATHER), "", "", [TIME, WEATHER]),
    "closed by the next": (HERMES, hermes(*TIME).replace("</tool_call>", "A") + hermes(*TIME), "", "\nA", [TIME, TIME]),
    "closed late": (
        HERMES,
        hermes(*TIME).replace("\n</", "A" * 256 + "</"),
        "",
        "A" * 256 + "</tool_call>",
        [TIME],
    ),
    "mended strings": (HERMES, hermes("weather", RAW), "", "", [("weather", MENDED)]),
    "half a character": (LLAMA3, llama("time", r'{"a": "\ud83d"}'), "", "", [("time", r'{"a": "\ufffd"}')]),
    "hermes does not reason": (HERMES, "<think>a</think>b", "", TEXT, []),
    "bare call": (LLAMA3, "\n" + llama("weather", AWKWARD), "", "", [("weather", AWKWARD)]),
    "tagged call": (LLAMA3, "Wait. <|python_tag|>" + llama(*WEATHER), "", "Wait.", [WEATHER]),
    "two bare calls": (LLAMA3, f"{llama(*WEATHER)}; {llama(*TIME)}", "", "", [WEATHER, TIME]),
    "typed call": (LLAMA3, '{"type": "function", ' + llama(*WEATHER)[1:], "", "", [WEATHER]),
    "an answer in JSON": (LLAMA3, ' {"city": {"name": "time"}}', "", TEXT, []),
    "an answer with a name": (LLAMA3, '{"name": "time"} ', "", TEXT, []),
    "a call in prose": (LLAMA3, "Write " + llama(*TIME), "", TEXT, []),
    "code": (LLAMA3, "<|python_tag|>print(1); f()", "", TEXT, []),
    "thought": (QWEN3, "<think>\nA <b>\n\nB\n</think>\n\nC\n", "A <b>\n\nB", "C\n", []),
    "no thought": (QWEN3, "\n<thin> <think>a</think>", "", TEXT, []),
    "empty thought": (QWEN3, "<think>\n\n</think>\n\n\nC", "", "\nC", []),
    "endless thought": (QWEN3, "<think>A </thi", "A </thi", "", []),
    "thought and call": (QWEN3, f"<think>A</think>\n\n{hermes(*WEATHER)}", "A", "", [WEATHER]),
    "call in a thought": (QWEN3, f"<think>{hermes(*TIME)}</think>B", hermes(*TIME), "B", []),
    "opened by the prompt": (ALWAYS_THINKING, f"A\n</think>\n\nB {hermes(*TIME)}", "A", "B", [TIME]),
}


async def read(model, pieces, finish="stop", **fields):
    """The OutputProcessor, and its one choice when the tokens come in these chunks."""
    backend = ScriptedBackend(model)
    backend.close_seconds = 0
    backend.follows(Admitted(0), *map(Tokens, pieces[:-1]), Tokens(pieces[-1], finish))
    answer = ChatRequest.model_validate({"messages": HI, "tools": TOOLS, "seed": 1} | fields).create_output("id", model)
    (choice,) = await answer.collect(backend, 0)
    return answer, choice


def gist(choice):
    return choice.reasoning, choice.text, [(call.name, call.arguments) for call in choice.calls]


@pytest.mark.parametrize("marking", MARKINGS)
@pytest.mark.parametrize("name", TURNS)
async def test_parsing_does_not_depend_on_how_events_are_chunked(name, marking):
    template, written, reasoning, text, calls = TURNS[name]
    model = byte_model(template, marking)
    text = written if text is TEXT else text
    for marker in MARKERS if marking == "special" else ():  # text leaves out special tokens
        reasoning, text = reasoning.replace(marker, ""), text.replace(marker, "")
    tokens = [*model.encode_text(written), END]
    _, whole = await read(model, [[token] for token in tokens])
    assert gist(whole) == (reasoning, text, calls)
    assert (whole.finish, whole.tokens) == ("tool_calls" if calls else "stop", tokens)
    assert len({call.id for call in whole.calls}) == len(calls)
    for at in range(len(tokens) if marking == "added" else 1):  # markers in text are cut everywhere below
        assert (await read(model, [tokens[:at], tokens[at:]]))[1] == whole


def split(template, pieces, reasoning="possible"):
    parser = ChatParser(ChatParserConfig(byte_model(template).sentinels, reasoning, {"weather": {}, "time": {}}))
    for piece in pieces:
        parser.push(piece)
    parser.flush()
    return [(kind, "".join(text for _, text in run)) for kind, run in itertools.groupby(parser.parts, lambda p: p[0])]


@pytest.mark.parametrize("name", TURNS)
def test_parsing_does_not_depend_on_token_boundaries(name):
    template, written, *_ = TURNS[name]
    whole = split(template, [written])
    assert all(split(template, [written[:at], written[at:]]) == whole for at in range(len(written)))


FRAGMENTS = [*MARKERS, *'{}"\\\n ;<a', '"name": "time"', ', "arguments": ', llama(*TIME), hermes(*WEATHER)]


@given(st.sampled_from([QWEN3, LLAMA3]), st.lists(st.sampled_from(FRAGMENTS), max_size=12))
def test_any_text_parses_alike_however_it_is_chunked_and_none_is_lost_without_a_call(template, pieces):
    written = "".join(pieces)
    assert split(template, pieces) == split(template, written) == split(template, [written])
    parts = split(template, pieces, "impossible")
    assert any(kind == "call" for kind, _ in parts) or "".join(text for _, text in parts) == written


@pytest.mark.parametrize("template", [HERMES, LLAMA3])
async def test_a_call_cut_short_anywhere_is_length_and_loses_nothing(template):
    model, written = byte_model(template), (hermes if template is HERMES else llama)(*WEATHER)
    start = written.index(ROME)
    for at in range(1, len(written) + 1):
        _, choice = await read(model, [model.encode_text(written[:at])], "length")
        expected = ("", written[:at], []) if at <= start else ("", "", [("weather", ROME[: at - start])])
        assert (gist(choice), choice.finish) == (expected, "length")


async def test_a_call_that_ends_halfway_is_not_reported_as_finished():
    model = byte_model(HERMES)
    _, choice = await read(model, [model.encode_text(hermes("weather", QUOTED))], stop="</tool_call>")
    assert (gist(choice), choice.finish) == (("", "", [("weather", '{"city": "a')]), "length")


@pytest.mark.parametrize("marking", ["text", "added"])
async def test_a_stop_string_may_be_a_marker_or_begin_like_one(marking):
    model = byte_model(QWEN3, marking)
    tokens = [*model.encode_text(f"<think>A</think>{hermes(*TIME)}B"), END]
    assert gist((await read(model, [tokens], stop="</tool_call>"))[1]) == ("A", "", [TIME])
    assert gist((await read(model, [tokens], stop=["A</think>!", "<tool_call>!"]))[1]) == ("A", "B", [TIME])


async def test_where_a_marker_is_a_token_its_plain_text_is_no_marker():
    model, written = byte_model(QWEN3, "added"), f"<think>a</think>{hermes(*TIME)}"
    assert gist((await read(model, [[*spelled(model, written), END]]))[1]) == ("", written, [])
    quoted = '{"city": "</tool_call>"}'
    before, after = hermes("weather", "@").split("@")
    tokens = model.encode_text(before) + spelled(model, quoted) + model.encode_text(after)
    assert gist((await read(model, [[*tokens, END]]))[1]) == ("", "", [("weather", quoted)])


async def test_after_a_stray_quote_a_call_ends_at_its_closing_tag():
    model, spoilt = byte_model(HERMES, "added"), '{"city": "5" tall"}'
    _, choice = await read(model, [[*model.encode_text(hermes("weather", spoilt) + hermes(*TIME)), END]])
    assert (gist(choice), choice.finish) == (("", "", [("weather", spoilt + r"}\n")]), "length")
    _, choice = await read(model, [[*model.encode_text(hermes('ti"me', "{}") + hermes(*TIME)), END]])
    assert gist(choice) == ("", hermes('ti"me', "{}"), [TIME])


async def test_a_call_cut_in_an_escape_keeps_it():
    model = byte_model(HERMES)
    _, choice = await read(model, [model.encode_text(hermes("time", r'{"a": "\u00e9"}')[:-19])], "length")
    assert gist(choice)[2] == [("time", r'{"a": "\u0')]


@pytest.mark.parametrize(("marking", "text"), [("added", "<think>a</think>b"), ("special", "ab")])
async def test_unseparated_reasoning_keeps_its_markers_unless_they_are_special(marking, text):
    model = byte_model(QWEN3, marking)
    _, choice = await read(model, [[*model.encode_text("<think>a</think>b"), END]], separate_reasoning=False)
    assert gist(choice) == ("", text, [])


async def test_without_parallel_calls_the_choice_ends_where_a_second_begins():
    model = byte_model(HERMES)
    tokens = model.encode_text(hermes(*WEATHER) + hermes(*TIME) * 9)
    answer, choice = await read(model, [tokens], "length", parallel_tool_calls=False)
    assert (gist(choice), choice.finish) == (("", "", [WEATHER]), "tool_calls")
    assert answer.completion_tokens < 2 * len(hermes(*WEATHER))


async def test_text_after_a_call_comes_in_a_later_delta():
    model = byte_model(HERMES)
    backend = ScriptedBackend(model)
    backend.follows(Admitted(0), Tokens([*model.encode_text(f"A{hermes(*TIME)}B{hermes(*WEATHER)}"), END], "stop"))
    answer = ChatRequest.model_validate({"messages": HI, "tools": TOOLS}).create_output("id", model)
    deltas = [(gist(delta), delta.finish) async for delta in answer.deltas(backend, 0) if delta]
    assert deltas == [(("", "A", [TIME]), None), (("", "B", [WEATHER]), "tool_calls")]


@pytest.mark.parametrize(("marking", "count"), [("text", len("<think>abc</think>")), ("special", 5)])
async def test_reasoning_tokens_include_the_markers(marking, count):
    model = byte_model(QWEN3, marking)
    answer, _ = await read(model, [[*model.encode_text("<think>abc</think>\n\nd"), END]])
    assert (answer.reasoning_tokens, answer.completion_tokens) == (count, count + 4)


@pytest.mark.parametrize(
    ("parser", "fields", "expected"),
    [
        ("auto", {"chat_template_kwargs": {"enable_thinking": False}}, None),
        ("auto", {"reasoning_effort": "none"}, None),
        ("auto", {"reasoning_effort": "low"}, ("a", "b")),
        ("auto", {"separate_reasoning": False}, None),
        ("auto", {"messages": [{"role": "assistant", "content": "So"}], "continue_final_message": True}, None),
        (
            "auto",
            {"messages": [{"role": "assistant", "content": "<think>"}], "continue_final_message": True},
            ("<think>a", "b"),
        ),
        ("none", {}, None),
        ("hermes", {}, None),
        ("qwen3", {}, ("a", "b")),
    ],
)
async def test_when_reasoning_is_separated(parser, fields, expected):
    model, written = byte_model(QWEN3, parser=parser), "<think>a</think>b"
    _, choice = await read(model, [[*model.encode_text(written), END]], tools=None, **fields)
    assert (choice.reasoning, choice.text) == (expected or ("", written))


@pytest.mark.parametrize("fields", [{"tools": None}, {"tool_choice": "none"}])
async def test_calls_are_looked_for_only_when_one_may_be_made(fields):
    model = byte_model(HERMES, "added")
    _, choice = await read(model, [[*model.encode_text(hermes(*TIME)), END]], **fields)
    assert (gist(choice), choice.finish) == (("", hermes(*TIME), []), "stop")


async def test_call_ids_differ_with_the_seed_and_the_conversation():
    model = byte_model(HERMES)
    requests = [{}, {"seed": 2}, {"seed": None}, {"seed": None}, {"messages": HI * 2}]
    choices = [(await read(model, [model.encode_text(hermes(*TIME))], **fields))[1] for fields in requests]
    assert len({choice.calls[0].id for choice in choices}) == len(requests)
