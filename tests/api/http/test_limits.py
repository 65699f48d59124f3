"""Each limit lets through what it states, and refuses more, quickly and in bounded memory."""

import asyncio
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.api import model
from baton.api.http import body
from baton.api.http.body import MAX_BODY_BYTES, SMALL_BYTES
from baton.api.input.chat import MAX_MESSAGES
from baton.api.input.json_parsing import MAX_DEPTH, MAX_ITEMS, count_items
from baton.api.input.tokenizer import encode_ids
from baton.api.model import MAX_BATCH_CHOICES, ServedModel
from baton.api.output import processor
from baton.protocol.job import MAX_CHOICES, Admitted
from baton.utils.errors import RequestError
from baton.utils.fair_queue import TenantUsage
from tests.api.scripted import SILENCE, card_of

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
LARGE = 4 * SMALL_BYTES


def padded(size, **fields):
    return json.dumps({"prompt": [5]} | fields).encode().ljust(size)


async def post(http, data, path=COMPLETIONS):
    async with http.post(path, data=data if hasattr(data, "__aiter__") else memoryview(data)) as reply:
        return reply.status, "" if reply.ok else (await reply.json())["error"]["message"]


@pytest.fixture
async def begin(url):
    """Sends a request's head and the start of its body, on a bare connection."""
    writers = []

    async def begin(length, start=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: baton\r\ncontent-length: %d\r\n\r\n%b" % (length, start))
        writers.append(writer)
        return reader, writer

    yield begin
    for writer in writers:
        writer.close()


async def test_announced_size_is_rejected_before_any_of_the_body_is_sent(begin):
    reader, _ = await begin(MAX_BODY_BYTES + 1)
    assert (await asyncio.wait_for(reader.readline(), 20)).startswith(b"HTTP/1.1 413")


async def test_size_is_counted_when_it_is_not_announced(http):
    async def chunks(size):
        yield padded(size)

    assert [(await post(http, chunks(MAX_BODY_BYTES + more)))[0] for more in (0, 1)] == [200, 413]


async def test_a_body_that_does_not_arrive_ends_its_connection(begin, monkeypatch):
    monkeypatch.setattr(body, "MAX_BODY_SECONDS", 0.05)
    reader, _ = await begin(100, b"{")
    assert (await asyncio.wait_for(reader.read(), 20)).startswith(b"HTTP/1.1 408")


async def test_large_bodies_share_a_budget_and_small_ones_always_pass(http, begin, monkeypatch):
    async def until_status(wanted):
        async with asyncio.timeout(20):
            while (await post(http, padded(LARGE)))[0] != wanted:
                await asyncio.sleep(0.01)

    monkeypatch.setattr(body, "MAX_PENDING_BYTES", 3 * LARGE)
    await begin(MAX_BODY_BYTES)  # what is only announced takes nothing
    await until_status(200)
    _, writer = await begin(MAX_BODY_BYTES, b" " * (2 * LARGE + 1))
    await asyncio.sleep(0.1)
    await until_status(429)
    assert await post(http, padded(SMALL_BYTES)) == (200, "")
    writer.close()
    await until_status(200)


def test_one_keys_bodies_leave_a_part_of_the_budget_to_other_keys():
    budget = TenantUsage()
    with pytest.raises(RequestError, match="Too many large requests"):
        for _ in range(body.MAX_PENDING_BYTES // MAX_BODY_BYTES):
            body.BodyReader(budget, "flood").add(MAX_BODY_BYTES)
    body.BodyReader(budget, "other").add(MAX_BODY_BYTES)


async def test_running_and_rejected_requests_release_their_body_budget(http, backend, monkeypatch):
    monkeypatch.setattr(body, "MAX_PENDING_BYTES", LARGE * 9 // 8 + 1000)  # of which one key may take eight ninths
    backend.follows(Admitted(0), SILENCE)
    bodies = [padded(LARGE, stream=True), padded(LARGE, n=0), padded(LARGE, model="other")] * 2
    replies = [await http.post(COMPLETIONS, data=each) for each in bodies]
    assert [reply.status for reply in replies] == [200, 400, 404] * 2


async def test_a_running_request_keeps_the_budget_for_what_exceeds_a_full_prompt(http, backend, monkeypatch):
    monkeypatch.setattr(body, "MAX_PENDING_BYTES", 20 << 20)
    backend.follows(Admitted(0), SILENCE)
    heavy = padded(
        0, stream=True, messages=[{"role": "user", "content": "Hi"}], chat_template_kwargs={"x": [1.5] * 200_000}
    )
    replies = [await http.post(CHAT, data=heavy) for _ in range(3)]
    assert [reply.status for reply in replies] == [200, 200, 429]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_a_million_empty_lists_are_rejected_before_they_are_built(http, encoding):
    data = ('{"prompt": "\u2200", "x": [' + "[]," * 1_000_000 + "[]]}").encode(encoding)
    tracemalloc.start()
    status, message = await post(http, data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (status, str(MAX_ITEMS) in message) == (413, True)
    assert peak < 40 << 20  # the lists alone would take 64 MiB


async def test_brackets_in_text_and_numbers_are_not_items(http):
    fields = {"prompt": [5], "text": '\\"[{' * MAX_ITEMS, "numbers": [1, 0.5] * (MAX_ITEMS // 2 + 1)}
    assert await post(http, json.dumps(fields).encode()) == (200, "")


async def test_arguments_of_tool_calls_count_together(http):
    call = {"function": {"name": "f", "arguments": json.dumps([[]] * (MAX_ITEMS // 2))}}
    status, message = await post(http, padded(0, messages=[{"role": "assistant", "tool_calls": [call] * 2}]), CHAT)
    assert (status, str(MAX_ITEMS) in message) == (400, True)


TRICKY_TEXT = st.text('\\"[{,a')


@given(
    st.recursive(
        st.none() | TRICKY_TEXT, lambda inner: st.lists(inner) | st.dictionaries(TRICKY_TEXT, inner), max_leaves=6
    )
)
def test_items_are_counted_as_parsing_would_count_them(value):
    def items(value):
        inside = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
        return (value is not None) + sum(map(items, inside))

    assert count_items(json.dumps(value))[0] == items(value)


@pytest.mark.parametrize(
    ("limit", "fields"),
    [
        (MAX_DEPTH, lambda depth: {"metadata": json.loads("[" * (depth - 1) + "]" * (depth - 1))}),
        (MAX_CHOICES, lambda n: {"n": n}),
        (MAX_BATCH_CHOICES, lambda count: {"prompt": [[5]] * count}),
        (MAX_BATCH_CHOICES, lambda count: {"prompt": [[5]] * ((count + 1) // 2), "n": 2}),
        (64, lambda count: {"stop": [None, "", *["a"] * count]}),
        (1024, lambda length: {"stop": "a" * length}),
        (MAX_MESSAGES, lambda count: {"messages": [{"role": "user"}] * count}),
    ],
)
async def test_the_limit_passes_and_one_more_does_not(http, backend, smollm, limit, fields):
    path = CHAT if "messages" in fields(2) else COMPLETIONS
    if path == CHAT:
        backend.served = ServedModel(card_of(smollm, chat_template="{{ messages | length }}"))
    assert await post(http, padded(0, max_tokens=0, **fields(limit)), path) == (200, "")
    status, message = await post(http, padded(0, max_tokens=0, **fields(limit + 1)), path)
    assert (status, str(limit) in message) == (400, True)


async def test_tokens_of_a_batch_count_together(http, monkeypatch):
    monkeypatch.setattr(model, "MAX_BATCH_TOKENS", 6)
    prompts = [[[5] * 3, "one two three"], [[5] * 4, "one two three"], [[5] * 9]]
    assert [(await post(http, padded(0, prompt=each)))[0] for each in prompts] == [200, 400, 200]


@pytest.mark.parametrize(
    ("fields", "param"), [({"logprobs": 20, "prompt": [5] * 25_000}, "logprobs"), ({"n": MAX_CHOICES}, "echo")]
)
async def test_an_echo_that_would_be_huge_is_rejected_before_it_runs(http, backend, smollm, fields, param):
    backend.served = ServedModel(card_of(smollm, context_tokens=1 << 15))
    status, message = await post(http, padded(0, **{"prompt": " responsibilities" * 8000, "echo": True} | fields))
    assert (status, message.partition(":")[0], backend.jobs) == (400, param, [])


async def test_too_many_logprobs_must_be_streamed(http, backend, monkeypatch):
    monkeypatch.setattr(processor, "MAX_BUFFERED_LOGPROBS", 3 * len(backend.says("one two")))
    asked = [{"logprobs": 2}, {"logprobs": 3}, {"logprobs": 3, "stream": True}]
    assert [(await post(http, padded(0, **each)))[0] for each in asked] == [200, 400, 200]


def test_text_far_beyond_a_long_context_is_rejected_without_tokenizing_it_all(smollm, monkeypatch):
    served, lengths = ServedModel(card_of(smollm, context_tokens=1 << 17)), []

    def counted(tokenizer, text, special):
        lengths.append(len(text))
        return encode_ids(tokenizer, text, special)

    monkeypatch.setattr("baton.api.model.encode_ids", counted)
    with pytest.raises(RequestError, match="maximum context length"):
        served.encode_text("a." * (MAX_BODY_BYTES // 2))
    assert 0 < sum(lengths) < MAX_BODY_BYTES / 16


def test_long_tokens_that_just_fit_pass_the_count_in_slices(backend):
    count = backend.served.card.context_tokens - 1
    assert len(backend.served.encode_text(" responsibilities" * count)) == count
