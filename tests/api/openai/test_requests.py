"""From a request's fields to its job, or to an error that names the field."""

import json
import math

import pytest

from baton.api.http.body import MAX_BODY_BYTES
from baton.api.input.chat import ChatMessage
from baton.api.input.sampling_options import SamplingOptions
from baton.api.model import ServedModel
from baton.api.openai.protocol import UNSUPPORTED, ChatRequest
from baton.api.openai.structured_outputs import ConstraintFields
from baton.api.openai.tools import ToolFields
from baton.protocol.job import Admitted, SamplingParams, Tokens
from tests.api.scripted import CONTEXT, END, VOCAB, card_of, chat_prompt

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def said(content, role="user", **more):
    return [{"role": role, "content": content, **more}]


@pytest.fixture
def post(http):
    async def post(**fields):
        async with http.post(CHAT if "messages" in fields else COMPLETIONS, json={"prompt": "Hi"} | fields) as reply:
            return reply.status, await reply.json()

    return post


@pytest.fixture
def job_of(post, backend):
    async def job_of(**fields):
        status, body = await post(**fields)
        assert status == 200, body
        return backend.jobs[-1]

    return job_of


async def test_sampling_reaches_the_job(job_of):
    fields = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "seed": -3}
    fields |= {"frequency_penalty": 1, "presence_penalty": -1, "repetition_penalty": 1.2, "logit_bias": {5: -100}}
    job = await job_of(prompt=[0, VOCAB - 1], user="me", store=False, anything={"else": 1}, **fields)
    assert (job.prompt, job.fingerprint, job.sampling) == ([0, VOCAB - 1], "abc", SamplingParams(**fields))


async def test_ids_and_seeds_are_generated(job_of):
    first, second = await job_of(id="mine"), await job_of(id="mine")
    assert first.id != second.id
    assert first.sampling.seed != second.sampling.seed


@pytest.mark.parametrize("nothing", [None, "", [], {}])
async def test_null_and_empty_mean_absent(job_of, nothing):
    optional = dict.fromkeys(
        {*ChatRequest.model_fields, *UNSUPPORTED, "bootstrap_host"} - {"messages", "seed"}, nothing
    )
    job = await job_of(messages=said("Hi"), seed=1, **optional)
    assert (job.sampling, job.max_tokens, job.end_tokens) == (SamplingParams(seed=1), CONTEXT - len(job.prompt), [END])


async def test_zero_is_a_value_and_overrules_the_checkpoints_defaults(job_of, backend, smollm):
    card = card_of(smollm)
    defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1}
    card.files["generation_config.json"] = json.dumps(defaults)
    backend.served = ServedModel(card)
    assert (await job_of(seed=0)).sampling == SamplingParams(seed=0, **defaults)
    zeros = {"temperature": 0, "top_k": 0, "min_p": 0, "seed": 0}
    assert (await job_of(**zeros)).sampling == SamplingParams(**defaults | zeros)


async def test_extremes_become_values_that_a_sampler_can_take(job_of):
    assert (await job_of(seed=0, temperature=1e-300, top_k=10**30)).sampling == SamplingParams(temperature=0)
    assert (await job_of(seed=0, top_p=0, top_k=-1)).sampling == SamplingParams(temperature=0)


async def test_limits(job_of):
    assert (await job_of(messages=said("Hi"), max_completion_tokens=2, max_tokens=9)).max_tokens == 2
    assert (await job_of(max_tokens=3.0)).max_tokens == 3
    assert (await job_of(prompt=[5] * 10, max_tokens=10**30)).max_tokens == CONTEXT - 10
    assert (await job_of(prompt=[[5] * (CONTEXT - 1)])).max_tokens == 1


async def test_end_tokens(job_of, backend, smollm):
    backend.served = ServedModel(card_of(smollm, end_tokens=[0]))
    assert (await job_of(stop_token_ids=[9])).end_tokens == [0, END, 9]
    assert (await job_of(ignore_eos=True, max_tokens=1)).end_tokens == []
    assert (await job_of(ignore_eos=True, max_tokens=1, stop_token_ids=[9])).end_tokens == [9]


@pytest.mark.parametrize(
    ("messages", "plain"),
    [
        (said("Be brief", "developer"), said("Be brief", "system")),
        (said([{"type": "text", "text": "Hello "}, {"type": "text", "text": "you"}]), said("Hello you")),
        (
            said(None, "assistant", tool_calls=[{"function": {"name": "f", "arguments": "{"}}]),
            said('{"name": "f", "arguments": {}', "assistant"),
        ),
        (said(None, "assistant", function_call={"name": "f"}), said('{"name": "f", "arguments": {}}', "assistant")),
        (said(None, "assistant", refusal="No"), said("No", "assistant")),
    ],
)
async def test_other_ways_to_write_a_message(job_of, backend, messages, plain):
    assert (await job_of(messages=messages)).prompt == chat_prompt(backend.served, plain)


