"""Turns arguments that are written as XML, as by Qwen3-Coder, GLM and MiniMax, into a stream of JSON.

Nothing in a value is escaped, so a value may contain its own closing tag. That tag ends the value only if the next
parameter or the end of the call follows it. Without a grammar the model may also leave the tag out. The value then
ends at a parameter that the tool has and the call still lacks, or at the closing tags of the call if no text follows.
"""

import json
import re
from typing import Any

from baton.api.input.json_parsing import check_value
from baton.api.output.parsers.base import StreamingParser
from baton.api.output.parsers.cursor import Reader
from baton.api.output.parsers.json_tool_calls import ObjectScanner, is_json
from baton.api.output.parsers.parameter_types import FIRST_CHARACTERS, PYTHON_LITERALS, SECOND_CHARACTERS, ParameterType
from baton.api.output.parsers.syntax import ToolCallSyntax, XmlSyntax
from baton.utils.errors import RequestError

KEY = re.compile(r'[^<>"\n\ud800-\udfff]{0,256}')


class XmlArgumentsReader:
    def __init__(self, parser: StreamingParser, syntax: ToolCallSyntax, xml: XmlSyntax, tool: str) -> None:
        self._parser, self._cursor, self._words = parser, parser.cursor, parser.sentinels.words
        self._syntax, self._xml, self._tool = syntax, xml, tool
        self._types = parser.config.parameter_types
        self._given: set[str] = set()  # the names of the parameters so far
        self._streams = False  # the value is surely a string, so it goes out as it comes
        self._held: list[str] = []  # the text of the value that has not gone out
        self._scanner: ObjectScanner | None = None  # follows a value that may be a JSON list or object

    def read(self) -> Reader[None]:
        """Read from the first parameter up to the call's tail."""
        parser, comma = self._parser, ""
        parser.emit("arguments", "{")
        while key := (yield from self._key(0)):
            name, end = key
            self._cursor.take(end)
            parser.emit("arguments", f"{comma}{_quoted(name)}: ")
            self._given.add(name)
            if not (yield from self._value(self._types.of(self._tool, name))):
                return parser.break_call()
            comma = ", "
        if not comma:
            return parser.break_call()
        parser.emit("arguments", "}")

    def _key(self, at: int) -> Reader[tuple[str, int] | None]:
        """The name of the parameter that starts there, and the position of its value."""
        before, after = map(self._words, self._xml.key)
        if (start := (yield from self._cursor.after(before, at))) is None:
            return None
        name = yield from self._cursor.run(KEY, start)
        end = yield from self._cursor.after(after, start + len(name))
        return None if end is None else (name.strip(), end)

    def _value(self, allowed: ParameterType) -> Reader[bool]:
        """Return False if the output ends first."""
        cursor, padding = self._cursor, self._xml.padding
        is_padded = bool(padding) and (yield from cursor.char()) == padding
        self._held, self._scanner = [], None
        if is_padded and (yield from self._ends_without_tag()):
            self._parser.emit("arguments", '""')
            return True
        cursor.take(len(padding) * is_padded)
        yield from self._begin_value(allowed)
        closer = self._parser.sentinels.of(self._xml.value_end)
        markers = (closer, *self._other_ends(is_padded))
        while marker := (yield from cursor.until(markers, self._add)):
            if marker != closer:
                if (yield from self._ends_without_tag()):
                    break
            elif (yield from self._ends_value(closer)):
                cursor.take(len(closer))
                self._held = ["".join(self._held).removesuffix(padding)]
                break
            elif cursor.cut_off:
                return False
            self._add(cursor.take(len(marker)))
        if marker:
            text = "".join(self._held)
            self._parser.emit("arguments", _quoted(text)[1:] if self._streams else self._as_json(text, allowed))
        return bool(marker)

    def _begin_value(self, allowed: ParameterType) -> Reader[None]:
        first = yield from self._cursor.char()
        may_be_json = bool(first) and any(first in FIRST_CHARACTERS.get(name, "") for name in allowed.types)
        is_nested = first in SECOND_CHARACTERS and (yield from self._cursor.char(1)) in SECOND_CHARACTERS[first]
        if first in SECOND_CHARACTERS:
            may_be_json &= is_nested
        self._streams = "string" in allowed.types and not may_be_json
        if self._streams:
            self._parser.emit("arguments", '"')
        elif is_nested:
            self._scanner = ObjectScanner()

    def _other_ends(self, is_padded: bool) -> list[str]:
        """The markers at which a value may end without its tag. If it began a line, so must the next parameter."""
        if self._parser.config.has_grammar:
            return []
        key, after = self._words(self._xml.key[0])[0], self._xml.after
        closers = [*self._words(self._syntax.tail), *self._words(self._syntax.end)]
        return [*(after + each for each in (key, *closers)), *closers, *[key] * (not is_padded)]

    def _ends_without_tag(self) -> Reader[bool]:
        cursor, syntax = self._cursor, self._syntax
        if self._parser.config.has_grammar or (self._scanner and self._scanner.in_string):
            return False
        if key := (yield from self._key(0)):
            return key[0] not in self._given and self._types.has(self._tool, key[0])
        at = 0
        for closer in (syntax.tail, syntax.end):
            at = (yield from cursor.after(self._words(closer), at)) or at
        if not at:
            return False
        for follower in filter(None, (syntax.start, syntax.head[0] if syntax.head else "")):
            if (yield from cursor.after(self._words(follower), at)):
                return True
        return not (yield from cursor.char((yield from cursor.after_spaces(at))))

    def _add(self, text: str) -> None:
        text = text.translate(self._parser.sentinels.markers)
        if self._streams:  # A last newline is held, as it may be the padding.
            text = "".join(self._held) + text
            body = text.removesuffix(self._xml.padding)
            self._parser.emit("arguments", _quoted(body)[1:-1])
            self._held = [text[len(body) :]]
            return
        self._held.append(text)
        if self._scanner:
            for char in text:
                self._scanner.feed(char)

    def _ends_value(self, closer: str) -> Reader[bool]:
        cursor, syntax, at = self._cursor, self._syntax, len(closer)
        # The tag is inside a string of a JSON value, unless it is a token or the line ends, as no JSON string can.
        if self._scanner and self._scanner.in_string and at > 1 and (yield from cursor.char(at)) not in ("\n", ""):
            cursor.cut_off = False
            return False
        if (yield from self._key(at)):
            return True
        cut_off = cursor.cut_off
        if syntax.end and (yield from cursor.after(self._words(syntax.end), at)):
            return True  # The model left out the tail.
        cut_off |= cursor.cut_off
        end = yield from cursor.after(self._words(syntax.tail), at)
        if end is None:
            cursor.cut_off |= cut_off
            return False
        # The tail may be in the string too, so the block must go on or end. GLM's tail itself ends the block.
        for follower in (syntax.end, syntax.start, syntax.head[0] if syntax.head else ""):
            if (yield from cursor.after(self._words(follower), end)) or cursor.cut_off:
                return True
        return False

    def _as_json(self, text: str, allowed: ParameterType) -> str:
        """A value that is no JSON of an allowed type is a string, so that the tool sees what the model wrote."""
        value: Any = text
        try:
            if text.strip() in PYTHON_LITERALS and (self._xml.python_literals or "string" not in allowed.types):
                value = PYTHON_LITERALS[text.strip()]
            else:
                value = json.loads(text, strict=False)
            if not allowed.is_string(text, value):
                if is_json(text):
                    return text.strip()  # with its numbers as they were written
                check_value([value], "arguments")
                return json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError, RequestError):
            pass
        return _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
