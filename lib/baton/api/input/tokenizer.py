"""Loads a checkpoint's tokenizer.

tokenizer.json is what the model was trained with, so it decides how text is split, whichever class of transformers the
checkpoint names. The files beside it may add tokens and name the special ones. A class matters only for a checkpoint
that has vocab.json and merges.txt, or a tiktoken vocabulary, instead.
"""

import hashlib
import json
import os
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from baton.api.input.model_files import Files, read_json, read_text
from baton.api.input.tiktoken_vocabulary import TEKKEN, TIKTOKEN, read_tekken, read_tiktoken
from baton.protocol.model_card import ModelCard
from baton.utils.errors import BatonError

Settings = dict[str, Any]

TOKENS_PER_CUT = 64  # a generous bound on the tokens that cutting a text can add or change
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_END_OF_TEXT = "<|endoftext|>"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The special tokens of a class, where the files name none and the vocabulary has them.
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], _END_OF_TEXT),
    "Qwen2Tokenizer": dict.fromkeys(["eos_token", "unk_token", "pad_token"], _END_OF_TEXT),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}


def load_tokenizer(files: Files) -> tuple[Tokenizer, dict[str, str]]:
    """Return the tokenizer, and its special tokens by name (`bos_token` and so on)."""
    # Texts come one at a time. The library would pass each to its thread pool, whose threads then spin.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    tokenizer = _read_vocabulary(files)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    try:
        return tokenizer, _apply_settings(tokenizer, files)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        names = filter(files.__contains__, ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"))
        raise BatonError(f"Bad tokenizer setting in {' or '.join(names)}: {error!r}") from None


def encode_ids(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch form releases the GIL.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids


def vocabulary_digest(tokenizer: Tokenizer) -> str:
    """A hash that is equal for tokenizers whose token ids mean the same."""
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()


def end_tokens(card: ModelCard, tokenizer: Tokenizer, special_tokens: dict[str, str]) -> set[int]:
    """The EOS tokens of the card and of the tokenizer. The API and a worker's grammars must agree on them."""
    eos = tokenizer.token_to_id(special_tokens["eos_token"]) if "eos_token" in special_tokens else None
    return {*card.end_tokens} if eos is None else {*card.end_tokens, eos}


def _vocabulary_file(files: Files) -> str:
    if "tokenizer.json" not in files and {"vocab.json", "merges.txt"} <= files.keys():
        return "vocab.json"
    if name := next(filter(files.__contains__, ("tokenizer.json", TEKKEN, TIKTOKEN)), None):
        return name
    raise BatonError(f"The model has no tokenizer.json, nor vocab.json with merges.txt, {TEKKEN} or {TIKTOKEN}")


def _read_vocabulary(files: Files) -> Tokenizer:
    name = _vocabulary_file(files)
    try:
        if name == "tokenizer.json":
            return Tokenizer.from_str(read_text(files, name))
        if name != "vocab.json":
            return read_tekken(files) if name == TEKKEN else read_tiktoken(files)
        lines = (line.removesuffix("\r") for line in read_text(files, "merges.txt").split("\n"))
        merges: list[Any] = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
        return Tokenizer(models.BPE(read_json(files, name), merges))
    except Exception as error:  # the library raises nothing more specific
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise BatonError(f"Cannot load {name}{' and merges.txt' * (name == 'vocab.json')}: {reason}") from None


def _apply_settings(tokenizer: Tokenizer, files: Files) -> dict[str, str]:
    settings = read_json(files, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # the older layout
        settings |= read_json(files, "special_tokens_map.json")
    class_name, source = _class_name(settings, files), _vocabulary_file(files)
    defaults = _DEFAULT_TOKENS.get("LlamaTokenizer" if source == TEKKEN else class_name, {})
    settings = {name: token for name, token in defaults.items() if tokenizer.token_to_id(token) is not None} | settings
    if source == "vocab.json":
        _set_pipeline(tokenizer, class_name, bool(settings.get("add_prefix_space")))
    elif class_name == "BertTokenizer" and isinstance(normalizer := tokenizer.normalizer, normalizers.BertNormalizer):
        # These are the checkpoint's own settings, which transformers applied while it was trained.
        normalizer.lowercase = settings.get("do_lower_case", normalizer.lowercase)
        normalizer.strip_accents = settings.get("strip_accents", normalizer.strip_accents)
    elif class_name == "LlamaTokenizer" and isinstance(decoder := tokenizer.decoder, decoders.Metaspace):
        # This decodes to the same text, but it also joins byte tokens, and llguidance can read it.
        strip = [decoders.Strip(" ", left=1)] if decoder.prepend_scheme != "never" else []
        spaces = decoders.Replace(decoder.replacement, " ")
        tokenizer.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse(), *strip])

    named = _add_tokens(tokenizer, settings, files)
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    if source == "vocab.json":  # the other files have a post-processor, which overrules these two settings
        start, end = (
            [named[f"{at}_token"]] if settings.get(f"add_{at}_token") and f"{at}_token" in named else []
            for at in ("bos", "eos")
        )
        ids = [(token, tokenizer.token_to_id(token)) for token in {*start, *end}]
        tokenizer.post_processor = processors.TemplateProcessing(single=[*start, "$A", *end], special_tokens=ids)
    return named


def _set_pipeline(tokenizer: Tokenizer, class_name: str, add_prefix_space: bool) -> None:
    """Split text as the class that reads vocab.json would."""
    tokenizer.decoder = decoders.ByteLevel()
    if class_name == "GPT2Tokenizer":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    elif class_name == "Qwen2Tokenizer":
        to_words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence([to_words, to_bytes])
    else:
        raise BatonError("There is no tokenizer.json, and tokenizer_config.json names no class for vocab.json")


def _class_name(settings: Settings, files: Files) -> str:
    config = read_json(files, "config.json")
    model_type = config.get("model_type")
    declared = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
    return "Qwen2Tokenizer" if model_type == "qwen2" or (model_type == "qwen3" and not declared) else declared


def _token(saved: str | Settings, **flags: bool) -> AddedToken:
    if isinstance(saved, str):
        return AddedToken(saved, **flags)
    return AddedToken(saved["content"], **{flag: saved[flag] for flag in _TOKEN_FLAGS if flag in saved} | flags)


def _add_tokens(tokenizer: Tokenizer, settings: Settings, files: Files) -> dict[str, str]:
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    by_name = dict.fromkeys(_NAMED_TOKENS) | settings | (extra if isinstance(extra, dict) else {})
    named = {
        name: _token(saved, special=True)
        for name, saved in by_name.items()
        if name.endswith("_token") and saved and isinstance(saved, str | dict)
    }
    special = [*named.values(), *(_token(saved, special=True) for saved in extra if isinstance(extra, list))]

    if "added_tokens_decoder" in settings:
        listed = {int(index): _token(saved) for index, saved in settings["added_tokens_decoder"].items()}
    else:
        texts = {token.content for token in special}
        added = read_json(files, "added_tokens.json")
        listed = {index: _token(text, special=text in texts) for text, index in added.items()}
        listed |= tokenizer.get_added_tokens_decoder()
    for token in listed.values():
        token.special |= any(token.content == other.content for other in named.values())
    tokenizer.add_tokens([listed[index] for index in sorted(listed)])
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([token for token in special if token.content not in known])
    return {name: token.content for name, token in named.items()}
