"""What the `openai` client gets."""

import openai
import pytest

from baton.protocol.job import Admitted, Tokens
from baton.utils.errors import RequestError
from tests.api.scripted import CONTEXT, END, NAME, SILENCE, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(params=["completion", "completion stream", "chat", "chat stream"])
def ask(request, client):
    """Returns the texts of the chunks, the finish reason and the usage."""
    chat, stream = "chat" in request.param, "stream" in request.param

    async def ask(**fields):
        route, prompt = (
            (client.chat.completions, {"messages": HELLO}) if chat else (client.completions, {"prompt": "Hi"})
        )
        if not stream:
            reply = await route.create(model=NAME, **prompt, **fields)
            (choice,) = reply.choices
            return [choice.message.content if chat else choice.text], choice.finish_reason, reply.usage
        reply = await route.create(model=NAME, stream=True, stream_options={"include_usage": True}, **prompt, **fields)
        *chunks, last = [chunk async for chunk in reply]
        choices = [chunk.choices[0] for chunk in chunks]
        assert last.choices == []
        assert not any(choice.finish_reason for choice in choices[:-1])
        return [each.delta.content if chat else each.text for each in choices], choices[-1].finish_reason, last.usage

    return ask


async def test_text_and_usage(ask, backend):
    tokens = backend.served.encode_text("Good morning")
    backend.follows(Admitted(cached_tokens=1), Tokens(tokens[:1]), Tokens([*tokens[1:], END], "stop"))
    texts, finish, usage = await ask()
    prompt = len(backend.jobs[0].prompt)
    assert ("".join(texts), finish) == ("Good morning", "stop")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 3, prompt + 3)
    assert usage.prompt_tokens_details.cached_tokens == 1
    assert backend.closed == 1


async def test_short_limits(ask, backend):
    backend.says("one two three four")
    for limit, expected in enumerate(["", "one", "one two", "one two three"]):
        texts, finish, usage = await ask(max_tokens=limit)
        assert ("".join(texts), finish, usage.completion_tokens) == (expected, "length", limit)
    assert [job.max_tokens for job in backend.jobs] == [1, 2, 3]


async def test_first_token_ends_the_text(ask, backend):
    first, *_ = backend.says("one two")
    for fields in ({"stop": "one"}, {"extra_body": {"stop_token_ids": [first]}}):
        texts, finish, usage = await ask(**fields)
        assert (texts, finish, usage.completion_tokens) == ([""], "stop", 1)


async def test_every_substring_as_stop(ask, backend):
    text = "aab 🦩 aba"
    backend.says(text)
    for stop in {text[start:end] for end in range(len(text) + 1) for start in range(end)}:
        texts, finish, _ = await ask(stop=stop)
        assert ("".join(texts), finish) == (text[: text.index(stop)], "stop")


async def test_near_match_is_flushed(ask, backend):
    backend.says("one two three")
    assert "".join((await ask(stop=["three!"]))[0]) == "one two three"
    texts, finish, _ = await ask(stop=["two three"], max_tokens=2)
    assert ("".join(texts), finish) == ("one two", "length")


async def test_stop_string_cancels_the_job_and_usage_ends_at_the_match(ask, backend):
    backend.follows(Admitted(0), Tokens(backend.served.encode_text("one two three four")), SILENCE)
    texts, finish, usage = await ask(stop=["four", "wo"])
    assert (texts, finish, usage.completion_tokens) == (["one t"], "stop", 2)
    assert backend.closed == 1


async def test_characters_split_across_tokens(ask, backend):
    text = "🦩🧑‍🚀 鬱蒼とした森"
    assert len(backend.says(text)) > len(text) + 1
    assert "".join((await ask())[0]) == text


async def test_one_chunk_per_event_and_the_role_comes_with_the_first(client, backend):
    tokens = backend.says("🦩!")
    stream = await client.chat.completions.create(model=NAME, messages=HELLO, stream=True)
    chunks = [chunk async for chunk in stream]
    assert [chunk.choices[0].delta.content for chunk in chunks] == [""] * (len(tokens) - 3) + ["🦩", "!", ""]
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(tokens) - 1)
    assert {chunk.id for chunk in chunks} == {f"chatcmpl-{backend.jobs[0].id}"}


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ([RequestError("worker_lost", "Gone")], "worker_lost"),
        ([KeyError("x")], "internal_error"),
        ([], "internal_error"),
    ],
)
async def test_failure_midway_is_never_a_normal_finish(ask, backend, ending, code):
    backend.follows(Admitted(0), Tokens([100]), *ending)
    with pytest.raises(openai.APIError) as caught:
        await ask()
    assert caught.value.code == code
    await until(lambda: backend.closed == 1)


async def test_rejection_before_admission_has_its_status(ask, backend):
    backend.follows(0.02, RequestError("overloaded", "Busy"))
    with pytest.raises(openai.RateLimitError) as caught:
        await ask()
    assert caught.value.response.headers["retry-after"] == "1"


async def test_models(client):
    (model,) = (await client.models.list()).data
    assert (model.id, model.max_model_len) == (NAME, CONTEXT)
    with pytest.raises(openai.NotFoundError, match=NAME) as caught:
        await client.completions.create(model="other", prompt="Hi", stream=True)
    assert caught.value.code == "model_not_found"
