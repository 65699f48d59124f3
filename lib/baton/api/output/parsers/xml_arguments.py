"""Turns arguments that are written as XML, as by Qwen3-Coder, GLM and MiniMax, into a stream of JSON.

Nothing in a value is escaped, so a value may contain its own closing tag. That tag ends the value only if the next
parameter or the end of the call follows it.
"""

import json
import re
from typing import Any

from baton.api.input.json_parsing import check_value
from baton.api.output.parsers.base import StreamingParser
from baton.api.output.parsers.cursor import Reader
from baton.api.output.parsers.json_tool_calls import ObjectScanner, is_json
from baton.api.output.parsers.parameter_types import FIRST_CHARACTERS, PYTHON_LITERALS, Schema, allowed_types, type_of
from baton.api.output.parsers.syntax import ToolCallSyntax, XmlSyntax
from baton.utils.errors import RequestError

KEY = re.compile(r'[^<>"\n\ud800-\udfff]{0,256}')


class XmlArgumentsReader:
    def __init__(self, parser: StreamingParser, syntax: ToolCallSyntax, xml: XmlSyntax, parameters: Schema) -> None:
        self._parser, self._cursor, self._words = parser, parser.cursor, parser.sentinels.words
        self._syntax, self._xml, self._parameters = syntax, xml, parameters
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
            parser.emit("arguments", f"{comma}{json.dumps(name, ensure_ascii=False)}: ")
            if not (yield from self._value(allowed_types(self._parameters, name))):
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

    def _value(self, types: set[str]) -> Reader[bool]:
        """Return False if the output ends first."""
        cursor, padding = self._cursor, self._xml.padding
        if padding and (yield from cursor.char()) == padding:
            cursor.take(1)
        first = yield from cursor.char()
        starts = "".join(FIRST_CHARACTERS.get(name, "") for name in types)
        self._streams = "string" in types and not (first and first in starts)
        self._held, self._scanner = [], ObjectScanner() if first in ("[", "{") and not self._streams else None
        if self._streams:
            self._parser.emit("arguments", '"')
        closer = self._parser.sentinels.of(self._xml.value_end)
        while (yield from cursor.until((closer,), self._add)):
            if (yield from self._ends_value(closer)):
                cursor.take(len(closer))
                text = "".join(self._held).removesuffix(padding)
                self._parser.emit("arguments", '"' if self._streams else self._as_json(text, types))
                return True
            if cursor.cut_off:
                break
            self._add(cursor.take(len(closer)))
        return False

    def _add(self, text: str) -> None:
        text = text.translate(self._parser.sentinels.markers)
        if self._streams:  # A last newline is held, as it may be the padding.
            text = "".join(self._held) + text
            body = text.removesuffix(self._xml.padding)
            self._parser.emit("arguments", json.dumps(body, ensure_ascii=False)[1:-1])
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

    def _as_json(self, text: str, types: set[str]) -> str:
        """A value that is no JSON of an allowed type is a string, so that the tool sees what the model wrote."""
        value: Any = text
        try:
            if text.strip() in PYTHON_LITERALS and (self._xml.python_literals or "string" not in types):
                value = PYTHON_LITERALS[text.strip()]
            else:
                value = json.loads(text, strict=False)
            if "string" not in types or type_of(value) in types - {"string"}:
                if is_json(text):
                    return text.strip()  # with its numbers as they were written
                check_value([value], "arguments")
                return json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError, RequestError):
            pass
        return json.dumps(text, ensure_ascii=False)
