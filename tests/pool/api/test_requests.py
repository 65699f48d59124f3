"""What clients ask for, through a real pool, against transformers. The model's tokens are bytes."""

import asyncio
import json
import math

import openai
import pytest
from transformers import AutoTokenizer

from tests.api.replies import ask, ask_both_ways
from tests.support.checkpoints import END_TOKEN, TINY, reference_logprobs, reference_tokens, tiny_checkpoint
from tests.support.pool import fetch, prompt, running_pool

CONTEXT = 384
GREEDY = {"temperature": 0, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module")
def shared_pool(model, tmp_path_factory):
    with running_pool(model, tmp_path_factory.mktemp("logs"), transport="tcp", page_size=16, forked=True) as pool:
        yield pool


@pytest.fixture
def pool(shared_pool):
    yield shared_pool
    shared_pool.wait_until_clean()


@pytest.fixture
async def client(pool):
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    url = f"{pool.router.url}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct) as client:
        yield client


def scores_of(model, tokens, start):
    table = reference_logprobs(model, tokens)
    return pytest.approx([table[at - 1, tokens[at]].item() for at in range(start, len(tokens))], abs=1e-3)


def text_of(tokenizer, tokens):
    return tokenizer.decode(tokens, skip_special_tokens=True)


async def counted(read, expected):
    """Workers report their counters a moment after the answer."""
    async with asyncio.timeout(20):
        while read() < expected:
            await asyncio.sleep(0.02)
    return read()


@pytest.mark.parametrize("limit", [1, 2, 3])
@pytest.mark.parametrize("chat", [False, True])
async def test_short_outputs(client, model, tokenizer, limit, chat):
    tokens = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True).input_ids
    fields = {"messages": HELLO, "logprobs": True, "top_logprobs": 2} if chat else {"prompt": tokens, "logprobs": 2}
    expected = reference_tokens(model, tokens, limit)
    best = reference_logprobs(model, tokens + expected)[len(tokens) - 1 : -1].topk(2).values
    for stream in (False, True):
        reply = await ask(client, stream, max_tokens=limit, **GREEDY, **fields)
        (choice,) = reply.choices
        assert (choice.text, choice.finish) == (text_of(tokenizer, expected), "length")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(tokens), limit)
        assert choice.logprobs == scores_of(model, tokens + expected, len(tokens))
        assert [logprob for top in choice.top for logprob in top.values()] == pytest.approx(
            best.flatten().tolist(), abs=1e-3
        )


@pytest.mark.parametrize("stream", [False, True])
async def test_first_token_ends_the_text_or_matches_a_stop_string(client, model, tokenizer, stream):
    tokens = prompt(20, seed=1)
    for first, fields in [(END_TOKEN, {}), (*tokenizer("x").input_ids, {"stop": "x"})]:
        reply = await ask(client, stream, prompt=tokens, logprobs=0, logit_bias={first: 100}, **fields)
        (choice,) = reply.choices
        assert (choice.text, choice.finish, reply.usage.completion_tokens) == ("", "stop", 1)
        assert choice.logprobs == scores_of(model, [*tokens, first], len(tokens))


@pytest.mark.parametrize(("count", "n"), [(1, 4), (2, 3)])
async def test_every_choice_has_its_index_and_each_prompt_moves_once(client, pool, model, tokenizer, count, n):
    prompts = [prompt(33, seed=100 * n + number) for number in range(count)]
    before = pool.moved_bytes()
    reply = await ask(client, prompt=prompts, n=n, max_tokens=6, **GREEDY)
    expected = [text_of(tokenizer, reference_tokens(model, each, 6)) for each in prompts for _ in range(n)]
    assert [choice.text for choice in reply.choices] == expected
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (33 * count, 6 * count * n)
    per_token = 2 * 4 * TINY["num_hidden_layers"] * TINY["num_key_value_heads"] * TINY["head_dim"]
    assert await counted(pool.moved_bytes, before + 32 * per_token * count) == before + 32 * per_token * count


async def test_sampled_choices_differ_and_a_stop_string_cuts_only_those_that_have_it(client, tokenizer):
    letters = dict.fromkeys(tokenizer("abcdefgh").input_ids, 100)
    fields = {"prompt": "Hi", "n": 4, "seed": 7, "temperature": 3, "max_tokens": 24, "logit_bias": letters}
    texts = [choice.text for choice in (await ask_both_ways(client, **fields)).choices]
    stop = texts[1][4:9]
    assert len(set(texts)) == 4 and not all(stop in text for text in texts)
    reply = await ask_both_ways(client, stop=stop, **fields)
    assert [(each.text, each.finish) for each in reply.choices] == [
        (text.partition(stop)[0], "stop" if stop in text else "length") for text in texts
    ]


