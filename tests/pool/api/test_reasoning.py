"""Reasoning and each format of calls, in each API: on a pool whose decode worker dies, as on `baton serve`."""

import json
import re

import pytest
from transformers import AutoTokenizer

from tests.support.calls import in_thread
from tests.support.checkpoints import END_TOKEN, TINY, tiny_checkpoint
from tests.support.pool import fetch
from tests.support.templates import ALWAYS_THINKING, LLAMA3
from tests.support.waiting import eventually

SKY = {"type": "object", "properties": {"sky": {"enum": ["blue", "grey"]}, "warm": {"type": "boolean"}}}
SKY |= {"required": ["sky", "warm"], "additionalProperties": False}
END_OF_THOUGHT = TINY["vocab_size"] + 1
# Random weights then think for a few dozen tokens.
SAMPLED = {"model": "model", "temperature": 1, "seed": 3, "logit_bias": {END_OF_THOUGHT: 3, END_TOKEN: -100}}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("thinker"), vocab_size=END_OF_THOUGHT + 1)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    return folder


def requests_about(topic):
    """A schema, and a call in each API."""
    said = [{"role": "user", "content": topic}]
    function = {"name": "report", "parameters": SKY}
    one_call = SAMPLED | {"tool_choice": "required", "parallel_tool_calls": False}
    schema = {"type": "json_schema", "json_schema": {"name": "sky", "schema": SKY}}
    anthropic = {
        "tools": [{"name": "report", "input_schema": SKY}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }
    return [
        ("/v1/chat/completions", SAMPLED | {"messages": said, "response_format": schema}),
        ("/v1/chat/completions", one_call | {"messages": said, "tools": [{"type": "function", "function": function}]}),
        ("/v1/responses", one_call | {"input": f"{topic}?", "tools": [{"type": "function"} | function]}),
        (
            "/v1/messages",
            SAMPLED | anthropic | {"messages": [{"role": "user", "content": f"{topic}!"}], "max_tokens": 2000},
        ),
    ]


def answer(server, path, body):
    """The response without its generated ids and its cache counts."""
    status, text = fetch(server.url + path, body)
    assert status == 200, text
    reply = json.loads(text)
    usage, content = reply["usage"], reply.get("choices") or reply.get("output") or reply["content"]
    counts = {name: value for name, value in usage.items() if name.startswith(("completion", "output"))}
    return re.sub(r'"(call_)?id": "[^"]*"', "", json.dumps(content)), counts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "parser"), [(ALWAYS_THINKING, "qwen3"), (LLAMA3, "llama3")], ids=["qwen3", "llama3"]
)
def test_a_kill_in_the_reasoning_or_after_it_changes_nothing(lab, thinker, transport, template, parser):
    settings, tap = {"model": thinker, "chat_template": template, "parser": parser}, lab.tap()
    reference, pool = lab.server("serve", **settings), lab.pool(transport, detour=tap.detour, **settings)
    cases = [(*request, late) for late in (False, True) for request in requests_about(f"Rome {late}")]
    expected = [answer(reference, path, body) for path, body, _ in cases]
    assert all("sky" in content and "warm" in content for content, _ in expected)
    assert all("report" in content for content, _ in expected[1:4])
    assert (expected[0][1]["completion_tokens_details"]["reasoning_tokens"] > 0) == (parser == "qwen3")

    for (path, body, late), (content, counts) in zip(cases, expected, strict=True):
        assert answer(pool.router, path, body) == (content, counts)
        prompt, _ = tap.attempts.popitem()
        tap.limits[prompt] = counts.get("completion_tokens", counts.get("output_tokens")) - 4 if late else 2
    answers = [in_thread(answer, pool.router, path, body) for path, body, _ in cases]
    eventually(lambda: all(tap.withheld[prompt] for prompt in tap.limits))
    assert pool.moved_bytes() > 0
    pool.decode.stop()
    pool.decode.start()

    assert [each.result(120) for each in answers] == expected
    resumed = [tap.attempts[prompt][-1].choices[0] for prompt in tap.limits]
    if parser == "qwen3":
        assert {END_OF_THOUGHT in tokens for tokens in resumed if tokens} == {False, True}
    assert pool.resumptions() == {"lost": len(cases)}
    # The cost model may prefill a resumed stream on decode, but a new request is always handed over.
    pool.router.request(list(range(10, 50)), 1)
    assert pool.moved_bytes() > 0
    pool.wait_until_clean()
