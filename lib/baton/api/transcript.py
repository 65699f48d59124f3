"""Messages for a chat template, from the flat run of blocks in which Anthropic and Responses keep a conversation."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from baton.api.attachments import Attachment
from baton.api.conversation import ChatMessage

Role = Literal["system", "user", "assistant", "tool"]


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _content(parts: list[str | Attachment]) -> Any:
    content: list[dict[str, str] | Attachment] = []
    for are_texts, run in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        if are_texts:
            content.append({"type": "text", "text": paragraphs(map(str, run))})
        else:
            content += (part for part in run if isinstance(part, Attachment))
    return content


@dataclass
class _Turn:
    role: Role
    parts: list[str | Attachment] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_id: str | None = None


class Transcript:
    """Neighbours of one role make one message: many templates demand that roles alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def say(self, role: Role, *parts: str | Attachment) -> None:
        self._turn(role).parts.extend(parts)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        function = {"name": name, "arguments": arguments}
        self._turn("assistant").calls.append({"id": call_id, "type": "function", "function": function})

    def result(self, call_id: str, *parts: str | Attachment) -> None:
        self._turns.append(_Turn("tool", list(parts), call_id=call_id))

    def messages(self) -> list[ChatMessage]:
        return [
            ChatMessage(
                role=turn.role,
                content=_content(turn.parts),
                reasoning_content=paragraphs(turn.thoughts),
                tool_calls=turn.calls,
                tool_call_id=turn.call_id,
            )
            for turn in self._turns
        ]

    def _turn(self, role: Role) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
