"""Replies made of blocks. Streamed or not, they are built by the same steps, and so cannot differ."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Container
from contextlib import aclosing
from functools import partial
from typing import Protocol

from msgspec import Struct
from msgspec.json import encode
from starlette.responses import Response

from baton.api.errors import stream_failure
from baton.api.http.endpoint import ApiRequest
from baton.api.http.streaming import COMMENT, EventStream
from baton.api.input.fields import SingleChoiceRequest
from baton.api.model import ServedModel
from baton.api.output.choice import Delta
from baton.api.output.content_blocks import Blocks, Step
from baton.api.output.processor import OutputProcessor
from baton.utils.errors import ErrorCode, RequestError

_WORD_INLINE_SCORES = 1024  # up to here, a whole reply is put into words on the event loop


class BlockSerializer(Protocol):
    """A dialect's words for one request. Bytes are server-sent events."""

    blocks: Blocks
    streamed_errors: Container[ErrorCode]  # a stream tells of these in its events, even if it has not begun

    def begin(self, model: ServedModel) -> OutputProcessor:
        """It blocks. Only `failure` may be called before it."""

    def opening(self) -> bytes: ...

    def step(self, step: Step) -> bytes: ...

    def ending(self) -> bytes: ...

    def failure(self, error: RequestError) -> bytes: ...

    def whole(self) -> Struct: ...


async def narrate(
    call: ApiRequest[SingleChoiceRequest], narrator: BlockSerializer, heartbeat: bytes = COMMENT
) -> Response:
    if not call.body.stream:
        return await call.reply(_whole(call, narrator))
    return EventStream(_events(call, narrator), lambda error: narrator.failure(stream_failure(error)), heartbeat)


async def _whole(call: ApiRequest[SingleChoiceRequest], narrator: BlockSerializer) -> bytes:
    answer = await call.with_model(call.body.model, narrator.begin)
    async with aclosing(answer.deltas(call.backend, call.arrived)) as deltas:
        async for delta in deltas:
            if delta:
                deque(narrator.blocks.read(delta), maxlen=0)
    return await _worded(narrator, lambda: encode(narrator.whole()))


async def _events(call: ApiRequest[SingleChoiceRequest], narrator: BlockSerializer) -> AsyncGenerator[bytes, None]:
    def steps(delta: Delta) -> bytes:
        return b"".join(map(narrator.step, narrator.blocks.read(delta)))

    opened = False
    try:
        answer = await call.with_model(call.body.model, narrator.begin)
        async with aclosing(answer.deltas(call.backend, call.arrived)) as deltas:
            async for delta in deltas:
                if not opened:  # only now is it admitted, and known how much of its prompt was cached
                    opened = True
                    yield narrator.opening()
                if not delta:
                    continue
                if events := await _worded(narrator, partial(steps, delta)) if delta.finish else steps(delta):
                    yield events
    except RequestError as error:
        if error.code in narrator.streamed_errors:
            yield b""  # the status line goes first
        raise
    yield await _worded(narrator, narrator.ending)


async def _worded(narrator: BlockSerializer, word: Callable[[], bytes]) -> bytes:
    return word() if narrator.blocks.scores <= _WORD_INLINE_SCORES else await asyncio.to_thread(word)
