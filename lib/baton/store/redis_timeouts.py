"""Redis connections whose time-outs leave out a pause of this process.

The library counts by the monotonic clock. After a pause of the whole machine, it would give up on a Redis that has had
no time to answer.
"""

import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import redis
import redis.asyncio

from baton.utils.clock import PAUSE_SECONDS, active_timeout, paused_seconds

_Result = TypeVar("_Result")


def _was_paused(paused_before: float) -> bool:
    return paused_seconds() - paused_before > PAUSE_SECONDS / 2


def _retry_after_pause(call: Callable[..., _Result], *arguments: Any) -> _Result:
    """The call must have no effect when it times out."""
    while True:
        before = paused_seconds()
        try:
            return call(*arguments)
        except TimeoutError:
            if not _was_paused(before):
                raise


class _Socket:
    def __init__(self, wrapped: socket.socket) -> None:
        self._wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def recv(self, *arguments: Any) -> bytes:
        return _retry_after_pause(self._wrapped.recv, *arguments)

    def recv_into(self, *arguments: Any) -> int:
        return _retry_after_pause(self._wrapped.recv_into, *arguments)

    def sendall(self, data: bytes | memoryview) -> None:
        """A socket's own `sendall` does not say how much it had sent when it timed out."""
        rest = memoryview(data).cast("B")
        while rest:
            rest = rest[_retry_after_pause(self._wrapped.send, rest) :]


class Connection(redis.Connection):
    def _connect(self) -> Any:
        return _Socket(_retry_after_pause(super()._connect))


class TlsConnection(Connection, redis.SSLConnection):
    pass


class AsyncConnection(redis.asyncio.Connection):
    def __init__(self, *, socket_timeout: float, **options: Any) -> None:
        super().__init__(socket_timeout=None, **options)
        self._active_seconds = socket_timeout

    async def _connect(self) -> None:
        while True:
            before = paused_seconds()
            try:
                await super()._connect()
                return
            except TimeoutError:
                if not _was_paused(before):
                    raise

    async def send_packed_command(self, *arguments: Any, **options: Any) -> None:
        async with self._in_time("writing to"):
            await super().send_packed_command(*arguments, **options)

    async def read_response(self, *arguments: Any, **options: Any) -> Any:
        async with self._in_time("reading from"):
            return await super().read_response(*arguments, **options)

    @asynccontextmanager
    async def _in_time(self, activity: str) -> AsyncIterator[None]:
        """The library closes a connection whose read or write is cancelled."""
        try:
            async with active_timeout(self._active_seconds):
                yield
        except TimeoutError:
            raise redis.TimeoutError(f"Timeout {activity} {self.host}:{self.port}") from None


class AsyncTlsConnection(AsyncConnection, redis.asyncio.SSLConnection):
    pass
