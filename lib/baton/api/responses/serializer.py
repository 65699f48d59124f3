"""An answer in the words of the Responses API."""

import time
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

from msgspec import UNSET, to_builtins

from baton.api.errors import STATUS, error_body
from baton.api.http.streaming import named_event
from baton.api.model import ServedModel
from baton.api.openai.replies import TokenLogprob, token_logprobs
from baton.api.output.choice import PositionLogprobs
from baton.api.output.content_blocks import Block, Blocks, Step
from baton.api.output.processor import OutputProcessor
from baton.api.responses import replies
from baton.api.responses.requests import ResponseRequest
from baton.api.responses.tools import callable_tools, free_text, full_name
from baton.utils.errors import ErrorCode, RequestError

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}

_Event = Callable[..., bytes]


class ResponseSerializer:
    streamed_errors: Container[ErrorCode] = ("context_length_exceeded",)  # only then does Codex compact its history
    _answer: OutputProcessor

    def __init__(self, unique_id: str, request: ResponseRequest) -> None:
        self.blocks = Blocks()
        self._id, self._created = unique_id, int(time.time())
        self._request = request
        self._numbers = count()
        self._opened = False
        self._shown_tools: list[dict[str, Any]] = []
        self._model_name, self._temperature, self._top_p = request.model or "", request.temperature, request.top_p

    def begin(self, model: ServedModel) -> OutputProcessor:
        request = self._request
        self._model_name = model.card.name
        self._shown_tools = [tool.echo() for tool in request.tools if tool.served]
        self._answer = request.chat().answer(self._id, model, request)
        sampling = self._answer.tasks[0].job.sampling
        self._temperature, self._top_p = sampling.temperature, sampling.top_p
        self._tools = {full_name(space, tool.name): (space, tool) for space, tool in callable_tools(request.tools)}
        return self._answer

    def opening(self) -> bytes:
        self._opened, response = True, self.whole()
        return b"".join(self._event(f"response.{name}", response=response) for name in ("created", "in_progress"))

    def step(self, step: Step) -> bytes:
        block = step.block
        event = partial(self._event, output_index=block.index)
        inner = partial(event, item_id=self._item_id(block))
        within = self._call_events if block.kind == "call" else self._text_events
        events = [event("response.output_item.added", item=self._item(block))] if step.change == "open" else []
        events += within(step, inner)
        # Codex runs any call that is done, whatever its status, and a custom call's input does not show a cut.
        if step.change == "close" and not (block.broken and self._called(block)[1]):
            events.append(event("response.output_item.done", item=self._item(block)))
        return b"".join(events)

    def ending(self) -> bytes:
        response = self.whole()
        return self._event(f"response.{response.status}", response=response)

    def failure(self, error: RequestError) -> bytes:
        events = b"" if self._opened else self.opening()
        # The event's own fields are the documented ones, but it is `error` that makes the SDK raise.
        detail = to_builtins(error_body(error).error)
        events += self._event("error", code=error.code, message=detail["message"], param=error.param, error=detail)
        response, status = self.whole(), STATUS[error.code]
        response.status, response.error = "failed", replies.ResponseFault("server_error", detail["message"])
        if error.code == "context_length_exceeded":
            response.error.code = error.code
        elif status < 500:
            response.error.code = "rate_limit_exceeded" if status == 429 else "invalid_prompt"
        return events + self._event("response.failed", response=response)

    def whole(self) -> replies.ResponseObject:
        request, finish = self._request, self.blocks.finish
        return replies.ResponseObject(
            id=f"resp_{self._id}",
            created_at=self._created,
            model=self._model_name,
            status="in_progress" if not finish else "incomplete" if finish == "length" else "completed",
            incomplete_details=replies.IncompleteDetails("max_output_tokens") if finish == "length" else None,
            output=list(map(self._item, self.blocks.all)),
            usage=self._usage() if finish else None,
            instructions=request.instructions,
            max_output_tokens=request.token_limit(),
            temperature=self._temperature,
            top_p=self._top_p,
            tools=self._shown_tools,
            tool_choice=request.tool_choice.echo(),
            parallel_tool_calls=request.parallel_tool_calls,
        )

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event(kind, replies.ResponseEvent(type=kind, sequence_number=next(self._numbers), **fields))

    def _text_events(self, step: Step, event: _Event) -> Iterator[bytes]:
        block, event = step.block, partial(event, content_index=0)
        name = "response.output_text" if block.kind == "text" else "response.reasoning_text"
        if step.change == "open":
            yield event("response.content_part.added", part=self._part(block))
        elif step.change == "grow":
            logprobs = self._logprobs(step.positions) if block.kind == "text" else UNSET
            yield event(f"{name}.delta", delta=step.text, logprobs=logprobs)
        else:
            part = self._part(block)
            yield event(f"{name}.done", text=part.text, logprobs=getattr(part, "logprobs", UNSET))
            yield event("response.content_part.done", part=part)

    def _call_events(self, step: Step, event: _Event) -> Iterator[bytes]:
        name, custom, _ = self._called(step.block)
        if step.change == "grow" and not custom:
            yield event("response.function_call_arguments.delta", delta=step.text)
        elif step.change == "close" and not custom and not step.block.broken:
            yield event("response.function_call_arguments.done", name=name, arguments=step.block.text)
        elif step.change == "close" and custom:
            text = free_text(step.block.text)
            yield event("response.custom_tool_call_input.delta", delta=text)
            if not step.block.broken:
                yield event("response.custom_tool_call_input.done", input=text)

    def _called(self, block: Block) -> tuple[str, bool, str | None]:
        """The tool's own name, whether it is a custom one, and its namespace. A model may also make a name up."""
        namespace, tool = self._tools.get(block.name, (None, None))
        return (tool.name, tool.type == "custom", namespace) if tool else (block.name, False, None)

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}_{block.index}"

    def _item(self, block: Block) -> replies.OutputItem:
        heading = self._item_id(block), block.status
        if block.kind == "call":
            name, custom, namespace = self._called(block)
            if custom:
                return replies.CustomCallItem(*heading, block.call_id, name, free_text(block.text), namespace or UNSET)
            return replies.FunctionCallItem(*heading, block.call_id, name, block.text, namespace or UNSET)
        parts: list[Any] = [self._part(block)] if block.written else []
        return replies.MessageItem(*heading, parts) if block.kind == "text" else replies.ReasoningItem(*heading, parts)

    def _part(self, block: Block) -> replies.OutputText | replies.ReasoningText:
        if block.kind == "text":
            return replies.OutputText(block.text, self._logprobs(block.positions))
        return replies.ReasoningText(block.text)

    def _logprobs(self, positions: Sequence[PositionLogprobs]) -> list[TokenLogprob]:
        return token_logprobs(positions, self._answer.model.pieces)

    def _usage(self) -> replies.ResponseUsage:
        answer = self._answer
        return replies.ResponseUsage(
            input_tokens=answer.prompt_tokens,
            input_tokens_details=replies.InputTokensDetails(answer.cached_tokens),
            output_tokens=answer.completion_tokens,
            output_tokens_details=replies.OutputTokensDetails(answer.reasoning_tokens),
            total_tokens=answer.prompt_tokens + answer.completion_tokens,
        )
