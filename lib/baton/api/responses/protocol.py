"""The request, response and event types of /v1/responses."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Struct, UnsetType
from pydantic import BeforeValidator, Field, field_validator, model_validator

from baton.api.errors import invalid
from baton.api.input.chat import MAX_MESSAGES, ChatInput
from baton.api.input.fields import FAIL_FAST, SchemaHolder, TaggedModel, string_shorthand
from baton.api.input.message_builder import MessageBuilder, SingleChoiceRequest, paragraphs
from baton.api.input.multimodal.attachments import Attachment, omitted_note
from baton.api.input.sampling_options import Count, NumLogprobs, RequestModel
from baton.api.input.structured_output.constraints import Constraint
from baton.api.openai.protocol import TokenLogprob
from baton.api.responses.tools import ResponseTool, ResponseToolChoice, full_name

_STATELESS = "Baton stores nothing: send the whole conversation as `input`"
_NO_REFERENCES = (
    "Baton stores nothing, so it cannot look up an item_reference. Send `store: false`, and the client will send the "
    "items themselves. In the AI SDK that is `providerOptions: {openai: {store: false}}`"
)


def _text_parts(text: str) -> Any:
    return [{"type": "input_text", "text": text}]


class InputPart(TaggedModel):
    requires = {"input_image": ("image_url",)}  # noqa: RUF012

    type: Literal["input_text", "input_image", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = ""
    refusal: str = ""
    image_url: str = ""

    def content(self) -> str | Attachment:
        return Attachment("image", self.image_url) if self.type == "input_image" else self.text or self.refusal


Parts = Annotated[list[InputPart], FAIL_FAST, string_shorthand(_text_parts, str | list[InputPart])]


def _replace_files(output: Any) -> Any:
    """In a tool's output, replace each file that the model cannot take with a note."""

    def replace(part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "input_file" or (kind == "input_image" and not part.get("image_url")):
            return {"type": "input_text", "text": omitted_note("document" if kind == "input_file" else "image")}
        return part

    return list(map(replace, output)) if isinstance(output, list) else output


class InputItem(TaggedModel):
    requires = {"message": ("role",)} | dict.fromkeys(["function_call", "custom_tool_call"], ("call_id", "name"))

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
    output: Annotated[Parts, BeforeValidator(_replace_files)] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _detect_reference(cls, fields: Any) -> Any:
        is_bare = isinstance(fields, dict) and fields.keys() == {"id"}
        return {"type": "item_reference"} if is_bare else fields

    @field_validator("type", mode="before")
    @classmethod
    def _reject_references(cls, kind: Any) -> Any:
        if kind == "item_reference":
            raise ValueError(_NO_REFERENCES)
        return kind

    @model_validator(mode="after")
    def _check_output(self) -> "InputItem":
        if self.type.endswith("_output") and not (self.call_id or self.name):
            raise ValueError(f"call_id or name is required where type is {self.type}")
        return self

    def add_to(self, builder: MessageBuilder) -> None:
        match self.type:
            case "message":
                role = "system" if self.role == "developer" else self.role
                builder.add_content(role, *map(InputPart.content, self.content))
            case "reasoning":
                builder.add_reasoning(paragraphs(part.text or part.refusal for part in self.content or self.summary))
            case "function_call":
                builder.add_tool_call(self.call_id, full_name(self.namespace, self.name), self.arguments)
            case "custom_tool_call":
                builder.add_tool_call(self.call_id, full_name(self.namespace, self.name), {"input": self.input})
            case _:
                name = full_name(self.namespace, self.name) if self.name else None
                builder.add_tool_result(self.call_id, *map(InputPart.content, self.output), name=name)


class TextFormat(TaggedModel, SchemaHolder):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")

    def constraint(self) -> Constraint | None:
        if self.type == "json_object" and not self.schema_:
            return Constraint("json", {"type": "object"}, "text.format")
        return None if self.type == "text" else Constraint("json", self.schema_, "text.format")


class TextConfig(RequestModel):
    format: TextFormat = TextFormat(type="text")


class ReasoningConfig(RequestModel):
    effort: str | None = None


_Items = Annotated[list[InputItem], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
_MODE_SHORTHAND = string_shorthand(lambda it: {"type": it}, Literal["auto", "none", "required"] | ResponseToolChoice)


class ResponseRequest(SingleChoiceRequest):
    rejected = {  # noqa: RUF012
        **dict.fromkeys(["previous_response_id", "conversation", "prompt", "context_management"], _STATELESS),
        "background": "Baton stores nothing: keep the connection open, and stream",
        "moderation": "this field is not supported",
        "response_format": "use text.format",
    }

    input: Annotated[_Items, string_shorthand(lambda text: [{"role": "user", "content": text}], str | _Items)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[ResponseTool], FAIL_FAST] = Field(default_factory=list)
    tool_choice: Annotated[ResponseToolChoice, _MODE_SHORTHAND] = ResponseToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: Annotated[list[str], FAIL_FAST] = Field(default_factory=list)
    top_logprobs: NumLogprobs | None = None
    truncation: Literal["disabled"] = "disabled"

    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_output_tokens is None else self.max_output_tokens

    def num_logprobs(self) -> int | None:
        # Without `include`, a count of 0 requests nothing: it is the default, which some clients send.
        return self.top_logprobs or (0 if "message.output_text.logprobs" in self.include else None)

    def chat(self) -> ChatInput:
        builder = MessageBuilder()
        if self.instructions:
            builder.add_content("system", self.instructions)
        for item in self.input:
            item.add_to(builder)
        if not (messages := builder.messages()):
            raise invalid("input", "must have some content")
        tools = [function for tool in self.tools for function in tool.functions()]
        toolset = self.tool_choice.toolset(tools, self.parallel_tool_calls)
        constraint = self.text.format.constraint()
        return ChatInput(
            messages, toolset, constraint, self.enable_thinking, effort=self.reasoning.effort, param="input"
        )


ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str
    logprobs: list[TokenLogprob]
    annotations: tuple[()] = ()


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class _Item(Struct):
    id: str
    status: ItemStatus


class MessageItem(_Item, tag="message"):
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(_Item, tag="reasoning"):
    content: list[ReasoningText]
    summary: tuple[()] = ()


class FunctionCallItem(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | UnsetType = UNSET


class CustomCallItem(_Item, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | UnsetType = UNSET


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"]


class ResponseError(Struct):
    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt", "context_length_exceeded"]
    message: str


class ResponseObject(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: ItemStatus | Literal["failed"]
    error: ResponseError | None = None
    incomplete_details: IncompleteDetails | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    store: bool = False


class ResponseEvent(Struct, kw_only=True):
    """A stream event. Its type decides which of the other fields it has."""

    type: str
    sequence_number: int
    response: ResponseObject | UnsetType = UNSET
    output_index: int | UnsetType = UNSET
    item: OutputItem | UnsetType = UNSET
    item_id: str | UnsetType = UNSET
    content_index: int | UnsetType = UNSET
    part: OutputText | ReasoningText | UnsetType = UNSET
    delta: str | UnsetType = UNSET
    text: str | UnsetType = UNSET
    logprobs: list[TokenLogprob] | UnsetType = UNSET
    name: str | UnsetType = UNSET
    arguments: str | UnsetType = UNSET
    input: str | UnsetType = UNSET
    code: str | UnsetType = UNSET
    message: str | UnsetType = UNSET
    param: str | UnsetType | None = UNSET
    error: dict[str, str | None] | UnsetType = UNSET
