"""Several choices, batches of prompts, and logprobs."""

import asyncio
import itertools
import time

import openai
import pytest

from baton.api.model import MAX_BATCH_CHOICES
from baton.api.output.async_generators import merged
from baton.api.output.processor import MAX_CONCURRENT_CHOICES
from baton.protocol.job import MAX_CHOICES, Admitted, LogprobEntry, Tokens
from baton.utils.errors import RequestError
from tests.api.replies import ask_both_ways
from tests.api.scripted import END, NAME, SILENCE, logprob_of, until

HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = pytest.mark.parametrize("route", [{"prompt": "Hi"}, {"messages": HELLO}], ids=["completion", "chat"])


async def test_choices_are_numbered_prompt_by_prompt(client, backend):
    def script(job):
        yield 0.02 if job.prompt == [7] else 0  # the first prompt is answered last
        yield Admitted(cached_tokens=1)
        for choice in (2, 0, 1):
            yield Tokens(backend.served.encode_text(f"{len(job.prompt)}:{choice}"), "length", choice)

    backend.script = script
    reply = await ask_both_ways(client, prompt=[[7], "Good morning"], n=3)
    assert [choice.text for choice in reply.choices] == ["1:0", "1:1", "1:2", "2:0", "2:1", "2:2"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 18)
    assert reply.usage.prompt_tokens_details.cached_tokens == 2
    assert [len(job.choices) for job in backend.jobs] == [3] * 4


@ROUTES
async def test_stop_string_ends_one_choice_and_the_others_go_on(client, backend, route):
    (one, two, three), ended = backend.served.encode_text("one two three"), []

    def script(job):
        yield from [Admitted(0), Tokens([one], choice=0), Tokens([one, two], choice=1)]
        ended.append(job.ended.copy())
        yield Tokens([three], "length", choice=1)  # was already on its way
        yield Tokens([three, END], "stop", choice=0)

    backend.script = script
    reply = await ask_both_ways(client, n=2, stop="two", **route)
    assert [(each.text, each.finish) for each in reply.choices] == [("one three", "stop"), ("one ", "stop")]
    assert (ended, reply.usage.completion_tokens) == ([[1], [1]], 5)


async def test_a_job_record_that_is_ahead_of_its_events_loses_no_token(client, backend):
    def script(job):
        events = [Tokens([100], "length", 0), Tokens([101], None, 1), Tokens([102], "length", 1)]
        for event in events:
            job.record(event)
        return [Admitted(0), *events]

    backend.script = script
    assert (await ask_both_ways(client, prompt="Hi", n=2)).usage.completion_tokens == 3


@ROUTES
@pytest.mark.parametrize("alternatives", [0, 2])
async def test_logprobs_of_characters_split_across_tokens(client, backend, route, alternatives):
    text = "a 🦩鬱 b"
    tokens = backend.says(text)
    asked = {"logprobs": alternatives} if "prompt" in route else {"logprobs": True, "top_logprobs": alternatives}
    for choice in (await ask_both_ways(client, n=2, **route, **asked)).choices:
        assert choice.text == text
        assert choice.logprobs == [logprob_of(token, 0).logprob for token in tokens]
        assert (choice.tokens[0], choice.tokens[-2:]) == ("a", [" b", "<|im_end|>"])
        assert not any("\ufffd" in token for token in choice.tokens)
        likelier = {
            backend.served.pieces[token].decode(): logprob
            for token, logprob in logprob_of(0, alternatives).alternatives
        }
        if "prompt" in route:
            assert choice.top == [
                likelier | {token: logprob} for token, logprob in zip(choice.tokens, choice.logprobs, strict=True)
            ]
            starts = itertools.accumulate((backend.served.pieces[token] for token in tokens[:-1]), initial=b"")
            assert choice.offsets == [len(start.decode(errors="ignore")) for start in starts]
        else:
            assert choice.top == [likelier] * len(tokens)
            assert b"".join(choice.pieces) == text.encode()


@ROUTES
async def test_logprobs_end_with_the_token_that_completes_a_stop_string(client, backend, route):
    tokens = backend.served.encode_text("one two three four")
    scores = [logprob_of(token, 0) for token in tokens]
    backend.follows(Admitted(0), Tokens(tokens[:2], scores=scores[:2]), Tokens(tokens[2:], scores=scores[2:]), SILENCE)
    reply = await ask_both_ways(client, stop="wo th", logprobs=True, **route)
    assert (reply.choices[0].text, reply.choices[0].tokens) == ("one t", ["one", " two", " three"])
    assert reply.usage.completion_tokens == 3


async def test_an_end_token_of_the_clients_is_named_but_adds_no_bytes(client, backend):
    _, two, _ = backend.says("one two")
    (choice,) = (await ask_both_ways(client, messages=HELLO, logprobs=True, stop_token_ids=[two])).choices
    assert (choice.text, choice.tokens, choice.pieces) == ("one", ["one", " two"], [b"one", b""])


async def test_tokens_that_the_tokenizer_lacks_have_distinct_names(client, backend):
    backend.follows(Admitted(0), Tokens([60000], "length", scores=[LogprobEntry(-2.0, [(60001, -1.0)])]))
    (choice,) = (await ask_both_ways(client, prompt="Hi", logprobs=1)).choices
    assert choice.top == [{"token_id:60001": -1.0, "token_id:60000": -2.0}]


