"""The queue as it lies in Redis, and whether Redis can be used. The format is in docs/redis.md."""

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
MAX_QUEUED = 65536  # of a pool, those being answered included
KEEP_SECONDS = 300  # after a record's last use
DELIVERED_SECONDS = 60  # likewise, once a router has sent all of the answer
ORPHAN_SECONDS = 30  # without a word from its reader, after which a request gives up its place
LEASE_SECONDS = 3.0  # of a router's silence, after which its work is taken over
TIMEOUT_SECONDS = 2.0
HEAD_ENTRIES = 64
_READ_SECONDS, _READ_ENTRIES = 0.5, 256
_CONNECTIONS = 16


class Replaced(Struct, tag=True):
    """The job's weights have left the pool."""

    message: str


Entry = Admitted | PromptLogprobs | Tokens | Failed | Replaced
_entries: json.Decoder[Entry] = json.Decoder(Entry)


class Waiting(NamedTuple):
    entry: str
    key: str
    begun: bool

    @property
    def position(self) -> tuple[int, ...]:
        """Lower came sooner."""
        return tuple(map(int, self.entry.split("-")))


class Part(Struct):
    """What a router has to add to one answer."""

    key: str
    entry: str
    position: int  # of the last event that is there
    events: list[str]
    done: bool


class Note(Struct):
    """From an answer's reader. To `leave` stops the work but keeps the answer, which may be asked for again."""

    key: str
    reader: str
    wish: Literal["stay", "leave", "forget"]
    ended: str = "[]"  # choices, as JSON
    seconds: int = KEEP_SECONDS


class RedisDownError(Exception):
    """Redis has failed. The call may or may not have taken effect."""


class RedisQueue:
    """After a failure it is down until a survey succeeds, and this router has another name."""

    def __init__(self, server: RedisServer, pool: str) -> None:
        self.up = False
        self.on_failure: list[Callable[[], None]] = []
        self._server = server
        self._client = server.connect_async(TIMEOUT_SECONDS)
        self._script = self._client.register_script(Path(__file__).with_suffix(".lua").read_text())
        self._queue = f"baton:{pool}:queue:{QUEUE_VERSION}"
        self._router = secrets.token_hex(6)
        self._bell, self._rung = f"{self._queue}:bell:{self._router}", b"0"
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        self._complaint = ""
        self._surveyed = math.inf
        self._lenient_until = 0.0

    async def submit(self, job: Job, **facts: object) -> tuple[str, Job, int]:
        """What became of it, the job as it was first queued, and how many events of its answer are there."""
        facts |= {"job": json.encode(job).decode(), "priority": str(job.priority)}
        async with self._turns:
            if not self.up:
                raise RedisDownError
            outcome, *stored = await self._run("submit", most=MAX_QUEUED, seconds=KEEP_SECONDS, **facts)
        return outcome.decode(), (_job(stored[0]) if stored else None) or job, stored[1] if stored else 0

    async def survey(self) -> list[Waiting]:
        now = time.monotonic()
        if now - self._surveyed > LEASE_SECONDS / 2:  # Whatever paused this router may have paused the others too.
            self._lenient_until = now + LEASE_SECONDS
        self._surveyed = now
        limits = {"lease_ms": int(1000 * LEASE_SECONDS), "least_ttl": KEEP_SECONDS - ORPHAN_SECONDS}
        head = await self._run("survey", count=HEAD_ENTRIES, takes_over=now >= self._lenient_until, **limits)
        if not self.up:
            log.info("Requests go through the shared queue in %s", self._server)
        self.up, self._complaint = True, ""
        return [Waiting(entry.decode(), key.decode(), bool(size)) for entry, key, size in head]

    async def job(self, key: str) -> Job | None:
        return _job(await self._run("job", key=key) or b"")

    async def take(self, waiting: Waiting) -> tuple[list[int], list[Entry]] | None:
        """The choices that have been ended and the answer so far, unless another router was quicker."""
        taken = await self._run("take", key=waiting.key, entry=waiting.entry)
        return taken and (json.decode(taken[0]), [_entry(fields[1]) for _, fields in taken[1]])

    async def append(self, parts: list[Part]) -> list[list[int] | None]:
        outcomes = await self._run("append", parts=parts, seconds=KEEP_SECONDS)
        return [outcome and json.decode(outcome) for outcome in outcomes]

    async def note(self, notes: list[Note]) -> list[str | None]:
        """Each request's latest reader, if it still has a record."""
        return [name and name.decode() for name in await self._run("note", notes=notes)]

    async def resign(self) -> None:
        await self._run("resign")

    async def read(self, positions: dict[str, int]) -> dict[str, list[Entry] | None]:
        """What follows in any of these answers, or None if it has been lost. It waits a moment, or until `wake`."""
        keys = {f"{self._queue}:answer:{key}".encode(): key for key in positions}
        after = {stream: f"{positions[key]}-0" for stream, key in keys.items()} | {self._bell: self._rung}
        found = dict(await self._try(self._client.xread(after, _READ_ENTRIES, int(1000 * _READ_SECONDS))))
        if rings := found.pop(self._bell.encode(), None):
            self._rung = rings[-1][0]
        return {keys[stream]: _following(positions[keys[stream]], found[stream]) for stream in found}

    async def wake(self) -> None:
        await self._run("wake", bell=self._bell, seconds=DELIVERED_SECONDS)

    async def _run(self, operation: str, **arguments: object) -> Any:
        return await self._try(
            self._script([self._queue], [operation, json.encode(arguments | {"router": self._router})])
        )

    async def _try(self, call: Awaitable[Any]) -> Any:
        try:
            return await call
        except REDIS_ERRORS as error:
            if not self._complaint:
                self._complaint = self._server.explain(error)
                log.warning("Requests go straight to the workers, since %s", self._complaint)
            self.up, self._router, self._rung = False, secrets.token_hex(6), b"0"
            for callback in self.on_failure:
                callback()
            raise RedisDownError from None


def _following(position: int, stored: list[tuple[bytes, dict[bytes, bytes]]]) -> list[Entry] | None:
    if stored[-1][0] != b"%d-0" % (position + len(stored)):  # ids only rise, so the last shows any gap
        return None
    return [_entry(fields[b"event"]) for _, fields in stored]


def _job(stored: bytes) -> Job | None:
    try:
        return json.decode(stored, type=Job)
    except (DecodeError, UnicodeDecodeError):
        return None


def _entry(stored: bytes) -> Entry:
    try:
        return _entries.decode(stored)
    except (DecodeError, UnicodeDecodeError):
        return Failed("internal_error", "The answer that Redis holds is damaged, or is of a later release.")
