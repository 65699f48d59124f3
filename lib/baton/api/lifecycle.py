"""How a server ends: at once on Ctrl-C or when one of its duties fails, and after draining on SIGTERM."""

import asyncio
import signal
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.api.server import serve
from baton.core.garbage import IN_A_SERVER, collect_rarely


async def serve_until_stopped(
    app: ASGIApp,
    listener: socket.socket,
    duties: list[Coroutine[Any, Any, None]],
    drain: Callable[[], Awaitable[None]],
) -> None:
    """A duty runs beside the server until it is cancelled. What it raises is raised here."""
    collect_rarely(IN_A_SERVER)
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
