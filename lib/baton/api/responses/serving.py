"""The /v1/responses route and its serializer."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

from msgspec import UNSET, to_builtins
from starlette.responses import Response

from baton.api.errors import STATUS, error_body
from baton.api.http.endpoint import ApiRequest, Endpoints
from baton.api.http.streaming import named_event
from baton.api.model import ServedModel
from baton.api.openai.protocol import TokenLogprob, token_logprobs
from baton.api.output.choice import PositionLogprobs
from baton.api.output.content_blocks import BlockEvent, BlockSerializer, OutputBlock
from baton.api.responses import protocol
from baton.api.responses.protocol import ResponseRequest
from baton.api.responses.tools import callable_tools, custom_tool_input, full_name
from baton.utils.errors import RequestError

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}

_Emit = Callable[..., bytes]


class ResponseSerializer(BlockSerializer[ResponseRequest]):
    streamed_errors = ("context_length_exceeded",)  # Codex compacts its history only if this comes as an event

    def __init__(self, request: ApiRequest[ResponseRequest]) -> None:
        super().__init__(request)
        self._created, self._sequence, self._started = int(time.time()), count(), False
        self._shown_tools: list[dict[str, Any]] = []
        self._model_name, self._temperature, self._top_p = self.body.model or "", self.body.temperature, self.body.top_p

    def prepare(self, model: ServedModel) -> None:
        tools, self._model_name = self.body.tools, model.card.name
        self._shown_tools = [tool.for_response() for tool in tools if tool.is_supported]
        super().prepare(model)
        sampling = self.output.prompts[0].job.sampling
        self._temperature, self._top_p = sampling.temperature, sampling.top_p
        self._tools = {full_name(space, tool.name): (space, tool) for space, tool in callable_tools(tools)}

    def start_events(self) -> bytes:
        self._started, response = True, self.response()
        return b"".join(self._event(f"response.{name}", response=response) for name in ("created", "in_progress"))

    def block_events(self, event: BlockEvent) -> bytes:
        block = event.block
        emit = partial(self._event, output_index=block.index)
        emit_for_item = partial(emit, item_id=self._item_id(block))
        content_events = self._call_events if block.kind == "call" else self._text_events
        events = [emit("response.output_item.added", item=self._item(block))] if event.change == "open" else []
        events += content_events(event, emit_for_item)
        # Codex runs every call that is done, whatever its status, and a custom call's input does not show truncation.
        if event.change == "close" and not (block.broken and self._tool_of(block)[1]):
            events.append(emit("response.output_item.done", item=self._item(block)))
        return b"".join(events)

    def end_events(self) -> bytes:
        response = self.response()
        return self._event(f"response.{response.status}", response=response)

    def error_events(self, error: RequestError) -> bytes:
        events = b"" if self._started else self.start_events()
        # The event's top-level fields are the documented ones, but the SDK raises only if it has `error`.
        detail = to_builtins(error_body(error).error)
        events += self._event("error", code=error.code, message=detail["message"], param=error.param, error=detail)
        response, status = self.response(), STATUS[error.code]
        response.status, response.error = "failed", protocol.ResponseError("server_error", detail["message"])
        if error.code == "context_length_exceeded":
            response.error.code = error.code
        elif status < 500:
            response.error.code = "rate_limit_exceeded" if status == 429 else "invalid_prompt"
        return events + self._event("response.failed", response=response)

    def response(self) -> protocol.ResponseObject:
        body, finish = self.body, self.builder.finish
        return protocol.ResponseObject(
            id=f"resp_{self.request.id}",
            created_at=self._created,
            model=self._model_name,
            status="in_progress" if not finish else "incomplete" if finish == "length" else "completed",
            incomplete_details=protocol.IncompleteDetails("max_output_tokens") if finish == "length" else None,
            output=list(map(self._item, self.builder.blocks)),
            usage=self._usage() if finish else None,
            instructions=body.instructions,
            max_output_tokens=body.token_limit(),
            temperature=self._temperature,
            top_p=self._top_p,
            tools=self._shown_tools,
            tool_choice=body.tool_choice.for_response(),
            parallel_tool_calls=body.parallel_tool_calls,
        )

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event(kind, protocol.ResponseEvent(type=kind, sequence_number=next(self._sequence), **fields))

    def _text_events(self, event: BlockEvent, emit: _Emit) -> Iterator[bytes]:
        block, emit = event.block, partial(emit, content_index=0)
        name = "response.output_text" if block.kind == "text" else "response.reasoning_text"
        if event.change == "open":
            yield emit("response.content_part.added", part=self._part(block))
        elif event.change == "delta":
            logprobs = self._logprobs(event.logprobs) if block.kind == "text" else UNSET
            yield emit(f"{name}.delta", delta=event.text, logprobs=logprobs)
        else:
            part = self._part(block)
            yield emit(f"{name}.done", text=part.text, logprobs=getattr(part, "logprobs", UNSET))
            yield emit("response.content_part.done", part=part)

    def _call_events(self, event: BlockEvent, emit: _Emit) -> Iterator[bytes]:
        name, custom, _ = self._tool_of(event.block)
        if event.change == "delta" and not custom:
            yield emit("response.function_call_arguments.delta", delta=event.text)
        elif event.change == "close" and not custom and not event.block.broken:
            yield emit("response.function_call_arguments.done", name=name, arguments=event.block.text)
        elif event.change == "close" and custom:
            text = custom_tool_input(event.block.text)
            yield emit("response.custom_tool_call_input.delta", delta=text)
            if not event.block.broken:
                yield emit("response.custom_tool_call_input.done", input=text)

    def _tool_of(self, block: OutputBlock) -> tuple[str, bool, str | None]:
        """Return the tool's name, whether it is a custom tool, and its namespace. The model may invent a name."""
        namespace, tool = self._tools.get(block.name, (None, None))
        return (tool.name, tool.type == "custom", namespace) if tool else (block.name, False, None)

    def _item_id(self, block: OutputBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.request.id}_{block.index}"

    def _item(self, block: OutputBlock) -> protocol.OutputItem:
        header = self._item_id(block), block.status
        if block.kind == "call":
            name, custom, namespace = self._tool_of(block)
            if custom:
                text = custom_tool_input(block.text)
                return protocol.CustomCallItem(*header, block.call_id, name, text, namespace or UNSET)
            return protocol.FunctionCallItem(*header, block.call_id, name, block.text, namespace or UNSET)
        parts: list[Any] = [self._part(block)] if block.content else []
        return protocol.MessageItem(*header, parts) if block.kind == "text" else protocol.ReasoningItem(*header, parts)

    def _part(self, block: OutputBlock) -> protocol.OutputText | protocol.ReasoningText:
        if block.kind == "text":
            return protocol.OutputText(block.text, self._logprobs(block.logprobs))
        return protocol.ReasoningText(block.text)

    def _logprobs(self, logprobs: Sequence[PositionLogprobs]) -> list[TokenLogprob]:
        return token_logprobs(logprobs, self.output.model.pieces)

    def _usage(self) -> protocol.ResponseUsage:
        output = self.output
        return protocol.ResponseUsage(
            input_tokens=output.prompt_tokens,
            input_tokens_details=protocol.InputTokensDetails(output.cached_tokens),
            output_tokens=output.completion_tokens,
            output_tokens_details=protocol.OutputTokensDetails(output.reasoning_tokens),
            total_tokens=output.prompt_tokens + output.completion_tokens,
        )


routes = Endpoints()


@routes.add("/v1/responses", "Create a response", ResponseRequest, protocol.ResponseObject, protocol.ResponseEvent)
async def create_response(request: ApiRequest[ResponseRequest]) -> Response:
    return await ResponseSerializer(request).respond()
