"""Uvicorn, as a guest in the caller's event loop."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Generator

import uvicorn
from starlette.types import ASGIApp

from baton.api.bursts import BurstLimiter
from baton.api.http_protocol import HttpProtocol
from baton.api.streaming import with_direct_chunks
from baton.core.sockets import BACKLOG
from baton.core.wire import MAX_MESSAGE_BYTES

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
