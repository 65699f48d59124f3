"""Where sessions are kept: in this process, unless a router has Redis."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, Protocol

from baton.utils.errors import RequestError

MAX_SESSIONS = 10_000
MAX_SESSION_BYTES = 256 << 20  # of all together
IDLE_SECONDS = 3600  # then a session is gone


class StoredSession(NamedTuple):
    revision: str  # new at every write
    value: bytes


class SessionStore(Protocol):
    async def get(self, key: str) -> StoredSession | None:
        """It counts as a use."""

    async def put(self, key: str, kept: StoredSession, over: str | None) -> bool:
        """Only if the key's revision is still `over`, or it has none. It raises RequestError if there is no room."""

    async def delete(self, key: str) -> bool: ...


def store_full_error() -> RequestError:
    message = f"There is room for {MAX_SESSIONS:,} sessions, of {MAX_SESSION_BYTES >> 20} MiB together. Close some."
    return RequestError("overloaded", message)


class MemorySessionStore:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._sessions: OrderedDict[str, tuple[StoredSession, float]] = (
            OrderedDict()
        )  # with when each was used, in that order
        self._bytes = 0

    async def get(self, key: str) -> StoredSession | None:
        if kept := self._take(key):
            self._keep(key, kept)
        return kept

    async def put(self, key: str, kept: StoredSession, over: str | None) -> bool:
        before = await self.get(key)
        if (before and before.revision) != over:
            return False
        growth = len(kept.value) - len(before.value if before else b"")
        if self._bytes + growth > MAX_SESSION_BYTES or (not before and len(self._sessions) >= MAX_SESSIONS):
            raise store_full_error()
        self._remove(key)
        self._keep(key, kept)
        return True

    async def delete(self, key: str) -> bool:
        return self._take(key) is not None

    def _take(self, key: str) -> StoredSession | None:
        while self._sessions and self._sessions[oldest := next(iter(self._sessions))][1] + IDLE_SECONDS < self._clock():
            self._remove(oldest)
        return self._remove(key)

    def _keep(self, key: str, kept: StoredSession) -> None:
        self._sessions[key] = kept, self._clock()
        self._bytes += len(kept.value)

    def _remove(self, key: str) -> StoredSession | None:
        if key not in self._sessions:
            return None
        kept, _ = self._sessions.pop(key)
        self._bytes -= len(kept.value)
        return kept
