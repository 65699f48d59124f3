"""Stores SGLang-style sessions in Redis, so that every router of a pool can serve them."""

import asyncio
import logging
from typing import Any

from baton.api.sglang import session_store as limits
from baton.api.sglang.session_store import StoredSession, store_full_error
from baton.store.redis import REDIS_ERRORS, RedisServer
from baton.utils.clock import active_timeout
from baton.utils.errors import RequestError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 2.0
_CONNECTIONS = 8
_WRITE_TRIES = 2
_UNREACHABLE = "Sessions are kept in Redis, which cannot be used now."

# KEYS: the sessions by last use, their sizes, and the sum of those. ARGV: the keys' prefix, the session, IDLE_SECONDS.
_COMMON = """
local name, key, now = ARGV[2], ARGV[1] .. ARGV[2], tonumber(redis.call('TIME')[1])
local function drop(old)
  local found = redis.call('UNLINK', ARGV[1] .. old)
  redis.call('ZREM', KEYS[1], old)
  redis.call('DECRBY', KEYS[3], redis.call('HGET', KEYS[2], old) or 0)
  redis.call('HDEL', KEYS[2], old)
  return found
end
local function use()
  redis.call('EXPIRE', key, ARGV[3])
  redis.call('ZADD', KEYS[1], now, name)
end
"""
_GET = """
local found = redis.call('HMGET', key, 'revision', 'value')
if found[2] then use() return found end
"""
# Then: the revision to write over, the new one, the value, MAX_SESSIONS, MAX_SESSION_BYTES and a deadline.
_PUT = """
local time = redis.call('TIME')
if time[1] + time[2] / 1e6 > tonumber(ARGV[9]) then return 'late' end
if (redis.call('HGET', key, 'revision') or '') ~= ARGV[4] then return 'changed' end
for _, old in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[3] - 1)) do drop(old) end
local before = redis.call('HGET', KEYS[2], name)
local growth = #ARGV[6] - (before or 0)
if (redis.call('GET', KEYS[3]) or 0) + growth > tonumber(ARGV[8]) then return 'full' end
if not before and redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[7]) then return 'full' end
redis.call('HSET', key, 'revision', ARGV[5], 'value', ARGV[6])
redis.call('HSET', KEYS[2], name, #ARGV[6])
redis.call('INCRBY', KEYS[3], growth)
use()
return 'kept'
"""
_NOW = "return redis.call('TIME')"
_DELETE = "return drop(name)"


class RedisSessions:
    def __init__(self, server: RedisServer, pool: str) -> None:
        self._server = server
        self._client = server.connect_async(TIMEOUT_SECONDS)
        self._prefix = f"baton:{pool}:sessions:"
        self._connections = asyncio.Semaphore(_CONNECTIONS)

    async def get(self, key: str) -> StoredSession | None:
        found = await self._run(_GET, key)
        return StoredSession(found[0].decode(), found[1]) if found else None

    async def put(self, key: str, kept: StoredSession, over: str | None) -> bool:
        # A write has a deadline, so that a frozen Redis does not apply it after the client was told that it failed.
        # If the client is still waiting, the write was late only because the router was paused, so it is retried.
        for _ in range(_WRITE_TRIES):
            seconds, microseconds = map(int, await self._run(_NOW, key))
            caps = limits.MAX_SESSIONS, limits.MAX_SESSION_BYTES, str(seconds + microseconds / 1e6 + TIMEOUT_SECONDS)
            if (outcome := await self._run(_PUT, key, over or "", *kept, *caps)) != b"late":
                break
        else:
            raise RequestError("unavailable", _UNREACHABLE)
        if outcome == b"full":
            raise store_full_error()
        return bool(outcome == b"kept")

    async def delete(self, key: str) -> bool:
        return bool(await self._run(_DELETE, key))

    async def _run(self, body: str, key: str, *arguments: str | bytes | int) -> Any:
        index_keys = [self._prefix + name for name in ("used", "sizes", "total")]
        try:
            async with active_timeout(2 * TIMEOUT_SECONDS), self._connections:
                common = self._prefix, key, limits.IDLE_SECONDS
                return await self._client.eval(_COMMON + body, len(index_keys), *index_keys, *common, *arguments)
        except REDIS_ERRORS as error:
            log.warning("Cannot reach the session store: %s", self._server.explain(error))
            raise RequestError("unavailable", _UNREACHABLE) from None
