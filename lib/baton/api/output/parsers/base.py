"""What every parser shares: its settings, its input and its output.

A marker that is a token arrives as a sentinel: a lone surrogate, which no decoded text can contain.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, Literal

from baton.api.output.detokenizer import TokenPieces
from baton.api.output.parsers.cursor import Cursor, Reader, Words
from baton.api.output.parsers.formats import HARMONY_MARKERS, ChatFormat, ReasoningState
from baton.api.output.parsers.parameter_types import ParameterTypes
from baton.api.output.parsers.syntax import WHITESPACE

PartKind = Literal["reasoning", "text", "call", "arguments"]  # the text of a "call" part is the tool's name

_FIRST_SURROGATE = 0xD800


class MarkerSentinels:
    """Maps each marker that is a token to the sentinel character that stands for it."""

    def __init__(self, format: ChatFormat, pieces: TokenPieces) -> None:
        self.format = format
        self._of_marker = {marker: chr(_FIRST_SURROGATE + rank) for rank, marker in enumerate(format.tokens)}
        self.of_token = {format.tokens[marker]: sentinel for marker, sentinel in self._of_marker.items()}
        self.markers = {ord(sentinel): marker for marker, sentinel in self._of_marker.items()}
        self._texts = {ord(sentinel): pieces[token].decode() for token, sentinel in self.of_token.items()}
        self.words = cache(self._words)  # only a format's own texts are ever passed

    def of(self, marker: str) -> str:
        return self._of_marker.get(marker, marker)

    def as_text(self, text: str) -> str:
        """Turn the sentinels that marked nothing back into their tokens' text."""
        return text if text.isascii() else text.translate(self._texts)

    def _words(self, text: str) -> Words:
        """Split a text of the format at its whitespace and around its markers."""
        for marker in self.format.calls.all_markers if self.format.calls else ():
            text = text.replace(marker, f" {self.of(marker)} ")
        return text.split()


@dataclass(frozen=True)
class ChatParserConfig:
    """What the parser looks for in a job's choices."""

    sentinels: MarkerSentinels
    reasoning: ReasoningState
    tools: Mapping[str, Mapping[str, Any]]  # the tools that may be called, with the schema of their parameters
    parallel: bool = True
    constrained: bool = False  # the content must match a structured-output constraint
    separate_reasoning: bool = True  # if False, reasoning stays in the content
    first_call: int = 0  # the number of the first call, counted through the conversation
    has_grammar: bool = False  # the calls are well-formed, so no closing tag is missing

    @cached_property
    def parameter_types(self) -> ParameterTypes:
        return ParameterTypes(self.tools)

    @property
    def needs_parser(self) -> bool:
        splits_reasoning = self.separate_reasoning and self.reasoning != "impossible"
        return bool(self.tools) or splits_reasoning or self.sentinels.format.is_harmony

    def markers(self) -> list[str]:
        """The markers that the parser removes from the text."""
        format = self.sentinels.format
        if format.is_harmony:
            return list(HARMONY_MARKERS)
        calls = format.calls.all_markers if format.calls and self.tools else []
        if format.reasoning and self.separate_reasoning and self.reasoning in ("possible", "begun"):
            return [*calls, format.reasoning.start, format.reasoning.end]
        return calls


@cache
def _first_characters(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(marker[0]) for marker in markers) or "(?!)")


class StreamingParser(ABC):
    """Splits output into reasoning, content and tool calls, however the text is chunked."""

    def __init__(self, config: ChatParserConfig) -> None:
        self.config, self.sentinels, self.cursor = config, config.sentinels, Cursor()
        self.parts: list[tuple[PartKind, str]] = []  # the output, which the caller clears
        self.calls = 0
        self.is_reasoning = False
        self.done = False  # parsing has stopped: the turn is over, one call too many has started, or a call is broken
        self.broken_call = False  # the last call's arguments have ended, and are not JSON
        self._whitespace: list[str] = []  # held back, because it is dropped if a marker follows
        self._needs_parsing: re.Pattern[str] | None = None  # set while all other text passes through unchanged
        self._reader = self._read()
        next(self._reader, None)

    @abstractmethod
    def _read(self) -> Reader[None]:
        """Read the whole output, or return once `done` is set."""

    def is_passthrough(self, text: str) -> bool:
        """Whether `push` would only return the text unchanged, as more reasoning or content."""
        if not self._needs_parsing or self.cursor.text or self._whitespace or text[-1:] in WHITESPACE:
            return False
        return not self._needs_parsing.search(text)

    def push(self, text: str) -> None:
        if text and not self.done and self.cursor.push(text):
            next(self._reader, None)

    def flush(self) -> None:
        self.cursor.end()
        next(self._reader, None)

    def emit(self, kind: PartKind, text: str) -> None:
        if text := self.sentinels.as_text(text):
            self.parts.append((kind, text))

    def begin_call(self, name: str) -> bool:
        """Return False, and stop, if this is one call too many."""
        if self.calls and not self.config.parallel:
            self.done = True
            return False
        self.calls += 1
        self.parts.append(("call", name))
        return True

    def break_call(self) -> None:
        self.done = self.broken_call = True

    def _stream(self, kind: PartKind, markers: tuple[str, ...], whitespace: str = "") -> Reader[str]:
        """Emit text up to the first marker, and return the marker without taking it. The whitespace before is held."""
        marker = yield from self.cursor.until(markers, partial(self._emit_body, kind, markers, whitespace))
        self._needs_parsing = None
        return marker

    def _emit_body(self, kind: PartKind, markers: tuple[str, ...], whitespace: str, text: str) -> None:
        if body := text.rstrip(whitespace):
            self.emit(kind, self._take_whitespace() + body)
            self._needs_parsing = _first_characters(markers)
        if len(body) < len(text):
            self._whitespace.append(text[len(body) :])

    def _take_whitespace(self) -> str:
        whitespace, self._whitespace = "".join(self._whitespace), []
        return whitespace
