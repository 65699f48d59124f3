"""Where a Redis is, and how to reach it. No message here holds a password."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff

from baton.config.environment import OWN_REDIS_PASSWORD, REDIS_PASSWORD
from baton.config.spec import PUSHED_NAME
from baton.store.redis_timeouts import AsyncConnection, AsyncTlsConnection, Connection, TlsConnection
from baton.utils.errors import BatonError

REDIS_ERRORS = (redis.RedisError, OSError)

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
    foreign: bool = False  # no setting names it, so it gets no password from the environment

    @classmethod
    def of_pool(cls, url: str) -> "RedisServer":
        password = os.getenv(OWN_REDIS_PASSWORD) or _users_password()  # Baton's own Redis has the very same text
        return _parse(url, "", f"Bad setting: redis_url (BATON_REDIS_URL): write {_SERVER_FORM}", password)[0]

    @classmethod
    def of_model(cls, url: str, own_urls: Iterable[str] = ()) -> tuple["RedisServer", str]:
        """With the model's name. REDIS_PASSWORD is used only if one of `own_urls` names the same server.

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
        """No command is tried twice, since one that timed out may have been carried out."""
        client = redis.Redis(**self._options(timeout), retry=redis.retry.Retry(NoBackoff(), 0))
        client.connection_pool.connection_class = TlsConnection if self.tls else Connection
        return client

    def connect_async(self, timeout: float) -> Any:
        client = redis.asyncio.Redis(**self._options(timeout), retry=redis.asyncio.retry.Retry(NoBackoff(), 0))
        client.connection_pool.connection_class = AsyncTlsConnection if self.tls else AsyncConnection
        return client

    def explain(self, error: BaseException) -> str:
        if isinstance(error, redis.AuthenticationError) and self.foreign and not self.password:
            return (
                f"{self} asks for a password, and {REDIS_PASSWORD} goes only to the Redis of model.source or redis.url"
            )
        if isinstance(error, redis.AuthenticationError):
            return (
                f"{self} {'refuses the password in' if self.password else 'asks for a password: set'} {REDIS_PASSWORD}"
            )
        if isinstance(error, redis.OutOfMemoryError):
            return f"{self} is full: raise its maxmemory"
        return f"{self} failed: {str(error).rstrip('.') or type(error).__name__}"

    @contextmanager
    def explained(self) -> Iterator[None]:
        """For a failure that ends what the user asked for."""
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
    """A Secret made from a file often ends a line."""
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
