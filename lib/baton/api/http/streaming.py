"""JSON and streaming responses. A response that takes time cancels its work when the client disconnects.

Starlette's StreamingResponse may notice a disconnect only when it next writes, and it cancels through an anyio scope,
which also cancels every await in a `finally` block. Here the work is cancelled once, and its cleanup is awaited.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.api.output.async_generators import closing, wait_uninterrupted
from baton.utils.errors import ModelReplacedError

HOLD_SECONDS = 10.0  # the longest that an event stream's status line waits for the first chunk
HEARTBEAT_SECONDS = 5.0  # an idle stream gets a heartbeat after one to two of these
COMMENT = b": waiting\n\n"
_CHUNKS_PER_YIELD = 64
_STREAM_HEADERS = (
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
    (b"content-type", b"text/event-stream; charset=utf-8"),
)
_SERVER_SEND = "baton.server_send"
_COMMENT = "baton.comment"
_STARTED = "baton.started"  # an earlier attempt has sent the status line, and only heartbeats since

T = TypeVar("T")


def with_direct_chunks(app: ASGIApp) -> ASGIApp:
    """Let streams send chunks straight to the server, bypassing the middleware that FastAPI wraps around `send`."""

    async def outermost(scope: Scope, receive: Receive, send: Send) -> None:
        scope[_SERVER_SEND] = send
        try:
            await app(scope, receive, send)
        finally:
            del scope[_SERVER_SEND]  # It refers to the scope, and that cycle would keep the request until a collection.

    return outermost


def rewrite_chunks(scope: Scope, rewrite: Callable[[bytes], bytes]) -> None:
    """Pass each chunk, which is one or more whole events, through `rewrite`. Heartbeats and a final error skip it."""
    send = scope[_SERVER_SEND]

    async def send_rewritten(message: Message) -> None:
        await send({**message, "body": rewrite(message["body"])})

    scope[_SERVER_SEND] = send_rewritten
    # Once it has seen an id, OpenAI's client takes the blank line after a comment for an event, and fails on it.
    scope[_COMMENT] = COMMENT[:-1]


def json_response(content: object, headers: Mapping[str, str] | None = None) -> Response:
    """Bytes are assumed to be JSON already."""
    return Response(content if isinstance(content, bytes) else encode(content), 200, headers, "application/json")


def named_event(name: str, data: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode(data))


def _escape_line_breaks(events: bytes) -> bytes:
    """JSON allows these three unescaped, but a client that splits lines as Python does would cut the event."""
    for character in "\x85\u2028\u2029":
        events = events.replace(character.encode(), b"\\u%04x" % ord(character))
    return events


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def cancel_on_disconnect(receive: Receive, work: Coroutine[Any, Any, T]) -> T | None:
    """Return the work's result, or cancel it and return None if the client leaves first."""
    loop, begun = asyncio.get_running_loop(), asyncio.Event()
    tasks: list[asyncio.Task[Any]] = [task := loop.create_task(work)]
    try:
        # Let the work send its job before the disconnect watcher starts, to cut TTFT.
        loop.call_soon(begun.set)
        await begun.wait()
        tasks.append(asyncio.create_task(_disconnect(receive)))
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in tasks:
            each.cancel()
        await wait_uninterrupted(task)
    return None if task.cancelled() else task.result()


class EventStream(Response):
    """Server-sent events from a generator. If the client disconnects, the generator is closed at once, even if idle.

    The status line waits for the first chunk, so an early RequestError becomes a plain HTTP error.
    """

    def __init__(
        self,
        generator: AsyncGenerator[bytes, None],
        error_event: Callable[[Exception], bytes],
        heartbeat: bytes | None = None,
    ) -> None:
        self.generator = generator
        self.status_code = 200
        self.background = None
        self.raw_headers = list(_STREAM_HEADERS)
        self._error_event = error_event
        self._heartbeat = heartbeat
        self._started = False
        self._chunks = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send_chunk: Send = scope.get(_SERVER_SEND, send)
        self._heartbeat = self._heartbeat or scope.get(_COMMENT, COMMENT)
        self._started = scope.get(_STARTED, False)
        try:
            async with closing(self.generator):
                await cancel_on_disconnect(receive, self._stream(send))
        finally:
            scope[_STARTED] = self._started
        if self._started:
            await send({"type": "http.response.body", "body": b""})

    async def _start(self, send: Send) -> None:
        if not self._started:
            self._started = True
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})

    async def _relay(self, send: Send) -> None:
        async for chunk in self.generator:
            if not self._started:
                await self._start(send)
            body = chunk if chunk.isascii() else _escape_line_breaks(chunk)
            await self._send_chunk({"type": "http.response.body", "body": body, "more_body": True})
            self._chunks += 1
            if self._chunks % _CHUNKS_PER_YIELD == 0:
                await asyncio.sleep(0)  # with a backlog, nothing else in this loop would let other streams run

    async def _stream(self, send: Send) -> None:
        tasks: list[asyncio.Task[None]] = []  # A timer costs less than a task, which a short stream never needs.
        loop = asyncio.get_running_loop()
        timer = loop.call_later(HEARTBEAT_SECONDS, lambda: tasks.append(loop.create_task(self._send_heartbeats(send))))
        try:
            await self._relay(send)
        except Exception as error:
            if not self._started or (isinstance(error, ModelReplacedError) and not self._chunks):
                raise
            body = _escape_line_breaks(self._error_event(error))
            await send({"type": "http.response.body", "body": body, "more_body": True})
        finally:
            timer.cancel()
            for task in tasks:
                task.cancel()

    async def _send_heartbeats(self, send: Send) -> None:
        seen = 0
        if not self._started:
            await asyncio.sleep(HOLD_SECONDS - HEARTBEAT_SECONDS)
        while True:
            if self._chunks == seen:
                await self._start(send)
                await send({"type": "http.response.body", "body": self._heartbeat, "more_body": True})
            seen = self._chunks
            await asyncio.sleep(HEARTBEAT_SECONDS)
