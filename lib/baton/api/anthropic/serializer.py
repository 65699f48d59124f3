"""An answer in Anthropic's words."""

from collections.abc import Container
from typing import Any

from pydantic_core import from_json

from baton.api.anthropic import replies
from baton.api.anthropic.errors import MESSAGES_PATH
from baton.api.anthropic.requests import MessagesRequest
from baton.api.errors import error_body
from baton.api.http.streaming import named_event
from baton.api.model import ServedModel
from baton.api.output.content_blocks import Block, Blocks, Step
from baton.api.output.processor import OutputProcessor
from baton.utils.errors import ErrorCode, RequestError

_SIGNATURE = "unsigned"  # clients drop a thinking block that has none, and the model would lose it


def _event(event: replies.MessageEvent) -> bytes:
    return named_event(str(event.__struct_config__.tag), event)


PING = _event(replies.Ping())


class MessageSerializer:
    streamed_errors: Container[ErrorCode] = ()
    _answer: OutputProcessor

    def __init__(self, unique_id: str, request: MessagesRequest) -> None:
        self.blocks = Blocks()
        self._id = unique_id
        self._request = request

    def begin(self, model: ServedModel) -> OutputProcessor:
        self._answer = self._request.chat().answer(self._id, model, self._request)
        return self._answer

    def opening(self) -> bytes:
        return _event(replies.MessageStart(self.whole())) + PING

    def step(self, step: Step) -> bytes:
        index, kind = step.block.index, step.block.kind
        if step.change == "open":
            return _event(replies.BlockStart(index, _content(step.block)))
        if step.change == "close":
            signature = _event(replies.BlockDelta(index, replies.SignatureDelta(_SIGNATURE)))
            return (signature if kind == "reasoning" else b"") + _event(replies.BlockStop(index))
        if kind == "text":
            return _event(replies.BlockDelta(index, replies.TextDelta(step.text)))
        if kind == "reasoning":
            return _event(replies.BlockDelta(index, replies.ThinkingDelta(step.text)))
        return _event(replies.BlockDelta(index, replies.InputDelta(step.text)))

    def ending(self) -> bytes:
        stopped = replies.MessageStopped(*self._stop())
        return _event(replies.MessageEnding(stopped, self._usage())) + _event(replies.MessageStop())

    def failure(self, error: RequestError) -> bytes:
        return named_event("error", error_body(error, MESSAGES_PATH))

    def whole(self) -> replies.Message:
        name, content = self._answer.model.card.name, list(map(_content, self.blocks.all))
        return replies.Message(f"msg_{self._id}", "assistant", name, content, *self._stop(), self._usage())

    def _stop(self) -> tuple[replies.StopReason | None, str | None]:
        match self.blocks.finish, self.blocks.matched:
            case None, _:
                return None, None
            case "length", _:
                as_asked = self._answer.completion_tokens == self._request.max_tokens
                broken = any(block.broken for block in self.blocks.all)  # clients know no other sign of half a call
                return "max_tokens" if as_asked or broken else "model_context_window_exceeded", None
            case "tool_calls", _:
                return "tool_use", None
            case _, str(sequence):
                return "stop_sequence", sequence
        return "end_turn", None

    def _usage(self) -> replies.MessageUsage:
        answer = self._answer
        return replies.MessageUsage(
            input_tokens=answer.prompt_tokens - answer.cached_tokens,
            cache_read_input_tokens=answer.cached_tokens,
            cache_creation_input_tokens=0,
            output_tokens=answer.completion_tokens,
            output_tokens_details=replies.ThinkingUsage(answer.reasoning_tokens),
        )


def _content(block: Block) -> replies.ContentBlock:
    if block.kind == "text":
        return replies.TextBlock(block.text)
    if block.kind == "reasoning":
        return replies.ThinkingBlock(block.text, "" if block.status == "in_progress" else _SIGNATURE)
    return replies.ToolUseBlock(block.call_id, block.name, _input(block.text))


def _input(arguments: str) -> dict[str, Any]:
    """Of arguments that were cut short, those that are whole: what the SDK makes of the same in a stream."""
    try:
        parsed = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}
