"""A SentencePiece decoder drops the first space of a text, and a grammar counts it."""

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from baton.api.model import ServedModel
from baton.api.openai.protocol import ChatRequest, CompletionRequest
from baton.engine.structured_output.manager import StructuredOutputManager
from baton.protocol.job import Admitted, Tokens
from baton.protocol.model_card import ModelCard
from baton.worker.core.grammar_tokenizer import grammar_tokenizer
from tests.api.scripted import END, NAME, ScriptedBackend
from tests.api.turns import CITY, HI, TOOLS, tool
from tests.support.scheduling import Bench
from tests.support.structured_output import run_until_idle
from tests.support.templates import HERMES, QWEN3

MERGES = [("▁", "▁"), ("▁▁", "▁"), ("p", "a"), ("s", "s"), ("pa", "ss"), ("▁", "pass")]
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁pas", *map("".join, MERGES)]


def model_with(template, prefixed_by):
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(vocabulary, MERGES, byte_fallback=True))
    tokenizer.add_special_tokens(PIECES[:3])
    if prefixed_by == "normalizer":  # as Llama 2's is
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Metaspace() if prefixed_by == "metaspace alone" else decoders.Sequence(steps)
    sizes = {"context_tokens": 4096, "vocab_size": len(PIECES), "end_tokens": [END]}
    files = {"tokenizer.json": tokenizer.to_str()}
    return ServedModel(ModelCard(name=NAME, fingerprint="abc", files=files, chat_template=template, **sizes))


def guided_tokens(model, job):
    def grammars(inbox):
        return StructuredOutputManager(inbox, lambda: grammar_tokenizer(model.card), len(PIECES))

    bench = Bench(batch=64, grammars=grammars)
    sequence = bench.add([1, 2, 3], 30, grammar=job.grammar, end_tokens=[END])
    run_until_idle(bench.engine)
    return bench.tokens(sequence)


async def text_of(model, request, write):
    backend = ScriptedBackend(model)
    backend.script = lambda job: [Admitted(0), Tokens(write(job), "stop")]
    (choice,) = await request.create_output("id", model).collect(backend, 0)
    return choice.text


@pytest.mark.parametrize("prefixed_by", ["normalizer", "pre-tokenizer", "metaspace alone"])
@pytest.mark.parametrize("text", ["    pass", " pass", "pass!", " "])
async def test_constrained_output_matches_exactly(prefixed_by, text):
    model = model_with(HERMES, prefixed_by)
    for request in (ChatRequest(messages=HI, regex=text), CompletionRequest(prompt=[1], guided_choice=[text])):
        assert await text_of(model, request, lambda job: guided_tokens(model, job)) == text


@pytest.mark.parametrize(
    ("template", "fields", "text"),
    [
        (QWEN3, {"regex": " pass"}, " pass"),
        (HERMES, {"regex": " pass", "tools": TOOLS}, " pass"),
        (HERMES, {"tools": [tool("weather", CITY, strict=True)]}, "pass"),
        (HERMES, {}, "pass"),
    ],
    ids=["may reason", "may call", "only calls are constrained", "free"],
)
async def test_only_constrained_output_keeps_its_first_space(template, fields, text):
    request = ChatRequest.model_validate({"messages": HI} | fields)
    assert await text_of(model_with(template, "normalizer"), request, lambda _: [PIECES.index("▁pass"), END]) == text
