"""Stores KV chunks in a pool's Redis. Baton evicts them itself, so that Redis never has to evict other data."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from baton.store.kv.chunks import CHUNK_VERSION, ChunkKey, StoreError
from baton.store.redis import REDIS_ERRORS, RedisServer

TIMEOUT_SECONDS = 1.0
MEMORY_SHARE = 0.75  # KV is evicted once Redis uses more than this fraction of `maxmemory`.
IDLE_SECONDS = 86400  # An unused chunk expires after this long, so that a deleted pool leaves nothing behind.
_RECHECK_SECONDS = 1.0

# KEYS: the chunks by last use, their sizes, and the sum of those. ARGV[1]: the prefix of their keys.
_COMMON = f"""
local time, idle = redis.call('TIME'), {IDLE_SECONDS}
local now = time[1] * 1e6 + time[2]
local function whole(text) return text and #text < 16 and (text:match('^0$') or text:match('^[1-9]%d*$')) end
if not whole(redis.call('GET', KEYS[3])) and redis.call('EXISTS', KEYS[2], KEYS[3]) > 0 then
  local sum = 0
  for _, size in ipairs(redis.call('HVALS', KEYS[2])) do sum = sum + (whole(size) or 0) end
  redis.call('SET', KEYS[3], string.format('%.0f', sum))
end
local function touch_index()
  for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, idle) end
end
local function drop(name)
  redis.call('UNLINK', ARGV[1] .. name)
  redis.call('ZREM', KEYS[1], name)
  redis.call('DECRBY', KEYS[3], whole(redis.call('HGET', KEYS[2], name)) or 0)
  redis.call('HDEL', KEYS[2], name)
end
local function shrink_to(limit)
  while tonumber(redis.call('GET', KEYS[3]) or 0) > limit do
    local oldest = redis.call('ZRANGE', KEYS[1], 0, 0)[1]
    if oldest then drop(oldest) else redis.call('UNLINK', KEYS[2], KEYS[3]) end
  end
end
"""
_FIND = """
local found = {}
for i = 2, #ARGV do
  found[i - 1] = redis.call('EXPIRE', ARGV[1] .. ARGV[i], idle)
  redis.pcall('ZADD', KEYS[1], 'XX', string.format('%.0f', now + #ARGV - i), ARGV[i])
end
touch_index()
return found
"""
_RESERVE = """
drop(ARGV[2])
shrink_to(ARGV[4] - ARGV[3])
redis.call('ZADD', KEYS[1], string.format('%.0f', now), ARGV[2])
redis.call('HSET', KEYS[2], ARGV[2], ARGV[3])
local total = redis.call('INCRBY', KEYS[3], ARGV[3])
touch_index()
return total
"""
_TOTAL = "return tonumber(redis.call('GET', KEYS[3]) or 0)"
_SHRINK = "shrink_to(tonumber(ARGV[2]))"
_DISCARD = "for i = 2, #ARGV do drop(ARGV[i]) end"


class RedisBackend:
    """After a failure every call fails at once, until a background thread has reached Redis again."""

    def __init__(self, server: RedisServer, pool: str, limit: int) -> None:
        self.limit = self._max_limit = limit
        self.size = 0
        self._server = server
        self._client = server.connect(TIMEOUT_SECONDS)
        self._prefix = f"baton:{pool}:kv:{CHUNK_VERSION}:"
        self._index_keys = [self._prefix + name for name in ("used", "sizes", "total")]
        self._measured_at = -math.inf
        self._down = threading.Lock()  # held by the thread that waits for Redis

    @property
    def reachable(self) -> bool:
        return not self._down.locked()

    def find(self, keys: Sequence[ChunkKey]) -> list[bool]:
        with self._as_store_error():
            return list(map(bool, self._client.eval(*self._script(_FIND, *map(str, keys)))))

    def put(self, key: ChunkKey, value: bytes) -> None:
        with self._as_store_error():
            if time.monotonic() > self._measured_at + _RECHECK_SECONDS or self.size + len(value) > self.limit:
                self._update_limit()
            if len(value) > self.limit:
                raise StoreError(f"{self._server} has no space for KV: raise its maxmemory")
            pipeline = self._client.pipeline()  # a transaction, so that the index counts every value
            pipeline.eval(*self._script(_RESERVE, str(key), len(value), self.limit))
            pipeline.set(self._prefix + str(key), value, ex=IDLE_SECONDS)
            self.size = pipeline.execute()[0]

    def read(self, keys: Sequence[ChunkKey], start: int, length: int) -> list[bytes]:
        with self._as_store_error():
            reads = self._client.pipeline(transaction=False)
            for key in keys:
                reads.getrange(self._prefix + str(key), start, start + length - 1)
            return [each if isinstance(each, bytes) else b"" for each in reads.execute(raise_on_error=False)]

    def discard(self, keys: Sequence[ChunkKey]) -> None:
        with self._as_store_error():
            self._client.eval(*self._script(_DISCARD, *map(str, keys)))

    def evict_if_needed(self) -> None:
        """Evict KV if other data in Redis has grown since the last write."""
        with self._as_store_error():
            self._update_limit()

    def _update_limit(self) -> None:
        pipeline = self._client.pipeline(transaction=False).info("memory").eval(*self._script(_TOTAL))
        (memory, self.size), self._measured_at = pipeline.execute(), time.monotonic()
        spare = MEMORY_SHARE * memory["maxmemory"] - memory["used_memory"] if memory.get("maxmemory") else math.inf
        self.limit = int(max(0, min(self._max_limit, self.size + spare)))
        if self.size > self.limit:  # Evict in a separate command, since a full Redis would refuse a `put`.
            self._client.eval(*self._script(_SHRINK, self.limit))

    def _script(self, body: str, *arguments: str | int) -> list[str | int]:
        return [_COMMON + body, len(self._index_keys), *self._index_keys, self._prefix, *arguments]

    @contextmanager
    def _as_store_error(self) -> Iterator[None]:
        if not self.reachable:
            raise StoreError(f"{self._server} is out of reach")
        try:
            yield
        except REDIS_ERRORS as error:
            if self._down.acquire(blocking=False):
                threading.Thread(target=self._wait_for_redis, name="redis", daemon=True).start()
            raise StoreError(self._server.explain(error)) from None

    def _wait_for_redis(self) -> None:
        while True:
            time.sleep(_RECHECK_SECONDS)
            with suppress(*REDIS_ERRORS):
                self._update_limit()
                return self._down.release()
