"""Follows the answers of this router's clients, all over one connection, and tells Redis what those clients do."""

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
from baton.utils.arrival import Arrival
from baton_router.shared_queue.redis_queue import (
    DELIVERED_SECONDS,
    KEEP_SECONDS,
    Entry,
    Note,
    RedisDownError,
    RedisQueue,
)
from baton_router.shared_queue.wakeup import Wakeup

MAX_UNSENT_NOTES = 65536  # while Redis is down. A record whose note is dropped expires by itself.
_TEND_SECONDS = 0.25
_VISIT_SECONDS = 5.0  # of silence, after which a reader makes sure that its record is still there
_OVERRULED = Failed("conflict", "The answer has been asked for again, and goes there.")


@dataclass(eq=False)
class Reader:
    key: str
    job: Job  # with what the client has been given
    arrival: Arrival
    context: RequestContext = field(default_factory=current_context)
    name: str = field(default_factory=lambda: secrets.token_hex(6))
    unread: deque[Entry] = field(default_factory=deque)
    news: Wakeup = field(default_factory=Wakeup)
    position: int = 0  # of the last event that has come
    stored: int = 0  # how many there were when it asked
    heard: float = field(default_factory=time.monotonic)
    visited: float = field(default_factory=time.monotonic)
    cut_off: bool = False  # from Redis, for good
    ended: int = 0  # how many choices Redis knows to have ended

    def put(self, *entries: Entry) -> None:
        self.unread += entries
        self.news.ring()


class Readers:
    def __init__(self, ledger: RedisQueue, overdue: Callable[[Reader, float], Entry | None]) -> None:
        """`overdue` says why a reader should stop waiting, if it should."""
        self.by_key: dict[str, Reader] = {}
        self._ledger, self._overdue = ledger, overdue
        self._notes: deque[Note] = deque(maxlen=MAX_UNSENT_NOTES)
        self._joined, self._tend, self._ring = Wakeup(), Wakeup(), Wakeup()
        ledger.on_failure.append(self._cut_off_all)

    def __iter__(self) -> Iterator[Reader]:
        return iter(list(self.by_key.values()))

    @contextmanager
    def following(self, reader: Reader) -> Iterator[None]:
        if earlier := self.by_key.get(reader.key):
            earlier.put(_OVERRULED)
        self.by_key[reader.key] = reader
        reader.cut_off = not self._ledger.up
        self._joined.ring()
        self._ring.ring()
        self._tend.ring()
        try:
            yield
        finally:
            if self.by_key.get(reader.key) is reader:
                del self.by_key[reader.key]

    def tell(self, reader: Reader, wish: Literal["stay", "leave", "forget"]) -> None:
        seconds = DELIVERED_SECONDS if wish == "leave" and reader.job.finished else KEEP_SECONDS
        self._notes.append(Note(reader.key, reader.name, wish, json.encode(reader.job.ended).decode(), seconds))
        reader.ended, reader.visited = len(reader.job.ended), time.monotonic()
        self._tend.ring()

    async def run(self) -> None:
        await asyncio.gather(self._read(), self._ring_bell(), self._tend_all())

    async def flush(self) -> None:
        if not self._notes or not self._ledger.up:
            return
        notes = list(self._notes)
        self._notes.clear()
        try:
            known = await self._ledger.note(notes)
        except RedisDownError:
            self._notes = deque([*notes, *self._notes], maxlen=MAX_UNSENT_NOTES)
            return
        for note, latest in zip(notes, known, strict=True):
            if latest != note.reader and (reader := self.by_key.get(note.key)) and reader.name == note.reader:
                reader.cut_off = True
                reader.put(*([_OVERRULED] if latest else []))

    async def _read(self) -> None:
        while True:
            if not (readers := {each.key: each for each in self if not each.cut_off}):
                await self._joined.wait()
                continue
            hungry = {key: each.position for key, each in readers.items() if len(each.unread) < MAX_UNREAD_EVENTS}
            with suppress(RedisDownError):
                for key, entries in (await self._ledger.read(hungry)).items():
                    if entries is None:
                        readers[key].cut_off = True
                        readers[key].put()
                    elif not (reader := readers[key]).cut_off:
                        reader.position, reader.heard = reader.position + len(entries), time.monotonic()
                        reader.put(*entries)

    async def _ring_bell(self) -> None:
        """A read that is waiting does not know of a reader that has just come."""
        while True:
            await self._ring.wait()
            with suppress(RedisDownError):
                await self._ledger.wake()

    async def _tend_all(self) -> None:
        tended = 0.0
        while True:
            await self._tend.wait(_TEND_SECONDS if self.by_key or self._notes else None)
            if (now := time.monotonic()) >= tended + _TEND_SECONDS:
                tended = now
                for reader in self:
                    if not reader.unread and (failure := self._overdue(reader, now)):
                        reader.put(failure)
                    elif (
                        len(reader.job.ended) > reader.ended or now > max(reader.heard, reader.visited) + _VISIT_SECONDS
                    ):
                        self.tell(reader, "stay")
            await self.flush()

    def _cut_off_all(self) -> None:
        for reader in self:
            reader.cut_off = True
            reader.put()
