"""A streaming parser that splits output into reasoning, content and tool calls, however the text is chunked.

A marker that is a token arrives as a sentinel: a lone surrogate, which no decoded text can contain. Each state is a
method that consumes what it can of the pending text, and returns whether the next state should see the rest.
"""

from collections.abc import Callable, Container
from typing import Literal

from baton.api.output.detokenizer import TokenPieces
from baton.api.output.parsers.formats import AFTER_THINKING, END_THINK, THINK, WHITESPACE, ChatFormat, ReasoningState
from baton.api.output.parsers.json_tool_calls import ArgumentsScanner, ObjectScanner, ToolCallCandidate

PartKind = Literal["reasoning", "text", "call", "arguments"]  # the text of a "call" part is the tool's name

_FIRST_SURROGATE = 0xD800
_MAX_END_DISTANCE = 256  # characters after a call's arguments


class MarkerSentinels:
    """Maps each marker that is a token to the sentinel character that stands for it."""

    def __init__(self, format: ChatFormat, pieces: TokenPieces) -> None:
        self.format = format
        self._of_marker = {marker: chr(_FIRST_SURROGATE + rank) for rank, marker in enumerate(format.tokens)}
        self.of_token = {format.tokens[marker]: sentinel for marker, sentinel in self._of_marker.items()}
        self.markers = {ord(sentinel): marker for marker, sentinel in self._of_marker.items()}
        self._texts = {ord(sentinel): pieces[token].decode() for token, sentinel in self.of_token.items()}

    def of(self, marker: str) -> str:
        return self._of_marker.get(marker, marker)

    def as_text(self, text: str) -> str:
        """Turn the sentinels that marked nothing back into their tokens' text."""
        return text if text.isascii() else text.translate(self._texts)


