"""Tokenizes pooling inputs. A long input is rejected, or on request truncated as in sentence-transformers."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer

from baton.api.errors import invalid
from baton.api.input.chat_template.control_tokens import ControlTokens
from baton.api.input.fields import check_ids
from baton.api.input.model_files import read_json
from baton.api.input.tokenizer import TOKENS_PER_CUT, encode_ids
from baton.api.pooling.settings import read_settings
from baton.config.hf_config import is_encoder
from baton.protocol.model_card import ModelCard
from baton.utils.errors import BatonError, RequestError

TRUNCATE = "truncate_prompt_tokens"
_CHARACTERS_PER_TOKEN = 16  # a generous bound, used to tokenize only the part of a long text that is kept


class EncodedInput(NamedTuple):
    tokens: list[int]
    second: int = 0  # how many tokens have the second token type, as in PoolingInput


class _SpecialTokens(NamedTuple):
    """The special tokens that the tokenizer puts before, between and after its one or two texts."""

    runs: list[list[int]]
    second_type: int | None  # how many of them have the second text's token type, or None if there are no types

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))


_NO_SPECIAL_TOKENS = _SpecialTokens([[], []], None)


class PoolingTokenizer:
    """`truncate` is the request's `truncate_prompt_tokens`: how many tokens to keep, or -1 for the model's limit."""

    def __init__(self, card: ModelCard, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._vocab_size, reranks = tokenizer, card.vocab_size, "rerank" in card.tasks
        unknown = getattr(tokenizer.model, "unk_token", "<unk>")  # a Unigram model does not name its own
        # A document must not forge a pair's separator. A text to embed is not escaped, like a completion's prompt.
        self._control = ControlTokens(tokenizer, "", (), unknown) if reranks else None
        self.is_encoder = is_encoder(read_json(card.files, "config.json"))
        # A decoder's step ends by sampling a token, which takes one position.
        self.settings = read_settings(card.files, card.context_tokens - (not self.is_encoder))
        self._special = self._special_tokens("a", "b" if reranks else None)
        if self.settings.max_tokens <= self._special.size + 1:
            raise BatonError(f"An input may have {self.settings.max_tokens} tokens, which leaves none for text")

    def single(self, given: str | list[int], truncate: int | None, param: str, number: int) -> EncodedInput:
        """Token ids get no special tokens added. If they have the usual ones already, truncation keeps those."""
        special = self._special
        if isinstance(given, str):
            tokens = self._encode(self.settings.prefix + given)
        else:
            check_ids(given, self._vocab_size, param)
            before, after = special.runs
            tokens = given[len(before) : len(given) - len(after)]
            if before + tokens + after != given:
                tokens, special = given, _NO_SPECIAL_TOKENS
        before, after = special.runs
        kept = self._kept_length(len(tokens), special, truncate, param, number)
        return EncodedInput(before + self._truncate(tokens, kept) + after)

    def pairs(
        self, query: str, documents: Iterable[str], max_document_tokens: int | None, truncate: int | None
    ) -> Iterable[EncodedInput]:
        special, first = self._special, self._encode(self.settings.prefix + query)
        before, between, after = special.runs
        for number, document in enumerate(documents):
            second = self._encode(document)
            second = self._truncate(second, max_document_tokens or len(second))
            budget = self._kept_length(len(first) + len(second), special, truncate, "documents", number)
            kept = truncate_pair(len(first), len(second), budget)
            tokens = before + self._truncate(first, kept[0]) + between + self._truncate(second, kept[1]) + after
            yield EncodedInput(tokens, 0 if special.second_type is None else kept[1] + special.second_type)

    def _special_tokens(self, first: str, second: str | None) -> _SpecialTokens:
        sample = self._tokenizer.encode(first, second)
        runs: list[list[int]] = [[]]
        for sequence, run in groupby(zip(sample.sequence_ids, sample.ids, strict=True), lambda each: each[0]):
            if sequence is None:
                runs[-1] += (token for _, token in run)
            else:
                runs.append([])
        if len(runs) != (3 if second else 2):
            raise BatonError("The tokenizer makes no tokens of plain text")
        types = zip(sample.type_ids, sample.sequence_ids, strict=True)
        second_type = sum(type_id and sequence is None for type_id, sequence in types)
        return _SpecialTokens(runs, second_type if any(sample.type_ids) else None)

    def _kept_length(self, count: int, special: _SpecialTokens, truncate: int | None, param: str, number: int) -> int:
        """How many of an input's `count` text tokens are kept. `param` and `number` name the input in an error."""
        limit = self.settings.max_tokens
        if truncate:
            if (budget := (limit if truncate < 0 else truncate) - special.size) < len(special.runs) - 1:
                raise invalid(TRUNCATE, f"it leaves no token for text beside the {special.size} special tokens")
            count = min(count, budget)
        if count + special.size > limit:
            location = f"{param}[{number}]" + (" with the query" if param == "documents" else "")
            message = (
                f"This model's maximum context length is {limit} tokens, and {location} has more. "
                f"Shorten it, or set {TRUNCATE} to -1 to truncate it to that length."
            )
            raise RequestError("context_length_exceeded", message, param)
        return count

    def _encode(self, text: str) -> list[int]:
        """Tokenize the text, but of a long text only enough to exceed the limit."""
        enough = self.settings.max_tokens + TOKENS_PER_CUT
        length = enough * _CHARACTERS_PER_TOKEN
        while True:
            part = text[-length:] if self.settings.truncates_left else text[:length]
            part = part.lower() if self.settings.lower_case else part
            if control := self._control:
                tokens = control.encode(control.escape(part), False)
            else:
                tokens = encode_ids(self._tokenizer, part, False)
            if len(tokens) >= enough or length >= len(text):
                return tokens
            length *= 4

    def _truncate(self, tokens: list[int], count: int) -> list[int]:
        return tokens[max(0, len(tokens) - count) :] if self.settings.truncates_left else tokens[:count]


def truncate_pair(first: int, second: int, budget: int) -> Sequence[int]:
    """How many tokens each text of a pair keeps. The longer text is truncated first, and gets any odd token."""
    shorter = min(first, second, budget // 2)
    longer = min(max(first, second), budget - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
