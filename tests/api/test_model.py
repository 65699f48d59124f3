"""Tokenizers and templates, saved in each way that transformers loads, against transformers on tokenizer.json."""

import itertools
import json
import random

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from baton.api.input.sampling_options import SamplingOptions
from baton.api.model import ServedModel
from baton.api.output.choice import decode_prompt_logprobs
from baton.api.output.detokenizer import Detokenizer, StopStringMatcher
from baton.api.output.processor import OutputProcessor, PromptState
from baton.protocol.job import Admitted, LogprobEntry, Tokens
from baton.utils.errors import BatonError, RequestError
from tests.api.scripted import ScriptedBackend, card_of, chat_prompt, model_of
from tests.support.tokenizing import reference_tokenizer

TEXTS = [
    "Hello the world, it's 2024!",
    "  a\n\n1.  12345 cafe\u0301 🦩 鬱\r\n",
    "<s>the<|im_start|> the</s> a <|endoftext|>b <new> c<other> d",
]
MESSAGES = [{"role": "system", "content": "a < b & café"}, {"role": "user", "content": TEXTS[1] + "<b> ~^0"}]
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
TEXTS_ONLY = "{% for m in messages %}{{ m.content }}{% endfor %}"
RICH_TEMPLATE = """\
{% set state = namespace(count=0) %}
{% for message in messages %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {% set state.count = state.count + 1 %}
    {% generation %}
{{ message | tojson }} {{ message | tojson(indent=2) }} <b>
    {% endgeneration %}
{% endfor %}
{{ state.count }} {{ strftime_now('%Y') }} {{ tools is none }} {{ add_generation_prompt }} {{ unk_token }}{{ nothing }}
"""
TOKENIZER, CONFIG = "tokenizer.json", "tokenizer_config.json"


@pytest.fixture(scope="module")
def byte_level(smollm):
    """SmolLM2's tokenizer, cut down to its first merges so that it loads quickly."""
    saved = json.loads((smollm / TOKENIZER).read_text())
    vocab = {token: index for token, index in saved["model"]["vocab"].items() if index < 2000}
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in saved["model"]["merges"])
    saved["model"] |= {"vocab": vocab, "merges": [pair for pair in pairs if {*pair, "".join(pair)} <= vocab.keys()]}
    config = json.loads((smollm / CONFIG).read_text())
    return {"config.json": {"model_type": "llama"}, TOKENIZER: saved, CONFIG: config}


@pytest.fixture(scope="module")
def sentencepiece():
    """A small tokenizer of Llama 2's form."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁the", "▁t", "he", "▁the"]
    vocab, merges = {name: index for index, name in enumerate(names)}, [("▁", "t"), ("h", "e"), ("▁t", "he")]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens([AddedToken(name, normalized=False) for name in names[:3]])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    return {"config.json": {"model_type": "llama"}, TOKENIZER: json.loads(tokenizer.to_str()), CONFIG: config}


def save(folder, files, edits=None):
    """An edit replaces a file's text, or is merged into its JSON. None deletes a file, and `...` a key."""
    for name, content in (files | (edits or {})).items():
        if isinstance(content, dict):
            content = json.dumps({key: value for key, value in (files.get(name, {}) | content).items() if value != ...})
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode())
    return folder


def without_tokenizer_json(files):
    model = files[TOKENIZER]["model"]
    merges = "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in model["merges"])
    return files | {TOKENIZER: None, "vocab.json": model["vocab"], "merges.txt": merges}


def assert_same_ids(folder):
    ours, theirs = ServedModel(card_of(folder, end_tokens=[])), reference_tokenizer(folder)
    for text in TEXTS:
        assert ours.encode_text(text) == theirs(text).input_ids
    assert chat_prompt(ours, MESSAGES) == theirs.apply_chat_template(MESSAGES, add_generation_prompt=True).input_ids
    assert ours.job([5], SamplingOptions(), "prompt").end_tokens == [theirs.eos_token_id]


def test_real_tokenizer(smollm):
    assert_same_ids(smollm)
    assert len(model_of(smollm).encode_text("\n\n1.")) == 3


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast"])
@pytest.mark.parametrize("family", ["byte_level", "sentencepiece"])
def test_tokenizer_json_wins_over_any_class(request, tmp_path, family, name, model_type):
    edits = {CONFIG: {"tokenizer_class": name, "add_prefix_space": True}, "config.json": {"model_type": model_type}}
    model = ServedModel(card_of(save(tmp_path, request.getfixturevalue(family), edits)))
    trained_with = Tokenizer.from_file(str(tmp_path / TOKENIZER))
    for text in TEXTS:
        assert model.encode_text(text) == trained_with.encode(text).ids