class ChatParser:
    def __init__(
        self, sentinels: MarkerSentinels, reasoning: ReasoningState, tool_names: Container[str], parallel: bool
    ) -> None:
        self.parts: list[tuple[PartKind, str]] = []  # the output, which the caller clears
        self.calls = 0
        self.done = False  # parsing has stopped: one call too many has started, or the last call is broken
        self.broken_call = False  # the last call's arguments have ended, and are not JSON
        self._sentinels, self._tool_names, self._parallel = sentinels, tool_names, parallel
        syntax = sentinels.format.calls if tool_names else None
        self._start, self._end = (sentinels.of(syntax.start), sentinels.of(syntax.end)) if syntax else ("", "")
        self._bare = bool(syntax and syntax.bare)
        self._end_is_token = bool(syntax and syntax.end in sentinels.format.tokens)
        self._think, self._end_think = sentinels.of(THINK), sentinels.of(END_THINK)
        self._pending = ""
        self._whitespace = ""  # held back, because it is dropped if a marker follows
        self._at_start = True  # there has been only whitespace since the content began, or since the last call
        self._prefix = ""  # the whitespace and start marker before a candidate call
        self._candidate = ToolCallCandidate(tool_names, sentinels.markers, False)
        self._scanner = ArgumentsScanner(sentinels.markers)
        self._expected: list[str] = []  # text that is skipped if it comes next
        states = {"possible": self._before_reasoning, "begun": self._reasoning, "impossible": self._text}
        self._state: Callable[[], bool] = states[reasoning]
        self._passthrough_states = self._text, self._reasoning

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._reasoning

    def passes(self, text: str) -> bool:
        """Whether `push` would only return the text unchanged, as more reasoning or content."""
        if self._at_start or self._pending or self._whitespace or "<" in text or text[-1:] in WHITESPACE:
            return False
        return self._state in self._passthrough_states

    def push(self, text: str) -> None:
        self._pending += text
        while self._pending and not self.done and self._state():
            pass

    def flush(self) -> None:
        if self.is_reasoning:
            self._emit("reasoning", self._whitespace + self._pending if self._pending else "")
        elif self._state == self._candidate_call:
            self._emit("text", self._prefix + self._candidate.text)
        elif self._state == self._arguments:
            self._emit("arguments", self._scanner.held)
            self.broken_call = True
        elif self._state in (self._before_reasoning, self._after_arguments):
            self._state = self._text if self._state == self._before_reasoning else self._end_of_call
            self.push("")
            self.flush()
        elif self._state == self._text and (self._pending or not (self.calls and self._at_start)):
            self._emit("text", self._whitespace + self._pending)

    def _emit(self, kind: PartKind, text: str) -> None:
        if text := self._sentinels.as_text(text):
            self.parts.append((kind, text))

    def _before_reasoning(self) -> bool:
        rest = self._pending.lstrip("\n")
        if rest.startswith(self._think):
            self._pending, self._state = rest[len(self._think) :], self._reasoning
        elif not self._think.startswith(rest):
            self._state = self._text
        return self._state != self._before_reasoning

    def _reasoning(self) -> bool:
        if self._at_start:
            self._pending = self._pending.lstrip("\n")
        if not self._emit_until("reasoning", self._end_think, "\n"):
            return False
        self._whitespace, self._at_start, self._state = "", True, self._after_thinking
        return True

    def _after_thinking(self) -> bool:
        """Drop no more newlines than the grammar adds here, since constrained content may start with one."""
        if self._pending == "\n":
            return False
        head = self._pending[: len(AFTER_THINKING)]
        self._pending, self._state = head.lstrip("\n") + self._pending[len(head) :], self._text
        return True

    def _text(self) -> bool:
        if not self._start:
            self._emit("text", self._pending)
            self._pending, self._at_start = "", False
            return False
        if self._bare and self._at_start and self._pending.lstrip(WHITESPACE).startswith("{"):
            start = ""
        elif self._emit_until("text", self._start, WHITESPACE):
            start = self._start
        else:
            return False
        self._prefix, self._whitespace = self._whitespace + start, ""
        self._candidate = ToolCallCandidate(self._tool_names, self._sentinels.markers, needs_arguments=not start)
        self._state = self._candidate_call
        return True

    def _emit_until(self, kind: PartKind, marker: str, whitespace: str) -> bool:
        """Emit the text that surely precedes the marker and its leading whitespace. Return whether the marker came."""
        text, found, self._pending = self._pending.partition(marker)
        if not found and (at := text.rfind(marker[0])) >= 0 and marker.startswith(text[at:]):
            text, self._pending = text[:at], text[at:]
        if body := text.rstrip(whitespace):
            self._emit(kind, self._whitespace + body)
            self._whitespace, self._at_start = "", False
        self._whitespace += text[len(body) :]
        return bool(found)

    def _interrupts(self, char: str, scanner: ObjectScanner) -> bool:
        if scanner.in_string:
            return scanner.stray_quote and self._end_is_token and char == self._end
        return char in (self._start[0], self._end[0])

    def _candidate_call(self) -> bool:
        candidate, text = self._candidate, self._pending
        for at, char in enumerate(text):
            if self._interrupts(char, candidate.scanner):
                self._pending = text[at:]
                break
            if candidate.feed(char):
                self._pending = text[at + 1 :]
                break
        else:
            self._pending = ""
            return False
        if candidate.name is None:
            self._emit("text", self._prefix + candidate.text)
            self._at_start, self._state = False, self._text
        elif self.calls and not self._parallel:
            self.done, self._state = True, self._end_of_call
        else:
            self._begin_call(candidate.name, candidate.arguments)
        return True

    def _begin_call(self, name: str, arguments: str | None) -> None:
        self.calls += 1
        self.parts += [("call", name), ("arguments", arguments or "{")]
        if arguments:
            self._expected, self._state = [self._end], self._after_arguments
        else:
            self._scanner, self._state = ArgumentsScanner(self._sentinels.markers), self._arguments

    def _arguments(self) -> bool:
        scanner, text, end, repaired = self._scanner, self._pending, 0, ""
        while end < len(text) and scanner.depth and not self._interrupts(text[end], scanner):
            repaired += scanner.repair(text[end])
            end += 1
        self._pending = text[end:]
        if self._pending or not scanner.depth:
            repaired += scanner.held
            self.done = self.broken_call = not scanner.is_valid_json()
            self._expected, self._state = ["}", self._end], self._after_arguments
        self._emit("arguments", repaired)
        return True

    def _after_arguments(self) -> bool:
        """Skip up to the end marker, such as more keys. If the marker does not come soon, the text may be content."""
        before, call_end, _ = self._pending[:_MAX_END_DISTANCE].partition(self._end)
        if self._bare or self._start in before:
            self._state = self._end_of_call
        elif call_end:
            self._pending, self._expected, self._state = self._pending[len(before + call_end) :], [], self._end_of_call
        elif len(before) == _MAX_END_DISTANCE:
            self._state = self._end_of_call
        return self._state == self._end_of_call

    def _end_of_call(self) -> bool:
        while self._expected:
            rest = self._pending.lstrip(WHITESPACE)
            if rest.startswith(self._expected[0]):
                self._pending = rest[len(self._expected[0]) :]
            elif self._expected[0].startswith(rest):
                return False
            del self._expected[0]
        self._at_start, self._state = True, self._text
        return True
