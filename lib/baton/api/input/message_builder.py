"""Shared input handling for the Anthropic and Responses APIs, which send a conversation as a flat list of blocks."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pydantic import model_validator

from baton.api.errors import invalid
from baton.api.input.chat import ChatInput, ChatMessage
from baton.api.input.chat_template.messages import Role, join_parts
from baton.api.input.multimodal.attachments import Attachment
from baton.api.input.sampling_options import SamplingOptions, is_absent


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _content(parts: list[str | Attachment]) -> Any:
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in join_parts(parts)]


@dataclass
class _Turn:
    role: Role
    parts: list[str | Attachment] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    call_id: str | None = None
    name: str | None = None  # of the tool that produced a result


class MessageBuilder:
    """Collects blocks into chat messages. It merges adjacent blocks of one role, as many templates need."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_content(self, role: Role, *parts: str | Attachment) -> None:
        self._turn(role).parts.extend(parts)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").reasoning.append(text)

    def add_tool_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        function = {"name": name, "arguments": arguments}
        self._turn("assistant").calls.append({"id": call_id, "type": "function", "function": function})

    def add_tool_result(self, call_id: str, *parts: str | Attachment, name: str | None = None) -> None:
        self._turns.append(_Turn("tool", list(parts), call_id=call_id, name=name))

    def messages(self) -> list[ChatMessage]:
        return [
            ChatMessage(
                role=turn.role,
                content=_content(turn.parts),
                reasoning_content=paragraphs(turn.reasoning),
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


class SingleChoiceRequest(SamplingOptions):
    """A chat request with one choice. `rejected` has the reason for each field that must be absent or false."""

    rejected: ClassVar[Mapping[str, str]] = {}
    model: str | None = None
    stream: bool = False
    n: Literal[1] = 1
    enable_thinking: bool | None = None  # overrides the API's own setting

    @model_validator(mode="before")
    @classmethod
    def _reject(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, reason in cls.rejected.items():
            if not is_absent(value := fields.get(name)) and value is not False:
                raise invalid(name, reason)
        return fields

    @abstractmethod
    def chat(self) -> ChatInput: ...
