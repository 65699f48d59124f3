"""Checkpoints that have only tiktoken.model, as Kimi's, or only tekken.json, as some of Mistral's, against tiktoken."""

import base64
import json
import random
from types import SimpleNamespace

import pytest
import tiktoken
from llguidance import LLMatcher
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from baton.api.input.tiktoken_vocabulary import KIMI_WORDS
from baton.api.input.tokenizer import encode_ids, load_tokenizer
from baton.api.output.detokenizer import BYTE_OF
from baton.store.weights.checkpoint import read_checkpoint
from baton.utils.errors import BatonError
from baton.worker.core.grammar_tokenizer import grammar_tokenizer
from tests.support.folders import model_files, write_folder

WORDS = [
    "the",
    "There",
    "THEN",
    "'s",
    "'LL",
    "天气",
    "天",
    "ひらがな",
    "é",
    "e\u0301",
    "🦩",
    "12345",
    *" \n\t.,/(",
    "  ",
    "\r\n",
]
TEKKEN_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPECIAL, UNUSED = 30, 10


def texts(count):
    chance = random.Random(count)
    return ["".join(chance.choices(WORDS, k=30)) for _ in range(count)]


@pytest.fixture(scope="module")
def ranked():
    """Its tokens run across words, so the pattern that splits the text shows in the ids."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=list(BYTE_OF), show_progress=False)
    trained.train_from_iterator(texts(300), trainer)
    return [bytes(map(BYTE_OF.get, trained.id_to_token(index))) for index in range(700)]


def kimi_files(ranked, **settings):
    added = {"700": {"content": "[BOS]"}, "701": {"content": "[EOS]"}, "706": {"content": "<think>", "special": False}}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "eos_token": "[EOS]"}
    lines = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(ranked))
    return {"tiktoken.model": lines, "tokenizer_config.json": json.dumps(config | settings)}


def tekken_files(ranked, **fields):
    sizes = {"default_vocab_size": SPECIAL + len(ranked) - UNUSED, "default_num_special_tokens": SPECIAL}
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(ranked)]
    return {"tekken.json": json.dumps({"config": {"pattern": TEKKEN_WORDS, **sizes}, "vocab": vocab} | fields)}


def reference(ranked, pattern):
    ranks = {token: rank for rank, token in enumerate(ranked)}
    return tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


def test_kimis_vocabulary_gives_the_ids_that_tiktoken_gives(ranked):
    (tokenizer, named), theirs = load_tokenizer(kimi_files(ranked)), reference(ranked, KIMI_WORDS)
    for text in texts(200):
        assert (ids := encode_ids(tokenizer, text, True)) == theirs.encode(text)
        assert tokenizer.decode(ids) == text
    assert (encode_ids(tokenizer, "[BOS]<think>[EOS]", True), named) == ([700, 706, 701], {"eos_token": "[EOS]"})
    assert (tokenizer.decode([700, 703, 706]), tokenizer.get_vocab_size()) == ("<think>", 956)


def test_mistrals_vocabulary_gives_the_ids_that_tiktoken_gives_after_the_special_tokens(ranked):
    (tokenizer, named), theirs = load_tokenizer(tekken_files(ranked)), reference(ranked[:-UNUSED], TEKKEN_WORDS)
    for text in texts(200):
        assert (ids := encode_ids(tokenizer, text, True)) == [1, *(SPECIAL + rank for rank in theirs.encode(text))]
        assert tokenizer.decode(ids) == text
    assert (encode_ids(tokenizer, "[TOOL_CALLS]</s>", False), named["eos_token"]) == ([9, 2], "</s>")
    listed = [{"rank": rank, "token_str": name} for rank, name in enumerate(["<unk>", "<s>", "</s>", "[ARGS]"])]
    tokenizer, _ = load_tokenizer(tekken_files(ranked, special_tokens=listed))
    assert encode_ids(tokenizer, "[ARGS]<SPECIAL_9>", False) == [3, 9]


@pytest.mark.parametrize("files_of", [kimi_files, tekken_files])
def test_a_folder_with_no_other_tokenizer_is_read_and_takes_grammars(ranked, files_of, tmp_path):
    files = {name: text.encode() for name, text in files_of(ranked).items()}
    write_folder(tmp_path, model_files() | files | {"tokenizer.json": None})
    files = read_checkpoint(tmp_path).files
    vocabulary = grammar_tokenizer(SimpleNamespace(files=files, end_tokens=[], vocab_size=1000))
    matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_regex("There 天气"))
    assert matcher.consume_tokens(encode_ids(load_tokenizer(files)[0], "There 天气", False)) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("files_of", "reason"),
    [
        (lambda ranked: kimi_files(ranked, tokenizer_class="Other"), "tiktoken.model: .* Add a tokenizer.json"),
        (lambda ranked: kimi_files(ranked[:300]), "it has 300 tokens, .* the id 700"),
        (lambda ranked: kimi_files([*ranked[:-1], ranked[5]]), "a token twice"),
        (lambda ranked: kimi_files(ranked) | {"tiktoken.model": "IQ== 1"}, "do not count up"),
        (lambda ranked: kimi_files(ranked) | {"tiktoken.model": "<html>"}, "Cannot load tiktoken.model"),
        (lambda ranked: tekken_files(ranked[1:]), "tekken.json: some bytes have no token"),
        (lambda ranked: tekken_files(ranked, config={}), "tekken.json: it has no 'default_vocab_size'"),
        (lambda ranked: tekken_files(ranked, special_tokens=[{"rank": 30, "token_str": "<s>"}]), "cannot be 30"),
    ],
)
def test_a_bad_vocabulary_is_refused_with_the_cause(ranked, files_of, reason):
    with pytest.raises(BatonError, match=reason):
        load_tokenizer(files_of(ranked))
