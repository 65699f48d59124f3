"""The responses, errors and aborts of SGLang's /generate, on a scripted backend."""

import asyncio
import json
import struct

import aiohttp
import pytest
from prometheus_client import CollectorRegistry

from baton.api.sglang import aborts
from baton.api.sglang import serving as sglang
from baton.protocol.job import Admitted, LogitProcessorSpec, Tokens
from baton.telemetry.request_context import ITLSamples
from baton.telemetry.request_metrics import RequestMetrics
from baton.utils.errors import RequestError
from tests.api.scripted import CONTEXT, END, NAME, SILENCE, app_of, logprob_of, serving, until

ASK = {"text": "Say hello"}


async def post(http, body, path="/generate", status=200, **options):
    response = await http.post(path, json=body, **options)
    assert response.status == status, await response.text()
    return await response.json()


async def events(http, body):
    response = await http.post("/generate", json=body | {"stream": True})
    assert response.content_type == "text/event-stream"
    *data, last = [line.removeprefix("data: ") for line in (await response.text()).split("\n\n") if line]
    assert last == "[DONE]"
    return list(map(json.loads, data))


def timeless(reply):
    assert reply["meta_info"].pop("e2e_latency") > 0
    return reply


async def test_a_response_has_the_text_its_tokens_and_the_end_token_that_matched(backend, http):
    tokens = backend.says("Hello there.")
    assert timeless(await post(http, ASK | {"rid": "mine"})) == {
        "text": "Hello there.",
        "output_ids": tokens,
        "meta_info": {
            "id": "mine",
            "finish_reason": {"type": "stop", "matched": END},
            "prompt_tokens": len(backend.served.encode_text(ASK["text"])),
            "completion_tokens": len(tokens),
            "cached_tokens": 0,
            "weight_version": "abc",
        },
    }
    assert backend.jobs[0].max_tokens == 128 and "mine" not in backend.jobs[0].id


@pytest.mark.parametrize(
    ("params", "text", "reason"),
    [
        ({"max_new_tokens": 2}, "Hello there", {"type": "length", "length": 2}),
        ({"max_new_tokens": 0}, "", {"type": "length", "length": 0}),
        ({"stop": ["x", "the"]}, "Hello ", {"type": "stop", "matched": "the"}),
        ({"stop": "the", "no_stop_trim": True}, "Hello the", {"type": "stop", "matched": "the"}),
        ({"stop_token_ids": [30]}, "Hello there", {"type": "stop", "matched": 30}),
        ({"stop_token_ids": [30], "no_stop_trim": True}, "Hello there.", {"type": "stop", "matched": 30}),
    ],
)
async def test_each_way_to_finish_is_the_same_in_a_stream(http, params, text, reason):
    whole = timeless(await post(http, ASK | {"sampling_params": params, "rid": "a"}))
    assert (whole["text"], whole["meta_info"]["finish_reason"]) == (text, reason)
    assert timeless((await events(http, ASK | {"sampling_params": params, "rid": "a"}))[-1]) == whole


async def test_each_event_repeats_the_output_so_far(backend, http):
    tokens = backend.says("Hello there.")
    chunks = await events(http, ASK | {"return_logprob": True})
    assert [chunk["text"] for chunk in chunks] == ["Hello", "Hello there", "Hello there.", "Hello there."]
    for count, chunk in enumerate(chunks, 1):
        info = chunk["meta_info"]
        assert chunk["output_ids"] == [entry[1] for entry in info["output_token_logprobs"]] == tokens[:count]
        assert info["completion_tokens"] == count and "index" not in chunk
        assert (info["finish_reason"] is None) == (count < len(tokens))


async def test_each_prompt_of_a_batch_has_its_own_fields(backend, http):
    body = {
        "input_ids": [[5, 6, 7], [8], [9, 10]],
        "rid": ["a", "b", "c"],
        "sampling_params": [{"n": 2, "temperature": 0, "max_new_tokens": 1}, None, {"sampling_seed": 4, "top_k": 3}],
        "return_logprob": [False, True, False],
        "cache_salt": ["x", "", "x"],
        "extra_key": [None, None, "y"],
        "custom_logit_processor": [None, "", "count_up"],
        "priority": 3,
    }
    replies = list(map(timeless, await post(http, body)))
    infos = [reply["meta_info"] for reply in replies]
    assert [(info["id"], info["prompt_tokens"]) for info in infos] == [("a", 3), ("a", 3), ("b", 1), ("c", 2)]
    assert [reply["text"] for reply in replies] == ["Hello", "Hello", "Hello there.", "Hello there."]
    assert ["output_token_logprobs" in info for info in infos] == [False, False, True, False]
    first, second, third = sorted(backend.jobs, key=lambda job: job.prompt)
    assert (first.sampling.temperature, third.sampling.seed, third.sampling.top_k, second.priority) == (0, 4, 3, -3)
    assert (first.cache_salt, second.cache_salt) == ("x", "") and third.cache_salt not in ("", "x", "y")
    assert (first.processor, second.processor, third.processor) == (None, None, LogitProcessorSpec("count_up"))

    last = {chunk.pop("index"): chunk for chunk in await events(http, body)}
    assert [timeless(last[index]) for index in range(4)] == replies


