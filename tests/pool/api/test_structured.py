"""Structured output, through a router and a pair of workers. The weights are random, so only the grammar helps."""

import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from jsonschema import Draft202012Validator

from tests.support.calls import NEAR_TIE, Call, Reference
from tests.support.checkpoints import END_TOKEN, tiny_checkpoint
from tests.support.lab import Lab
from tests.support.pool import eventually, fetch, prompt
from tests.support.schemas import random_schema

LONG_KEY = "first_field_whose_name_outlasts_a_jump"
FIELDS = {LONG_KEY: {"type": "string", "maxLength": 5}, "face": {"const": "😀"}, "last": {"type": "boolean"}}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SEEDED = {"temperature": 1, "seed": 5}
JUMPED = "baton_jumped_tokens_total"
_PROMPT_SEEDS = itertools.count()


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Each token of its model is one byte."""
    with Lab(tiny_checkpoint(tmp_path_factory.mktemp("model")), None, tmp_path_factory.mktemp("logs")) as lab:
        lab.reference = Reference(lab.server("serve", prefix_cache=False))
        yield lab


@pytest.fixture(scope="module")
def pool(lab):
    return lab.pool()


def new_prompt():
    """A prompt of which nothing is cached."""
    return prompt(20, next(_PROMPT_SEEDS))


def under(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}},
        "ignore_eos": False,
    }


def joined(call):
    """Each choice's text, finish and logprobs. Where a jump ends a chunk depends on the batch."""
    assert call.wait().done, call.error
    return [
        (
            "".join(chunk["text"] for chunk in chunks),
            chunks[-1]["finish_reason"],
            [value for chunk in chunks if chunk["logprobs"] for value in chunk["logprobs"]["token_logprobs"]],
        )
        for chunks in call.choices()
    ]


def assert_same(lab, call):
    expected = lab.reference.answer(**call.body)
    assert joined(call) == [(*head, pytest.approx(scores, abs=NEAR_TIE)) for *head, scores in joined(expected)]
    assert call.usage == expected.usage


def assert_answers_validate(pool, seeds, max_tokens=1000, finishing=0.9):
    def finishes(seed):
        schema = random_schema(seed)
        [(text, finish, _)] = joined(
            Call(pool.router, new_prompt(), max_tokens, temperature=1, seed=seed, **under(schema))
        )
        if finish == "stop":
            Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(json.loads(text))
        return finish == "stop"

    jumped, moved = pool.decode.metric(JUMPED), pool.moved_bytes()
    with ThreadPoolExecutor(12) as threads:
        assert sum(threads.map(finishes, seeds)) >= finishing * len(seeds)
    assert pool.decode.metric(JUMPED) - jumped > 5 * len(seeds) and pool.moved_bytes() > moved
    assert pool.prefill.metric(JUMPED) == 0
    pool.wait_until_clean()


def test_outputs_to_a_few_generated_schemas_validate(pool):
    assert_answers_validate(pool, range(12))


@pytest.mark.slow
def test_outputs_to_many_generated_schemas_validate(pool):
    assert_answers_validate(pool, range(12, 252))


@pytest.mark.slow
def test_a_real_models_outputs_to_generated_schemas_validate(lab, smollm):
    assert_answers_validate(lab.pool(model=smollm, kv_cache_tokens=8192), range(12), max_tokens=120, finishing=0.5)


@pytest.mark.parametrize("stream", [True, False])
def test_the_shortest_outputs_equal_reference(lab, pool, stream):
    fields = SEEDED | {"stream": stream, "logprobs": 2}
    for count in (1, 2, 3):
        call = Call(pool.router, new_prompt(), count, **fields | under(RECORD))
        assert_same(lab, call)
        assert joined(call)[0][:2] == ('{"f'[:count], "length") and call.usage["completion_tokens"] == count
    for stop, text in [("{", ""), ("rst", '{"fi')]:
        call = Call(pool.router, new_prompt(), 50, stop=stop, **fields | under(RECORD))
        assert_same(lab, call)
        assert joined(call)[0][:2] == (text, "stop") and call.usage["completion_tokens"] == len(text + stop)
        assert call.usage["completion_tokens_details"]["jumped_tokens"] == len(text + stop)
    ending = {"structured_outputs": {"regex": "a*"}, "logit_bias": {END_TOKEN: 100}, "ignore_eos": False}
    call = Call(pool.router, new_prompt(), 50, **fields | ending)
    assert_same(lab, call)
    assert joined(call)[0][:2] == ("", "stop") and call.usage["completion_tokens"] == 1
    pool.wait_until_clean()


def test_a_choice_and_a_json_object_hold(lab, pool):
    choice = Call(
        pool.router, new_prompt(), 50, structured_outputs={"choice": ["yes", "no"]}, ignore_eos=False, **SEEDED
    )
    assert joined(choice)[0][:2] in [("yes", "stop"), ("no", "stop")]
    closing = dict.fromkeys(json.loads(fetch(pool.router.url + "/tokenize", {"prompt": '"}'})[1])["tokens"], 4)
    fields = SEEDED | {"response_format": {"type": "json_object"}, "logit_bias": closing, "ignore_eos": False}
    record = Call(pool.router, new_prompt(), 500, **fields)
    assert isinstance(json.loads(joined(record)[0][0]), dict)
    assert_same(lab, choice), assert_same(lab, record)


def test_a_forced_emoji_has_finite_logprobs_whose_bytes_join_to_the_output(pool):
    request = {"model": "model", "messages": [{"role": "user", "content": "Hi"}], "extra_body": under(RECORD)} | SEEDED
    before = pool.decode.metric(JUMPED)
    [choice] = pool.router.client.chat.completions.create(**request, logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    assert pool.decode.metric(JUMPED) - before > 20 and json.loads(choice.message.content)["face"] == "😀"
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert all(
        math.isfinite(each.logprob) and each.logprob < 0 for entry in entries for each in [entry, *entry.top_logprobs]
    )
    assert pool.router.client.chat.completions.create(**request).choices[0].message == choice.message


@pytest.mark.slow
def test_decode_is_killed_halfway_through_outputs_and_no_client_can_tell(lab, transport):
    tap = lab.tap()
    pool = lab.pool(transport, detour=tap.detour)
    kinds = [{}, SEEDED | {"logprobs": 1}, SEEDED | {"n": 2, "frequency_penalty": 1}]
    cases = [(cut, kind) for cut in (0, 33, 46, 55, 70) for kind in kinds]
    prompts = [tuple(new_prompt()) for _ in cases]
    tap.limits = {tokens: cut for tokens, (cut, _) in zip(prompts, cases, strict=True)}
    calls = [
        Call(pool.router, tokens, 200, **kind | under(RECORD)) for tokens, (_, kind) in zip(prompts, cases, strict=True)
    ]
    eventually(lambda: all(tap.withheld[tokens] for tokens in prompts))
    pool.decode.stop()
    pool.decode.start()

    for call in calls:
        assert_same(lab, call)
        assert all(list(json.loads(text)) == list(FIELDS) for text, _, _ in joined(call))
    resumed_after = {len(tap.attempts[tokens][1].choices[0]) for tokens in prompts}
    assert resumed_after & set(range(1, len(LONG_KEY))) and max(resumed_after) > len(LONG_KEY) + 6
    assert pool.resumptions() == {"lost": len(cases)} and pool.moved_bytes() > 0 and pool.decode.metric(JUMPED) > 0
    pool.wait_until_clean()
