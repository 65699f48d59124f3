"""Keeps a client's text from being tokenized as control tokens, such as `<|im_start|>`.

A template mixes its own text with the client's. So before it runs, `escape` puts a mark after each of the client's
characters that could start a control token. Whatever the template then trims, removes or joins, the control tokens in
its output are its own. The mark is plain ASCII, so that it survives `tojson`, and it is removed before tokenizing.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from baton.api.input.tokenizer import encode_ids
from baton.api.output.parsers.formats import END_THINK, THINK

_ESCAPE = "~^"
_MARK, _LITERAL = f"{_ESCAPE}0", f"{_ESCAPE}1"  # the second stands for the client's own `~^`
_TAG = re.compile(r"<[^<>\s]{1,64}>|\[[^\[\]\s]{1,64}\]")


def unescape(text: str) -> str:
    return text.replace(_MARK, "").replace(_LITERAL, _ESCAPE)


def escaped_tag(tag: str) -> str:
    return tag[0] + _MARK + tag[1:]


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, template: str, reserved: Collection[int], unknown: str | None) -> None:
        """`reserved` are control tokens whatever they look like, and `unknown` is the tokenizer's `unk_token`."""
        self._tokenizer, self._unknown = tokenizer, unknown
        added = tokenizer.get_added_tokens_decoder()
        self._tokens: dict[str, int] = {
            token.content: index
            for index, token in added.items()
            if not (token.special and tokenizer.encode_special_tokens)
            and (token.special or index in reserved or _is_markup(token.content, template))
        }
        # A mark falls inside a token, unless that is one character long.
        self._pattern = re.compile(f"{_any_of(self._tokens)}(?!{re.escape(_MARK)})")
        # A template may search a message for a tag of its own. Tags that are not tokens are left unescaped for it.
        tags = {tag for tag in _TAG.findall(template) if not self._pattern.search(tag)} - {THINK, END_THINK}
        self._starts = _token_starts([*self._tokens, THINK], tags)
        # A normalizer can turn other text into one of these control tokens, as NFKC does with full-width brackets.
        self._normalized = {
            index for index in self._tokens.values() if tokenizer.normalizer and added[index].normalized
        }

    def escape(self, text: str) -> str:
        text = text.replace(_ESCAPE, _LITERAL)
        return self._starts.sub(rf"\g<0>{_MARK}", text) if self._starts.search(text) else text

    def escape_json(self, value: Any) -> Any:
        """Escape every string in it, keys too."""
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape_json(each) for key, each in value.items()}
        return [self.escape_json(each) for each in value] if isinstance(value, list) else value

    def encode(self, escaped: str, add_special_tokens: bool) -> list[int]:
        """Tokenize a rendered prompt. The result is the tokenizer's own, unless the client wrote a control token."""
        text = unescape(escaped)
        if len(text) == len(escaped) or self._pattern.findall(text) == self._pattern.findall(escaped):
            ids = encode_ids(self._tokenizer, text, add_special_tokens)
            if not self._normalized or not self._has_extra(ids, escaped):
                return ids
        return self._renamed.encode(unescape(self._pattern.sub(self._renamed.name_of, escaped)), add_special_tokens)

    def _has_extra(self, ids: list[int], escaped: str) -> bool:
        written = sum(self._tokens[token] in self._normalized for token in self._pattern.findall(escaped))
        return sum(map(self._normalized.__contains__, ids)) > written

    @cached_property
    def _renamed(self) -> "_RenamedTokenizer":
        return _RenamedTokenizer(self._tokenizer, self._tokens, self._unknown)


class _RenamedTokenizer:
    """A copy of the tokenizer in which control tokens have secret names, so that their usual names are plain text."""

    def __init__(self, original: Tokenizer, control: dict[str, int], unknown: str | None) -> None:
        secret = secrets.token_hex(12)
        self._names = {content: f"{secret}{index}." for content, index in control.items()}
        self._tokenizer = tokenizer = Tokenizer(original.model)  # which is shared, not copied
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            if (value := getattr(original, step)) is not None:
                setattr(tokenizer, step, value)
        tokenizer.encode_special_tokens = original.encode_special_tokens
        added = {
            index: AddedToken(self._names[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if token.content in control
            else token
            for index, token in original.get_added_tokens_decoder().items()
        }
        tokenizer.add_tokens(list(added.values()))
        # A Unigram or WordLevel model would find a control token in its own vocabulary, so that is split up.
        self._originals = {
            index: [piece.id for char in content for piece in original.model.tokenize(char)]
            for content, index in control.items()
            if content != unknown and original.model.token_to_id(content) == index
        }
        new_ids = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
        self._originals |= {new_ids[token.content]: [index] for index, token in added.items()}

    def name_of(self, token: re.Match[str]) -> str:
        return self._names[token[0]]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = []
        for index, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            ids += (index,) if is_added else self._originals.get(index, (index,))
        return ids


def _is_markup(token: str, template: str) -> bool:
    """Qwen's `<tool_response>` and DeepSeek's roles are control tokens but not special. Gemma's `<table>` is text."""
    return bool(_TAG.fullmatch(token)) and (token in template or token[1] in "|\uff5c" or token in (THINK, END_THINK))


def _token_starts(tokens: Iterable[str], exempt: Collection[str]) -> re.Pattern[str]:
    """Match each character that gets a mark. A letter, digit or space gets one only before the rest of a token."""
    choices = []
    for first, group in groupby(sorted(tokens), lambda token: token[0]):
        if first.isalnum() or first.isspace() or first in _ESCAPE:
            choices.append(f"{re.escape(first)}(?={_any_of(token[1:] for token in group)})")
        else:
            choices.append(f"{re.escape(first)}(?!{_any_of(tag[1:] for tag in exempt if tag[0] == first)})")
    return re.compile("|".join(choices))


def _any_of(texts: Iterable[str]) -> str:
    """A regex that matches the longest of the texts. It is shaped as a trie, as a vocabulary may have thousands."""
    ordered = sorted(texts)
    if len(ordered) < 2:
        return re.escape(ordered[0]) if ordered else "(?!)"
    groups = groupby(filter(None, ordered), lambda text: text[0])
    branches = "|".join(re.escape(first) + _any_of(text[1:] for text in group) for first, group in groups)
    return f"(?:{branches})" + ("" if ordered[0] else "?")
