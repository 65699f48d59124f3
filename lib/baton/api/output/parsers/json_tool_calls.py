"""Incremental parsing of JSON arguments, and of a tool call that is a JSON object with a name and arguments."""

import json
import re
from collections.abc import Container, Mapping

from pydantic_core import from_json

from baton.api.input.json_parsing import check_value
from baton.api.output.parsers.base import StreamingParser
from baton.api.output.parsers.cursor import Reader
from baton.api.output.parsers.syntax import WHITESPACE, ToolCallSyntax
from baton.utils.errors import RequestError

_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up
_HEAD = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_MAX_MORE_KEYS = 256  # characters after the arguments of a call in a list
_FIRST_KEYS = ('"name"', '"type"', '"id"', '"arguments"', '"parameters"')
_HIGH_SURROGATE = r"\\ud[89ab][0-9a-f]{2}"
_IN_STRING = re.compile(
    rf"{_HIGH_SURROGATE}\\ud[c-f][0-9a-f]{{2}}"
    rf"|(?P<unfinished>(?:{_HIGH_SURROGATE})?(?:\\(?:u[0-9a-f]{{0,3}})?)?\Z)"
    r"|(?P<surrogate>\\ud[89a-f][0-9a-f]{2})"
    r"|(?P<control>\\?[\x00-\x1f])"
    r"|\\?.",
    re.IGNORECASE,
)


def is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True


class ObjectScanner:
    """Tracks JSON strings and braces, and validates nothing else."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        self.in_string = False
        self.stray_quote = False  # a string was followed by an invalid character, so `in_string` may be wrong
        self._escaped = self._after_string = False

    def feed(self, char: str) -> None:
        if self._after_string and char not in WHITESPACE:
            self._after_string = False
            self.stray_quote |= char not in ",:]}"
        if self._escaped:
            self._escaped = False
        elif char == '"':
            self.in_string, self._after_string = not self.in_string, self.in_string
        elif self.in_string:
            self._escaped = char == "\\"
        elif char in "{}":
            self.depth += 1 if char == "{" else -1

    def is_interrupted_by(self, char: str, markers: Mapping[int, str]) -> bool:
        """Whether the JSON stops short here, as where a closing tag comes too soon. In a string, a marker is text."""
        if self.in_string:
            return self.stray_quote and ord(char) in markers
        return char in "<;`" or ord(char) in markers


class ArgumentsScanner(ObjectScanner):
    """Scans a call's arguments after their first brace. It escapes control characters and replaces lone surrogates."""

    def __init__(self, markers: Mapping[int, str]) -> None:
        super().__init__(depth=1)
        self._markers = markers
        self.held = ""  # an incomplete escape sequence
        self._emitted = ["{"]

    def repair(self, char: str) -> str:
        """Feed one character, and return the text that can be emitted."""
        was_in_string, text = self.in_string, char.translate(self._markers)
        self.feed(char)
        if was_in_string:
            text, self.held = self.held + text, ""
            text = _IN_STRING.sub(self._repair_escape, text)
        self._emitted.append(text)
        return text

    def is_valid_json(self) -> bool:
        return is_json("".join(self._emitted))

    def _repair_escape(self, found: re.Match[str]) -> str:
        match found.lastgroup:
            case "unfinished":
                self.held += found[0]
                return ""
            case "surrogate":
                return r"\ufffd"
            case "control":
                return json.dumps(found[0])[1:-1]
        return found[0]


