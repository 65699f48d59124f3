"""Fields that shape a prompt, and the tokenizer's own routes, against transformers."""

import pytest

from baton.api.model import ServedModel
from baton.api.openai.tokenize import MAX_TOKENS
from tests.api.replies import ask
from tests.api.scripted import CONTEXT, VOCAB, card_of
from tests.support.tokenizing import reference_tokenizer

TURNS = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "One, two, "}]
TRIMMING = "{{ mood }}{% for m in messages %}[{{ m.content | trim }}]{% endfor %}{{ '>' if add_generation_prompt }}"


@pytest.fixture(scope="module")
def reference(smollm):
    return reference_tokenizer(smollm)


@pytest.fixture
def post(http):
    async def post(path, **fields):
        async with http.post(path, json=fields) as reply:
            return await reply.json()

    return post


@pytest.mark.parametrize("template", [None, TRIMMING], ids=["its own", "trimming"])
async def test_chat_fields_give_the_prompt_that_transformers_gives(client, post, backend, smollm, reference, template):
    if template:
        backend.served = ServedModel(card_of(smollm, chat_template=template))
    for ours, theirs in [
        ({"add_generation_prompt": False}, {}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
        ({"continue_final_message": True, "add_generation_prompt": False}, {"continue_final_message": True}),
        ({"chat_template_kwargs": {"mood": "calm", "self": 1}}, {"mood": "calm", "add_generation_prompt": True}),
    ]:
        expected = reference.apply_chat_template(TURNS, chat_template=template, **theirs).input_ids
        await ask(client, messages=TURNS, **ours)
        assert backend.jobs[-1].prompt == (await post("/tokenize", messages=TURNS, **ours))["tokens"] == expected


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ],
)
async def test_fields_that_contradict_the_request_are_rejected(post, fields, param):
    assert (await post("/v1/chat/completions", messages=TURNS, **fields))["error"]["param"] == param


async def test_a_message_that_the_template_drops_cannot_be_continued(post, backend, smollm):
    backend.served = ServedModel(card_of(smollm, chat_template="{{ messages[0].content }}"))
    reply = await post("/v1/chat/completions", messages=TURNS, continue_final_message=True)
    assert reply["error"]["param"] == "continue_final_message"


async def test_add_special_tokens(client, backend, smollm):
    card = card_of(smollm, chat_template="{{ messages[0].content }}")
    del card.files["tokenizer.json"]
    card.files["tokenizer_config.json"] = card.files["tokenizer_config.json"].replace("{", '{"add_bos_token": true,', 1)
    backend.served = ServedModel(card)
    for route, by_default in [({"prompt": "Hi"}, True), ({"messages": [{"role": "user", "content": "Hi"}]}, False)]:
        for asked, added in [(None, by_default), (True, True), (False, False)]:
            await ask(client, add_special_tokens=asked, **route)
            assert backend.jobs[-1].prompt[:-1] == [1] * added


@pytest.mark.parametrize("text", ["", "<|im_start|>Hi 🦩\r\n", " a" * (CONTEXT + 1)], ids=["empty", "special", "long"])
async def test_tokenize_and_back(post, reference, text):
    tokens = reference(text).input_ids
    reply = await post("/tokenize", prompt=text, add_special_tokens=False)
    assert reply == {"tokens": tokens, "count": len(tokens), "max_model_len": CONTEXT}
    assert await post("/detokenize", tokens=tokens) == {"prompt": text}


async def test_tokenizer_routes_reject_by_name(post):
    for path, fields, param in [
        ("/tokenize", {"prompt": "Hi", "messages": TURNS}, "prompt"),
        ("/tokenize", {"messages": TURNS, "tools": [{"function": {"name": "f"}}]}, "tools"),
        ("/tokenize", {"messages": [{"role": "tool", "tool_calls": [{"name": "f"}]}]}, "messages.0"),
        ("/tokenize", {"prompt": "Hi", "model": "other"}, "model"),
        ("/detokenize", {"tokens": [VOCAB]}, "tokens"),
        ("/detokenize", {"tokens": [5] * (MAX_TOKENS + 1)}, "tokens"),
    ]:
        assert (await post(path, **fields))["error"]["param"] == param


async def test_tokenizer_info(http, reference):
    info = await (await http.get("/tokenizer_info")).json()
    assert info.pop("model_max_length") == CONTEXT
    assert info == {name: getattr(reference, name) for name in info}
    assert info["eos_token"]
