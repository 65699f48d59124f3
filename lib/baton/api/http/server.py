"""Uvicorn, as a guest in the caller's event loop."""

import asyncio
import contextlib
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.api.http.burst_limiter import BurstLimiter
from baton.api.http.protocol import HttpProtocol
from baton.api.http.streaming import with_direct_chunks
from baton.protocol.wire import MAX_MESSAGE_BYTES
from baton.utils.gc_tuning import SERVER_GC_THRESHOLD, tune_gc
from baton.utils.sockets import BACKLOG

KEEP_ALIVE_SECONDS = 620  # longer than load balancers keep an idle connection, so that they close it first
STALLED_SECONDS = 900  # then a client that takes no bytes is dropped
UNSENT_BYTES = 128 << 10  # in the kernel, for each client. More would only hide a slow one.
GRACE_SECONDS = 2  # for open requests to finish
CLEAN_UP_SECONDS = 2  # for their handlers to return once the connections are cut


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield


async def serve(app: ASGIApp, sock: socket.socket, stop: asyncio.Event) -> None:
    """Serve until `stop` is set, then close `sock`. Requests that outlast the grace see their client disconnect."""
    if sys.platform == "linux":  # where a connection inherits them from its listener
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALLED_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
    config = uvicorn.Config(
        BurstLimiter(with_direct_chunks(app)),
        http=HttpProtocol,
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_interval=None,  # A link has heartbeats, whose time-out does not count a pause of the machine.
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=GRACE_SECONDS + CLEAN_UP_SECONDS,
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


# How a server ends: at once on Ctrl-C or when one of its duties fails, and after draining on SIGTERM.


async def serve_until_stopped(
    app: ASGIApp,
    listener: socket.socket,
    duties: list[Coroutine[Any, Any, None]],
    drain: Callable[[], Awaitable[None]],
) -> None:
    """A duty runs beside the server until it is cancelled. What it raises is raised here."""
    tune_gc(SERVER_GC_THRESHOLD)
    interrupted, terminated, stop = asyncio.Event(), asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, interrupted.set)
    loop.add_signal_handler(signal.SIGTERM, terminated.set)

    async def drain_when_terminated() -> None:
        await terminated.wait()
        await drain()

    serving = asyncio.create_task(serve(_closing_connections(app, terminated), listener, stop))
    tasks = [asyncio.create_task(work) for work in [*duties, interrupted.wait(), drain_when_terminated()]]
    ended, _ = await asyncio.wait([serving, *tasks], return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    stop.set()
    await serving
    for task in ended:
        task.result()


def _closing_connections(app: ASGIApp, draining: asyncio.Event) -> ASGIApp:
    """While draining, each answer ends its connection, so that the client's next request finds another server."""

    async def outer(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_close(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            await send(message)

        await app(scope, receive, send_and_close if draining.is_set() else send)

    return outer


async def wait_until(drained: Callable[[], bool], seconds: float) -> None:
    """Give up after `seconds`."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not drained():
                await asyncio.sleep(0.05)