class ToolCallCandidate:
    """Buffers the text after a start marker until it is known whether that text is a tool call."""

    def __init__(self, names: Container[str], markers: Mapping[int, str], needs_arguments: bool) -> None:
        self._scanner = ObjectScanner()
        self.name: str | None = None  # set once it is known to be a call
        self.arguments: str | None = None  # set if they are complete. Otherwise their opening brace was just fed.
        self._names, self._markers = names, markers
        self._needs_arguments = needs_arguments
        self._chars: list[str] = []
        self._strings = self._objects = 0

    @property
    def text(self) -> str:
        return "".join(self._chars)

    def is_interrupted_by(self, char: str) -> bool:
        """Whether the character shows that this is no call. It is then not fed, as it may start a marker."""
        if self._scanner.depth == 0:
            return char != "{" and char not in WHITESPACE
        return self._scanner.is_interrupted_by(char, self._markers)

    def feed(self, char: str) -> bool:
        """Feed one character, and return whether it is now known if this is a call."""
        scanner = self._scanner
        depth, was_in_string = scanner.depth, scanner.in_string
        self._chars.append(char)
        if depth == 0 and char != "{":
            return False
        scanner.feed(char)
        if was_in_string and not scanner.in_string:
            self._strings += 1
            return self._strings == 1 and not self.text.endswith(_FIRST_KEYS)
        if scanner.depth > depth:
            self._objects += 1
            if self._objects == 2 and (head := _HEAD.fullmatch(self.text)):
                self.name = head[1] if head[1] in self._names else None
                return True
        if scanner.depth == 0:
            self._parse_complete()
        return scanner.depth == 0

    def _parse_complete(self) -> None:
        """Parse the whole object. Its arguments may come before the name, be a JSON string, or be missing."""
        try:
            call = json.loads(self.text.translate(self._markers), strict=False)
            name, _, _ = (call.pop(key, None) for key in ("name", "type", "id"))
            key = next((key for key in _ARGUMENT_KEYS if key in call), None)
            arguments = call.pop(key) if key else None if self._needs_arguments else {}
            if isinstance(arguments, str):
                arguments = json.loads(arguments, strict=False)
            check_value(arguments, "arguments")
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError, RequestError):
            return
        if isinstance(name, str) and name in self._names and isinstance(arguments, dict) and not call:
            self.name, self.arguments = name, text


def read_json_arguments(parser: StreamingParser) -> Reader[None]:
    """Stream a call's arguments, whose opening brace has been taken."""
    cursor, markers = parser.cursor, parser.sentinels.markers
    scanner = ArgumentsScanner(markers)
    parser.emit("arguments", "{")
    while scanner.depth and (yield from cursor.char()):
        text, end, repaired = cursor.text, 0, ""
        while end < len(text) and scanner.depth and not scanner.is_interrupted_by(text[end], markers):
            repaired += scanner.repair(text[end])
            end += 1
        cursor.take(end)
        parser.emit("arguments", repaired)
        if cursor.text:
            break
    parser.emit("arguments", scanner.held)
    if scanner.depth or not scanner.is_valid_json():
        parser.break_call()


def read_object_call(
    parser: StreamingParser, syntax: ToolCallSyntax, prefix: str, needs_arguments: bool
) -> Reader[bool]:
    """Read `{"name": ..., "arguments": ...}`. If it is no call, emit it as content after `prefix`, and return False."""
    cursor, markers = parser.cursor, parser.sentinels.markers
    candidate, is_known = ToolCallCandidate(parser.config.tools, markers, needs_arguments), False
    while not is_known and (yield from cursor.char()):
        text, end = cursor.text, 0
        while end < len(text) and not is_known:
            if is_known := candidate.is_interrupted_by(text[end]):
                break
            is_known = candidate.feed(text[end])
            end += 1
        cursor.take(end)
    if candidate.name is None:
        parser.emit("text", prefix + candidate.text)
        return False
    if not parser.begin_call(candidate.name):
        return True
    if candidate.arguments:
        parser.emit("arguments", candidate.arguments)
        return True
    yield from read_json_arguments(parser)
    if not parser.done and not (yield from cursor.skip(["}"])) and syntax.opening == "[":
        yield from _skip_more_keys(parser)
    return True


def _skip_more_keys(parser: StreamingParser) -> Reader[None]:
    """Skip to the end of a call's object, as past the id that Mistral writes after the arguments."""
    cursor, scanner = parser.cursor, ObjectScanner(depth=1)
    if (yield from cursor.after([",", '"'])) is None:
        return
    for at in range(_MAX_MORE_KEYS):
        if char := (yield from cursor.char(at)):
            scanner.feed(char)
        if not char or not scanner.depth:
            cursor.take(at + 1)
            return
