"""Describes how a model writes reasoning and tool calls. The parser, the grammar and the prompt all follow from it.

Each text is as the family's chat template writes it. A grammar forces just that, and the parser takes any whitespace.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

WHITESPACE = " \t\r\n"

IdStyle = Literal["openai", "mistral", "kimi"]  # call_ and 24 digits; 9 letters and digits; functions.NAME:NUMBER


@dataclass(frozen=True)
class ReasoningSyntax:
    start: str
    end: str
    before: str = ""  # the newlines before `start`
    after: str = "\n\n"  # the newlines between `end` and the content


@dataclass(frozen=True)
class XmlSyntax:
    """A parameter is `key[0] NAME key[1] padding VALUE padding value_end after`. Only a string value is not JSON."""

    key: tuple[str, str]
    value_end: str
    padding: str = ""
    after: str = ""
    python_literals: bool = False  # the template writes True, False and None


@dataclass(frozen=True)
class ToolCallSyntax:
    """A block of calls is `start opening CALL separator CALL ... closing end`.

    A call is `head[0] NAME head[1] ARGUMENTS tail`. With no head, it is `{"name": ..., arguments_key: {...}}`.
    """

    start: str
    end: str = ""
    opening: str = ""
    closing: str = ""
    separator: str | None = None  # None if a block holds one call
    between: str = ""  # the whitespace between two blocks
    head: tuple[str, str] | None = None
    tail: str = ""
    xml: XmlSyntax | None = None  # the form of the arguments, if they are not a JSON object
    arguments_key: str = "arguments"
    markers: tuple[str, ...] = ()  # those within the texts above, which a vocabulary may have tokens for
    id_marker: str = ""  # after the name, it comes before an id of the model's own
    ids: IdStyle = "openai"
    unmarked_first_char: str = ""  # content that begins with it may be a block without `start`
    bare_head: bool = False  # the model sometimes leaves out `start`, so `head[0]` opens a block too
    single: bool = False  # a grammar allows one call in a turn
    ends_reasoning: bool = False  # `start` closes reasoning that the model left open, if it is a token
    tools_in_system: Literal["text", "field"] | None = None  # where tools go if the template has no place for them

    @property
    def all_markers(self) -> list[str]:
        return [marker for marker in (self.start, self.end, self.id_marker, *self.markers) if marker]

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Write (name, arguments) pairs as the model would. Arguments that are text stay as they are."""
        written = [self._write_call(name, arguments, number) for number, (name, arguments) in enumerate(calls)]
        blocks = written if self.separator is None else [self.separator.join(written)]
        start = "" if self.unmarked_first_char == "{" else self.start
        return self.between.join(f"{start}{self.opening}{block}{self.closing}{self.end}" for block in blocks)

    def _write_call(self, name: str, arguments: Any, number: int) -> str:
        if not self.head:
            return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": {as_text(arguments)}}}'
        if xml := self.xml:
            arguments = "".join(
                f"{key.join(xml.key)}{xml.padding}{as_text(value)}{xml.padding}{xml.value_end}{xml.after}"
                for key, value in as_object(arguments).items()
            )
        label = kimi_id(name, number) if self.ids == "kimi" else name
        return f"{label.join(self.head)}{as_text(arguments)}{self.tail}"


def kimi_id(name: str, number: int | str) -> str:
    return f"functions.{name}:{number}"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_object(arguments: Any) -> dict[str, Any]:
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}
