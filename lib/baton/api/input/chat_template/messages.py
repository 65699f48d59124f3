"""The normalized messages that every API's conversation becomes before it reaches a chat template."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from baton.api.input.multimodal.attachments import Attachment

Role = Literal["system", "user", "assistant", "tool"]
Part = str | Attachment
ToolSchema = dict[str, Any]  # a function tool in OpenAI's format


class ToolCall(NamedTuple):
    id: str | None
    name: str
    arguments: Any  # JSON text or its value. A template gets text only if it cannot be parsed


class Message(NamedTuple):
    role: Role
    parts: Sequence[Part] = ("",)  # no two texts are adjacent. With no parts, the template gets None
    name: str | None = None
    reasoning: str | None = None
    calls: Sequence[ToolCall] = ()
    call_id: str | None = None

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]

    @property
    def attachments(self) -> list[Attachment]:
        return [part for part in self.parts if not isinstance(part, str)]

    @property
    def is_empty(self) -> bool:
        return not (any(self.parts) or self.reasoning or self.calls or self.call_id)

    def with_prefix(self, label: str) -> "Message":
        return self._replace(parts=join_parts([label, *self.parts], ""))


def attachments_of(messages: Iterable[Message]) -> list[Attachment]:
    return [part for message in messages for part in message.parts if not isinstance(part, str)]


def join_parts(parts: Iterable[Part], separator: str = "\n\n") -> list[Part]:
    """Drop empty texts, and join those that are adjacent."""
    runs: list[list[str] | Attachment] = []
    for part in filter(None, parts):
        if not isinstance(part, str):
            runs.append(part)
        elif runs and isinstance(runs[-1], list):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [separator.join(run) if isinstance(run, list) else run for run in runs] or [""]


def named_roles(messages: Sequence[Message]) -> set[Role]:
    """The roles whose `name` the model must see.

    Assistants' names are shown only if there are several, since the model would copy the prefix into its output.
    """
    assistants = {message.name for message in messages if message.role == "assistant" and message.name}
    return {"system", "user", "assistant"} if len(assistants) > 1 else {"system", "user"}
