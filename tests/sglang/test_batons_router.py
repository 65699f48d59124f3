"""/generate through Baton's router, on real workers."""

import json

import pytest
import regex  # whose \w is Unicode's, as the grammars' is
import torch

from tests.support.calls import in_thread
from tests.support.checkpoints import reference_logprobs, reference_model, reference_tokens
from tests.support.pool import eventually, prompt, running_pool
from tests.support.sglang import ask, assert_alike, events_of, generate, send
from tests.support.tap import Tap

QUOTE = 4  # the token
LONG = {"max_new_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def tap():
    with Tap() as tap:
        yield tap


@pytest.fixture(scope="module")
def pool(settings, alone, tap, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    with running_pool(logs=logs, transport="tcp", forked=True, detour=tap.detour, **settings) as pool:
        alone.wait_until_ready()
        yield pool
        pool.wait_until_clean()


def test_logprobs_and_hidden_states_are_those_of_transformers(pool, settings):
    tokens, moved = prompt(70, 1), pool.moved_bytes()
    fields = {"return_logprob": True, "logprob_start_len": 10, "top_logprobs_num": 2, "return_hidden_states": True}
    reply = generate(pool.router, tokens, 6, **fields)
    info, answer = reply["meta_info"], reference_tokens(settings["model"], tokens, 6)
    assert reply["output_ids"] == answer and pool.moved_bytes() > moved

    whole = tokens + answer
    logprobs = reference_logprobs(settings["model"], whole)
    expected = [[logprobs[at - 1, whole[at]].item(), whole[at], None] for at in range(11, 76)]
    assert_alike(info["input_token_logprobs"] + info["output_token_logprobs"], [[None, tokens[10], None], *expected])
    assert_alike(info["normalized_prompt_logprob"], sum(entry[0] for entry in expected[:59]) / 59)
    best = [[entry[1] for entry in row] for row in info["input_top_logprobs"][1:] + info["output_top_logprobs"]]
    assert best == logprobs[10:75].topk(2).indices.tolist()

    with torch.inference_mode():
        states = reference_model(settings["model"]).model(torch.tensor([whole])).last_hidden_state[0]
    (first,), *rest = info["hidden_states"]
    torch.testing.assert_close(torch.tensor([first, *rest]), states[69:75], atol=1e-3, rtol=0)


def test_a_batch_is_the_same_as_on_one_server(pool, alone):
    body = {
        "text": ["The first prompt", "x", "The third", "The fourth"],
        "sampling_params": [
            {"n": 3, "sampling_seed": 1, "max_new_tokens": 9},
            {"temperature": 0, "max_new_tokens": 4},
            {"max_new_tokens": 0},
            {"sampling_seed": 2, "max_new_tokens": 20, "repetition_penalty": 1.3},
        ],
        "return_logprob": [False, True, True, False],
        "logprob_start_len": 0,
        "return_hidden_states": [True, False, False, False],
    }
    replies = ask(pool.router, "/generate", body)
    assert_alike(replies, ask(alone, "/generate", body))
    assert len({reply["text"] for reply in replies[:3]}) == 3
    assert ["hidden_states" in reply["meta_info"] for reply in replies] == [True] * 3 + [False] * 3


def test_cached_tokens_are_those_that_decode_had(pool):
    tokens = prompt(100, 2)
    assert [generate(pool.router, each, 1)["meta_info"]["cached_tokens"] for each in (tokens[:70], tokens)] == [0, 64]


SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize(
    ("params", "pattern"),
    [
        ({"regex": "[a-c]{3}-x"}, "[a-c]{3}-x"),
        ({"json_schema": json.dumps(SCHEMA)}, r'\{\s*"a"\s*:\s*[12]\s*\}'),
        ({"ebnf": 'root ::= "yes" | "no" [0-9]'}, "yes|no[0-9]"),
        ({"dtype": "int"}, "[-+]?[0-9]+"),
        ({"dtype": "float"}, r"[-+]?[0-9]*\.?[0-9]+"),
        ({"dtype": "bool"}, "True|False"),
        ({"dtype": "str", "logit_bias": {str(QUOTE): 3}}, r'"[\w\s]*"'),
    ],
)
def test_the_output_matches_its_constraint(pool, params, pattern):
    params = params | {"n": 4, "temperature": 1, "sampling_seed": 5, "ignore_eos": False}
    for reply in generate(pool.router, "Answer:", 1000, params):
        assert regex.fullmatch(pattern, reply["text"]) and reply["meta_info"]["finish_reason"]["type"] == "stop"


def test_an_installed_processor_runs_and_any_other_is_rejected(pool):
    reply = generate(pool.router, [7, 10], 4, {"custom_params": {"step": 3}}, custom_logit_processor="count_up")
    assert reply["output_ids"] == [13, 16, 19, 22]
    refusal = send(pool.router, "/generate", {"text": "Hi", "custom_logit_processor": "absent"})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "custom_logit_processor")


def test_an_abort_frees_the_workers(pool):
    body = {"text": "Go on", "rid": "mine", "stream": True, "sampling_params": LONG | {"n": 2}}
    events = events_of(send(pool.router, "/generate", body, stream=True))
    next(events)
    assert ask(pool.router, "/abort_request", {"rid": "mine"}) == {"aborted": 1}
    last = {event["index"]: event["meta_info"] for event in events}
    assert [info["finish_reason"]["type"] for info in last.values()] == ["abort"] * 2
    pool.wait_until_clean()


def test_rooms_are_rejected_by_the_router_and_by_a_server_alone(pool, alone):
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": pool.prefill.status().bootstrap_port, "bootstrap_room": 1}
    for server in (pool.router, alone):
        for path, body in [("/generate", {"text": "Hi"}), ("/v1/completions", {"prompt": "Hi"})]:
            refusal = send(server, path, body | room)
            assert refusal.status_code == 400 and refusal.json()["error"]["param"] in room


def test_an_output_survives_the_death_of_decode(pool, alone, tap):
    scored = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1, "return_hidden_states": True}
    seeded = {"temperature": 1, "sampling_seed": 3}
    cases = {
        tuple(prompt(40, 3)): (seeded, scored | {"stream": True}),
        tuple(prompt(40, 4)): (seeded | {"n": 2}, scored),
        tuple(prompt(40, 5)): (seeded | {"regex": "[a-z]{30}", "ignore_eos": False}, {}),
        tuple(prompt(40, 6)): ({"custom_params": {"step": 2}}, {"custom_logit_processor": "count_up"}),
    }
    tap.limits = dict.fromkeys(cases, 9)
    calls = [in_thread(generate, pool.router, each, 40, params, **fields) for each, (params, fields) in cases.items()]
    eventually(lambda: all(tap.withheld[each] for each in cases))
    pool.decode.stop()
    pool.decode.start()
    for call, (each, (params, fields)) in zip(calls, cases.items(), strict=True):
        assert_alike(call.result(120), generate(alone, each, 40, params, **fields))
        assert [sum(map(len, job.choices)) for job in tap.attempts[each]] == [0, 9]
