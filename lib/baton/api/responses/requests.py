"""The body of /v1/responses, and the conversation that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from baton.api.errors import invalid
from baton.api.input.chat import MAX_MESSAGES, Chat
from baton.api.input.fields import FAIL_FAST, SchemaHolder, SingleChoiceRequest, TaggedModel
from baton.api.input.message_builder import MessageBuilder, paragraphs
from baton.api.input.multimodal.attachments import Attachment, left_out
from baton.api.input.sampling_options import Alternatives, Count, RequestModel
from baton.api.input.structured_output.constraints import Constraint
from baton.api.responses.tools import ResponseTool, ResponseToolChoice, full_name

_STATELESS = "Baton stores nothing: send the whole conversation as `input`"
_NO_REFERENCES = (
    "Baton stores nothing, so it cannot look up an item_reference. Send `store: false`, and the client will send the "
    "items themselves. In the AI SDK that is `providerOptions: {openai: {store: false}}`"
)


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _as_choice(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class InputPart(TaggedModel):
    needs = {"input_image": ("image_url",)}  # noqa: RUF012

    type: Literal["input_text", "input_image", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = ""
    refusal: str = ""
    image_url: str = ""

    def content(self) -> str | Attachment:
        return Attachment("image", self.image_url) if self.type == "input_image" else self.text or self.refusal


Parts = Annotated[list[InputPart], FAIL_FAST, BeforeValidator(_as_parts, json_schema_input_type=str | list[InputPart])]


def _as_output(output: Any) -> Any:
    """A note replaces each file that no model here can be given."""

    def readable(part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "input_file" or (kind == "input_image" and not part.get("image_url")):
            return {"type": "input_text", "text": left_out("document" if kind == "input_file" else "image")}
        return part

    return list(map(readable, output)) if isinstance(output, list) else _as_parts(output)


def _text(parts: list[InputPart]) -> str:
    return paragraphs(part.text or part.refusal for part in parts)


class InputItem(TaggedModel):
    needs = {  # noqa: RUF012
        "message": ("role",),
        **dict.fromkeys(["function_call", "custom_tool_call"], ("call_id", "name")),
    }

    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""
    output: Annotated[
        list[InputPart], FAIL_FAST, BeforeValidator(_as_output, json_schema_input_type=str | list[InputPart])
    ] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _name_references(cls, fields: Any) -> Any:
        is_bare = isinstance(fields, dict) and fields.keys() == {"id"}
        return {"type": "item_reference"} if is_bare else fields

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_references(cls, kind: Any) -> Any:
        if kind == "item_reference":
            raise ValueError(_NO_REFERENCES)
        return kind

    @model_validator(mode="after")
    def _check_output(self) -> "InputItem":
        if self.type.endswith("_output") and not (self.call_id or self.name):
            raise ValueError(f"call_id or name is required where type is {self.type}")
        return self

    def tell(self, transcript: MessageBuilder) -> None:
        match self.type:
            case "message":
                transcript.say(
                    "system" if self.role == "developer" else self.role, *map(InputPart.content, self.content)
                )
            case "reasoning":
                transcript.think(_text(self.content or self.summary))
            case "function_call":
                transcript.call(self.call_id, full_name(self.namespace, self.name), self.arguments)
            case "custom_tool_call":
                transcript.call(self.call_id, full_name(self.namespace, self.name), {"input": self.input})
            case _:
                name = full_name(self.namespace, self.name) if self.name else None
                transcript.result(self.call_id, *map(InputPart.content, self.output), name=name)


class TextFormat(TaggedModel, SchemaHolder):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")

    def constraint(self) -> Constraint | None:
        if self.type == "json_object" and not self.schema_:
            return Constraint.json_object("text.format")
        return None if self.type == "text" else Constraint("json", self.schema_, "text.format")


class TextConfig(RequestModel):
    format: TextFormat = TextFormat(type="text")


class ReasoningConfig(RequestModel):
    effort: str | None = None


_Items = Annotated[list[InputItem], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class ResponseRequest(SingleChoiceRequest):
    refused = {  # noqa: RUF012
        **dict.fromkeys(["previous_response_id", "conversation", "prompt", "context_management"], _STATELESS),
        "background": "Baton stores nothing: keep the connection open, and stream",
        "moderation": "this field is not supported",
        "response_format": "use text.format",
    }

    input: Annotated[_Items, BeforeValidator(_as_items, json_schema_input_type=str | _Items)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[ResponseTool], FAIL_FAST] = Field(default_factory=list)
    tool_choice: Annotated[
        ResponseToolChoice,
        BeforeValidator(_as_choice, json_schema_input_type=Literal["auto", "none", "required"] | ResponseToolChoice),
    ] = ResponseToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: Annotated[list[str], FAIL_FAST] = Field(default_factory=list)
    top_logprobs: Alternatives | None = None
    truncation: Literal["disabled"] = "disabled"

    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_output_tokens is None else self.max_output_tokens

    def alternatives(self) -> int | None:
        # Without the `include`, a count of 0 asks for nothing: it is the default, which some clients send.
        return self.top_logprobs or (0 if "message.output_text.logprobs" in self.include else None)

    def chat(self) -> Chat:
        transcript = MessageBuilder()
        if self.instructions:
            transcript.say("system", self.instructions)
        for item in self.input:
            item.tell(transcript)
        if not (messages := transcript.messages()):
            raise invalid("input", "holds no content")
        tools = [function for tool in self.tools for function in tool.functions()]
        toolset = self.tool_choice.toolset(tools, self.parallel_tool_calls)
        effort, thinking = self.reasoning.effort, self.enable_thinking
        if thinking is None and effort:
            thinking = effort != "none"
        variables = {"reasoning_effort": effort} if effort else {}
        return Chat(messages, toolset, self.text.format.constraint(), thinking, variables=variables, param="input")
