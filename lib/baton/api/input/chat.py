"""Chat messages in OpenAI's format, and how a conversation from any API becomes a job."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Struct
from pydantic import BaseModel, Field, PlainValidator, ValidationInfo, field_validator, model_validator

from baton.api.errors import invalid
from baton.api.input.chat_template.builder import Prompt
from baton.api.input.chat_template.call_ids import next_call_number
from baton.api.input.chat_template.messages import Message, Part, ToolCall, attachments_of, join_parts
from baton.api.input.chat_template.template import RESERVED_VARIABLES, PromptEnding, RenderOptions
from baton.api.input.chat_template.tool_results import drop_excess_media
from baton.api.input.fields import FAIL_FAST
from baton.api.input.json_parsing import MAX_ITEMS, TOO_MANY_ITEMS, check_value, count_items, load
from baton.api.input.multimodal.attachments import Attachment, MediaKind, omitted_note
from baton.api.input.sampling_options import RequestModel, SamplingOptions
from baton.api.input.structured_output.chat_grammar import chat_grammar
from baton.api.input.structured_output.constraints import Constraint
from baton.api.input.structured_output.validation import charged
from baton.api.input.tools import Toolset
from baton.api.model import ServedModel
from baton.api.output.parsers.base import ChatParserConfig
from baton.api.output.parsers.formats import END_THINK, ChatFormat
from baton.api.output.processor import OutputProcessor, PromptState
from baton.protocol.job import Media
from baton.utils.errors import RequestError

MAX_MESSAGES = 16_384


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class MediaUrl(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: MediaUrl


class VideoPart(BaseModel):
    type: Literal["video_url"]
    video_url: MediaUrl


_MEDIA_PARTS: dict[object, MediaKind] = {"image_url": "image", "video_url": "video"}
_UNREADABLE_PARTS: dict[object, str] = {"file": "document", "input_audio": "recording"}


def _read_part(part: Any, is_tool_result: bool) -> Part:
    kind = part.get("type") if isinstance(part, dict) else None
    if is_tool_result and isinstance(kind, str) and kind in _UNREADABLE_PARTS:
        return f"\n{omitted_note(_UNREADABLE_PARTS[kind])}\n"
    if kind not in ("text", "refusal", *_MEDIA_PARTS):
        raise ValueError(f"only text, image_url and video_url parts are supported, not {kind!r:.40}")
    value = part.get(kind) or ""
    if kind in _MEDIA_PARTS and isinstance(value, dict):
        value = value.get("url")
    if not isinstance(value, str):
        raise ValueError(f"a part's {kind} must {'have a url' if kind in _MEDIA_PARTS else 'be a string'}")
    return Attachment(_MEDIA_PARTS[kind], value) if kind in _MEDIA_PARTS else value


def _read_content(content: Any, info: ValidationInfo) -> str | list[Part]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("must be a string or a list of parts")
    return [_read_part(part, info.data.get("role") == "tool") for part in content]


_Content = str | list[TextPart | ImagePart | VideoPart] | None


class FunctionParam(RequestModel):
    name: str
    arguments: Any = "{}"  # JSON text, or the parsed value


class ToolCallParam(RequestModel):
    id: str | None = None
    function: FunctionParam

    @model_validator(mode="before")
    @classmethod
    def _accept_flat_form(cls, fields: Any) -> Any:
        """transformers' templates also accept a name and arguments with no `function` around them."""
        return {"function": fields, **fields} if isinstance(fields, dict) and "name" in fields else fields


