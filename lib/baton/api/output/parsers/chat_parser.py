"""From a turn's text to its reasoning, its answer and its calls. How the text is cut up never changes the result.

A marker that is a token arrives as a lone surrogate, which no decoded text can hold. Each state is a method that takes
what it can from the pending text, and returns whether another state should look at the rest.
"""

from collections.abc import Callable, Container, Mapping
from typing import Literal

from baton.api.output.detokenizer import TokenPieces
from baton.api.output.parsers.formats import AFTER_THINKING, BLANKS, END_THINK, THINK, ChatFormat, Reasoning
from baton.api.output.parsers.json_tool_calls import Arguments, Candidate, ObjectScanner

Kind = Literal["reasoning", "text", "call", "arguments"]  # a call's text is its name

_FIRST_SURROGATE = 0xD800
_CLOSER_WITHIN = 256  # characters after a call's arguments


class MarkerSentinels:
    """How markers look to a ChatParser."""

    def __init__(self, form: ChatFormat, pieces: TokenPieces) -> None:
        self.form = form
        self._of_marker = {marker: chr(_FIRST_SURROGATE + rank) for rank, marker in enumerate(form.tokens)}
        self.of_token: Mapping[int, str] = {form.tokens[marker]: sign for marker, sign in self._of_marker.items()}
        self.spellings = {ord(sign): marker for marker, sign in self._of_marker.items()}
        self._texts = {ord(sign): pieces[token].decode() for token, sign in self.of_token.items()}

    def of(self, marker: str) -> str:
        return self._of_marker.get(marker, marker)

    def as_text(self, text: str) -> str:
        """A marker that has marked nothing reads as any other token does."""
        return text if text.isascii() else text.translate(self._texts)


