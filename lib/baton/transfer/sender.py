"""The prefill side of the room protocol, as a state machine with no I/O and no clock.

A room opens when it has both halves: an offer, which is prefill's job, and a decode worker's Join. It ends only when
none of its WRITEs is in flight. Each peer has one WRITE in flight at most, and layers that finish meanwhile go together
in the next. A WRITE that stalls fails its peer's rooms, but only its own end releases their source pages.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import structs

from baton.protocol.job import Failed, KVTransferred, LogprobEntry, TransferPath
from baton.transfer.messages import (
    ACKNOWLEDGE_SECONDS,
    Aborted,
    Committed,
    Join,
    PeerIdentity,
    Ping,
    SenderMessage,
    WriteFailed,
)
from baton.transfer.spans import PoolPair, Span

MAX_JOINS_PER_PEER = 16384
MAX_CLOSED_ROOMS = 16384  # beyond these, a Join waits out its own time
OVERDUE_SECONDS = 0.5  # then Pings warn the guest of the WRITE
STALLED_SECONDS = 4.0  # on top of what the WRITE would take at the slowest rate
SLOWEST_BYTES_PER_SECOND = 25e6

_STALLED = Failed("transfer_failed", "The KV transfer has stalled: the decode worker is frozen or out of reach.")

Wrote = Callable[[int, range, int, float, float], None]
"""Of a WRITE that has landed: an offer's key, a run of its layers, their bytes, and the WRITE's start and end."""


class SenderEffects(Protocol):
    def send(self, peer: str, message: SenderMessage) -> None: ...

    def write(self, peer: str, spans: list[Span]) -> None:
        """Start a WRITE, and call `landed` or `write_failed` when it has ended."""

    def start(self, key: int, first_page: int) -> None:
        """Compute the offer's KV, and `produce` its pages from `first_page` on."""

    def finish(self, key: int, outcome: KVTransferred | Failed) -> None:
        """Stop computing. The source pages may still be being read."""

    def quarantine(self, key: int) -> None:
        """The offer has failed, and its source pages may yet be read, for nobody knows how long."""

    def release(self, key: int) -> None:
        """The source pages are no longer needed. This is the last word on an offer."""


@dataclass(frozen=True)
class Offer:
    key: int  # the caller's name for it, never used twice
    room: int
    prompt_digest: bytes
    pages: int  # that hold all its tokens but the last
    scored: bool = False  # the commit waits for `score`


@dataclass(eq=False)
class _Peer:
    name: str
    pools: PoolPair
    transport: str
    rooms: dict[int, "_Room"] = field(default_factory=dict)  # by ticket
    joined_pages: int = 0  # in all of those rooms
    writing: list["_Room"] = field(default_factory=list)
    writing_since: float = 0.0
    stalled: bool = False


@dataclass(eq=False)
class _Room:
    id: int
    expires: float  # unless the other half comes
    offer: Offer | None = None
    guest: tuple[_Peer, Join] | None = None
    queued: list[Span] = field(default_factory=list)
    queued_layers: list[tuple[range, int]] = field(default_factory=list)  # runs of them, with their bytes
    flying_layers: list[tuple[range, int]] = field(default_factory=list)
    produced_bytes: int = 0
    flying_bytes: int = 0
    landed_bytes: int = 0
    overlapped_bytes: int = 0
    produced_at: float = 0.0
    exposed_seconds: float = 0.0
    write_seconds: float = 0.0
    path: TransferPath | None = None
    scores: list[LogprobEntry] | None = None
    failure: Failed | None = None
    quarantine_at: float | None = None