async def test_each_substring_of_an_output_stops_it(client, tokenizer):
    fields = {"prompt": "Hi", "seed": 1, "temperature": 3, "max_tokens": 8}
    fields["logit_bias"] = dict.fromkeys(tokenizer("abc").input_ids, 100)
    text = (await ask(client, **fields)).choices[0].text
    for stop in {text[start:end] for end in range(1, 9) for start in range(end)} | {f"{text[-2:]}z"}:
        (choice,) = (await ask_both_ways(client, stop=stop, **fields)).choices
        assert (choice.text, choice.finish) == (text.partition(stop)[0], "stop" if stop in text else "length")


async def test_cached_tokens_are_the_shared_prefix_under_the_same_salt(client, pool):
    async def cached(tail, **salt):
        reply = await ask(client, prompt=prompt(64, seed=2) + prompt(20, seed=tail), max_tokens=1, **salt)
        return reply.usage.prompt_tokens_details.cached_tokens

    before = pool.moved_bytes()
    assert await cached(10) == 0
    await counted(pool.moved_bytes, before + 1)
    assert await cached(11) == 64
    salts = ["one", "two", "one", ""]
    assert [await cached(12 + number, cache_salt=salt) for number, salt in enumerate(salts)] == [0, 0, 64, 64]


async def test_bad_and_extreme_requests_leave_their_neighbours_unharmed(client, pool, model, tokenizer):
    def post(fields):
        status, body = fetch(f"{pool.router.url}/v1/completions", {"prompt": "Hi", "max_tokens": 8} | fields)
        return json.loads(body)["error"]["param"] if status == 400 else status

    refused = [{"prompt": each} for each in ([TINY["vocab_size"]], [-1], "", "\ud800")] + [{"temperature": math.nan}]
    extreme = [
        {"temperature": 100, "top_p": 1e-300, "min_p": 1, "top_k": 10**30},
        {"temperature": 1e-5, "repetition_penalty": 0.01, "frequency_penalty": -2, "logprobs": 20},
        {"logit_bias": dict.fromkeys(range(TINY["vocab_size"]), -100), "seed": -(2**63), "priority": 2**63 - 1},
    ]
    tokens = prompt(30, seed=3)
    neighbour = asyncio.create_task(ask(client, prompt=tokens, max_tokens=100, **GREEDY))
    outcomes = await asyncio.gather(*(asyncio.to_thread(post, fields) for fields in refused + extreme))
    assert outcomes == [name for fields in refused for name in fields] + [200] * len(extreme)
    assert (await neighbour).choices[0].text == text_of(tokenizer, reference_tokens(model, tokens, 100))


async def test_limits_are_honoured_clamped_or_left_to_the_end_token(client, model):
    async def written(**fields):
        reply = await ask(client, **fields)
        return reply.usage.completion_tokens, reply.choices[0].finish

    assert await written(messages=HELLO, max_completion_tokens=2, **GREEDY) == (2, "length")
    assert await written(prompt=prompt(CONTEXT - 5, seed=4), max_tokens=10**6, **GREEDY) == (5, "length")
    tokens = prompt(10, seed=5)
    expected = reference_tokens(model, tokens, 40)
    end = max(expected, key=expected.index)
    assert expected.index(end) > 16  # which is OpenAI's default limit
    assert await written(prompt=tokens, stop_token_ids=[end], **GREEDY) == (expected.index(end) + 1, "stop")


async def test_a_streamed_prompt_beyond_the_context_is_a_plain_400(client):
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {CONTEXT} tokens") as caught:
        await client.completions.create(model="model", prompt="a" * CONTEXT, stream=True)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("limit", [1, 0])
async def test_a_batch_has_the_same_prompt_logprobs_cold_and_warm(client, pool, model, limit):
    prompts = [prompt(length, seed=200 + length + 1000 * limit) for length in (1, 2, 17, 70)]
    fields = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": limit, **GREEDY}
    before = pool.moved_bytes()
    replies = [await ask(client, **fields)]
    await counted(pool.moved_bytes, before + 1)
    assert (await ask(client, prompt=prompts[-1], max_tokens=1)).usage.prompt_tokens_details.cached_tokens == 64
    replies += [await ask(client, stream, **fields) for stream in (False, True)]
    for reply in replies:
        for each, choice in zip(prompts, reply.choices, strict=True):
            tokens = each + reference_tokens(model, each, 1)[:limit]
            assert (len(choice.tokens), choice.logprobs[0], choice.top[0]) == (len(tokens), None, None)
            assert choice.logprobs[1:] == scores_of(model, tokens, 1)
            best = reference_logprobs(model, tokens)[:-1].max(-1).values.tolist()
            assert [max(top.values()) for top in choice.top[1:]] == pytest.approx(best, abs=1e-3)


async def test_a_request_id_leads_to_the_routers_log_line(client, pool):
    await client.completions.create(model="model", prompt="Hi", max_tokens=1, extra_headers={"X-Request-Id": "find-me"})
    assert await counted(lambda: pool.router.log().count(" find-me-"), 1) == 1
