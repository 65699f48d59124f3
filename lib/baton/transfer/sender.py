"""The prefill side of the room protocol, as a state machine with no I/O and no clock.

A room opens when it has both prefill's SendRequest and decode's Join. It ends only when none of its WRITEs is in
flight. Each peer has at most one WRITE in flight, and the layers that finish meanwhile go together in the next. A WRITE
that stalls fails its peer's rooms, but their source pages are released only when that WRITE ends.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Protocol

from msgspec import structs

from baton.protocol.job import Failed, KVTransferred, LogprobEntry, TransferPath
from baton.protocol.kv_cache_spec import window_start
from baton.transfer.copy_ranges import KVPoolPair, LayerCopy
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

MAX_JOINS_PER_PEER = 16384
MAX_REJECTED_ROOMS = 16384  # A Join for any further rejected room waits until it expires.
OVERDUE_SECONDS = 0.5  # A WRITE that takes longer is flagged in Pings.
STALLED_SECONDS = 4.0  # on top of what the WRITE would take at the slowest rate
SLOWEST_BYTES_PER_SECOND = 25e6

_STALLED = Failed("transfer_failed", "The KV transfer has stalled: the decode worker is frozen or out of reach.")

OnWrite = Callable[[int, range, int, float, float], None]
"""Takes a completed WRITE: the offer's id, a run of its layers, their bytes, and the WRITE's start and end."""


class SenderIO(Protocol):
    def send(self, peer: str, message: SenderMessage) -> None: ...

    def write(self, peer: str, spans: list[LayerCopy]) -> None:
        """Starts a WRITE, and calls `write_done` or `write_failed` when it has ended."""


class SenderCallbacks(NamedTuple):
    """What the engine is told of an offer. Each takes the offer's id first."""

    start: Callable[[int, list[int]], None]  # Compute its KV, and send each cache group's pages from this index on.
    finish: Callable[[int, KVTransferred | Failed], None]  # Stop computing. A WRITE may still read its pages.
    quarantine: Callable[[int], None]  # It has failed, and a WRITE may read its pages for an unknown time.
    release: Callable[[int], None]  # Its pages are no longer needed. This is always the last call.


@dataclass(frozen=True)
class SendRequest:
    id: int  # never used twice
    room: int
    prompt_digest: bytes
    tokens: int  # how many have their KV sent
    has_logprobs: bool = False  # if so, the commit waits for `send_logprobs`


class PageRange(NamedTuple):
    """Consecutive pages of an offer's prompt, in one cache group."""

    offer_id: int
    group: int
    first: int  # the index of the first within the prompt
    sources: list[int]


class StateSource(NamedTuple):
    """The recurrent state after the last of an offer's tokens."""

    offer_id: int
    slot: int


KVSource = PageRange | StateSource


@dataclass(eq=False)
class _Peer:
    name: str
    pools: KVPoolPair
    transport: str
    rooms: dict[int, "_Room"] = field(default_factory=dict)  # by join id
    joined_pages: int = 0  # in all of those rooms
    writing: list["_Room"] = field(default_factory=list)
    writing_since: float = 0.0
    stalled: bool = False


@dataclass(eq=False)
class _Room:
    id: int
    expires: float  # unless it has both an offer and a join by then
    offer: SendRequest | None = None
    joined: tuple[_Peer, Join] | None = None
    targets: list[list[int]] = field(default_factory=list)  # the join's pages, by cache group
    total_bytes: int | None = None  # known once the room is open
    queued: list[LayerCopy] = field(default_factory=list)
    queued_layers: list[tuple[range, int]] = field(default_factory=list)  # runs of them, with their bytes
    in_flight_layers: list[tuple[range, int]] = field(default_factory=list)
    produced_bytes: int = 0
    in_flight_bytes: int = 0
    sent_bytes: int = 0
    overlapped_bytes: int = 0
    produced_at: float = 0.0
    exposed_seconds: float = 0.0
    write_seconds: float = 0.0
    path: TransferPath | None = None
    logprobs: list[LogprobEntry] | None = None
    failure: Failed | None = None
    quarantine_at: float | None = None