class ChatMessage(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | list[Part], PlainValidator(_read_content, json_schema_input_type=_Content)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's and OpenRouter's name for it
    refusal: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[list[ToolCallParam], FAIL_FAST] | None = None
    function_call: FunctionParam | None = None  # OpenAI's older form of one call

    @model_validator(mode="after")
    def _check_tool_calls(self) -> "ChatMessage":
        if self.role != "assistant" and (self.tool_calls or self.function_call):
            raise ValueError("only an assistant's message may call tools")
        return self

    def normalized(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        content, refusal = self.content, self.refusal or ""
        parts: list[Part] = [content + refusal] if isinstance(content, str) else join_parts([*content, refusal], "")
        calls = []
        if self.tool_calls:
            calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        elif self.function_call:
            calls = [ToolCall(None, self.function_call.name, self.function_call.arguments)]
        return Message(role, parts, self.name, self.reasoning_content or self.reasoning, calls, self.tool_call_id)


Messages = Annotated[list[ChatMessage], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class ChatInput(Struct, frozen=True):
    """A conversation to complete. Its methods tokenize, so they block."""

    messages: list[Message]
    toolset: Toolset = Toolset()
    constraint: Constraint | None = None
    thinking: bool | None = None  # None leaves it to `effort`, and then to the template
    ending: PromptEnding = "new_turn"
    effort: str | None = None  # the request's reasoning effort
    variables: Mapping[str, Any] = {}
    add_special_tokens: bool = False  # a template writes the start token itself, if the model wants one
    separate_reasoning: bool = True  # if False, reasoning stays in the content
    param: str = "messages"  # the request field that the messages came from

    def encode(self, model: ServedModel, limit: int | None = None) -> list[int]:
        return self._encode(model, self._render(model), limit)[0]

    def create_output(self, unique_id: str, model: ServedModel, options: SamplingOptions) -> OutputProcessor:
        rendered, continues = self._render(model), self.ending == "open"
        tools = {tool.name: tool.parameters or {} for tool in self.toolset.callable}
        if tools and not model.format.has_calls:
            raise invalid("tools", "this model's tool-call format is not known. Set the model's parser")
        prefill = "".join(self.messages[-1].texts) if continues else None
        reasoning = model.format.reasoning_state(rendered.text, prefill)
        if prefill and reasoning != "begun":
            self._check_prefill(prefill, model.format)
        grammar = chat_grammar(model.format, reasoning, self.toolset, self.constraint)
        prompt, media = self._encode(model, rendered)
        job = model.job(prompt, options, self.param)
        job.grammar, job.media = grammar, media
        parser = ChatParserConfig(
            model.sentinels,
            reasoning,
            tools,
            parallel=self.toolset.parallel,
            constrained=self.constraint is not None,
            separate_reasoning=self.separate_reasoning,
            first_call=next_call_number(self.messages) if tools else 0,
            has_grammar=grammar is not None,
        )
        if model.format.calls and model.format.calls.xml:
            for tool in self.toolset.callable:
                if tool.strict:  # Its arguments must be read as its grammar meant them, however large its schema is.
                    with charged("tools"):
                        parser.parameter_types.prepare(tool.name)
        state = PromptState(job, options.stop, continues, parser=parser if parser.needs_parser else None)
        return OutputProcessor(unique_id, model, [state])

    def _check_prefill(self, prefill: str, format: ChatFormat) -> None:
        """A grammar starts at the beginning of the content, so the model would write the prefilled text again."""
        content = prefill.rpartition(format.reasoning.end if format.reasoning else END_THINK)[2]
        if content.strip() and (self.constraint or self.toolset.needs_grammar):
            other = self.constraint.param if self.constraint else "a strict tool or this tool_choice"
            raise invalid(self.param, f"a prefill (continue_final_message) cannot be combined with {other}")

    def _encode(self, model: ServedModel, prompt: Prompt, limit: int | None = None) -> tuple[list[int], list[Media]]:
        # A vision model's template may leave the start token to its processor.
        start = model.special_tokens.get("bos_token", "\0")
        add_special_tokens = self.add_special_tokens or bool(model.processor and not prompt.text.startswith(start))
        return model.encode_prompt(*prompt, add_special_tokens, self.param, limit, is_escaped=True)

    def _render(self, model: ServedModel) -> Prompt:
        model.require("generate")
        messages = _parse_arguments(self.messages, self.param)
        if attachments_of(messages):
            messages = drop_excess_media(messages, model.processor is not None)
            model.check_attachments(attachments_of(messages), self.param)
        self.toolset.check()
        tools = [tool.for_template() for tool in self.toolset.tools] if self.toolset.callable else []
        variables = {"reasoning_effort": self.effort, **self.variables} if self.effort else self.variables
        thinking = self.effort != "none" if self.effort and self.thinking is None else self.thinking
        if thinking is not None:  # DeepSeek's and Granite's templates call this flag `thinking`
            flags = ["enable_thinking", *({"thinking"} & model.template.variables)]
            variables = {**dict.fromkeys(flags, thinking), **variables}
        return model.prompt_builder.build(messages, tools, RenderOptions(self.ending, variables, self.param))


class ConversationFields(RequestModel):
    messages: Messages = Field(default_factory=list)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @field_validator("chat_template_kwargs")
    @classmethod
    def _reject_reserved(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if reserved := RESERVED_VARIABLES.intersection(variables):
            raise ValueError(f"{min(reserved)} is a field of the request, and cannot be set here")
        return variables

    def ending(self) -> PromptEnding:
        if not self.continue_final_message:
            return "closed" if self.add_generation_prompt is False else "new_turn"
        if self.add_generation_prompt:
            raise invalid("continue_final_message", "cannot be combined with add_generation_prompt")
        return "open"


def _parse_arguments(messages: list[Message], param: str) -> list[Message]:
    """Templates expect a call's arguments as an object, and the API carries them as JSON text."""
    parsed, items = [], 0
    for message in messages:
        calls = []
        for call in message.calls:
            if isinstance(call.arguments, str):
                more_items, values = count_items(call.arguments)
                if (items := items + more_items) > MAX_ITEMS:
                    raise invalid(param, f"the arguments of the tool calls have {TOO_MANY_ITEMS}")
                call = ToolCall(call.id, call.name, _value_or_text(call.arguments, values))
            calls.append(call)
        parsed.append(message._replace(calls=calls) if calls else message)
    return parsed


def _value_or_text(text: str, values: int) -> Any:
    """A model may have written anything, so arguments that are not JSON within the body's limits stay text."""
    try:
        arguments = load(text, values)
        check_value(arguments, "arguments")
    except (ValueError, RecursionError, RequestError):
        return text
    return arguments
