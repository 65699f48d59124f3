"""Runs uvicorn in the caller's event loop. It stops at once on Ctrl-C or a failed task, and drains on SIGTERM."""

import asyncio
import contextlib
import signal
import socket
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.api.http.streaming import with_direct_chunks
from baton.api.http.uvicorn_protocol import HttpProtocol
from baton.protocol.wire import MAX_MESSAGE_BYTES
from baton.utils.gc_tuning import SERVER_GC_THRESHOLD, tune_gc
from baton.utils.sockets import BACKLOG

KEEP_ALIVE_SECONDS = 620  # longer than load balancers keep an idle connection, so that they close it first
STALLED_SECONDS = 900  # after which a client that reads nothing is dropped
UNSENT_BYTES = 128 << 10  # the kernel's send buffer for each client. More would only hide a slow client.
GRACE_SECONDS = 2  # for open requests to finish
CLEANUP_SECONDS = 2  # for their handlers to return once the connections are cut
STARTS_PER_ITERATION = 16  # of the event loop. Parsing and tokenizing block it for about 0.5 ms each.
_CREDENTIALS = (b"authorization", b"x-api-key")


class BurstLimiter:
    """Starts a burst of requests a few at a time, so that streams keep flowing. Senders' credentials take turns."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._started = 0  # in this iteration
        self._waiting: dict[tuple[bytes, ...], deque[asyncio.Future[None]]] = {}  # the next sender first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            if self._started < STARTS_PER_ITERATION:
                self._count_start()
            else:
                sender = tuple(value for name, value in scope["headers"] if name in _CREDENTIALS)
                ready = asyncio.get_running_loop().create_future()
                self._waiting.setdefault(sender, deque()).append(ready)
                await ready
        await self._app(scope, receive, send)

    def _count_start(self) -> None:
        if not self._started:
            asyncio.get_running_loop().call_soon(self._start_more)
        self._started += 1

    def _start_more(self) -> None:
        self._started = 0
        while self._waiting and self._started < STARTS_PER_ITERATION:
            waiters = self._waiting.pop(sender := next(iter(self._waiting)))
            if not (ready := waiters.popleft()).cancelled():
                ready.set_result(None)
                self._count_start()
            if waiters:
                self._waiting[sender] = waiters


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield


async def serve(app: ASGIApp, sock: socket.socket, stop: asyncio.Event) -> None:
    """Serve until `stop` is set, then close `sock`. Requests still open after the grace period are disconnected."""
    if sys.platform == "linux":  # where a connection inherits them from its listener
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALLED_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
    config = uvicorn.Config(
        BurstLimiter(with_direct_chunks(app)),
        http=HttpProtocol,
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_interval=None,  # workers' connections have heartbeats, which tolerate a paused machine
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=GRACE_SECONDS + CLEANUP_SECONDS,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([sock]))
    stopped = asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([serving, stopped], return_when=asyncio.FIRST_COMPLETED)
        server.should_exit = True
        await asyncio.wait([serving], timeout=GRACE_SECONDS)
    finally:
        stopped.cancel()
        server.should_exit = True
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving


async def serve_until_stopped(
    app: ASGIApp,
    listener: socket.socket,
    background_tasks: list[Coroutine[Any, Any, None]],
    drain: Callable[[], Awaitable[None]],
) -> None:
    """The background tasks run beside the server until they are cancelled. What one raises is raised here."""
    tune_gc(SERVER_GC_THRESHOLD)
    interrupted, terminated, stop = asyncio.Event(), asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, interrupted.set)
    loop.add_signal_handler(signal.SIGTERM, terminated.set)

    async def drain_when_terminated() -> None:
        await terminated.wait()
        await drain()

    serving = asyncio.create_task(serve(_closing_connections(app, terminated), listener, stop))
    tasks = [asyncio.create_task(work) for work in [*background_tasks, interrupted.wait(), drain_when_terminated()]]
    ended, _ = await asyncio.wait([serving, *tasks], return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    stop.set()
    await serving
    for task in ended:
        task.result()


def _closing_connections(app: ASGIApp, draining: asyncio.Event) -> ASGIApp:
    """While draining, close each connection after its response, so that the client moves to another server."""

    async def outer(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_close(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            await send(message)

        await app(scope, receive, send_and_close if draining.is_set() else send)

    return outer


async def wait_until(drained: Callable[[], bool], seconds: float) -> None:
    """Poll until `drained()` is true, for at most `seconds`."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not drained():
                await asyncio.sleep(0.05)
