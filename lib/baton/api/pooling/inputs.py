"""From texts and pairs to jobs. What is too long is refused, or on request cut as sentence-transformers cuts it."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer

from baton.api.errors import invalid
from baton.api.input.chat_template.control_tokens import ControlTokens
from baton.api.input.model_files import read_json
from baton.api.input.token_ids import check_ids
from baton.api.input.tokenizer import TOKENS_PER_CUT, encode_ids
from baton.api.pooling.settings import read_settings
from baton.config.hf_config import is_encoder
from baton.protocol.job import MAX_INPUTS, Job, PoolingInput
from baton.protocol.model_card import ModelCard
from baton.utils.errors import BatonError, RequestError

TRUNCATE = "truncate_prompt_tokens"
MAX_REQUEST_TOKENS = 2 << 20
JOB_TOKENS = 1024  # small enough that a large request spreads over the workers, and lets others in between
_CHARACTERS_PER_TOKEN = 16  # so many nearly always make more tokens than are kept


class Encoded(NamedTuple):
    tokens: list[int]
    second: int = 0  # as in PoolingInput


class InputLocation(NamedTuple):
    """Where an input stands in its request."""

    param: str
    number: int

    def __str__(self) -> str:
        return f"{self.param}[{self.number}]" + " with the query" * (self.param == "documents")


class _Frame(NamedTuple):
    """The special tokens around each of a tokenizer's one or two texts."""

    gaps: list[list[int]]
    typed: int | None  # if it gives the second text another type: how many special tokens have that too

    @property
    def size(self) -> int:
        return sum(map(len, self.gaps))


_NO_FRAME = _Frame([[], []], None)


