"""Messages as OpenAI writes them, and how they become a prompt. Other dialects translate theirs into these."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from baton.api.answer import Answer, Task
from baton.api.chat.formats import END_THINK
from baton.api.chat.grammar import turn_grammar
from baton.api.chat.tools import Toolset
from baton.api.chat.turn import Turn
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

    @property
    def is_empty(self) -> bool:
        return not (self.content or self.reasoning_content or self.tool_calls or self.tool_call_id)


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
    add_special_tokens: bool = False  # a template writes the start token itself, if the model wants one
    splits_reasoning: bool = True  # else it stays in the text
    param: str = "messages"  # the field that the messages came from

    def encode(self, model: ServedModel, limit: int | None = None) -> list[int]:
        return model.encode_text(self._render(model), self.add_special_tokens, self.param, limit)

    def answer(self, unique_id: str, model: ServedModel, options: Options) -> Answer:
        text, continues = self._render(model), self.ending == "open"
        names = frozenset(tool.name for tool in self.toolset.callable)
        if names and not model.format.calls:
            raise invalid("tools", "the format of this model's calls is not known. Set the model's parser")
        reasoning = model.format.reasoning_after(text, self.messages[-1].content if continues else None)
        if continues and reasoning != "begun":
            self._check_prefill()
        grammar = turn_grammar(model.format, reasoning, self.toolset, self.constraint)
        job = model.job(model.encode_text(text, self.add_special_tokens, self.param), options, self.param)
        job.grammar = grammar
        if not self.splits_reasoning:
            reasoning = "impossible"
        turn = Turn(model.signs, reasoning, names, self.toolset.parallel)
        task = Task(job, options.stop, continues, turn=turn if names or reasoning != "impossible" else None)
        return Answer(unique_id, model, [task])

    def _check_prefill(self) -> None:
        """A grammar starts where an answer does, so the model would write the beginning again."""
        answer_so_far = self.messages[-1].content.rpartition(END_THINK)[2]
        if answer_so_far.strip() and (self.constraint or self.toolset.needs_grammar):
            other = self.constraint.param if self.constraint else "a strict tool or this tool_choice"
            raise invalid(self.param, f"a prefill (continue_final_message) cannot be combined with {other}")

    def _render(self, model: ServedModel) -> str:
        self.toolset.check()
        shown = self.toolset.tools if self.toolset.callable else ()
        variables = self.variables if self.thinking is None else {"enable_thinking": self.thinking, **self.variables}
        messages, tools = _for_template(self.messages, self.param), [tool.for_template() for tool in shown]
        text = model.template.render(messages, self.ending, variables, tools or None, self.param)
        if shown and not (model.template.reads_tools and shown[0].name in text):
            raise invalid("tools", "the model's chat template has no place for tools. Set a chatTemplate that has")
        return text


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

    def ending(self) -> Ending:
        if not self.continue_final_message:
            return "closed" if self.add_generation_prompt is False else "new_turn"
        if self.add_generation_prompt:
            raise invalid("continue_final_message", "cannot be combined with add_generation_prompt")
        return "open"


def _for_template(messages: list[ChatMessage], param: str) -> list[Message]:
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
                    raise invalid(param, f"the arguments of the tool calls have {TOO_MANY_ITEMS}")
                with contextlib.suppress(ValueError, RecursionError):
                    function["arguments"] = load(arguments or "{}", values)
            check_value(call, param)
    return plain
