"""Lets a parser read a stream as if it had the whole text.

A parser is a generator. When the text so far cannot answer a question, the cursor yields, and the generator is resumed
once there is more. No answer depends on where the text was cut, so neither does the parser's output.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import TypeVar

from baton.api.output.parsers.syntax import WHITESPACE

T = TypeVar("T")
Reader = Generator[None, None, T]
Words = Sequence[str]  # texts that follow each other, with any whitespace before each

_SPACES = re.compile(f"[{WHITESPACE}]*")


@cache
def _any_marker(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Match a whole marker as group 1, or else the start of one at the end of the text."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole, partial = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (markers, starts))
    return re.compile(rf"({whole})|(?:{partial})\Z")


class Cursor:
    """Positions count from the first character that has not been taken. Only `take`, `skip` and `until` take text."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False  # no more text will come
        self.cut_off = False  # the last `after` failed only because the text ended
        self._run: re.Pattern[str] | None = None  # set while `after_run` waits
        self._pending: list[str] = []  # not yet joined to the text, which would copy it for every token of a long run

    def push(self, text: str) -> bool:
        """Add text, and return whether it may answer the question that is waiting."""
        self._pending.append(text)
        if self._run and not self.ended and self._run.fullmatch(text):
            return False
        self.text += "".join(self._pending)
        self._pending.clear()
        return True

    def end(self) -> None:
        self.ended = True
        self.push("")

    def put_back(self, text: str) -> None:
        self.text = text + self.text

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def char(self, at: int = 0) -> Reader[str]:
        """The character at that position, or "" past the end."""
        while at >= len(self.text) and not self.ended:
            yield
        return self.text[at : at + 1]

    def run(self, pattern: re.Pattern[str], at: int) -> Reader[str]:
        """The short run that starts there. The pattern is a character class with a count from zero up to a bound."""
        while True:
            found = pattern.match(self.text, at)
            assert found
            if found.end() < len(self.text) or self.ended:
                return found[0]
            yield

    def after_run(self, pattern: re.Pattern[str], at: int = 0) -> Reader[int]:
        """The position after a run of any length. The pattern is a character class and a star."""
        self._run = pattern
        while (yield from self.char(at)) and (found := pattern.match(self.text, at)) and found[0]:
            at = found.end()
        self._run = None
        return at

    def after_spaces(self, at: int = 0) -> Reader[int]:
        return self.after_run(_SPACES, at)

    def after(self, words: Words, at: int = 0) -> Reader[int | None]:
        """The position after the words, if they come next."""
        for word in words:
            at = yield from self.after_spaces(at)
            while not self.text.startswith(word, at):
                may_come = word.startswith(self.text[at : at + len(word)])
                if self.ended or not may_come:
                    self.cut_off = may_come
                    return None
                yield
            at += len(word)
        return at

    def skip(self, words: Words) -> Reader[bool]:
        """Take the words if they come next, and return whether they did. Words that the end cuts off are taken too."""
        at = yield from self.after(words)
        self.take(at if at is not None else len(self.text) if self.cut_off else 0)
        return at is not None

    def until(self, markers: tuple[str, ...], sink: Callable[[str], None]) -> Reader[str]:
        """Pass text to the sink up to the first marker, and return that marker without taking it. At the end, ""."""
        pattern = _any_marker(markers)
        while True:
            found = pattern.search(self.text)
            marker = found[1] if found else None
            if text := self.take(found.start() if found and (marker or not self.ended) else len(self.text)):
                sink(text)
            if marker or self.ended:
                return marker or ""
            yield

    def find(self, markers: tuple[str, ...], limit: int) -> Reader[re.Match[str] | None]:
        """The first marker that lies within the next `limit` characters."""
        while not ((found := _any_marker(markers).search(self.text, 0, limit)) and found[1]):
            if len(self.text) >= limit or self.ended:
                return None
            yield
        return found