class ChatParser:
    def __init__(self, signs: MarkerSentinels, reasoning: Reasoning, names: Container[str], parallel: bool) -> None:
        self.parts: list[tuple[Kind, str]] = []  # for the caller to empty
        self.calls = 0
        self.done = False  # nothing more is read: a call too many has begun, or the last one is broken
        self.broken_call = False  # the last call's arguments have ended, and are not JSON
        self._signs, self._names, self._parallel = signs, names, parallel
        syntax = signs.form.calls if names else None
        self._opener, self._closer = (signs.of(syntax.opener), signs.of(syntax.closer)) if syntax else ("", "")
        self._bare = bool(syntax and syntax.bare)
        self._closer_is_token = bool(syntax and syntax.closer in signs.form.tokens)
        self._think, self._end_think = signs.of(THINK), signs.of(END_THINK)
        self._pending = ""
        self._blanks = ""  # held back, as they are dropped if a marker follows
        self._fresh = True  # only blanks since the answer began, or since its last call
        self._lead = ""  # the blanks and the opener before a candidate
        self._candidate = Candidate(names, signs.spellings, False)
        self._scanner = Arguments(signs.spellings)
        self._expected: list[str] = []  # what is skipped, if it comes next
        states = {"possible": self._opening, "begun": self._reasoning, "impossible": self._text}
        self._state: Callable[[], bool] = states[reasoning]
        self._passing = self._text, self._reasoning

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._reasoning

    def passes(self, text: str) -> bool:
        """Whether pushing the text would only give it back, as more of the reasoning or of the answer."""
        if self._fresh or self._pending or self._blanks or "<" in text or text[-1:] in BLANKS:
            return False
        return self._state in self._passing

    def push(self, text: str) -> None:
        self._pending += text
        while self._pending and not self.done and self._state():
            pass

    def flush(self) -> None:
        if self.is_reasoning:
            self._emit("reasoning", self._blanks + self._pending if self._pending else "")
        elif self._state == self._deciding:
            self._emit("text", self._lead + self._candidate.text)
        elif self._state == self._arguments:
            self._emit("arguments", self._scanner.held)
            self.broken_call = True
        elif self._state in (self._opening, self._skipping):
            self._state = self._text if self._state == self._opening else self._closing
            self.push("")
            self.flush()
        elif self._state == self._text and (self._pending or not (self.calls and self._fresh)):
            self._emit("text", self._blanks + self._pending)

    def _emit(self, kind: Kind, text: str) -> None:
        if text := self._signs.as_text(text):
            self.parts.append((kind, text))

    def _opening(self) -> bool:
        rest = self._pending.lstrip("\n")
        if rest.startswith(self._think):
            self._pending, self._state = rest[len(self._think) :], self._reasoning
        elif not self._think.startswith(rest):
            self._state = self._text
        return self._state != self._opening

    def _reasoning(self) -> bool:
        if self._fresh:
            self._pending = self._pending.lstrip("\n")
        if not self._pass_on("reasoning", self._end_think, "\n"):
            return False
        self._blanks, self._fresh, self._state = "", True, self._after_thinking
        return True

    def _after_thinking(self) -> bool:
        """It drops no more than a grammar puts here, as a constrained answer may begin with a new line."""
        if self._pending == "\n":
            return False
        head = self._pending[: len(AFTER_THINKING)]
        self._pending, self._state = head.lstrip("\n") + self._pending[len(head) :], self._text
        return True

    def _text(self) -> bool:
        if not self._opener:
            self._emit("text", self._pending)
            self._pending, self._fresh = "", False
            return False
        if self._bare and self._fresh and self._pending.lstrip(BLANKS).startswith("{"):
            opener = ""
        elif self._pass_on("text", self._opener, BLANKS):
            opener = self._opener
        else:
            return False
        self._lead, self._blanks = self._blanks + opener, ""
        self._candidate = Candidate(self._names, self._signs.spellings, needs_arguments=not opener)
        self._state = self._deciding
        return True

    def _pass_on(self, kind: Kind, marker: str, blanks: str) -> bool:
        """Emit what is surely before the marker and the blanks that lead up to it. Return whether it has come."""
        text, found, self._pending = self._pending.partition(marker)
        if not found and (at := text.rfind(marker[0])) >= 0 and marker.startswith(text[at:]):
            text, self._pending = text[:at], text[at:]
        if words := text.rstrip(blanks):
            self._emit(kind, self._blanks + words)
            self._blanks, self._fresh = "", False
        self._blanks += text[len(words) :]
        return bool(found)

    def _breaks_off(self, letter: str, scanner: ObjectScanner) -> bool:
        if scanner.in_string:
            return scanner.stray_quote and self._closer_is_token and letter == self._closer
        return letter in (self._opener[0], self._closer[0])

    def _deciding(self) -> bool:
        candidate, text = self._candidate, self._pending
        for at, letter in enumerate(text):
            if self._breaks_off(letter, candidate.scanner):
                self._pending = text[at:]
                break
            if candidate.take(letter):
                self._pending = text[at + 1 :]
                break
        else:
            self._pending = ""
            return False
        if candidate.name is None:
            self._emit("text", self._lead + candidate.text)
            self._fresh, self._state = False, self._text
        elif self.calls and not self._parallel:
            self.done, self._state = True, self._closing
        else:
            self._begin_call(candidate.name, candidate.arguments)
        return True

    def _begin_call(self, name: str, arguments: str | None) -> None:
        self.calls += 1
        self.parts += [("call", name), ("arguments", arguments or "{")]
        if arguments:
            self._expected, self._state = [self._closer], self._skipping
        else:
            self._scanner, self._state = Arguments(self._signs.spellings), self._arguments

    def _arguments(self) -> bool:
        scanner, text, end, mended = self._scanner, self._pending, 0, ""
        while end < len(text) and scanner.depth and not self._breaks_off(text[end], scanner):
            mended += scanner.mend(text[end])
            end += 1
        self._pending = text[end:]
        if self._pending or not scanner.depth:
            mended += scanner.held
            self.done = self.broken_call = not scanner.are_json()
            self._expected, self._state = ["}", self._closer], self._skipping
        self._emit("arguments", mended)
        return True

    def _skipping(self) -> bool:
        """All up to a closer is part of the call, such as more keys. If none comes soon, it may be the answer."""
        before, closer, _ = self._pending[:_CLOSER_WITHIN].partition(self._closer)
        if self._bare or self._opener in before:
            self._state = self._closing
        elif closer:
            self._pending, self._expected, self._state = self._pending[len(before + closer) :], [], self._closing
        elif len(before) == _CLOSER_WITHIN:
            self._state = self._closing
        return self._state == self._closing

    def _closing(self) -> bool:
        while self._expected:
            rest = self._pending.lstrip(BLANKS)
            if rest.startswith(self._expected[0]):
                self._pending = rest[len(self._expected[0]) :]
            elif self._expected[0].startswith(rest):
                return False
            del self._expected[0]
        self._fresh, self._state = True, self._text
        return True
