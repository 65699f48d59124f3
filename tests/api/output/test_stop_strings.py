"""Stop strings match the text that the client sees, and those that name a token which it cannot see match that."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.api.openai.protocol import CompletionRequest
from baton.protocol.job import Admitted, Tokens
from tests.api.output.test_chat_parser import TIME, WEATHER, gist, read
from tests.api.scripted import END, ScriptedBackend
from tests.api.turns import MARKINGS, byte_model, hermes, spelled
from tests.support.checkpoints import SPECIAL_TOKENS
from tests.support.templates import ALWAYS_THINKING, QWEN3

START = SPECIAL_TOKENS[1]
THOUGHT = "<think>\nA\nB\n</think>\n\n"


async def read_both_ways(model, written, **fields):
    """One token to an event, and all in one."""
    tokens = [*model.encode_text(written), END]
    _, choice = await read(model, [[token] for token in tokens], **fields)
    assert (await read(model, [tokens], **fields))[1] == choice
    return choice


@pytest.mark.parametrize("marking", MARKINGS)
@pytest.mark.parametrize("tools", [{}, {"tools": None}])
@pytest.mark.parametrize("template", [QWEN3, ALWAYS_THINKING], ids=["may think", "always thinks"])
async def test_a_newline_stops_the_content_and_not_the_reasoning(template, tools, marking):
    thought = THOUGHT if template is QWEN3 else THOUGHT.removeprefix("<think>")
    choice = await read_both_ways(byte_model(template, marking), thought + "One\nTwo", stop=["\n"], **tools)
    assert (gist(choice), choice.finish, choice.matched) == (("A\nB", "One", []), "stop", "\n")


@pytest.mark.parametrize("marking", MARKINGS)
async def test_a_stop_string_leaves_calls_whole(marking):
    written = f"{THOUGHT}Ro\n{hermes(*WEATHER)}\n{hermes(*TIME)}me Rome"
    choice = await read_both_ways(byte_model(QWEN3, marking), written, stop=["\n", "Rome", "}"])
    assert (gist(choice), choice.finish, choice.matched) == (("A\nB", "Rome ", [WEATHER, TIME]), "tool_calls", "Rome")


@pytest.mark.parametrize("marking", MARKINGS)
@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("</think>", ("A\nB", "", [])),
        ("</think>\n\nC", ("A\nB", "", [])),
        ("C<tool_call>", ("A\nB", "", [])),
        ("</tool_call>D", ("A\nB", "C", [TIME])),
        (START, ("A\nB", "CD", [TIME])),
    ],
)
async def test_a_stop_string_that_holds_a_marker_or_a_special_token_fires(marking, stop, expected):
    choice = await read_both_ways(byte_model(QWEN3, marking), f"{THOUGHT}C{hermes(*TIME)}D{START}E", stop=stop)
    assert (gist(choice), choice.matched) == (expected, stop)


@pytest.mark.parametrize(
    ("stop", "text", "fires"),
    [
        (START, "a", True),
        (f"{START}user", "ab", True),
        (f"b{START}", "a", True),
        (f"{START}system", "abuser", False),
        ("ab", "", True),
        ("im_", "abuser", False),
    ],
)
async def test_a_special_token_matches_only_by_its_whole_name(stop, text, fires):
    model = byte_model(QWEN3)
    backend, tokens = ScriptedBackend(model), model.encode_text(f"a{START}b{START}user")
    backend.follows(Admitted(0), *(Tokens([token]) for token in tokens), Tokens([END], "stop"))
    answer = CompletionRequest.model_validate({"prompt": "Hi", "stop": stop}).create_output("id", model)
    (choice,) = await answer.collect(backend, 0)
    assert (choice.text, choice.matched) == (text, stop if fires else END)


async def test_a_special_tokens_name_stops_when_it_is_spelled_out_too():
    model = byte_model(QWEN3)
    assert (await read(model, [[*spelled(model, f"a{START}b"), END]], stop=START))[1].text == "a"


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "\n", "\n\n", " ", "a", "b", "<", START]), max_size=10),
    st.text("ab\n <", min_size=1, max_size=3),
    st.sampled_from(MARKINGS),
)
async def test_the_content_is_the_unstopped_content_up_to_the_stop_string(pieces, stop, marking):
    model, written = byte_model(QWEN3, marking), "".join(pieces)
    whole, stopped = await read_both_ways(model, written), await read_both_ways(model, written, stop=stop)
    assert (stopped.reasoning, stopped.text) == (whole.reasoning, whole.text.partition(stop)[0])