@pytest.mark.parametrize(
    ("fields", "alternatives"),
    [
        ({}, None),
        ({"logprobs": False, "top_logprobs": 0}, None),
        ({"logprobs": 0}, 0),
        ({"logprobs": True}, 0),
        ({"top_logprobs": 0}, 0),
        ({"logprobs": True, "top_logprobs": 20}, 20),
    ],
)
async def test_which_fields_request_logprobs(client, backend, fields, alternatives):
    (choice,) = (await ask_both_ways(client, messages=HELLO, **fields)).choices
    assert (backend.jobs[0].logprobs, bool(choice.logprobs)) == (alternatives, alternatives is not None)


@pytest.mark.parametrize("limit", [0, 1])
@pytest.mark.parametrize("logprobs", [None, 1])
async def test_echo_begins_each_choice_with_its_prompt(client, backend, limit, logprobs):
    (answer, _), text = backend.says(" yes"), "<|im_start|>a 🦩 b"
    tokens = backend.served.encode_text(text)
    prompts, texts = [tokens, tokens, tokens[1:2]], [text, text, "a"]
    reply = await ask_both_ways(
        client, prompt=[text, *prompts[1:]], n=2, echo=True, logprobs=logprobs, max_tokens=limit, stop="b"
    )
    assert (reply.usage.completion_tokens, bool(backend.jobs)) == (6 * limit, bool(limit or logprobs))
    for index, choice in enumerate(reply.choices):
        assert (choice.text, choice.finish) == (texts[index // 2] + " yes" * limit, "length")
        if logprobs:
            _, *later = prompts[index // 2] + [answer] * limit
            assert choice.logprobs == [None, *(logprob_of(token, 1).logprob for token in later)]
            assert [top and len(top) for top in choice.top] == [None] + [2] * len(later)
            whole = [(token, at) for token, at in zip(choice.tokens, choice.offsets, strict=True) if "\\x" not in token]
            assert all(choice.text.startswith(token, at) for token, at in whole)
        else:
            assert choice.logprobs == []


async def test_chat_has_no_echo(client):
    with pytest.raises(openai.BadRequestError, match="echo"):
        await ask_both_ways(client, messages=HELLO, echo=True)


async def test_priority_and_arrival_time_reach_the_backend(client, backend):
    asked = []

    async def model(*_):
        asked.append(time.monotonic())
        await asyncio.sleep(0.01)
        return backend.served

    backend.model, before = model, time.monotonic()
    await client.completions.create(model=NAME, prompt=["a", "b"], extra_body={"priority": -3})
    assert [job.priority for job in backend.jobs] == [-3, -3]
    assert all(before < arrived <= asked[0] for arrived in backend.arrivals)


async def test_the_largest_batch_runs_with_bounded_concurrency(client, backend):
    running = []

    def script(job):
        running.append(len(backend.jobs) - backend.closed)
        return [Admitted(0), *(Tokens([100], "length", choice) for choice in job.open_choices)]

    backend.script = script
    prompts = [[5]] * (MAX_BATCH_CHOICES // MAX_CHOICES)
    reply = await client.completions.create(model=NAME, prompt=prompts, n=MAX_CHOICES)
    assert [choice.index for choice in reply.choices] == list(range(MAX_BATCH_CHOICES))
    assert max(running) == MAX_CONCURRENT_CHOICES // MAX_CHOICES
    assert len(set(backend.arrivals)) == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_one_rejected_job_rejects_the_batch_with_its_status(client, backend, stream):
    refused = [0.02, RequestError("overloaded", "Busy")]
    backend.script = lambda job: refused if job.prompt == [6] else [Admitted(0), SILENCE]
    with pytest.raises(openai.RateLimitError):
        await client.completions.create(model=NAME, prompt=[[5], [6], [7]], stream=stream)
    assert backend.closed == 3


async def test_one_bad_prompt_starts_no_job(client, backend):
    with pytest.raises(openai.BadRequestError, match="token ids must be"):
        await client.completions.create(model=NAME, prompt=[[5], [10**6]])
    assert backend.jobs == []


async def test_disconnect_closes_every_job_of_a_batch_and_starts_no_more(http, backend, caplog):
    backend.follows(Admitted(0), SILENCE)
    async with http.post(
        "/v1/completions", json={"prompt": ["a"] * (MAX_CONCURRENT_CHOICES + 9), "stream": True}
    ) as reply:
        assert (reply.status, backend.closed) == (200, 0)
    await until(lambda: backend.closed == MAX_CONCURRENT_CHOICES)
    assert (len(backend.jobs), caplog.records) == (MAX_CONCURRENT_CHOICES, [])


async def test_merging_asks_for_nothing_until_the_last_item_is_consumed():
    made, consumed = [0, 0, 0], [0, 0, 0]

    async def endless(number):
        while True:
            made[number] += 1
            yield number

    items = merged(map(endless, range(3)), concurrency=3)
    for _ in range(30):
        number = await anext(items)
        await asyncio.sleep(0.001)
        assert all(ahead <= behind + 1 for ahead, behind in zip(made, consumed, strict=True))
        consumed[number] += 1
    await items.aclose()
    assert consumed == [10, 10, 10]
