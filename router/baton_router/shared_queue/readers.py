"""Reads the answers of this router's clients from Redis over one connection, and reports when those clients leave."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from msgspec import json

from baton.protocol.job import Failed, Job
from baton.protocol.output_queue import MAX_UNREAD_EVENTS
from baton.telemetry.request_context import RequestContext, current_context
from baton.utils.queue_time import QueueTimeTracker
from baton_router.shared_queue.redis_queue import TTL_SECONDS, ReaderUpdate, RedisDownError, RedisQueue, StoredEvent
from baton_router.wakeup import Wakeup

DELIVERED_TTL_SECONDS = 60  # how long a record is kept once its client has the whole answer
MAX_UNSENT_UPDATES = 65536  # while Redis is down. A record whose update is dropped expires by itself.
_CHECK_SECONDS = 0.25
_KEEPALIVE_SECONDS = 5.0  # After so long without an event, a reader checks that its record still exists.
_SUPERSEDED = Failed("conflict", "The answer has been asked for again, and goes there.")


@dataclass(eq=False)
class OutputReader:
    """One client's position in the answer to one job."""

    key: str
    job: Job  # including the tokens that the client has been given
    arrival: QueueTimeTracker
    context: RequestContext = field(default_factory=current_context)
    name: str = field(default_factory=lambda: secrets.token_hex(6))
    unread: deque[StoredEvent] = field(default_factory=deque)
    wakeup: Wakeup = field(default_factory=Wakeup)
    position: int = 0  # the number of events read from Redis
    stored: int = 0  # the number of events that Redis had when the client asked
    last_event_at: float = field(default_factory=time.monotonic)
    last_update_at: float = field(default_factory=time.monotonic)
    detached: bool = False  # It gets nothing more from Redis.
    ended: int = 0  # how many choices Redis knows to have ended

    def put(self, *events: StoredEvent) -> None:
        self.unread += events
        self.wakeup.set()

    def detach(self, *last_events: StoredEvent) -> None:
        self.detached = True
        self.put(*last_events)


class OutputReaders:
    def __init__(self, redis: RedisQueue, check_timeout: Callable[[OutputReader, float], StoredEvent | None]) -> None:
        """`check_timeout` returns the error for a reader that has waited too long."""
        self.by_key: dict[str, OutputReader] = {}
        self._redis, self._check_timeout = redis, check_timeout
        self._updates: deque[ReaderUpdate] = deque(maxlen=MAX_UNSENT_UPDATES)
        self._wake_read, self._wake_check, self._wake_interrupt = Wakeup(), Wakeup(), Wakeup()
        redis.on_failure.append(self._detach_all)

    @contextmanager
    def subscribe(self, reader: OutputReader) -> Iterator[None]:
        if earlier := self.by_key.get(reader.key):
            earlier.put(_SUPERSEDED)
        self.by_key[reader.key] = reader
        reader.detached = not self._redis.up
        self._wake_read.set()
        self._wake_interrupt.set()
        self._wake_check.set()
        try:
            yield
        finally:
            if self.by_key.get(reader.key) is reader:
                del self.by_key[reader.key]

    def send_update(self, reader: OutputReader, action: Literal["stay", "leave", "forget"]) -> None:
        ttl = DELIVERED_TTL_SECONDS if action == "leave" and reader.job.finished else TTL_SECONDS
        self._updates.append(ReaderUpdate(reader.key, reader.name, action, json.encode(reader.job.ended).decode(), ttl))
        reader.ended, reader.last_update_at = len(reader.job.ended), time.monotonic()
        self._wake_check.set()

    async def run(self) -> None:
        await asyncio.gather(self._read(), self._interrupt_reads(), self._check_forever())

    async def flush(self) -> None:
        if not self._updates or not self._redis.up:
            return
        updates = list(self._updates)
        self._updates.clear()
        try:
            latest_readers = await self._redis.update_readers(updates)
        except RedisDownError:
            self._updates = deque([*updates, *self._updates], maxlen=MAX_UNSENT_UPDATES)
            return
        for update, latest in zip(updates, latest_readers, strict=True):
            if (reader := self.by_key.get(update.key)) and reader.name == update.reader != latest:
                reader.detach(*([_SUPERSEDED] if latest else []))

    async def _read(self) -> None:
        while True:
            if not (readers := {each.key: each for each in self.by_key.values() if not each.detached}):
                await self._wake_read.sleep()
                continue
            positions = {key: each.position for key, each in readers.items() if len(each.unread) < MAX_UNREAD_EVENTS}
            with suppress(RedisDownError):
                for key, events in (await self._redis.read(positions)).items():
                    if events is None:
                        readers[key].detach()
                    elif not (reader := readers[key]).detached:
                        reader.position, reader.last_event_at = reader.position + len(events), time.monotonic()
                        reader.put(*events)

    async def _interrupt_reads(self) -> None:
        """End the blocking XREAD when a reader is added, so that the next one includes it."""
        while True:
            await self._wake_interrupt.sleep()
            with suppress(RedisDownError):
                await self._redis.wake()

    async def _check_forever(self) -> None:
        checked_at = 0.0
        while True:
            await self._wake_check.sleep(_CHECK_SECONDS if self.by_key or self._updates else None)
            if (now := time.monotonic()) >= checked_at + _CHECK_SECONDS:
                checked_at = now
                for reader in self.by_key.values():
                    is_quiet = now > max(reader.last_event_at, reader.last_update_at) + _KEEPALIVE_SECONDS
                    if not reader.unread and (failure := self._check_timeout(reader, now)):
                        reader.put(failure)
                    elif is_quiet or len(reader.job.ended) > reader.ended:
                        self.send_update(reader, "stay")
            await self.flush()

    def _detach_all(self) -> None:
        for reader in self.by_key.values():
            reader.detach()
