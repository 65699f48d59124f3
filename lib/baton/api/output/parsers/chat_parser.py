"""The parser for every format but Harmony: optional reasoning, and then content with blocks of tool calls in it."""

import re

from baton.api.output.parsers.base import PartKind, StreamingParser
from baton.api.output.parsers.cursor import Reader
from baton.api.output.parsers.json_tool_calls import read_json_arguments, read_object_call
from baton.api.output.parsers.syntax import WHITESPACE, ReasoningSyntax, ToolCallSyntax
from baton.api.output.parsers.xml_arguments import XmlArgumentsReader

_NEWLINES, _TWO_NEWLINES = re.compile(r"\n*"), re.compile(r"\n{0,2}")
_NAME = re.compile(r"[\w.:/@-]{0,160}")  # a tool's name, or a call's id
_KIMI_ID = re.compile(r"(?:functions\.)?(.*?)(?::\d+)?")
_MAX_END_DISTANCE = 256  # characters after a call's arguments


class ChatParser(StreamingParser):
    def _read(self) -> Reader[None]:
        config, format = self.config, self.sentinels.format
        syntax = format.calls if config.tools else None
        if format.reasoning and config.reasoning != "impossible":
            yield from self._reasoning(format.reasoning, syntax)
        if syntax:
            yield from self._content(syntax)
        if not self.done:
            yield from self._stream("text", ())

    def _reasoning(self, syntax: ReasoningSyntax, calls: ToolCallSyntax | None) -> Reader[None]:
        cursor, state = self.cursor, self.config.reasoning
        start, end = self.sentinels.of(syntax.start), self.sentinels.of(syntax.end)
        if state == "possible":
            at = yield from cursor.after_run(_NEWLINES)
            if (yield from cursor.char(at)) != start[0] or (yield from cursor.after([start], at)) is None:
                return
            self._delimiter(cursor.take(at + len(start)))
        if state != "ended":
            if not (yield from self._reasoning_text(end, calls)):
                return
            self._delimiter(cursor.take(len(end)))
        newlines = yield from cursor.run(_TWO_NEWLINES, 0)
        # Constrained content may start with a newline, so only those that the grammar adds are dropped.
        added = len(syntax.after) if state != "ended" else 0
        self._delimiter(cursor.take(min(len(newlines), added) if self.config.constrained else len(newlines)))

    def _delimiter(self, text: str) -> None:
        """The markers and newlines around reasoning are dropped, unless the reasoning stays in the content."""
        if not self.config.separate_reasoning:
            self.emit("text", text)

    def _reasoning_text(self, end: str, calls: ToolCallSyntax | None) -> Reader[bool]:
        """Read up to the end marker, and return whether it came."""
        cursor, separate = self.cursor, self.config.separate_reasoning
        kind: PartKind = "reasoning" if separate else "text"
        ends: tuple[str, ...] = (end,)
        if calls and calls.ends_reasoning and calls.start in self.sentinels.format.tokens:
            ends += (self.sentinels.of(calls.start),)
        self.is_reasoning = separate
        self._delimiter(cursor.take((yield from cursor.after_run(_NEWLINES))))
        while True:
            marker = yield from self._stream(kind, ends, "\n")
            self.is_reasoning = False
            if marker in ("", end) or not calls or not (draft := (yield from self._drafted_calls(calls, end))):
                self._delimiter(self._take_whitespace())
                return marker == end
            self.is_reasoning = separate
            self._emit_body(kind, ends, "\n", draft)

    def _drafted_calls(self, syntax: ToolCallSyntax, reasoning_end: str) -> Reader[str]:
        """Take and return the calls that begin here, inside reasoning. If they end the output, they are no draft."""
        cursor, start, end = self.cursor, self.sentinels.of(syntax.start), self.sentinels.of(syntax.end)
        held: list[str] = []
        while (marker := (yield from cursor.until((end, reasoning_end), held.append))) == end:
            held.append(cursor.take(len(end)))
            if not (yield from cursor.after([start])):
                break
        at = (yield from cursor.after([reasoning_end])) or 0
        if marker == reasoning_end or (yield from cursor.char((yield from cursor.after_spaces(at)))):
            return "".join(held)
        cursor.take(at)
        cursor.put_back("".join(held))
        return ""

    def _content(self, syntax: ToolCallSyntax) -> Reader[None]:
        """Read until the output ends, or until no more calls can come."""
        cursor, start = self.cursor, self.sentinels.of(syntax.start)
        openers = tuple(filter(None, [start, syntax.head[0] if syntax.head and syntax.bare_head else ""]))
        at_start = True  # there has been only whitespace since the content began, or since the last block
        while not self.done:
            if at_start:
                at = yield from cursor.after_spaces()
                first = yield from cursor.char(at)
                if not first and self.calls:
                    cursor.take(at)
                if syntax.unmarked_first_char and first == syntax.unmarked_first_char:
                    at_start = yield from self._block(syntax, cursor.take(at), is_bare=True)
                    continue
                if self.config.constrained and not (start and (yield from cursor.after([start]))):
                    return  # A grammar allows calls or content, and the content may quote a call.
            marker = yield from self._stream("text", openers, WHITESPACE)
            if not marker:
                self.emit("text", self._take_whitespace())
                return
            prefix = self._take_whitespace() + cursor.take(len(start) * (marker == start))
            at_start = yield from self._block(syntax, prefix, is_bare=False)
            if not at_start and marker != start and cursor.text.startswith(marker):
                self.emit("text", cursor.take(len(marker)))

    def _block(self, syntax: ToolCallSyntax, prefix: str, is_bare: bool) -> Reader[bool]:
        """Read what follows a start marker. Return False if that turns out to be content, as `prefix` then is too."""
        cursor, words = self.cursor, self.sentinels.words
        at = yield from cursor.after(words(syntax.opening))
        if at is None:
            self.emit("text", prefix)
            return False
        prefix += cursor.take(at)
        may_close = not is_bare  # An empty list after a marker is how SmolLM2 says that it calls nothing.
        while not (may_close and words(syntax.closing) and (yield from cursor.after(words(syntax.closing)))):
            if not (yield from self._call(syntax, prefix, is_bare)):
                return False
            if self.done:
                return True
            if not (yield from self._has_next_call(syntax)):
                break
            prefix, may_close = "", True
        if not syntax.head and syntax.separator is None:  # such as more keys, or a brace too many
            start, end = self.sentinels.of(syntax.start), self.sentinels.of(syntax.end)
            if (found := (yield from cursor.find((start, end), _MAX_END_DISTANCE))) and found[0] == end:
                cursor.take(found.start())
        yield from cursor.skip(words(syntax.closing))
        yield from cursor.skip(words(syntax.end))
        return True

    def _has_next_call(self, syntax: ToolCallSyntax) -> Reader[bool]:
        if syntax.separator is None:
            return False
        if syntax.head:
            return (yield from self.cursor.after(self.sentinels.words(syntax.head[0])[:1])) is not None
        return (yield from self.cursor.skip(self.sentinels.words(syntax.separator)))

    def _call(self, syntax: ToolCallSyntax, prefix: str, is_bare: bool) -> Reader[bool]:
        if not syntax.head:
            return (yield from read_object_call(self, syntax, prefix, needs_arguments=is_bare))
        cursor, tail = self.cursor, self.sentinels.words(syntax.tail)
        if head := (yield from self._head(syntax, *syntax.head)):
            name, at = head
            opener = self.sentinels.words(syntax.xml.key[0]) if syntax.xml else ["{"]
            has_arguments = (yield from cursor.after(opener, at)) is not None
            if has_arguments or (tail and (yield from cursor.after(tail, at))):
                if self.begin_call(name):
                    cursor.take(at)
                    yield from self._arguments(syntax, name, has_arguments)
                return True
        self.emit("text", prefix)
        return False

    def _head(self, syntax: ToolCallSyntax, before: str, after: str) -> Reader[tuple[str, int] | None]:
        """The name of the tool whose head comes next, and the position after the head."""
        cursor, words = self.cursor, self.sentinels.words
        if (at := (yield from cursor.after(words(before)))) is None:
            return None
        name, at = yield from self._name(at)
        if syntax.ids == "kimi" and (found := _KIMI_ID.fullmatch(name)):
            name = found[1]
        if name not in self.config.tools:
            return None
        if syntax.id_marker and (id_at := (yield from cursor.after(words(syntax.id_marker), at))):
            _, at = yield from self._name(id_at)
        end = yield from cursor.after(words(after), at)
        return None if end is None else (name, end)

    def _name(self, at: int) -> Reader[tuple[str, int]]:
        at = yield from self.cursor.after_spaces(at)
        name = yield from self.cursor.run(_NAME, at)
        return name, at + len(name)

    def _arguments(self, syntax: ToolCallSyntax, name: str, has_arguments: bool) -> Reader[None]:
        if not has_arguments:
            self.emit("arguments", "{}")
        elif syntax.xml:
            yield from XmlArgumentsReader(self, syntax, syntax.xml, name).read()
        else:
            yield from self.cursor.skip(["{"])
            yield from read_json_arguments(self)
        for word in self.sentinels.words(syntax.tail) if not self.done else ():
            yield from self.cursor.skip([word])
