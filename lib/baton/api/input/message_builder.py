"""Shared input handling for the Anthropic and Responses APIs, which send a conversation as a flat list of blocks."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pydantic import model_validator

from baton.api.errors import invalid
from baton.api.input.chat import ChatInput
from baton.api.input.chat_template.messages import Message, Part, Role, ToolCall, join_parts
from baton.api.input.sampling_options import SamplingOptions, is_absent


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


@dataclass
class _Turn:
    role: Role
    parts: list[Part] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None
    name: str | None = None  # of the tool that produced a result


class MessageBuilder:
    """Collects blocks into chat messages. It merges adjacent blocks of one role, as many templates need."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_content(self, role: Role, *parts: Part) -> None:
        self._turn(role).parts.extend(parts)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").reasoning.append(text)

    def add_tool_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        self._turn("assistant").calls.append(ToolCall(call_id, name, arguments))

    def add_tool_result(self, call_id: str, *parts: Part, name: str | None = None) -> None:
        self._turns.append(_Turn("tool", list(parts), call_id=call_id or None, name=name))

    def messages(self) -> list[Message]:
        return [
            Message(it.role, join_parts(it.parts), it.name, paragraphs(it.reasoning) or None, it.calls, it.call_id)
            for it in self._turns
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
