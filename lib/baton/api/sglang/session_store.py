"""Session storage. Sessions are kept in this process, unless a router has Redis."""

import time
from collections import OrderedDict
from typing import NamedTuple, Protocol

from baton.utils.errors import RequestError

MAX_SESSIONS = 10_000
MAX_SESSION_BYTES = 256 << 20  # of all sessions together
IDLE_SECONDS = 3600  # after which a session expires


class StoredSession(NamedTuple):
    revision: str  # changes with every write
    value: bytes


class SessionStore(Protocol):
    async def get(self, key: str) -> StoredSession | None:
        """Reading a session also resets its idle time."""

    async def put(self, key: str, session: StoredSession, revision: str | None, /) -> bool:
        """Compare and swap: write only if the stored revision is `revision`. Raises RequestError when full."""

    async def delete(self, key: str) -> bool: ...


def store_full_error() -> RequestError:
    message = f"The limit is {MAX_SESSIONS:,} sessions and {MAX_SESSION_BYTES >> 20} MiB in all. Close some sessions."
    return RequestError("overloaded", message)


class MemorySessionStore:
    def __init__(self) -> None:
        self._sessions = OrderedDict[str, tuple[StoredSession, float]]()  # with the time of last use, oldest first
        self._bytes = 0

    async def get(self, key: str) -> StoredSession | None:
        if session := self._pop_live(key):
            self._insert(key, session)
        return session

    async def put(self, key: str, session: StoredSession, revision: str | None) -> bool:
        previous = await self.get(key)
        if (previous and previous.revision) != revision:
            return False
        growth = len(session.value) - len(previous.value if previous else b"")
        if self._bytes + growth > MAX_SESSION_BYTES or (not previous and len(self._sessions) >= MAX_SESSIONS):
            raise store_full_error()
        self._remove(key)
        self._insert(key, session)
        return True

    async def delete(self, key: str) -> bool:
        return self._pop_live(key) is not None

    def _pop_live(self, key: str) -> StoredSession | None:
        expired = time.monotonic() - IDLE_SECONDS
        while self._sessions and self._sessions[oldest := next(iter(self._sessions))][1] < expired:
            self._remove(oldest)
        return self._remove(key)

    def _insert(self, key: str, session: StoredSession) -> None:
        self._sessions[key] = session, time.monotonic()
        self._bytes += len(session.value)

    def _remove(self, key: str) -> StoredSession | None:
        if key not in self._sessions:
            return None
        session, _ = self._sessions.pop(key)
        self._bytes -= len(session.value)
        return session
