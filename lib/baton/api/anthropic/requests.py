"""The body of /v1/messages, and the conversation that it stands for."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from baton.api.errors import invalid
from baton.api.input.chat import MAX_MESSAGES, Chat
from baton.api.input.fields import FAIL_FAST, SchemaHolder, SingleChoiceRequest, TaggedModel
from baton.api.input.message_builder import MessageBuilder, paragraphs
from baton.api.input.multimodal.attachments import Attachment, left_out
from baton.api.input.sampling_options import RequestModel
from baton.api.input.structured_output.constraints import Constraint
from baton.api.input.tools import Tool, Toolset

# Claude Code starts `system` with such a line, which differs in each request. No prefix would ever be found cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_SPEAKERS = {"tool_use": "assistant", "thinking": "assistant", "tool_result": "user"}


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_source(source: Any) -> Any:
    """That of a search result is a string."""
    return {"type": "url", "url": source} if isinstance(source, str) else source


class TextParam(TaggedModel):
    type: Literal["text"]
    text: str = ""


Texts = Annotated[list[TextParam], FAIL_FAST, BeforeValidator(_as_blocks, json_schema_input_type=str | list[TextParam])]


class SourceParam(TaggedModel):
    needs = {"base64": ("data",), "url": ("url",)}  # noqa: RUF012

    type: Literal["base64", "url", "text", "content", "file"]
    data: str = ""
    url: str = ""
    content: Texts = Field(default_factory=list)


class _Content(TaggedModel):
    """What the blocks of a message and those of a tool's result share."""

    needs: ClassVar[Mapping[str, tuple[str, ...]]] = {"image": ("source",), "document": ("source",)}

    text: str = ""
    source: Annotated[SourceParam | None, BeforeValidator(_as_source, json_schema_input_type=str | SourceParam)] = None
    title: str = ""
    context: str = ""
    tool_name: str = ""
    content: list[Any]

    def part(self) -> str | Attachment | None:
        """None for a file that no model here can be given, such as a PDF."""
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
    needs = {**_Content.needs, "tool_use": ("id", "name"), "tool_result": ("tool_use_id",)}  # noqa: RUF012

    type: Literal[
        "text", "image", "document", "search_result", "thinking", "redacted_thinking", "tool_use", "tool_result"
    ]
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Annotated[
        list[ContentParam], FAIL_FAST, BeforeValidator(_as_blocks, json_schema_input_type=str | list[ContentParam])
    ] = Field(default_factory=list)
    is_error: bool = False

    def result(self) -> list[str | Attachment]:
        parts = [left_out(each.type) if (part := each.part()) is None else part for each in self.content]
        if not self.is_error:
            return parts
        # Templates have no place for the flag.
        return [f"Error: {parts[0]}", *parts[1:]] if parts and isinstance(parts[0], str) else ["Error: ", *parts]


class MessageParam(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[BlockParam], FAIL_FAST, BeforeValidator(_as_blocks, json_schema_input_type=str | list[BlockParam])
    ] = Field(default_factory=list)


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
    needs = {"tool": ("name",)}  # noqa: RUF012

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

    refused = {  # noqa: RUF012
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

    def chat(self) -> Chat:
        messages = self._transcript().messages()
        if messages[-1].role == "assistant" and messages[-1].is_empty:  # there is nothing to continue
            messages.pop()
        if all(message.is_empty for message in messages):
            raise invalid("messages", "hold no content")
        prefilled = messages[-1].role == "assistant" and not messages[-1].tool_calls
        thinking = self.thinking.type != "disabled" if self.enable_thinking is None else self.enable_thinking
        return Chat(messages, self._toolset(), self._constraint(), thinking, "open" if prefilled else "new_turn")

    def _transcript(self) -> MessageBuilder:
        transcript = MessageBuilder()
        if system := paragraphs(_BILLING_LINE.sub("", block.text) for block in self.system):
            transcript.say("system", system)
        for number, message in enumerate(self.messages):
            has_results = any(block.type == "tool_result" for block in message.content)
            if not has_results:
                transcript.say(message.role, "")  # even an empty message is a turn
            for block in message.content:
                if (speaker := _SPEAKERS.get(block.type, message.role)) != message.role:
                    raise invalid(f"messages.{number}.content", f"a {block.type} block belongs to the {speaker}")
                match block.type:
                    case "text" | "image" | "document" | "search_result":
                        if (part := block.part()) is None and not has_results:  # beside a result, a tool has sent it
                            reason = "a document must be text, and an image base64 or a URL. Baton reads no PDF or file"
                            raise invalid(f"messages.{number}.content", reason)
                        transcript.say(message.role, left_out(block.type) if part is None else part)
                    case "thinking":
                        transcript.think(block.thinking)
                    case "tool_use":
                        transcript.call(block.id, block.name, block.input)
                    case "tool_result":
                        transcript.result(block.tool_use_id, *block.result())
        return transcript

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
