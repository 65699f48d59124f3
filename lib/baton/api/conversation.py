"""Messages as OpenAI writes them, and how they become a prompt. Other dialects translate theirs into these."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from baton.api.answer import Answer, Task
from baton.api.chat.tools import Toolset
from baton.api.constraints import Constraint
from baton.api.errors import invalid
from baton.api.model import ServedModel
from baton.api.options import Fields, Options
from baton.api.parsing import MAX_ITEMS, TOO_MANY_ITEMS, check_value, load, measure
from baton.api.template import RESERVED_VARIABLES, Ending, Message

MAX_MESSAGES = 16_384


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal"):
            raise ValueError(f"only text parts are supported, not {kind!r:.40}")
        if not isinstance(text := part.get(kind) or "", str):
            raise ValueError(f"a part's {kind} must be a string")
        texts.append(text)
    return "".join(texts)


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[TextPart] | None)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None


Messages = Annotated[list[ChatMessage], Field(max_length=MAX_MESSAGES, fail_fast=True)]


@dataclass(frozen=True)
class Chat:
    """A conversation to answer. Its methods block, as they tokenise."""

    messages: list[ChatMessage]
    toolset: Toolset = field(default_factory=Toolset)
    constraint: Constraint | None = None
    thinking: bool | None = None  # None leaves it to the template
    ending: Ending = "new_turn"
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = False
    param: str = "messages"  # the field that the messages came from

    def encode(self, model: ServedModel, limit: int | None = None) -> list[int]:
        if self.toolset.tools:
            raise invalid("tools", "this field is not supported")
        messages = _for_template(self.messages)
        return model.encode_chat(messages, self.ending, self.variables, self.add_special_tokens, limit)

    def answer(self, unique_id: str, model: ServedModel, options: Options) -> Answer:
        job = model.job(self.encode(model), options, self.param, self.constraint)
        return Answer(unique_id, model, [Task(job, options.stop, continues_prompt=self.ending == "open")])


class Conversation(Fields):
    messages: Messages = Field(default_factory=list)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @field_validator("chat_template_kwargs")
    @classmethod
    def _refuse_reserved(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if reserved := RESERVED_VARIABLES.intersection(variables):
            raise ValueError(f"{min(reserved)} is a field of the request, and cannot be set here")
        return variables

    def chat(self, add_special_tokens: bool) -> Chat:
        return Chat(
            self.messages,
            ending=self._ending(),
            variables=self.chat_template_kwargs,
            add_special_tokens=add_special_tokens,
        )

    def _ending(self) -> Ending:
        if not self.continue_final_message:
            return "closed" if self.add_generation_prompt is False else "new_turn"
        if self.add_generation_prompt:
            raise invalid("continue_final_message", "cannot be combined with add_generation_prompt")
        return "open"


def _for_template(messages: list[ChatMessage]) -> list[Message]:
    plain = [message.model_dump(exclude_none=True) for message in messages]
    items = 0
    for message in plain:
        if message["role"] == "developer":
            message["role"] = "system"
        for call in message.get("tool_calls", []):
            # Templates expect the arguments as an object, and the API carries them as JSON text.
            function = call.get("function")
            if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), str):
                more_items, values = measure(arguments)
                items += more_items
                if items > MAX_ITEMS:
                    raise invalid("messages", f"the arguments of the tool calls have {TOO_MANY_ITEMS}")
                with contextlib.suppress(ValueError, RecursionError):
                    function["arguments"] = load(arguments, values)
            check_value(call, "messages")
    return plain
