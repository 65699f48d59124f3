"""The request, response and event types of /v1/messages."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Struct
from pydantic import BeforeValidator, ConfigDict, Field

from baton.api.errors import invalid
from baton.api.input.chat import MAX_MESSAGES, ChatInput
from baton.api.input.fields import FAIL_FAST, SchemaHolder, TaggedModel, string_shorthand
from baton.api.input.message_builder import MessageBuilder, SingleChoiceRequest, paragraphs
from baton.api.input.multimodal.attachments import Attachment, omitted_note
from baton.api.input.sampling_options import RequestModel
from baton.api.input.structured_output.constraints import Constraint
from baton.api.input.tools import Tool, Toolset

# Claude Code starts `system` with this line. It differs in every request, so it would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_BLOCK_ROLES = {"tool_use": "assistant", "thinking": "assistant", "tool_result": "user"}


def _text_shorthand(blocks: Any) -> BeforeValidator:
    """A string stands for a list of one text block."""
    return string_shorthand(lambda text: [{"type": "text", "text": text}], str | blocks)


class TextParam(TaggedModel):
    type: Literal["text"]
    text: str = ""


Texts = Annotated[list[TextParam], FAIL_FAST, _text_shorthand(list[TextParam])]


class SourceParam(TaggedModel):
    requires = {"base64": ("data",), "url": ("url",)}  # noqa: RUF012

    type: Literal["base64", "url", "text", "content", "file"]
    data: str = ""
    url: str = ""
    content: Texts = Field(default_factory=list)


_URL_SHORTHAND = string_shorthand(lambda url: {"type": "url", "url": url}, str | SourceParam)  # as in a search result


class _Content(TaggedModel):
    """The fields that a message's blocks and a tool result's blocks share."""

    requires: ClassVar[Mapping[str, tuple[str, ...]]] = {"image": ("source",), "document": ("source",)}

    text: str = ""
    source: Annotated[SourceParam | None, _URL_SHORTHAND] = None
    title: str = ""
    context: str = ""
    tool_name: str = ""
    content: list[Any]

    def part(self) -> str | Attachment | None:
        """The block as a message part, or None for a file that the model cannot take, such as a PDF."""
        source = self.source or SourceParam(type="file")
        match self.type, source.type:
            case "image", "base64" | "url":
                return Attachment("image", source.data or source.url)
            case "document", "text" | "content":
                return paragraphs([self.title, self.context, source.data, *(each.text for each in source.content)])
            case "image" | "document", _:
                return None
            case "search_result", _:
                return paragraphs([self.title, source.url, *(each.text for each in self.content)])
            case "tool_reference", _:
                return f"The tool {self.tool_name} is available."
        return self.text


class ContentParam(_Content):
    type: Literal["text", "image", "document", "search_result", "tool_reference"]
    content: Texts = Field(default_factory=list)


class BlockParam(_Content):
    requires = {**_Content.requires, "tool_use": ("id", "name"), "tool_result": ("tool_use_id",)}  # noqa: RUF012

    type: Literal[
        "text", "image", "document", "search_result", "thinking", "redacted_thinking", "tool_use", "tool_result"
    ]
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Annotated[list[ContentParam], FAIL_FAST, _text_shorthand(list[ContentParam])] = Field(default_factory=list)
    is_error: bool = False

    def result(self) -> list[str | Attachment]:
        parts = [omitted_note(each.type) if (part := each.part()) is None else part for each in self.content]
        if not self.is_error:
            return parts
        # Chat templates have no field for `is_error`.
        return [f"Error: {parts[0]}", *parts[1:]] if parts and isinstance(parts[0], str) else ["Error: ", *parts]


class MessageParam(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[BlockParam], FAIL_FAST, _text_shorthand(list[BlockParam])] = Field(default_factory=list)


class ToolParam(TaggedModel):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    input_examples: list[Any] | None = None

    def tool(self) -> Tool:
        examples = self.input_examples and f"Example inputs: {json.dumps(self.input_examples, ensure_ascii=False)}"
        description = paragraphs([self.description or "", examples or ""])
        return Tool(self.name, description or None, self.input_schema, self.strict)


class ToolChoiceParam(TaggedModel):
    requires = {"tool": ("name",)}  # noqa: RUF012

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingParam(TaggedModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class FormatParam(TaggedModel, SchemaHolder):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")


class OutputConfigParam(RequestModel):
    format: FormatParam | None = None


class MessagesRequest(SingleChoiceRequest):
    model_config = ConfigDict(alias_generator=lambda name: "stop_sequences" if name == "stop" else name)

    rejected = {  # noqa: RUF012
        **dict.fromkeys(["container", "mcp_servers"], "Baton runs no tools itself"),
        **dict.fromkeys(["thread", "compaction"], "Baton keeps no conversation: send all of it in `messages`"),
        "response_format": "use output_config.format",
    }

    messages: Annotated[list[MessageParam], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: Texts = Field(default_factory=list)
    tools: Annotated[list[ToolParam], FAIL_FAST] = Field(default_factory=list)
    tool_choice: ToolChoiceParam = ToolChoiceParam(type="auto")
    thinking: ThinkingParam = ThinkingParam(type="disabled")
    output_config: OutputConfigParam = OutputConfigParam()
    output_format: FormatParam | None = None  # its name while it was in beta

    def chat(self) -> ChatInput:
        messages = self._builder().messages()
        if messages[-1].role == "assistant" and messages[-1].is_empty:  # there is nothing to continue
            messages.pop()
        if all(message.is_empty for message in messages):
            raise invalid("messages", "must have some content")
        prefilled = messages[-1].role == "assistant" and not messages[-1].calls
        thinking = self.thinking.type != "disabled" if self.enable_thinking is None else self.enable_thinking
        return ChatInput(messages, self._toolset(), self._constraint(), thinking, "open" if prefilled else "new_turn")

    def _builder(self) -> MessageBuilder:
        builder = MessageBuilder()
        if system := paragraphs(_BILLING_LINE.sub("", block.text) for block in self.system):
            builder.add_content("system", system)
        for number, message in enumerate(self.messages):
            has_results = any(block.type == "tool_result" for block in message.content)
            if not has_results:
                builder.add_content(message.role, "")  # even an empty message is a turn
            for block in message.content:
                if (role := _BLOCK_ROLES.get(block.type, message.role)) != message.role:
                    raise invalid(f"messages.{number}.content", f"a {block.type} block belongs to the {role}")
                match block.type:
                    case "text" | "image" | "document" | "search_result":
                        if (part := block.part()) is None and not has_results:  # next to a result, it came from a tool
                            reason = "a document must be text, and an image base64 or a URL. Baton reads no PDF or file"
                            raise invalid(f"messages.{number}.content", reason)
                        builder.add_content(message.role, omitted_note(block.type) if part is None else part)
                    case "thinking":
                        builder.add_reasoning(block.thinking)
                    case "tool_use":
                        builder.add_tool_call(block.id, block.name, block.input)
                    case "tool_result":
                        builder.add_tool_result(block.tool_use_id, *block.result())
        return builder

    def _toolset(self) -> Toolset:
        tools = [each.tool() for each in self.tools]
        kind, parallel = self.tool_choice.type, not self.tool_choice.disable_parallel_tool_use
        if kind == "tool":
            return Toolset(tools, "required", [self.tool_choice.name], parallel=False)
        return Toolset(tools, "required" if kind == "any" else kind, parallel=parallel)

    def _constraint(self) -> Constraint | None:
        if self.output_config.format:
            return Constraint("json", self.output_config.format.schema_, "output_config.format")
        return Constraint("json", self.output_format.schema_, "output_format") if self.output_format else None


StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingUsage(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    input_tokens: int  # excludes cached tokens
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingUsage


class Message(Struct, tag="message"):
    id: str
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(Struct):
    input_tokens: int


class TextDelta(Struct, tag="text_delta"):
    text: str


class ThinkingDelta(Struct, tag="thinking_delta"):
    thinking: str


class SignatureDelta(Struct, tag="signature_delta"):
    signature: str


class InputDelta(Struct, tag="input_json_delta"):
    partial_json: str


class MessageStart(Struct, tag="message_start"):
    message: Message


class BlockStart(Struct, tag="content_block_start"):
    index: int
    content_block: ContentBlock


class BlockDelta(Struct, tag="content_block_delta"):
    index: int
    delta: TextDelta | ThinkingDelta | SignatureDelta | InputDelta


class BlockStop(Struct, tag="content_block_stop"):
    index: int


class StopDelta(Struct):
    stop_reason: StopReason | None
    stop_sequence: str | None


class MessageDeltaEvent(Struct, tag="message_delta"):
    delta: StopDelta
    usage: MessageUsage


class MessageStop(Struct, tag="message_stop"):
    pass


class Ping(Struct, tag="ping"):
    pass


MessageEvent = MessageStart | BlockStart | BlockDelta | BlockStop | MessageDeltaEvent | MessageStop | Ping
