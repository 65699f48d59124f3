"""The client for the queue's data in Redis. Each change is an atomic operation of redis_queue.lua."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import DecodeError, Struct, json

from baton.protocol.job import Admitted, Failed, Job, PromptLogprobs, Tokens
from baton.store.redis import REDIS_ERRORS, RedisServer

log = logging.getLogger(__name__)

QUEUE_VERSION = 1
MAX_QUEUED = 65536  # in a pool, including those that are being answered
TTL_SECONDS = 300  # how long a record is kept after its last use
ORPHAN_SECONDS = 30  # A request leaves the queue if its reader has sent no update for so long.
LEASE_SECONDS = 3.0  # A router that has not polled for so long loses its jobs to the others.
TIMEOUT_SECONDS = 2.0
HEAD_ENTRIES = 64
_READ_SECONDS, _READ_ENTRIES = 0.5, 256
_CONNECTIONS = 16
_WAKEUP_TTL_SECONDS = 60


class WeightsReplaced(Struct, tag="Replaced"):
    """The job's weights have left the pool."""

    message: str


StoredEvent = Admitted | PromptLogprobs | Tokens | Failed | WeightsReplaced
_event_decoder: json.Decoder[StoredEvent] = json.Decoder(StoredEvent)


class QueueEntry(NamedTuple):
    id: str  # in the queue's stream
    key: str  # of the request's record
    begun: bool

    @property
    def position(self) -> tuple[int, ...]:
        """Lower was queued earlier."""
        return tuple(map(int, self.id.split("-")))


class AppendBatch(Struct):
    """Events to append to one answer."""

    key: str
    entry: str
    position: int  # the number of events that are already stored
    events: list[str]
    done: bool


class ReaderUpdate(Struct):
    """Sent by an answer's reader. `leave` stops the job but keeps its answer for a retry, and `forget` deletes both."""

    key: str
    reader: str
    action: Literal["stay", "leave", "forget"]
    ended: str = "[]"  # choices, as JSON
    seconds: int = TTL_SECONDS


class RedisDownError(Exception):
    """Redis has failed. The call may or may not have taken effect."""


class RedisQueue:
    """After any failure it is down until a poll succeeds. The router takes a new name, so its old lease expires."""

    def __init__(self, server: RedisServer, pool: str) -> None:
        self.up = False
        self.on_failure: list[Callable[[], None]] = []
        self._server = server
        self._client = server.connect_async(TIMEOUT_SECONDS)
        self._script = self._client.register_script(Path(__file__).with_suffix(".lua").read_text())
        self._queue = f"baton:{pool}:queue:{QUEUE_VERSION}"
        self._router = secrets.token_hex(6)
        self._wakeup_key, self._last_wakeup = f"{self._queue}:bell:{self._router}", b"0"
        self._submit_slots = asyncio.Semaphore(_CONNECTIONS)
        self._last_error = ""
        self._polled_at = math.inf
        self._no_takeover_until = 0.0

    async def submit(self, job: Job, **arguments: object) -> tuple[str, Job, int]:
        """Return the outcome, the job as it was first queued, and how many events of its answer are stored."""
        arguments |= {"job": json.encode(job).decode(), "priority": str(job.priority)}
        async with self._submit_slots:
            if not self.up:
                raise RedisDownError
            outcome, *stored = await self._run("submit", max_queued=MAX_QUEUED, seconds=TTL_SECONDS, **arguments)
        return outcome.decode(), (_decode_job(stored[0]) if stored else None) or job, stored[1] if stored else 0

    async def poll(self) -> list[QueueEntry]:
        """Renew this router's lease, and list the head of the queue."""
        now = time.monotonic()
        if now - self._polled_at > LEASE_SECONDS / 2:  # Whatever paused this router may have paused the others too.
            self._no_takeover_until = now + LEASE_SECONDS
        self._polled_at = now
        limits = {"lease_ms": int(1000 * LEASE_SECONDS), "min_ttl": TTL_SECONDS - ORPHAN_SECONDS}
        head = await self._run("poll", count=HEAD_ENTRIES, takes_over=now >= self._no_takeover_until, **limits)
        if not self.up:
            log.info("Requests go through the shared queue in %s", self._server)
        self.up, self._last_error = True, ""
        return [QueueEntry(entry.decode(), key.decode(), bool(size)) for entry, key, size in head]

    async def job(self, key: str) -> Job | None:
        return _decode_job(await self._run("job", key=key) or b"")

    async def take(self, entry: QueueEntry) -> tuple[list[int], list[StoredEvent]] | None:
        """Return the choices that a reader has ended and the answer so far, or None if another router was quicker."""
        taken = await self._run("take", key=entry.key, entry=entry.id)
        return taken and (json.decode(taken[0]), [_decode_event(fields[1]) for _, fields in taken[1]])

    async def append(self, batches: list[AppendBatch]) -> list[list[int] | None]:
        outcomes = await self._run("append", batches=batches, seconds=TTL_SECONDS)
        return [outcome and json.decode(outcome) for outcome in outcomes]

    async def update_readers(self, updates: list[ReaderUpdate]) -> list[str | None]:
        """Return each request's latest reader, or None if its record is gone."""
        return [name and name.decode() for name in await self._run("update_readers", updates=updates)]

    async def release_lease(self) -> None:
        await self._run("release_lease")

    async def read(self, positions: dict[str, int]) -> dict[str, list[StoredEvent] | None]:
        """The new events of these answers, or None for one with a gap. Blocks briefly, or until `wake`."""
        keys = {f"{self._queue}:answer:{key}".encode(): key for key in positions}
        after = {stream: f"{positions[key]}-0" for stream, key in keys.items()} | {self._wakeup_key: self._last_wakeup}
        found = dict(await self._call(self._client.xread(after, _READ_ENTRIES, int(1000 * _READ_SECONDS))))
        if wakeups := found.pop(self._wakeup_key.encode(), None):
            self._last_wakeup = wakeups[-1][0]
        return {keys[stream]: _events_after(positions[keys[stream]], found[stream]) for stream in found}

    async def wake(self) -> None:
        await self._run("wake", key=self._wakeup_key, seconds=_WAKEUP_TTL_SECONDS)

    async def _run(self, operation: str, **arguments: object) -> Any:
        encoded = json.encode(arguments | {"router": self._router})
        return await self._call(self._script([self._queue], [operation, encoded]))

    async def _call(self, call: Awaitable[Any]) -> Any:
        try:
            return await call
        except REDIS_ERRORS as error:
            if not self._last_error:
                self._last_error = self._server.explain(error)
                log.warning("Requests go straight to the workers, since %s", self._last_error)
            self.up, self._router, self._last_wakeup = False, secrets.token_hex(6), b"0"
            for callback in self.on_failure:
                callback()
            raise RedisDownError from None


def _events_after(position: int, stored: list[tuple[bytes, dict[bytes, bytes]]]) -> list[StoredEvent] | None:
    if stored[-1][0] != b"%d-0" % (position + len(stored)):  # Ids only rise, so the last one shows any gap.
        return None
    return [_decode_event(fields[b"event"]) for _, fields in stored]


def _decode_job(stored: bytes) -> Job | None:
    try:
        return json.decode(stored, type=Job)
    except (DecodeError, UnicodeDecodeError):
        return None


def _decode_event(stored: bytes) -> StoredEvent:
    try:
        return _event_decoder.decode(stored)
    except (DecodeError, UnicodeDecodeError):
        return Failed("internal_error", "The answer that Redis holds is damaged, or is of a later release.")