async def test_a_list_comes_back_for_a_batch_of_one_and_for_several_choices(http):
    batch = await post(http, {"text": ["Hi"], "rid": "stem"})
    assert [reply["meta_info"]["id"] for reply in batch] == ["stem_0"]
    assert len(await post(http, ASK | {"sampling_params": {"n": 3}})) == 3


async def test_numbers_are_read_as_json_has_them(backend, http):
    await post(http, ASK | {"sampling_params": {"logit_bias": {"7": 2}, "max_new_tokens": 2.0}, "priority": [3.0]})
    assert (backend.jobs[0].sampling.logit_bias, backend.jobs[0].max_tokens, backend.jobs[0].priority) == (
        {7: 2},
        2,
        -3,
    )


async def test_a_higher_priority_is_admitted_sooner_as_in_sglang(http, backend):
    priorities = [2**63 - 1, 1, None, -1, -(2**63)]
    await post(http, {"text": ["a"] * len(priorities), "priority": priorities})
    await post(http, {"text": "a", "sampling_params": {"priority": 2}})
    assert [job.priority for job in backend.jobs] == [1 - 2**63, -1, 0, 1, 2**63 - 1, -2]  # a job's lower goes first


async def test_a_null_limit_is_no_limit(backend, http):
    await post(http, {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": None}})
    assert backend.jobs[0].max_tokens == CONTEXT - 2


@pytest.mark.parametrize(("start", "listed"), [(0, 4), (2, 2), (3, 1), (-1, 1), (None, 1), (4, 0)])
@pytest.mark.parametrize("count", [0, 1])
async def test_prompt_logprobs_begin_at_the_start_with_a_token_that_has_none(backend, http, start, listed, count):
    prompt = backend.served.encode_text("One two three four")
    params = {"max_new_tokens": count, "n": 2}
    body = {"input_ids": prompt, "return_logprob": True, "logprob_start_len": start, "sampling_params": params}
    for reply in await post(http, body | {"top_logprobs_num": 2}):
        info, tokens = reply["meta_info"], prompt[len(prompt) - listed :]
        scores = [logprob_of(token, 0).logprob for token in tokens[1:]]
        assert info["input_token_logprobs"] == [[*each, None] for each in zip([None, *scores], tokens, strict=False)]
        assert info["normalized_prompt_logprob"] == (pytest.approx(sum(scores) / len(scores)) if scores else None)
        likeliest = [[-1 / 32, 1000, None], [-2 / 32, 1001, None]]
        assert info["input_top_logprobs"] == [None, *[likeliest] * len(scores)][:listed]
        assert info["output_top_logprobs"] == [likeliest] * count


async def test_logprobs_have_their_text_on_request(http):
    body = {"text": "One two", "return_logprob": True, "logprob_start_len": 0, "return_text_in_logprobs": True}
    info = (await post(http, body))["meta_info"]
    assert [entry[2] for entry in info["input_token_logprobs"]] == ["One", " two"]
    assert [entry[2] for entry in info["output_token_logprobs"]] == ["Hello", " there", ".", "<|im_end|>"]
    assert "input_top_logprobs" not in info


async def test_hidden_states_come_with_the_last_event(backend, http):
    states = [struct.pack("<2f", number, 0.5) for number in range(3)]
    backend.follows(Admitted(7), Tokens([30], hidden=states[:1]), Tokens([30, 30], "length", hidden=states[1:]))
    first, last = [chunk["meta_info"] for chunk in await events(http, ASK | {"return_hidden_states": True})]
    assert "hidden_states" not in first and last["hidden_states"] == [[[0, 0.5]], [1, 0.5], [2, 0.5]]
    assert backend.jobs[0].hidden_states and first["cached_tokens"] == 7


async def test_the_prompts_of_a_batch_share_one_copy_of_their_custom_params(backend, http):
    fields = {"text": ["a", "b"], "custom_logit_processor": "p", "sampling_params": {"custom_params": {"a": [1] * 99}}}
    assert (await http.post("/generate", json=fields)).status == 200
    first, second = (job.processor.params for job in backend.jobs)
    assert first is second and json.loads(first) == {"a": [1] * 99}


PICKLE = json.dumps({"callable": "80049521000000000000008c085f5f6d61696e5f5f"})
REFUSED = [
    ({"text": None}, "text"),
    ({"input_ids": [5]}, "text"),
    ({"text": ["a", ""]}, "text.1"),
    ({"text": None, "input_ids": [[5], []]}, "input_ids"),
    ({"text": None, "input_ids": [5, 10**6]}, "input_ids"),
    ({"text": ["a", "b"], "rid": ["a"]}, "rid"),
    ({"rid": "a" * 257}, "rid"),
    ({"return_logprob": "yes"}, "return_logprob"),
    ({"priority": ["1"]}, "priority.0"),
    ({"text": ["a", "b"], "sampling_params": [{}, {}, {}]}, "sampling_params"),
    ({"text": ["a", "b"], "sampling_params": [{}, {"top_p": 2}]}, "sampling_params.1.top_p"),
    ({"sampling_params": {"max_new_tokens": -1}}, "sampling_params.max_new_tokens"),
    ({"sampling_params": {"min_new_tokens": 2}}, "sampling_params.min_new_tokens"),
    ({"sampling_params": {"skip_special_tokens": False}}, "sampling_params.skip_special_tokens"),
    ({"sampling_params": {"stop_regex": "a"}}, "sampling_params.stop_regex"),
    ({"sampling_params": {"regex": "a", "dtype": "int"}}, "sampling_params"),
    ({"sampling_params": {"regex": "("}}, "sampling_params.regex"),
    ({"sampling_params": {"json_schema": "{"}}, "sampling_params.json_schema"),
    ({"sampling_params": {"dtype": "complex"}}, "sampling_params.dtype"),
    ({"return_logprob": True, "logprob_start_len": 99}, "logprob_start_len"),
    ({"return_logprob": True, "top_logprobs_num": 21}, "top_logprobs_num"),
    ({"return_hidden_states": True, "sampling_params": {"n": 17}}, "return_hidden_states"),
    ({"return_hidden_states": True, "sampling_params": {"max_new_tokens": 0}}, "return_hidden_states"),
    ({"return_hidden_states": True, "text": ["a"] * 65}, "return_hidden_states"),
    ({"custom_logit_processor": PICKLE}, "custom_logit_processor"),
    ({"custom_logit_processor": ["lambda logits: logits"]}, "custom_logit_processor.0"),
    ({"custom_logit_processor": "os:system"}, "custom_logit_processor"),
    (
        {"custom_logit_processor": "a", "sampling_params": {"custom_params": {"a": "a" * 70000}}},
        "sampling_params.custom_params",
    ),
    ({"token_ids_logprob": [0]}, "token_ids_logprob"),
    ({"image_data": "cat.png"}, "image_data"),
    ({"lora_id": ["a"]}, "lora_id"),
    ({"bootstrap_room": [0]}, "bootstrap_room"),
    ({"bootstrap_host": "127.0.0.1"}, "bootstrap_host"),
]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_rejection_names_its_field(backend, http, stream):
    for fields, param in REFUSED:
        error = (await post(http, ASK | fields | {"stream": stream}, status=400))["error"]
        assert error["param"] == param, error
    assert not backend.jobs


async def test_fields_that_change_nothing_are_ignored(http):
    params = {"min_new_tokens": 0, "skip_special_tokens": True, "spaces_between_special_tokens": True, "top_k": -1}
    fields = {"lora_path": [None], "image_data": None, "log_metrics": True, "background": False, "model": None}
    assert (await post(http, ASK | fields | {"sampling_params": params}))["text"] == "Hello there."


async def test_a_workers_rejection_of_a_processor_names_the_clients_field(backend, http):
    backend.follows(RequestError("invalid_request", "processor: none is installed.", "processor"))
    error = (await post(http, ASK | {"custom_logit_processor": "absent"}, status=400))["error"]
    assert error["param"] == "custom_logit_processor" and "none is installed" in error["message"]


async def test_a_failure_in_a_stream_is_its_last_event(backend, http):
    backend.follows(Admitted(0), Tokens([30]), RequestError("worker_lost", "Gone."))
    text = await (await http.post("/generate", json=ASK | {"stream": True})).text()
    assert json.loads(text.split("data: ")[-1])["error"]["code"] == "worker_lost" and "[DONE]" not in text


async def test_a_response_is_bounded_but_a_stream_holds_only_its_unfinished_choices(backend, http, monkeypatch):
    monkeypatch.setattr(sglang, "MAX_BUFFERED_BYTES", 1000)
    backend.script = lambda job: [Admitted(0), *(Tokens([30] * 100, "length", choice) for choice in range(5))]
    body = ASK | {"sampling_params": {"n": 5}}
    assert "the response is larger than" in (await post(http, body, status=400))["error"]["message"]
    assert len(await events(http, body)) == 5


async def abort(http, key="one", **fields):
    return (await post(http, fields, "/abort_request", headers={"x-api-key": key}))["aborted"]


async def begin(backend, http, key="one", **fields):
    """A request, once all its prompts have reached the backend."""
    jobs = len(backend.jobs) + (len(fields["text"]) if "text" in fields else 1)
    request = asyncio.create_task(post(http, ASK | fields, headers={"Authorization": f"Bearer {key}"}))
    await until(lambda: len(backend.jobs) == jobs)
    return request


@pytest.mark.parametrize(("steps", "text"), [([], ""), ([Admitted(0), Tokens([19556, 665])], "Hello there")])
async def test_an_abort_cancels_the_job_and_returns_what_there_is(backend, http, steps, text):
    backend.follows(*steps, SILENCE)
    request = await begin(backend, http, rid="a", sampling_params={"n": 2, "stop": "there!"})
    assert (await abort(http, rid="b"), await abort(http), await abort(http, rid="a")) == (0, 0, 1)
    replies = await request
    assert [reply["text"] for reply in replies] == [text, ""]
    assert {reply["meta_info"]["finish_reason"]["type"] for reply in replies} == {"abort"}
    assert backend.closed == 1 and await abort(http, rid="a") == 0


@pytest.mark.parametrize("steps", [[Admitted(0)], [Admitted(0), Tokens([19556])]])
async def test_an_abort_is_no_first_token(backend, steps):
    backend.follows(*steps, SILENCE)
    app = app_of(backend, registry=(registry := CollectorRegistry()), request_metrics=RequestMetrics(ITLSamples()))
    async with serving(app) as url, aiohttp.ClientSession(url) as http:
        request = await begin(backend, http, rid="a")
        await abort(http, rid="a")
        await request
    assert registry.get_sample_value("baton_first_token_seconds_count") == len(steps) - 1


async def test_an_abort_ends_one_prompt_of_a_batch_or_all(backend, http):
    backend.follows(Admitted(0), SILENCE)
    request = await begin(backend, http, text=["a", "b", "c"], rid="stem")
    assert await abort(http, rid="stem_1") == 1
    await until(lambda: backend.closed == 1)
    assert not request.done() and await abort(http, rid="stem") == 2
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in await request] == ["abort"] * 3


async def test_an_abort_ends_every_request_of_that_rid_but_none_of_another_key(backend, http):
    backend.follows(Admitted(0), SILENCE)
    twins = [await begin(backend, http, rid="a") for _ in range(2)]
    unnamed, foreign = await begin(backend, http), await begin(backend, http, "two", rid="a")
    assert await abort(http, rid="a") == 2
    await asyncio.gather(*twins)
    assert await abort(http, abort_all=True) == 1
    await unnamed
    assert backend.closed == 3 and not foreign.done() and await abort(http, "two", rid="a") == 1
    await foreign


async def test_open_prompts_are_bounded_and_a_client_that_leaves_frees_its_own(backend, http, monkeypatch):
    monkeypatch.setattr(aborts, "MAX_OPEN_PROMPTS", 2)
    backend.follows(Admitted(0), SILENCE)
    request = await begin(backend, http, text=["a", "b"], rid="a")
    await post(http, ASK, status=429)
    request.cancel()
    await until(lambda: backend.closed == 2 and not sglang._aborts._by_rid)
    backend.says("Hi")
    await post(http, {"text": ["a", "b"]})


async def test_the_model_is_named_as_sglangs_client_asks(http):
    assert (await (await http.get("/get_model_info")).json())["model_path"] == NAME
