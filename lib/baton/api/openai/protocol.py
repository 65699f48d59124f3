"""The request, response and chunk types of OpenAI's completion and model routes."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from msgspec import UNSET, Struct, UnsetType, structs
from pydantic import Field

from baton.api.errors import invalid
from baton.api.input.chat import ChatInput, ConversationFields, Messages
from baton.api.input.fields import ModelRequest, Prompts, UnsupportedFields, union_error
from baton.api.input.sampling_options import Count, NumLogprobs, RequestModel, SamplingOptions
from baton.api.input.structured_output.constraints import Constraint
from baton.api.model import ServedModel, collect_batch
from baton.api.openai.structured_outputs import ConstraintFields
from baton.api.openai.tools import ToolFields
from baton.api.output.choice import ChoiceDelta, DecodedLogprob, Finish, PositionLogprobs, ToolCallDelta
from baton.api.output.detokenizer import TokenPieces
from baton.api.output.processor import OutputProcessor, PromptState
from baton.protocol.job import MAX_TOP_LOGPROBS
from baton.protocol.model_card import ModelTask

MAX_ECHO_CHARACTERS = 16 << 20

UNSUPPORTED: UnsupportedFields = {
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "min_tokens": (0,),
    "skip_special_tokens": (True,),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "no_stop_trim"], (False,)),
    **dict.fromkeys(["return_token_ids", "return_hidden_states"], (False,)),
    **dict.fromkeys(["suffix", "prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(["functions", "audio", "web_search_options", "documents"], ()),
    **dict.fromkeys(["structural_tag", "stop_regex", "bad_words", "allowed_token_ids"], ()),
    **dict.fromkeys(["custom_logit_processor", "logits_processors"], ()),
    **dict.fromkeys(["chat_template", "lora_path", "kv_transfer_params", "mm_processor_kwargs"], ()),
}
_FLAG_OR_COUNT = union_error(f"must be true, false or a number from 0 to {MAX_TOP_LOGPROBS}")


class StreamOptions(RequestModel):
    include_usage: bool = False


class OpenAIFields(ModelRequest):
    unsupported = UNSUPPORTED

    add_special_tokens: bool | None = None

    def encode_prompt(self, model: ServedModel, prompt: str, limit: int | None = None) -> list[int]:
        return model.encode_text(prompt, self.add_special_tokens is not False, "prompt", limit)


class ChatFields(OpenAIFields, ConversationFields, ToolFields):
    separate_reasoning: bool = True

    def chat(self, constraint: Constraint | None = None) -> ChatInput:
        return ChatInput(
            [message.normalized() for message in self.messages],
            self.toolset(),
            constraint,
            self.enable_thinking,
            self.ending(),
            self.reasoning_effort,
            self.chat_template_kwargs,
            add_special_tokens=bool(self.add_special_tokens),
            separate_reasoning=self.separate_reasoning,
        )


class OpenAIRequest(SamplingOptions, OpenAIFields, ConstraintFields):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Count | None = None
    logprobs: Annotated[NumLogprobs | bool | None, _FLAG_OR_COUNT] = None
    top_logprobs: NumLogprobs | None = None

    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def num_logprobs(self) -> int | None:
        if self.logprobs is False or (self.logprobs is None and self.top_logprobs is None):
            return None
        return max(self.top_logprobs or 0, 0 if self.logprobs is True else self.logprobs or 0)


class CompletionRequest(OpenAIRequest):
    unsupported = {**UNSUPPORTED, "tools": (), "tool_choice": ("none", "auto")}  # noqa: RUF012

    prompt: Prompts
    echo: bool = False

    def prompt_logprobs_start(self) -> int | None:
        return 1 if self.echo and self.num_logprobs() is not None else None

    def create_output(self, unique_id: str, model: ServedModel) -> OutputProcessor:
        prompts = (self.encode_prompt(model, each) if isinstance(each, str) else each for each in self.prompt)
        constraint = self.constraint()
        jobs = collect_batch((model.job(prompt, self, "prompt", constraint) for prompt in prompts), "prompt")
        echoes = self._echoes(model) if self.echo else [None] * len(jobs)
        prompt_states = [PromptState(job, self.stop, True, echo) for job, echo in zip(jobs, echoes, strict=True)]
        return OutputProcessor(unique_id, model, prompt_states)

    def _echoes(self, model: ServedModel) -> list[str]:
        echoes, characters = [], 0
        for each in self.prompt:
            echoes.append(each if isinstance(each, str) else model.decode(each))
            characters += self.n * len(echoes[-1])
            if characters > MAX_ECHO_CHARACTERS:
                raise invalid("echo", f"a response may echo at most {MAX_ECHO_CHARACTERS} characters, over all choices")
        return echoes


# pydantic's mypy plugin finds its own generated methods in both bases.
class ChatRequest(OpenAIRequest, ChatFields):  # type: ignore[misc, unused-ignore]
    messages: Annotated[Messages, Field(min_length=1)]
    echo: Literal[False] = False

    def create_output(self, unique_id: str, model: ServedModel) -> OutputProcessor:
        return self.chat(self.constraint()).create_output(unique_id, model, self)


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    reasoning_tokens: int
    jumped_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails

    @classmethod
    def of(cls, output: OutputProcessor) -> "Usage":
        prompt, completion = output.prompt_tokens, output.completion_tokens
        details = CompletionTokensDetails(output.reasoning_tokens, output.jumped_tokens)
        return cls(prompt, completion, prompt + completion, PromptTokensDetails(output.cached_tokens), details)


class _Reply(Struct):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    choices: list[Any]
    usage: Usage | UnsetType | None = UNSET


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Finish | None


class Completion(_Reply):
    choices: list[CompletionChoice]


class TopLogprob(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


def token_logprobs(logprobs: Sequence[PositionLogprobs], pieces: TokenPieces) -> list[TokenLogprob]:
    def entry(decoded: DecodedLogprob) -> tuple[str, float, list[int]]:
        return pieces.label(decoded.token, decoded.piece), decoded.logprob, list(decoded.piece)

    return [TokenLogprob(*entry(each.chosen), [TopLogprob(*entry(other)) for other in each.top]) for each in logprobs]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]
    refusal: None = None


class FunctionCall(Struct):
    arguments: str
    name: str | UnsetType = UNSET


class ToolCall(Struct):
    """In a stream, only a call's first delta has its id, type and name."""

    function: FunctionCall
    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET

    @classmethod
    def of(cls, call: ToolCallDelta, streamed: bool) -> "ToolCall":
        function = FunctionCall(call.arguments, call.name or UNSET)
        return cls(function, call.index if streamed else UNSET, call.id or UNSET, "function" if call.id else UNSET)


class AssistantMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET
    refusal: None = None

    @classmethod
    def of(cls, choice: ChoiceDelta) -> "AssistantMessage":
        calls = [ToolCall.of(call, streamed=False) for call in choice.calls]
        return cls("assistant", choice.text or (None if calls else ""), choice.reasoning or UNSET, calls or UNSET)


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None


class ChatCompletion(_Reply):
    choices: list[ChatChoice]


class MessageDelta(Struct, kw_only=True):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET

    @classmethod
    def of(cls, delta: ChoiceDelta, first: bool) -> "MessageDelta":
        calls = [ToolCall.of(call, streamed=True) for call in delta.calls]
        # The role goes with the first token. A chunk of its own would make clients measure too low a TTFT.
        role: Literal["assistant"] | UnsetType = "assistant" if first else UNSET
        return cls(role=role, content=delta.text, reasoning_content=delta.reasoning or UNSET, tool_calls=calls or UNSET)


class ChatChunkChoice(Struct):
    index: int
    delta: MessageDelta
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None


class ChatCompletionChunk(_Reply):
    choices: list[ChatChunkChoice]


class Model(Struct):
    """It also has the fields of Anthropic's model list, which uses the same path."""

    id: str
    created: int
    max_model_len: int
    display_name: str
    created_at: datetime
    max_input_tokens: int
    tasks: tuple[ModelTask, ...]
    object: str = "model"
    type: str = "model"
    owned_by: str = "baton"
    lifecycle: str = "active"
    parent: str | UnsetType = UNSET  # an adapter's base model

    @classmethod
    def all_of(cls, model: ServedModel) -> list["Model"]:
        name, limit, created_at = model.card.name, model.max_input_tokens, datetime.fromtimestamp(model.created, UTC)
        base = cls(name, model.created, limit, name, created_at, limit, model.card.tasks)
        adapters = (each for each, status in model.adapters.items() if status.digest)
        return [base, *(structs.replace(base, id=each, display_name=each, parent=name) for each in adapters)]


class ModelList(Struct):
    object: str
    data: list[Model]
    has_more: bool = False