class KVSender:
    def __init__(
        self,
        identity: PeerIdentity,
        pool_pages: int,
        io: SenderIO,
        engine: SenderCallbacks,
        on_write: OnWrite | None = None,
        state_slots: int = 0,
    ) -> None:
        self._kv_spec, self._groups = identity.kv_spec, identity.kv_spec.groups
        self._pool_pages, self._state_slots = pool_pages, state_slots
        self._io, self._engine, self._on_write = io, engine, on_write
        self._peers: dict[str, _Peer] = {}
        self._rooms: dict[int, _Room] = {}
        self._offers: dict[int, _Room] = {}
        self._rejected: dict[int, tuple[Failed, float]] = {}  # by room: the failure, and when it expires

    def __len__(self) -> int:
        return len(self._rooms)

    def offer(self, offer: SendRequest, expires: float) -> None:
        room = self._rooms.setdefault(offer.room, _Room(offer.room, expires))
        if room.offer:
            self._engine.finish(offer.id, _room_in_use(room))
            self._engine.release(offer.id)
            return
        room.offer = offer
        self._rejected.pop(room.id, None)
        self._offers[offer.id] = room
        self._open(room)

    def withdraw(self, offer_id: int) -> None:
        if room := self._offers.get(offer_id):
            self._fail(room, Failed("transfer_failed", "The request was cancelled on the prefill worker."))

    def reject(self, rooms: list[int], failure: Failed, expires: float) -> None:
        """No offer will come for these rooms. One that has an offer belongs to another request."""
        for number in rooms:
            room = self._rooms.get(number)
            if room and not room.offer:
                self._fail(room, failure)
            elif not room and len(self._rejected) < MAX_REJECTED_ROOMS:
                self._rejected[number] = failure, expires

    def send_layers(self, layers: range, source: KVSource, now: float) -> None:
        """Queues these layers of the pages, or of the recurrent state. Pages have only the layers of their group."""
        room = self._offers.get(source.offer_id)
        if not room or not room.joined or room.failure:
            return
        peer, join = room.joined
        if isinstance(source, StateSource):
            assert join.state_slot is not None
            spans = peer.pools.state_spans(self._kv_spec, layers, source.slot, join.state_slot)
            # A timeline shows recurrent layers after the attention layers.
            layers = range(self._kv_spec.layers + layers.start, self._kv_spec.layers + layers.stop)
        else:
            start, own = source.first - join.first_pages[source.group], self._groups[source.group].layers
            pool_layers = range(bisect_left(own, layers.start), bisect_left(own, layers.stop))
            targets = room.targets[source.group][start : start + len(source.sources)]
            spans = peer.pools.spans(pool_layers, source.sources, targets)
        room.queued += spans
        room.produced_bytes += (size := sum(span.length for span in spans))
        if room.queued_layers and room.queued_layers[-1][0].stop == layers.start:
            earlier, earlier_size = room.queued_layers.pop()
            layers, size = range(earlier.start, layers.stop), earlier_size + size
        room.queued_layers.append((layers, size))
        room.overlapped_bytes, room.produced_at = room.sent_bytes, now
        self._write_next(peer, now)

    def send_logprobs(self, offer_id: int, logprobs: list[LogprobEntry]) -> None:
        """The prompt logprobs go with the commit."""
        if room := self._offers.get(offer_id):
            room.logprobs = logprobs
            self._end_if_done(room)

    def connected(self, name: str, pool_pages: int, transport: str, state_slots: int = 0) -> None:
        pools = KVPoolPair(self._kv_spec.layer_page_bytes, self._pool_pages, pool_pages, self._state_slots, state_slots)
        self._peers[name] = _Peer(name, pools, transport)

    def join(self, name: str, join: Join, now: float) -> None:
        peer = self._peers[name]
        if failure := self._refusal(peer, join):
            self._io.send(name, Aborted(join.join_id, failure))
            return
        room = self._rooms.setdefault(join.room, _Room(join.room, now + join.wait_seconds))
        room.joined = peer, join
        peer.rooms[join.join_id] = room
        peer.joined_pages += len(join.pages)
        self._open(room)

    def abort(self, name: str, join_id: int) -> None:
        # An unknown join has already been answered, and the answer crossed the Abort.
        if room := self._peers[name].rooms.get(join_id):
            self._fail(room, Failed("transfer_failed", "The request was cancelled on the decode worker."))

    def disconnected(self, name: str) -> None:
        """Its rooms fail. Those with a WRITE in flight still end only when it does."""
        for room in list(self._peers[name].rooms.values()):
            self._fail(room, Failed("worker_lost", "The decode worker was lost during the KV transfer."))

    def forget(self, name: str) -> None:
        """The peer is disconnected, and its last WRITE has ended."""
        assert not self._peers[name].rooms
        del self._peers[name]

    def write_done(self, name: str, now: float, seconds: float = 0.0, path: TransferPath | None = None) -> None:
        peer = self._peers[name]
        rooms, peer.writing, peer.stalled = peer.writing, [], False
        size = sum(room.in_flight_bytes for room in rooms)
        for room in rooms:
            room.write_seconds, room.path = room.write_seconds + seconds * room.in_flight_bytes / size, path
            room.sent_bytes, room.in_flight_bytes = room.sent_bytes + room.in_flight_bytes, 0
            room.exposed_seconds = now - room.produced_at
            if self._on_write and room.offer:
                for layers, length in room.in_flight_layers:
                    self._on_write(room.offer.id, layers, length, peer.writing_since, now)
            self._end_if_done(room)
        self._write_next(peer, now)

    def write_failed(self, name: str, reason: str) -> None:
        """Bytes may still be on their way, so no room is acknowledged. The caller closes the connection."""
        peer = self._peers[name]
        peer.writing = []
        self._io.send(name, WriteFailed())
        for room in list(peer.rooms.values()):
            room.joined, room.in_flight_bytes = None, 0
            self._fail(room, Failed("transfer_failed", f"The KV transfer failed: {reason}"))
        peer.rooms.clear()

    def tick(self, now: float) -> None:
        self._expire(now)
        for peer in self._peers.values():
            if peer.writing:
                self._watch_write(peer, now)
            overdue = bool(peer.writing) and now - peer.writing_since > OVERDUE_SECONDS
            self._io.send(peer.name, Ping(overdue))

    def _watch_write(self, peer: _Peer, now: float) -> None:
        allowance = STALLED_SECONDS + sum(room.in_flight_bytes for room in peer.writing) / SLOWEST_BYTES_PER_SECOND
        if now - peer.writing_since > allowance:
            peer.stalled = True
            for room in list(peer.rooms.values()):
                self._fail(room, _STALLED)
        for room in peer.writing:
            if room.failure and room.quarantine_at is None:
                room.quarantine_at = now + ACKNOWLEDGE_SECONDS
            elif room.offer and room.quarantine_at is not None and room.quarantine_at <= now:
                room.quarantine_at = math.inf
                self._engine.quarantine(room.offer.id)

    def _expire(self, now: float) -> None:
        self._rejected = {number: rejected for number, rejected in self._rejected.items() if rejected[1] > now}
        for room in [room for room in self._rooms.values() if room.expires <= now and not (room.offer and room.joined)]:
            missing = "decode" if room.offer else "prefill"
            self._fail(room, Failed("overloaded", f"The request did not reach the {missing} worker in time."))

    def _refusal(self, peer: _Peer, join: Join) -> Failed | None:
        if (room := self._rooms.get(join.room)) and room.joined:
            return _room_in_use(room)
        if rejected := self._rejected.pop(join.room, None):
            return rejected[0]
        if peer.stalled:
            return _STALLED
        if len(peer.rooms) >= MAX_JOINS_PER_PEER:
            return Failed("overloaded", f"The prefill worker already has {MAX_JOINS_PER_PEER} rooms for this peer.")
        if join.join_id in peer.rooms or len(set(join.pages)) < len(join.pages):
            return Failed("transfer_failed", "The decode worker named a join id or a page twice.")
        if max(peer.joined_pages + len(join.pages), max(join.pages, default=-1) + 1) > peer.pools.target_pages:
            return Failed("transfer_failed", "The decode worker named pages that its pool does not have.")
        needs_state = self._kv_spec.state and (join.pages or join.state_slot is not None)
        if needs_state and join.state_slot not in range(peer.pools.target_slots):
            return Failed("transfer_failed", "The decode worker named no state slot of its pool.")
        return None

    def _open(self, room: _Room) -> None:
        if not room.offer or not room.joined:
            return
        _, join = room.joined
        if join.prompt_digest != room.offer.prompt_digest or not self._covers(join, room.offer.tokens):
            message = f"The prefill and decode requests for room {room.id} have different prompts."
            self._fail(room, Failed("invalid_request", message, "prompt"))
            return
        end, pages = self._kv_spec.pages_for(room.offer.tokens), iter(join.pages)
        room.targets = [list(islice(pages, end - first)) for first in join.first_pages]
        layer_pages = sum(len(group.layers) * len(own) for group, own in zip(self._groups, room.targets, strict=True))
        room.total_bytes = layer_pages * self._kv_spec.layer_page_bytes
        if self._kv_spec.state and join.state_slot is not None and room.offer.tokens:
            room.total_bytes += self._kv_spec.state.slot_bytes
        if room.total_bytes:
            self._engine.start(room.offer.id, join.first_pages)
        else:
            self._end_if_done(room)

    def _covers(self, join: Join, tokens: int) -> bool:
        """Whether each group's pages reach the prompt's end, and begin within the window that prefill keeps."""
        end, windows = self._kv_spec.pages_for(tokens), self._kv_spec.window_pages
        starts = [window_start(window, tokens // self._kv_spec.page_size) for window in windows]
        return (
            len(join.first_pages) == len(starts)
            and all(start <= first <= end for start, first in zip(starts, join.first_pages, strict=True))
            and len(join.pages) == sum(end - first for first in join.first_pages)
        )

    def _write_next(self, peer: _Peer, now: float) -> None:
        if peer.writing:
            return
        peer.writing = [room for room in peer.rooms.values() if room.queued]
        spans = []
        for room in peer.writing:
            spans += room.queued
            room.queued, room.in_flight_bytes = [], room.produced_bytes - room.sent_bytes
            room.queued_layers, room.in_flight_layers = [], room.queued_layers
        if spans:
            peer.writing_since = now
            self._io.write(peer.name, spans)

    def _fail(self, room: _Room, failure: Failed) -> None:
        if not room.failure:
            room.failure, room.queued = failure, []
            if room.offer:
                self._engine.finish(room.offer.id, failure)
        self._end_if_done(room)

    def _end_if_done(self, room: _Room) -> None:
        """Ends the room if it has failed or is complete, and no WRITE of it is in flight."""
        complete = room.sent_bytes == room.total_bytes
        needs_logprobs = room.offer and room.offer.has_logprobs and room.logprobs is None
        if room.in_flight_bytes or not (room.failure or (complete and not needs_logprobs)):
            return
        del self._rooms[room.id]
        transport = room.joined[0].transport if room.joined else ""
        report = KVTransferred(transport, room.sent_bytes, room.overlapped_bytes, room.exposed_seconds)
        report.path, report.write_seconds = room.path, room.write_seconds
        if room.joined:
            peer, join = room.joined
            del peer.rooms[join.join_id]
            peer.joined_pages -= len(join.pages)
            commit = Committed(join.join_id, structs.replace(report, scores=room.logprobs))
            self._io.send(peer.name, Aborted(join.join_id, room.failure) if room.failure else commit)
        if room.offer:
            del self._offers[room.offer.id]
            if not room.failure:
                self._engine.finish(room.offer.id, report)
            self._engine.release(room.offer.id)


def _room_in_use(room: _Room) -> Failed:
    return Failed("invalid_request", f"Room {room.id} is already in use.", "bootstrap_room")
