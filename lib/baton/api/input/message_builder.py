"""Messages for a chat template, from the flat run of blocks in which Anthropic and Responses keep a conversation."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from baton.api.input.chat import ChatMessage
from baton.api.input.chat_template.messages import Role, join_parts
from baton.api.input.multimodal.attachments import Attachment


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _content(parts: list[str | Attachment]) -> Any:
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in join_parts(parts)]


@dataclass
class _Turn:
    role: Role
    parts: list[str | Attachment] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    call_id: str | None = None
    name: str | None = None  # of the tool that a result is from


class MessageBuilder:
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

    def result(self, call_id: str, *parts: str | Attachment, name: str | None = None) -> None:
        self._turns.append(_Turn("tool", list(parts), call_id=call_id, name=name))

    def messages(self) -> list[ChatMessage]:
        return [
            ChatMessage(
                role=turn.role,
                content=_content(turn.parts),
                reasoning_content=paragraphs(turn.thoughts),
                tool_calls=turn.calls,
                tool_call_id=turn.call_id,
                name=turn.name,
            )
            for turn in self._turns
        ]

    def _turn(self, role: Role) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