class PoolingTokenizer:
    """Its `truncate` is a request's `truncate_prompt_tokens`: how many tokens to keep, or -1 for the model's limit."""

    def __init__(self, card: ModelCard, tokenizer: Tokenizer) -> None:
        self._card, self._tokenizer = card, tokenizer
        unknown = getattr(tokenizer.model, "unk_token", "<unk>")  # a Unigram model does not name its own
        # A document must not forge the boundary of a pair. A text to embed is raw, as a completion's prompt is.
        self._control = ControlTokens(tokenizer, "", (), unknown) if "rerank" in card.tasks else None
        self._packs = is_encoder(read_json(card.files, "config.json"))
        self._most_tokens = card.context_tokens - (not self._packs)  # a decoder's step ends with a draw
        self.settings = read_settings(card.files, self._most_tokens)
        if self.settings.max_tokens <= (self._pair if "rerank" in card.tasks else self._single).size + 1:
            raise BatonError(f"An input may have {self.settings.max_tokens} tokens, which leaves no room for text")

    def text(self, text: str, truncate: int | None, place: InputLocation) -> Encoded:
        return self._framed(self._encode(self.settings.prefix + text), self._single, truncate, place)

    def ids(self, tokens: list[int], truncate: int | None, place: InputLocation) -> Encoded:
        """No special token is added. A cut keeps those that the tokenizer would have put around a text."""
        check_ids(tokens, self._card.vocab_size, place.param)
        before, after = self._single.gaps
        inner = tokens[len(before) : len(tokens) - len(after)]
        if before + inner + after == tokens:
            return self._framed(inner, self._single, truncate, place)
        return self._framed(tokens, _NO_FRAME, truncate, place)

    def pairs(
        self, query: str, documents: Iterable[str], most_of_document: int | None, truncate: int | None
    ) -> Iterable[Encoded]:
        frame, first = self._pair, self._encode(self.settings.prefix + query)
        before, between, after = frame.gaps
        for number, document in enumerate(documents):
            second = self._encode(document)
            second = self._cut(second, most_of_document or len(second))
            count = len(first) + len(second)
            kept = truncate_pair(
                len(first), len(second), self._kept(count, frame, truncate, InputLocation("documents", number))
            )
            tokens = before + self._cut(first, kept[0]) + between + self._cut(second, kept[1]) + after
            yield Encoded(tokens, 0 if frame.typed is None else kept[1] + frame.typed)

    def jobs(self, inputs: Iterable[Encoded], param: str) -> list[Job]:
        """Given a generator, no more is tokenised once the request is too large."""
        jobs: list[Job] = []
        total = 0
        for tokens, second in inputs:
            if not tokens:
                raise invalid(param, "one of its texts gives no tokens")
            if (total := total + len(tokens)) > MAX_REQUEST_TOKENS:
                raise invalid(param, f"a request may have at most {MAX_REQUEST_TOKENS} tokens in all")
            last = jobs[-1] if jobs and self._packs else None
            if not last or len(last.inputs) == MAX_INPUTS or len(last.prompt) + len(tokens) > JOB_TOKENS:
                jobs.append(self._new_job())
            jobs[-1].prompt += tokens
            jobs[-1].inputs.append(PoolingInput(len(tokens), second))
        return jobs

    def _new_job(self) -> Job:
        card = self._card
        pooling = self.settings.pooling if "embed" in card.tasks else []
        return Job(
            id="",
            fingerprint=card.fingerprint,
            files_digest=card.files_digest,
            prompt=[],
            max_tokens=1,
            pooling=pooling,
        )

    @cached_property
    def _single(self) -> _Frame:
        return self._frame("a")

    @cached_property
    def _pair(self) -> _Frame:
        return self._frame("a", "b")

    def _frame(self, first: str, second: str | None = None) -> _Frame:
        sample = self._tokenizer.encode(first, second)
        gaps: list[list[int]] = [[]]
        for owner, run in groupby(zip(sample.sequence_ids, sample.ids, strict=True), lambda each: each[0]):
            if owner is None:
                gaps[-1] += (token for _, token in run)
            else:
                gaps.append([])
        if len(gaps) != (3 if second else 2):
            raise BatonError("The tokenizer makes no tokens of plain text")
        kinds = zip(sample.type_ids, sample.sequence_ids, strict=True)
        return _Frame(gaps, sum(kind and owner is None for kind, owner in kinds) if any(sample.type_ids) else None)

    def _framed(self, tokens: list[int], frame: _Frame, truncate: int | None, place: InputLocation) -> Encoded:
        before, after = frame.gaps
        return Encoded(before + self._cut(tokens, self._kept(len(tokens), frame, truncate, place)) + after)

    def _kept(self, count: int, frame: _Frame, truncate: int | None, place: InputLocation) -> int:
        """How many of an input's `count` tokens of text are read."""
        limit = self.settings.max_tokens
        if truncate:
            if (room := (limit if truncate < 0 else truncate) - frame.size) < len(frame.gaps) - 1:
                raise invalid(TRUNCATE, f"it leaves no token for text beside this model's {frame.size} special tokens")
            count = min(count, room)
        if count + frame.size > limit:
            message = (
                f"This model's maximum context length is {limit} tokens, and {place} has more. "
                f"Shorten it, or set {TRUNCATE} to -1 to have it cut to that length."
            )
            raise RequestError("context_length_exceeded", message, place.param)
        return count

    def _encode(self, text: str) -> list[int]:
        """Tokenise the text. For a long one, stop once there are more tokens than the limit."""
        enough = self.settings.max_tokens + TOKENS_PER_CUT
        length = enough * _CHARACTERS_PER_TOKEN
        while True:
            part = text[-length:] if self.settings.keeps_end else text[:length]
            part = part.lower() if self.settings.lower_case else part
            if control := self._control:
                tokens = control.encode(control.escape(part), False)
            else:
                tokens = encode_ids(self._tokenizer, part, False)
            if len(tokens) >= enough or length >= len(text):
                return tokens
            length *= 4

    def _cut(self, tokens: list[int], count: int) -> list[int]:
        return tokens[max(0, len(tokens) - count) :] if self.settings.keeps_end else tokens[:count]


def truncate_pair(first: int, second: int, room: int) -> Sequence[int]:
    """How many tokens each of a pair keeps. The longer loses first, and has the odd one."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