@pytest.mark.parametrize(
    "fields", [{"prompt": [5] * CONTEXT}, {"messages": said(" a" * CONTEXT)}, {"prompt": "a b " * 1_000_000}]
)
async def test_long_prompt_is_a_plain_400_even_when_streamed(post, fields):
    status, body = await post(stream=True, **fields)
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    assert f"This model's maximum context length is {CONTEXT} tokens" in body["error"]["message"]


BAD = {
    "prompt": ["", [], [[]], [""], None, [-1], [VOCAB], [10**30], [1.5], [True], [1, "a"], ["a", ""], 7, "a\ud800"],
    "messages": [[], "Hi", ["Hi"], said("Hi", "king"), said("\udc00"), said([{"type": "image_url"}]), said(5)],
    "temperature": [math.nan, math.inf, -1, 1e30, 10**400, "1", True],
    "top_p": [math.nan, 1.1],
    "top_k": [-2, 1.5],
    "min_p": [-0.1],
    "seed": [2**63],
    "max_tokens": [-1],
    "frequency_penalty": [math.nan, 3],
    "presence_penalty": [-3],
    "repetition_penalty": [0, 1e-30],
    "logit_bias": [{VOCAB: 1}, {-1: 1}, {"a": 1}, {1: math.nan}, {1: 101}, dict.fromkeys(range(1025), 1)],
    "stop": [5, ["a"] * 65, "a" * 1025, "\ud800"],
    "stop_token_ids": [[VOCAB], [1] * 257],
    "stream_options": [True, {"include_usage": "yes"}],
    "metadata": [json.loads("[" * 64 + "]" * 64)],
    "n": [0, 129],
    "priority": [2**63, 0.5],
    "echo": ["yes"],
    "prompt_logprobs": [0],
    "cache_salt": [5, "a" * 1025, "\ud800"],
    "logprobs": [-1, 21, "1"],
    "top_logprobs": [-1, 21, True],
    "tools": [[{"type": "function"}]],
    "tool_choice": ["required"],
    "response_format": [{"type": "yaml"}, "json"],
    "min_tokens": [1],
    "return_hidden_states": [True],
    "custom_logit_processor": ["name"],
    "bootstrap_host": ["127.0.0.1"],
    "bootstrap_room": [0],
}


async def test_bad_and_unsupported_fields_are_rejected_by_name(post, backend):
    for name, values in BAD.items():
        for value in values:
            status, body = await post(**{name: value})
            assert status == 400, (name, value)
            assert body["error"]["param"].partition(".")[0] == name, body
            assert body["error"]["message"].startswith(name)
    assert backend.jobs == []


async def test_harmless_values_of_unsupported_fields_pass(job_of):
    job = await job_of(
        prompt=[7], n=1, echo=False, logprobs=False, tool_choice="none", response_format={"type": "text"}
    )
    assert job.prompt == [7]


async def test_bodies(http):
    bodies = [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"\\ud800": 1}', b'{"seed": %b}' % (b"9" * 5000)]
    for body, status in [*((body, 400) for body in bodies), (b" " * (MAX_BODY_BYTES + 1), 413)]:
        async with http.post(COMPLETIONS, data=memoryview(body)) as reply:
            assert (reply.status, (await reply.json())["error"]["type"]) == (status, "invalid_request_error")
    async with http.post(COMPLETIONS, data=b'\xef\xbb\xbf{"prompt": "Hi"}\r\n') as reply:
        assert reply.status == 200


@pytest.mark.slow
async def test_no_value_causes_a_server_error(post, backend):
    backend.follows(Admitted(0), Tokens([100], "length"))
    plain = [0, -1, 2**70, 1e308, math.nan, True, "1"]
    values = [*plain, [None], [[None]], [{"type": []}], [{"type": "text", "text": 1}], [{"function": 1}], {"1": []}]
    for value in values:
        requests = [{name: value} for name in [*SamplingOptions.model_fields, "prompt", "messages", "stream_options"]]
        requests += [{"messages": said("Hi"), name: value} for name in ToolFields.model_fields]
        requests += [{name: value} for name in ConstraintFields.model_fields]
        requests += [{"messages": [{"role": "user", name: value}]} for name in ChatMessage.model_fields]
        for fields in requests:
            assert (await post(**fields))[0] in (200, 400), fields
