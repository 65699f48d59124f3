"""The replies of OpenAI's two completion routes, and how a choice is put into each one's words."""

import time
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from baton.api.output.choice import DecodedLogprob, Delta, Finish, PositionLogprobs, ToolCallDelta
from baton.api.output.detokenizer import TokenPieces
from baton.api.output.processor import OutputProcessor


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
    def of(cls, answer: OutputProcessor) -> "Usage":
        read, written = answer.prompt_tokens, answer.completion_tokens
        details = CompletionTokensDetails(answer.reasoning_tokens, answer.jumped_tokens)
        return cls(read, written, read + written, PromptTokensDetails(answer.cached_tokens), details)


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


def token_logprobs(positions: Sequence[PositionLogprobs], pieces: TokenPieces) -> list[TokenLogprob]:
    def entry(scored: DecodedLogprob) -> tuple[str, float, list[int]]:
        return pieces.label(scored.token, scored.piece), scored.logprob, list(scored.piece)

    return [
        TokenLogprob(*entry(each.chosen), [TopLogprob(*entry(other)) for other in each.alternatives])
        for each in positions
    ]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]
    refusal: None = None


class FunctionCall(Struct):
    arguments: str
    name: str | UnsetType = UNSET


class ToolCall(Struct):
    """In a stream, only a call's first piece has its id, type and name."""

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
    def of(cls, choice: Delta) -> "AssistantMessage":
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
    def of(cls, delta: Delta, first: bool) -> "MessageDelta":
        calls = [ToolCall.of(call, streamed=True) for call in delta.calls]
        # The role rides with the first token: a chunk of its own would pass for that token with whoever times it.
        role: Literal["assistant"] | UnsetType = "assistant" if first else UNSET
        return cls(role=role, content=delta.text, reasoning_content=delta.reasoning or UNSET, tool_calls=calls or UNSET)


class ChatChunkChoice(Struct):
    index: int
    delta: MessageDelta
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None


class ChatCompletionChunk(_Reply):
    choices: list[ChatChunkChoice]


def _model_of(answer: OutputProcessor) -> tuple[str, str]:
    """With enough of its fingerprint to tell versions of its weights apart, since every chunk repeats it."""
    return answer.model.card.name, answer.tasks[0].job.fingerprint[:16]


class CompletionWords:
    def __init__(self, answer: OutputProcessor) -> None:
        self._label = answer.model.pieces.label
        self._heading = f"cmpl-{answer.id}", "text_completion", int(time.time()), *_model_of(answer)

    def whole(self, choices: list[Delta], usage: Usage) -> Completion:
        return Completion(*self._heading, list(map(self._choice, choices)), usage)

    def chunk(self, deltas: list[Delta], usage: Usage | UnsetType | None, first: bool = False) -> Completion:
        return Completion(*self._heading, list(map(self._choice, deltas)), usage)

    def _choice(self, delta: Delta) -> CompletionChoice:
        logprobs = None if delta.positions is None else self._logprobs(delta.positions)
        return CompletionChoice(delta.index, delta.text, logprobs, delta.finish)

    def _logprobs(self, positions: list[PositionLogprobs]) -> CompletionLogprobs:
        return CompletionLogprobs(
            tokens=[self._label(each.chosen.token, each.chosen.piece) for each in positions],
            token_logprobs=[each.chosen.logprob if each.scored else None for each in positions],
            top_logprobs=[self._top(each) if each.scored else None for each in positions],
            text_offset=[each.offset for each in positions],
        )

    def _top(self, position: PositionLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for each in (*position.alternatives, position.chosen):
            top.setdefault(self._label(each.token, each.piece), each.logprob)  # two tokens may read alike
        return top


class ChatWords:
    def __init__(self, answer: OutputProcessor) -> None:
        self._pieces = answer.model.pieces
        self._id, self._created, self._model = f"chatcmpl-{answer.id}", int(time.time()), _model_of(answer)

    def whole(self, choices: list[Delta], usage: Usage) -> ChatCompletion:
        worded = [
            ChatChoice(each.index, AssistantMessage.of(each), self._logprobs(each), each.finish) for each in choices
        ]
        return ChatCompletion(self._id, "chat.completion", self._created, *self._model, worded, usage)

    def chunk(self, deltas: list[Delta], usage: Usage | UnsetType | None, first: bool = False) -> ChatCompletionChunk:
        worded = [
            ChatChunkChoice(each.index, MessageDelta.of(each, first), self._logprobs(each), each.finish)
            for each in deltas
        ]
        return ChatCompletionChunk(self._id, "chat.completion.chunk", self._created, *self._model, worded, usage)

    def _logprobs(self, delta: Delta) -> ChatLogprobs | None:
        return None if delta.positions is None else ChatLogprobs(token_logprobs(delta.positions, self._pieces))