class KVSender:
    def __init__(
        self, identity: PeerIdentity, pool_pages: int, effects: SenderEffects, wrote: Wrote | None = None
    ) -> None:
        self._wrote = wrote
        self._identity = identity
        self._pool_pages = pool_pages
        self._effects = effects
        self._peers: dict[str, _Peer] = {}
        self._rooms: dict[int, _Room] = {}
        self._offers: dict[int, _Room] = {}
        self._closed: dict[int, tuple[Failed, float]] = {}  # by room: why, and until when

    def __len__(self) -> int:
        return len(self._rooms)

    def offer(self, offer: Offer, expires: float) -> None:
        room = self._rooms.setdefault(offer.room, _Room(offer.room, expires))
        if room.offer:
            self._effects.finish(offer.key, _taken(room))
            self._effects.release(offer.key)
            return
        room.offer = offer
        self._closed.pop(room.id, None)
        self._offers[offer.key] = room
        self._open(room)

    def withdraw(self, key: int) -> None:
        if room := self._offers.get(key):
            self._fail(room, Failed("transfer_failed", "The prefill worker's half of the request was cancelled."))

    def close(self, rooms: list[int], failure: Failed, expires: float) -> None:
        """No offer will come for these rooms. One that has an offer belongs to another request."""
        for number in rooms:
            room = self._rooms.get(number)
            if room and not room.offer:
                self._fail(room, failure)
            elif not room and len(self._closed) < MAX_CLOSED_ROOMS:
                self._closed[number] = failure, expires

    def produce(self, key: int, layers: range, first_page: int, sources: list[int], now: float) -> None:
        """In these layers, the prompt's pages from `first_page` on are final, and lie in `sources`."""
        room = self._offers.get(key)
        if not room or not room.guest or room.failure:
            return
        peer, join = room.guest
        start = first_page - join.first_page
        spans = peer.pools.spans(layers, sources, join.pages[start : start + len(sources)])
        room.queued += spans
        room.produced_bytes += (size := sum(span.length for span in spans))
        if room.queued_layers and room.queued_layers[-1][0].stop == layers.start:
            earlier, earlier_size = room.queued_layers.pop()
            layers, size = range(earlier.start, layers.stop), earlier_size + size
        room.queued_layers.append((layers, size))
        room.overlapped_bytes, room.produced_at = room.landed_bytes, now
        self._write_next(peer, now)

    def score(self, key: int, scores: list[LogprobEntry]) -> None:
        """The prompt's scores, which go with the commit."""
        if room := self._offers.get(key):
            room.scores = scores
            self._settle(room)

    def connected(self, name: str, pool_pages: int, transport: str) -> None:
        pools = PoolPair(self._identity.layout.layer_page_bytes, self._pool_pages, pool_pages)
        self._peers[name] = _Peer(name, pools, transport)

    def join(self, name: str, join: Join, now: float) -> None:
        peer = self._peers[name]
        if failure := self._objection(peer, join):
            self._effects.send(name, Aborted(join.ticket, failure))
            return
        room = self._rooms.setdefault(join.room, _Room(join.room, now + join.wait_seconds))
        room.guest = peer, join
        peer.rooms[join.ticket] = room
        peer.joined_pages += len(join.pages)
        self._open(room)

    def abort(self, name: str, ticket: int) -> None:
        # An unknown ticket has had its answer, which crossed the Abort.
        if room := self._peers[name].rooms.get(ticket):
            self._fail(room, Failed("transfer_failed", "The decode worker's half of the request was cancelled."))

    def disconnected(self, name: str) -> None:
        """Its rooms fail. Those with a WRITE in flight still end only when it does."""
        for room in list(self._peers[name].rooms.values()):
            self._fail(room, Failed("worker_lost", "The decode worker was lost during the KV transfer."))

    def forget(self, name: str) -> None:
        """The peer is disconnected, and its last WRITE has ended."""
        assert not self._peers[name].rooms
        del self._peers[name]

    def landed(self, name: str, now: float, seconds: float = 0.0, path: TransferPath | None = None) -> None:
        peer = self._peers[name]
        rooms, peer.writing, peer.stalled = peer.writing, [], False
        size = sum(room.flying_bytes for room in rooms)
        for room in rooms:
            room.write_seconds, room.path = room.write_seconds + seconds * room.flying_bytes / size, path
            room.landed_bytes, room.flying_bytes = room.landed_bytes + room.flying_bytes, 0
            room.exposed_seconds = now - room.produced_at
            if self._wrote and room.offer:
                for layers, length in room.flying_layers:
                    self._wrote(room.offer.key, layers, length, peer.writing_since, now)
            self._settle(room)
        self._write_next(peer, now)

    def write_failed(self, name: str, reason: str) -> None:
        """Nobody knows whether bytes are still on their way, so no room is acknowledged. The caller hangs up."""
        peer = self._peers[name]
        peer.writing = []
        self._effects.send(name, WriteFailed())
        for room in list(peer.rooms.values()):
            room.guest, room.flying_bytes = None, 0
            self._fail(room, Failed("transfer_failed", f"The KV transfer failed: {reason}"))
        peer.rooms.clear()

    def tick(self, now: float) -> None:
        self._expire(now)
        for peer in self._peers.values():
            if peer.writing:
                self._watch_write(peer, now)
            overdue = bool(peer.writing) and now - peer.writing_since > OVERDUE_SECONDS
            self._effects.send(peer.name, Ping(overdue))

    def _watch_write(self, peer: _Peer, now: float) -> None:
        allowance = STALLED_SECONDS + sum(room.flying_bytes for room in peer.writing) / SLOWEST_BYTES_PER_SECOND
        if now - peer.writing_since > allowance:
            peer.stalled = True
            for room in list(peer.rooms.values()):
                self._fail(room, _STALLED)
        for room in peer.writing:
            if room.failure and room.quarantine_at is None:
                room.quarantine_at = now + ACKNOWLEDGE_SECONDS
            elif room.offer and room.quarantine_at is not None and room.quarantine_at <= now:
                room.quarantine_at = math.inf
                self._effects.quarantine(room.offer.key)

    def _expire(self, now: float) -> None:
        self._closed = {number: closed for number, closed in self._closed.items() if closed[1] > now}
        for room in [room for room in self._rooms.values() if room.expires <= now and not (room.offer and room.guest)]:
            missing = "decode" if room.offer else "prefill"
            self._fail(room, Failed("overloaded", f"The {missing} worker's half of the request did not come in time."))

    def _objection(self, peer: _Peer, join: Join) -> Failed | None:
        if (room := self._rooms.get(join.room)) and room.guest:
            return _taken(room)
        if closed := self._closed.pop(join.room, None):
            return closed[0]
        if peer.stalled:
            return _STALLED
        if len(peer.rooms) >= MAX_JOINS_PER_PEER:
            return Failed("overloaded", f"The prefill worker already has {MAX_JOINS_PER_PEER} rooms for this peer.")
        if join.ticket in peer.rooms or len(set(join.pages)) < len(join.pages):
            return Failed("transfer_failed", "The decode worker named a ticket or a page twice.")
        if max(peer.joined_pages + len(join.pages), max(join.pages, default=-1) + 1) > peer.pools.target_pages:
            return Failed("transfer_failed", "The decode worker named pages that its pool does not have.")
        return None

    def _open(self, room: _Room) -> None:
        if not room.offer or not room.guest:
            return
        _, join = room.guest
        if (join.prompt_digest, join.first_page + len(join.pages)) != (room.offer.prompt_digest, room.offer.pages):
            self._fail(room, Failed("invalid_request", "The two halves of the room have different prompts.", "prompt"))
        elif join.pages:
            self._effects.start(room.offer.key, join.first_page)
        else:
            self._settle(room)

    def _write_next(self, peer: _Peer, now: float) -> None:
        if peer.writing:
            return
        peer.writing = [room for room in peer.rooms.values() if room.queued]
        spans = []
        for room in peer.writing:
            spans += room.queued
            room.queued, room.flying_bytes = [], room.produced_bytes - room.landed_bytes
            room.queued_layers, room.flying_layers = [], room.queued_layers
        if spans:
            peer.writing_since = now
            self._effects.write(peer.name, spans)

    def _fail(self, room: _Room, failure: Failed) -> None:
        if not room.failure:
            room.failure, room.queued = failure, []
            if room.offer:
                self._effects.finish(room.offer.key, failure)
        self._settle(room)

    def _settle(self, room: _Room) -> None:
        """End the room, if it has failed or is whole, and nothing of it is in flight."""
        whole = room.guest and room.landed_bytes == len(room.guest[1].pages) * self._identity.layout.page_bytes
        unscored = room.offer and room.offer.scored and room.scores is None
        if room.flying_bytes or not (room.failure or (whole and not unscored)):
            return
        del self._rooms[room.id]
        transport = room.guest[0].transport if room.guest else ""
        report = KVTransferred(transport, room.landed_bytes, room.overlapped_bytes, room.exposed_seconds)
        report.path, report.write_seconds = room.path, room.write_seconds
        if room.guest:
            peer, join = room.guest
            del peer.rooms[join.ticket]
            peer.joined_pages -= len(join.pages)
            commit = Committed(join.ticket, structs.replace(report, scores=room.scores))
            self._effects.send(peer.name, Aborted(join.ticket, room.failure) if room.failure else commit)
        if room.offer:
            del self._offers[room.offer.key]
            if not room.failure:
                self._effects.finish(room.offer.key, report)
            self._effects.release(room.offer.key)


def _taken(room: _Room) -> Failed:
    return Failed("invalid_request", f"Room {room.id} is already in use.", "bootstrap_room")
