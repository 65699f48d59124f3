"""Parses Redis URLs, and makes clients whose time-outs exclude a pause of this process. No error quotes a password."""

import os
import re
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff

from baton.config.environment import OWN_REDIS_PASSWORD, REDIS_PASSWORD
from baton.config.spec import PUSHED_NAME
from baton.utils.clock import PAUSE_SECONDS, active_timeout, paused_seconds
from baton.utils.errors import BatonError

REDIS_ERRORS = (redis.RedisError, OSError)

_Result = TypeVar("_Result")
_DEFAULT_PORT = 6379
_SERVER_FORM = "redis://host:port, or redis://host:port/database"
_MODEL_FORM = (
    "redis://host:port/name, or redis://host:port/database/name. A name has letters, digits, dots, hyphens and "
    "underscores, and not only digits"
)


@dataclass(frozen=True)
class RedisServer:
    host: str
    port: int
    database: int
    tls: bool
    username: str | None
    password: str | None = field(repr=False)
    foreign: bool = False  # No setting names this server, so it gets no password from the environment

    @classmethod
    def of_pool(cls, url: str) -> "RedisServer":
        password = os.getenv(OWN_REDIS_PASSWORD) or _users_password()  # Baton's own is used as it is.
        return _parse(url, "", f"Bad setting: redis_url (BATON_REDIS_URL): write {_SERVER_FORM}", password)[0]

    @classmethod
    def of_model(cls, url: str, own_urls: Iterable[str] = ()) -> tuple["RedisServer", str]:
        """Return the server and the model's name. REDIS_PASSWORD is used only if one of `own_urls` has that server.

        Those come from the process's own settings or command line, and never from a request.
        """
        own = _address(url) in map(_address, own_urls)
        advice = f"A model in Redis is written {_MODEL_FORM}"
        server, name = _parse(url, f"/{PUSHED_NAME}", advice, _users_password() if own else None)
        return replace(server, foreign=not own), name

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"redis{'s' * self.tls}://{host}:{self.port}" + (f"/{self.database}" if self.database else "")

    def connect(self, timeout: float) -> Any:
        """The client never retries a command, since one that timed out may have been executed."""
        client = redis.Redis(**self._options(timeout), retry=redis.retry.Retry(NoBackoff(), 0))
        client.connection_pool.connection_class = _TlsConnection if self.tls else _Connection
        return client

    def connect_async(self, timeout: float) -> Any:
        client = redis.asyncio.Redis(**self._options(timeout), retry=redis.asyncio.retry.Retry(NoBackoff(), 0))
        client.connection_pool.connection_class = _AsyncTlsConnection if self.tls else _AsyncConnection
        return client

    def explain(self, error: BaseException) -> str:
        if isinstance(error, redis.AuthenticationError):
            if self.password:
                return f"{self} refuses the password in {REDIS_PASSWORD}"
            only_own = f", and {REDIS_PASSWORD} goes only to the Redis of model.source or redis.url"
            return f"{self} asks for a password" + (only_own if self.foreign else f": set {REDIS_PASSWORD}")
        if isinstance(error, redis.OutOfMemoryError):
            return f"{self} is full: raise its maxmemory"
        return f"{self} failed: {str(error).rstrip('.') or type(error).__name__}"

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn a Redis error into a BatonError with a message for the user."""
        try:
            yield
        except REDIS_ERRORS as error:
            raise BatonError(self.explain(error)) from None

    def _options(self, timeout: float) -> dict[str, Any]:
        return {
            "host": self.host,
            "port": self.port,
            "db": self.database,
            "ssl": self.tls,
            "username": self.username,
            "password": self.password,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "protocol": 2,  # so that replies have one shape in every release of the library
        }


def _users_password() -> str | None:
    """A Secret that was made from a file often ends with a newline."""
    return os.getenv(REDIS_PASSWORD, "").rstrip("\r\n") or None


def _address(url: str) -> tuple[str, str | None, int] | None:
    """The scheme counts, since a password that is meant for TLS must not cross in the clear."""
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname, parts.port or _DEFAULT_PORT
    except ValueError:
        return None


def _parse(url: str, tail: str, advice: str, password: str | None) -> tuple[RedisServer, str]:
    try:
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORT
        (parts.hostname or "").encode("idna")
    except ValueError:
        raise BatonError(advice) from None
    path = re.fullmatch(f"(?:/([0-9]{{1,5}}))?({tail})/?", parts.path)
    if parts.scheme not in ("redis", "rediss") or not parts.hostname or not path or parts.query or parts.fragment:
        raise BatonError(advice)
    username = unquote(parts.username) if parts.username else None
    password = unquote(parts.password) if parts.password else password
    server = RedisServer(parts.hostname, port, int(path[1] or 0), parts.scheme == "rediss", username, password)
    return server, path[2][1:]


# redis-py times out by the monotonic clock. After a pause of the whole machine, it would give up on a Redis that has
# had no time to answer. The connection classes below do not count a pause.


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


class _Connection(redis.Connection):
    def _connect(self) -> Any:
        return _Socket(_retry_after_pause(super()._connect))


class _TlsConnection(_Connection, redis.SSLConnection): ...


class _AsyncConnection(redis.asyncio.Connection):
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
        async with self._with_timeout("writing to"):
            await super().send_packed_command(*arguments, **options)

    async def read_response(self, *arguments: Any, **options: Any) -> Any:
        async with self._with_timeout("reading from"):
            return await super().read_response(*arguments, **options)

    @asynccontextmanager
    async def _with_timeout(self, activity: str) -> AsyncIterator[None]:
        """The library closes a connection whose read or write is cancelled."""
        try:
            async with active_timeout(self._active_seconds):
                yield
        except TimeoutError:
            raise redis.TimeoutError(f"Timeout {activity} {self.host}:{self.port}") from None


class _AsyncTlsConnection(_AsyncConnection, redis.asyncio.SSLConnection): ...