PLAIN_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}
OLD_LAYOUT = {"added_tokens_decoder": ..., "chat_template": TEMPLATE}
PADDING = {"strategy": {"Fixed": 99}, "direction": "Left", "pad_id": 2, "pad_type_id": 0, "pad_token": "<|im_end|>"}
TRUNCATION = {"max_length": 3, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
NAMED = [{"name": "tool_use", "template": "wrong"}, {"name": "default", "template": TEMPLATE}]
EDITS = {
    "plain class": {CONFIG: PLAIN_CLASS},
    "no class": {CONFIG: {"tokenizer_class": ...}},
    "qwen2": {"config.json": {"model_type": "qwen2"}},
    "qwen3": {"config.json": {"model_type": "qwen3"}, CONFIG: {"tokenizer_class": "Qwen2Tokenizer"}},
    "mistral": {"config.json": {"model_type": "mistral"}},
    "mislabelled as llama": {CONFIG: {"tokenizer_class": "LlamaTokenizerFast"}},
    "truncation and padding": {TOKENIZER: {"truncation": TRUNCATION, "padding": PADDING}},
    "add_bos_token": {CONFIG: {"add_bos_token": True, "add_eos_token": True}},
    "add_prefix_space": {CONFIG: {"add_prefix_space": True}},
    "split_special_tokens": {CONFIG: {"split_special_tokens": True}},
    "added in the config": {CONFIG: {"added_tokens_decoder": {"2000": {"content": "<new>", "lstrip": True}}}},
    "added in the config, plain class": {
        CONFIG: PLAIN_CLASS | {"added_tokens_decoder": {"2000": {"content": "<new>"}}}
    },
    "special in the config": {CONFIG: {"additional_special_tokens": ["<other>"], "pad_token": "<new>"}},
    "named extras": {
        CONFIG: {"extra_special_tokens": {"image_token": "<new>"}, "chat_template": "{{ image_token }}" + TEMPLATE}
    },
    "added_tokens.json": {CONFIG: OLD_LAYOUT, "added_tokens.json": {"<other>": 2001, "<new>": 2000}},
    "special_tokens_map.json": {CONFIG: OLD_LAYOUT, "special_tokens_map.json": {"eos_token": {"content": "<new>"}}},
    "outdated special_tokens_map.json": {"special_tokens_map.json": {"eos_token": "<new>"}},
    "template file": {"chat_template.jinja": RICH_TEMPLATE, "additional_chat_templates/rag.jinja": "wrong"},
    "template file with CRLF": {"chat_template.jinja": RICH_TEMPLATE.replace("\n", "\r\n")},
    "named templates": {CONFIG: {"chat_template": NAMED}},
}


@pytest.mark.parametrize("name", EDITS)
def test_byte_level_settings(tmp_path, byte_level, name):
    assert_same_ids(save(tmp_path, byte_level, EDITS[name]))


@pytest.mark.parametrize("name", ["qwen2", "add_bos_token", "add_prefix_space", "added_tokens.json", "template file"])
def test_vocabulary_and_merges_alone(tmp_path, byte_level, name):
    assert_same_ids(save(tmp_path, without_tokenizer_json(byte_level), EDITS[name]))


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("config", [{}, {"legacy": True}, {"add_prefix_space": False}, {"add_bos_token": False}])
def test_sentencepiece_settings(tmp_path, sentencepiece, model_type, config):
    assert_same_ids(save(tmp_path, sentencepiece, {CONFIG: config, "config.json": {"model_type": model_type}}))


def test_start_token_appears_once(tmp_path, sentencepiece):
    model = ServedModel(card_of(save(tmp_path, sentencepiece)))
    assert model.encode_text("the").count(1) == chat_prompt(model, MESSAGES[:1]).count(1) == 1


def test_bom_and_crlf_change_nothing(tmp_path, byte_level):
    card = card_of(save(tmp_path, without_tokenizer_json(byte_level), EDITS["template file"]))
    files = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in card.files.items()}
    from_windows = ServedModel(card_of(tmp_path, files=files))
    assert chat_prompt(from_windows, MESSAGES) == chat_prompt(ServedModel(card), MESSAGES)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (TOKENIZER, None),
        (TOKENIZER, '{"version": "1.'),
        (CONFIG, "[]"),
        (CONFIG, {"added_tokens_decoder": {"x": 1}}),
        (CONFIG, {"chat_template": 5}),
        ("chat_template.jinja", "{% for %}"),
        ("generation_config.json", "{"),
        ("generation_config.json", {"top_p": 7}),
    ],
)
def test_broken_file_is_named(tmp_path, byte_level, name, content):
    with pytest.raises(BatonError, match=name):
        ServedModel(card_of(save(tmp_path, byte_level, {name: content})))


