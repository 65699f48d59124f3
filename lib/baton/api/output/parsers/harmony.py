"""The parser for Harmony, the format of gpt-oss. A turn is several messages, each with a header that says what it is.

    <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>CONTENT<|return|>
    <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>

The parser of openai-harmony raises on a malformed header, which the trained models do write. This one reads on.
"""

import re

from baton.api.output.parsers.base import PartKind, StreamingParser
from baton.api.output.parsers.cursor import Reader
from baton.api.output.parsers.formats import CALL, CHANNEL, CONSTRAIN, END, MESSAGE, RETURN, START
from baton.api.output.parsers.json_tool_calls import read_json_arguments

_MAX_HEADER = 512  # characters
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*(analysis|commentary|final)")
_RECIPIENT = re.compile(r"\bto=([\w.:/@-]+)")
# What is surely header, where no <|message|> ends it. The output may have been cut anywhere in it.
_HEADER = re.compile(
    rf"(?:\s*(?:{re.escape(START)}\w*|{re.escape(CHANNEL)}(?:analysis|commentary|final|\w*)|{re.escape(CONSTRAIN)}\w*"
    r"|to=[\w.:/@-]*|(?<= )(?:to?|j|js|jso|json)\Z))*\s*"
)


class HarmonyParser(StreamingParser):
    def _read(self) -> Reader[None]:
        cursor, of = self.cursor, self.sentinels.of
        self._ends = tuple(map(of, (END, CALL, RETURN)))
        self._started: set[bool] = set()  # for each message with text so far, whether it went to the reasoning
        if self.config.reasoning == "impossible":  # the output continues a final message
            yield from self._body("final", "")
        while not self.done:
            if (end := (yield from self._skip_end())) and end != of(END):
                self.done = True
            elif not (yield from cursor.char()):
                return
            elif not end:
                yield from self._message()

    def _skip_end(self) -> Reader[str]:
        for marker in self._ends:
            if at := (yield from self.cursor.after([marker])):
                self.cursor.take(at)
                return marker
        return ""

    def _message(self) -> Reader[None]:
        cursor, message = self.cursor, self.sentinels.of(MESSAGE)
        found = yield from cursor.find((message, *self._ends), _MAX_HEADER)
        header = cursor.take(found.start() if found else _MAX_HEADER).translate(self.sentinels.markers)
        text = ""
        if found and found[0] == message:
            cursor.take(len(message))
        elif known := _HEADER.match(header):  # The model went on to its text without the marker.
            header, text = known[0], header[known.end() :]
        channel, recipient = (found[1] if (found := each.search(header)) else "" for each in (_CHANNEL, _RECIPIENT))
        name = recipient.removeprefix("functions.")
        if name in self.config.tools and not text and (at := (yield from cursor.after(["{"]))):
            if self.begin_call(name):
                cursor.take(at)
                yield from read_json_arguments(self)
            if not self.done:
                yield from cursor.until((*self._ends, self.sentinels.of(START)), lambda stray: None)
        elif recipient not in ("", "assistant") and (text or (yield from cursor.char())):
            yield from self._body(channel, f"to={recipient} {text}")  # so that the client sees what was meant
        else:
            yield from self._body(channel, text)

    def _body(self, channel: str, text: str) -> Reader[None]:
        """Stream a message's text, of which `text` is the start. A blank line parts it from the last of its kind."""
        cursor, of = self.cursor, self.sentinels.of
        ends = (*self._ends, of(START), of(CHANNEL))
        self.is_reasoning = channel == "analysis" and self.config.separate_reasoning
        kind: PartKind = "reasoning" if self.is_reasoning else "text"
        if text or (yield from cursor.char()) not in ("", *ends):
            self.emit(kind, "\n\n" * (self.is_reasoning in self._started) + text)
            self._started.add(self.is_reasoning)
        yield from self._stream(kind, ends)
        self.is_reasoning = False
