"""The routes of Anthropic's Messages API, and its serializer."""

from typing import Any

from pydantic_core import from_json
from starlette.responses import Response

from baton.api.anthropic import protocol
from baton.api.errors import MESSAGES_PATH, error_body
from baton.api.http.endpoint import ApiRequest, Endpoints
from baton.api.http.streaming import named_event
from baton.api.model import ServedModel
from baton.api.openai.tokenize import tokenize_limit
from baton.api.output.content_blocks import BlockEvent, BlockSerializer, OutputBlock
from baton.utils.errors import RequestError

_SIGNATURE = "unsigned"  # clients drop a thinking block without one, so the model would not see it again


def _event(event: protocol.MessageEvent) -> bytes:
    return named_event(str(event.__struct_config__.tag), event)


class MessageSerializer(BlockSerializer[protocol.MessagesRequest]):
    heartbeat = _event(protocol.Ping())

    def start_events(self) -> bytes:
        return _event(protocol.MessageStart(self.response())) + self.heartbeat

    def block_events(self, event: BlockEvent) -> bytes:
        index, kind = event.block.index, event.block.kind
        if event.change == "open":
            return _event(protocol.BlockStart(index, _content(event.block)))
        if event.change == "close":
            signature = _event(protocol.BlockDelta(index, protocol.SignatureDelta(_SIGNATURE)))
            return (signature if kind == "reasoning" else b"") + _event(protocol.BlockStop(index))
        if kind == "text":
            return _event(protocol.BlockDelta(index, protocol.TextDelta(event.text)))
        if kind == "reasoning":
            return _event(protocol.BlockDelta(index, protocol.ThinkingDelta(event.text)))
        return _event(protocol.BlockDelta(index, protocol.InputDelta(event.text)))

    def end_events(self) -> bytes:
        stopped = protocol.StopDelta(*self._stop_reason())
        return _event(protocol.MessageDeltaEvent(stopped, self._usage())) + _event(protocol.MessageStop())

    def error_events(self, error: RequestError) -> bytes:
        return named_event("error", error_body(error, MESSAGES_PATH))

    def response(self) -> protocol.Message:
        message_id, name = f"msg_{self.request.id}", self.output.model.card.name
        content = list(map(_content, self.builder.blocks))
        return protocol.Message(message_id, "assistant", name, content, *self._stop_reason(), self._usage())

    def _stop_reason(self) -> tuple[protocol.StopReason | None, str | None]:
        match self.builder.finish, self.builder.matched:
            case None, _:
                return None, None
            case "length", _:
                hit_max_tokens = self.output.completion_tokens == self.body.max_tokens
                broken = any(block.broken for block in self.builder.blocks)  # the only way to flag a partial call
                return "max_tokens" if hit_max_tokens or broken else "model_context_window_exceeded", None
            case "tool_calls", _:
                return "tool_use", None
            case _, str(sequence):
                return "stop_sequence", sequence
        return "end_turn", None

    def _usage(self) -> protocol.MessageUsage:
        output = self.output
        return protocol.MessageUsage(
            input_tokens=output.prompt_tokens - output.cached_tokens,
            cache_read_input_tokens=output.cached_tokens,
            cache_creation_input_tokens=0,
            output_tokens=output.completion_tokens,
            output_tokens_details=protocol.ThinkingUsage(output.reasoning_tokens),
        )


def _content(block: OutputBlock) -> protocol.ContentBlock:
    if block.kind == "text":
        return protocol.TextBlock(block.text)
    if block.kind == "reasoning":
        return protocol.ThinkingBlock(block.text, "" if block.status == "in_progress" else _SIGNATURE)
    return protocol.ToolUseBlock(block.call_id, block.name, _input(block.text))


def _input(arguments: str) -> dict[str, Any]:
    """Parse a call's arguments. If they are truncated, keep the complete ones, as the SDK does for a stream."""
    try:
        parsed = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


routes = Endpoints()


@routes.add(MESSAGES_PATH, "Create a message", protocol.MessagesRequest, protocol.Message, protocol.MessageEvent)
async def create_message(request: ApiRequest[protocol.MessagesRequest]) -> Response:
    return await MessageSerializer(request).respond()


@routes.add(f"{MESSAGES_PATH}/count_tokens", "Count a prompt's tokens", protocol.MessagesRequest, protocol.TokenCount)
async def count_tokens(request: ApiRequest[protocol.MessagesRequest]) -> Response:
    def count(model: ServedModel) -> protocol.TokenCount:
        return protocol.TokenCount(len(request.body.chat().encode(model, tokenize_limit(model))))

    return await request.reply(request.with_model(request.body.model, count))