def test_where_else_a_template_may_be(tmp_path, byte_level):
    save(tmp_path, byte_level, {CONFIG: {"chat_template": ...}})
    base = ServedModel(card_of(tmp_path))
    with pytest.raises(RequestError, match=r"chat_template\.jinja"):
        chat_prompt(base, MESSAGES)
    save(tmp_path, {"chat_template.json": {"chat_template": "theirs" + TEXTS_ONLY}})
    theirs, mine = ServedModel(card_of(tmp_path)), ServedModel(card_of(tmp_path, chat_template="mine" + TEXTS_ONLY))
    assert base.decode(chat_prompt(theirs, MESSAGES)).startswith("theirs")
    assert base.decode(chat_prompt(mine, MESSAGES)).startswith("mine")


@pytest.mark.parametrize(
    ("template", "reason"), [("{{ raise_exception('Take turns') }}", "Take turns"), ("{{ messages.pop() }}", "unsafe")]
)
def test_template_may_reject_but_not_mutate(tmp_path, byte_level, template, reason):
    with pytest.raises(RequestError, match=reason) as caught:
        chat_prompt(ServedModel(card_of(save(tmp_path, byte_level), chat_template=template)), MESSAGES)
    assert (caught.value.code, caught.value.param) == ("invalid_request", "messages")


def test_checkpoint_that_does_not_sample_is_greedy(tmp_path, byte_level):
    model = ServedModel(card_of(save(tmp_path, byte_level, {"generation_config.json": {"do_sample": False}})))
    assert model.job([5], SamplingOptions(), "prompt").sampling.temperature == 0
    assert model.job([5], SamplingOptions(temperature=1), "prompt").sampling.temperature == 1


@pytest.mark.parametrize(
    ("prompt", "continues", "text"),
    [("the", True, " the 🦩🦩 the"), ("the", False, "the 🦩🦩 the"), ("", True, "the 🦩🦩 the")],
)
async def test_sentencepiece_keeps_the_first_space_only_after_text(tmp_path, sentencepiece, prompt, continues, text):
    model = ServedModel(card_of(save(tmp_path, sentencepiece)))
    backend = ScriptedBackend(model)
    tokens = model.encode_text("the 🦩🦩 the")
    backend.follows(Admitted(0), Tokens(tokens, "length", scores=[LogprobEntry(-1.0, [])] * len(tokens)))
    answer = OutputProcessor(
        "id", model, [PromptState(model.job(model.encode_text(prompt), SamplingOptions(), "prompt"), [], continues)]
    )
    (choice,) = await answer.collect(backend, arrived=0)
    assert choice.text == b"".join(each.chosen.piece for each in choice.logprobs).decode() == text


@pytest.mark.parametrize("text", ["the the", "<s> the the"])
def test_offsets_in_an_echo_skip_a_start_token_only_if_it_is_spelled_out(tmp_path, sentencepiece, text):
    model = ServedModel(card_of(save(tmp_path, sentencepiece)))
    *_, last = decode_prompt_logprobs(model.pieces, model.encode_text("the the"), text, [])
    assert text[last.offset :] == " the"


def test_any_tokens_decode_as_the_tokenizer_decodes_them(smollm):
    reference, pieces, chance = Tokenizer.from_file(str(smollm / TOKENIZER)), model_of(smollm).pieces, random.Random(0)
    # The low ids are special tokens and single bytes; the highest here are unknown to the tokenizer.
    for tokens in [list(range(49200)), *(chance.choices(range(260), k=8) for _ in range(2000))]:
        detokenizer = Detokenizer(pieces, continues_text=False)
        assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == reference.decode(tokens)


def test_stop_strings_do_not_depend_on_how_the_text_is_divided():
    words = ["".join(letters) for size in (1, 2, 3) for letters in itertools.product("ab", repeat=size)]
    for pieces, stops in itertools.product(itertools.product(words, repeat=2), itertools.combinations(words[::-1], 2)):
        whole = "".join(pieces)
        prefixes = (whole[:end] for end in range(len(whole) + 1))
        cuts = (prefix.removesuffix(stop) for prefix in prefixes for stop in stops if prefix.endswith(stop))
        matcher = StopStringMatcher(stops)
        passed = [matcher.push(piece) for piece in pieces if not matcher.matched]
        assert "".join(passed) + matcher.flush() == next(cuts, whole)
