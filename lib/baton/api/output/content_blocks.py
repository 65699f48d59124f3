"""One choice as a sequence of reasoning, text and tool-call blocks, as the Anthropic and Responses APIs return it."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Callable, Container, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, Literal, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.json import encode
from starlette.responses import Response

from baton.api.errors import invalid, stream_failure
from baton.api.http.endpoint import ApiRequest
from baton.api.http.streaming import COMMENT, EventStream
from baton.api.input.message_builder import SingleChoiceRequest
from baton.api.model import ServedModel
from baton.api.output.choice import ChoiceDelta, Finish, PositionLogprobs
from baton.api.output.processor import MAX_BUFFERED_LOGPROBS, OutputProcessor
from baton.utils.errors import ErrorCode, RequestError

_MAX_INLINE_LOGPROBS = 1024  # a response with more is serialized in a thread

Kind = Literal["reasoning", "text", "call"]
Body = TypeVar("Body", bound=SingleChoiceRequest)


@dataclass
class OutputBlock:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"
    content: bytearray = field(default_factory=bytearray)  # the text, or a call's arguments
    logprobs: list[PositionLogprobs] = field(default_factory=list)
    broken: bool = False  # a call whose arguments are incomplete or not JSON

    @property
    def text(self) -> str:
        return self.content.decode()


class BlockEvent(NamedTuple):
    change: Literal["open", "delta", "close"]
    block: OutputBlock
    text: str = ""
    logprobs: Sequence[PositionLogprobs] = ()


class BlockBuilder:
    """Keeps one block open at a time. An event refers to the live block, so use it before taking the next."""

    def __init__(self) -> None:
        self.blocks: list[OutputBlock] = []
        self.finish: Finish | None = None
        self.matched: str | int | None = None
        self.num_logprobs = 0
        self._pending_logprobs: list[PositionLogprobs] = []  # of tokens whose block is not known yet

    def read(self, delta: ChoiceDelta) -> Iterator[BlockEvent]:
        self._buffer_logprobs(delta.logprobs or [])
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning)
        if delta.text:
            yield from self._write("text", delta.text, self._pending_logprobs)
        for call in delta.calls:
            if call.name is not None:
                yield from self._open(OutputBlock("call", len(self.blocks), call.id or "", call.name))
            if call.arguments:
                yield from self._write("call", call.arguments)
        if delta.reasoning or delta.text or delta.calls:
            self._pending_logprobs = []
        if delta.finish:
            self.finish, self.matched = delta.finish, delta.matched
            if delta.broken_call:
                self.blocks[-1].broken = True
            yield from self._close(truncated=delta.finish == "length")

    def _buffer_logprobs(self, logprobs: list[PositionLogprobs]) -> None:
        self._pending_logprobs += (each for each in logprobs if each.chosen.piece)  # an end token has no text
        self.num_logprobs += sum(1 + len(position.top) for position in logprobs)
        if self.num_logprobs > MAX_BUFFERED_LOGPROBS:
            raise invalid("top_logprobs", f"a response may have at most {MAX_BUFFERED_LOGPROBS} logprobs")

    def _write(self, kind: Kind, text: str, logprobs: Sequence[PositionLogprobs] = ()) -> Iterator[BlockEvent]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(OutputBlock(kind, len(self.blocks)))
        block = self.blocks[-1]
        block.content += text.encode()
        block.logprobs += logprobs
        yield BlockEvent("delta", block, text, logprobs)

    def _open(self, block: OutputBlock) -> Iterator[BlockEvent]:
        yield from self._close(truncated=False)
        self.blocks.append(block)
        yield BlockEvent("open", block)

    def _close(self, truncated: bool) -> Iterator[BlockEvent]:
        if self.blocks:
            self.blocks[-1].status = "incomplete" if truncated else "completed"
            yield BlockEvent("close", self.blocks[-1])


class BlockSerializer(ABC, Generic[Body]):
    """Serves one request in an API's own format. Streamed and whole responses come from the same blocks."""

    heartbeat = COMMENT
    streamed_errors: Container[ErrorCode] = ()  # a stream reports these as events, even before its first token
    output: OutputProcessor  # set by `prepare`

    def __init__(self, request: ApiRequest[Body]) -> None:
        self.request, self.body, self.builder = request, request.body, BlockBuilder()

    async def respond(self) -> Response:
        if not self.body.stream:
            return await self.request.reply(self._full_response())
        return EventStream(self._stream(), lambda error: self.error_events(stream_failure(error)), self.heartbeat)

    def prepare(self, model: ServedModel) -> None:
        """Render and tokenize the prompt, which blocks. Only `error_events` may be called before it."""
        self.output = self.body.chat().create_output(self.request.id, model, self.body)

    @abstractmethod
    def response(self) -> Struct:
        """The response object, with the blocks so far."""

    @abstractmethod
    def start_events(self) -> bytes: ...

    @abstractmethod
    def block_events(self, event: BlockEvent) -> bytes: ...

    @abstractmethod
    def end_events(self) -> bytes: ...

    @abstractmethod
    def error_events(self, error: RequestError) -> bytes: ...

    async def _full_response(self) -> bytes:
        await self.request.with_model(self.body.model, self.prepare)
        async with aclosing(self.output.deltas(self.request.backend, self.request.arrived)) as deltas:
            async for delta in deltas:
                if delta:
                    deque(self.builder.read(delta), maxlen=0)
        return await self._serialize(lambda: encode(self.response()))

    async def _stream(self) -> AsyncGenerator[bytes, None]:
        def events_of(delta: ChoiceDelta) -> bytes:
            return b"".join(map(self.block_events, self.builder.read(delta)))

        started = False
        try:
            await self.request.with_model(self.body.model, self.prepare)
            async with aclosing(self.output.deltas(self.request.backend, self.request.arrived)) as deltas:
                async for delta in deltas:
                    if not started:  # the request is now admitted, so its count of cached tokens is known
                        started = True
                        yield self.start_events()
                    if not delta:
                        continue
                    if events := await self._serialize(partial(events_of, delta)) if delta.finish else events_of(delta):
                        yield events
        except RequestError as error:
            if error.code in self.streamed_errors:
                yield b""  # sends the status line, so that the error becomes an event
            raise
        yield await self._serialize(self.end_events)

    async def _serialize(self, serialize: Callable[[], bytes]) -> bytes:
        return serialize() if self.builder.num_logprobs <= _MAX_INLINE_LOGPROBS else await asyncio.to_thread(serialize)
