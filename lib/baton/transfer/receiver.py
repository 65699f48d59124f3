"""The decode side of the room protocol, for one host's address, as a state machine with no I/O and no clock.

A WRITE cannot be cancelled. So once a Join has been sent, its pages are released only by the host's answer, or by proof
that the host will write no more, followed by time for what it had sent to land. Silence proves nothing.

That time is always long where NIXL takes TCP from the network: a dead host's kernel goes on retransmitting a WRITE, and
nothing need show that one was held back. Shared memory and RDMA send nothing for a dead process, and the TCP transport
is shut before any proof is given here. So with those it is long only after a WRITE that failed, or a sign of delay.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from baton.protocol.job import Failed, KVTransferred
from baton.transfer.messages import (
    ACKNOWLEDGE_SECONDS,
    PING_SECONDS,
    Abort,
    Committed,
    Join,
    Ping,
    ReceiverMessage,
    SenderMessage,
    WriteFailed,
)

GAP_SECONDS = 2.0  # a longer gap between messages may mean that the network is holding bytes back
SILENT_SECONDS = 4.0  # then the host's requests fail
PAUSE_SECONDS = 2 * PING_SECONDS  # a longer gap between ticks means that this thread was not running
SETTLE_SECONDS = 2.0  # for a dead host's last bytes to land
SETTLE_AFTER_GAP_SECONDS = 120.0  # a dead process's kernel goes on retransmitting


class ReceiverEffects(Protocol):
    def send(self, message: ReceiverMessage) -> None: ...

    def finish(self, ticket: int, outcome: KVTransferred | Failed) -> None:
        """The room is committed, or its request must fail. An aborted room has no outcome."""

    def quarantine(self, ticket: int) -> None:
        """The pages may yet be written to, and for nobody knows how long."""

    def release(self, ticket: int) -> None:
        """The host will not touch the pages again. This is the last word on a ticket."""


class _State(Enum):
    UNSENT = auto()
    JOINED = auto()
    ABORTING = auto()  # until `due`
    QUARANTINED = auto()
    SETTLING = auto()  # until `due`


@dataclass
class _Visit:
    join: Join
    state: _State = _State.UNSENT
    due: float = 0.0
    stragglers_until: float = 0.0


class KVReceiver:
    def __init__(self, effects: ReceiverEffects, retransmits: bool) -> None:
        """`retransmits` is the transport's."""
        self._effects = effects
        self._retransmits = retransmits
        self._visits: dict[int, _Visit] = {}
        self._connected = False
        self._heard: float | None = None
        self._overdue = False  # as of the last Ping
        self._ran: float | None = None
        self._woke = 0.0  # from the last pause

    def __len__(self) -> int:
        return len(self._visits)

    @property
    def needs_connection(self) -> bool:
        """To send a Join, or to learn what has become of the host."""
        return bool(self._in(_State.UNSENT, _State.QUARANTINED))

    def join(self, join: Join, now: float) -> None:
        self._notice_pause(now)
        self._visits[join.ticket] = _Visit(join)
        if self._connected and self._silent(now):
            self.unreachable("it has stopped answering")
        elif self._connected:
            self._send_joins()

    def abort(self, ticket: int, now: float) -> None:
        visit = self._visits.get(ticket)
        if visit and visit.state is _State.UNSENT:
            self._release(visit)
        elif visit and visit.state is _State.JOINED:
            visit.state, visit.due = _State.ABORTING, now + ACKNOWLEDGE_SECONDS
            self._effects.send(Abort(ticket))

    def connected(self, now: float) -> None:
        # Word of a failed WRITE may have been lost with the connection that broke.
        self._expect_stragglers(now)
        self.sender_gone(now)
        self._connected = True
        self._send_joins()

    def received(self, message: SenderMessage, now: float) -> None:
        self._hear(now)
        if isinstance(message, Ping):
            self._overdue = message.overdue
        elif isinstance(message, WriteFailed):
            self._expect_stragglers(now)
        elif (visit := self._visits.get(message.ticket)) and visit.state is not _State.SETTLING:
            if visit.state is _State.JOINED:
                outcome = message.report if isinstance(message, Committed) else message.failure
                self._effects.finish(message.ticket, outcome)
            self._release(visit)

    def disconnected(self) -> None:
        self._connected = False
        self._fail_joined(Failed("worker_lost", "The prefill worker was lost during the KV transfer."))
        for visit in self._in(_State.JOINED, _State.ABORTING):
            self._quarantine(visit)

    def sender_gone(self, now: float) -> None:
        """Proof that earlier connections start no more WRITEs: an orderly close, or a refused or answered reconnect."""
        self._hear(now)
        if self._overdue or self._retransmits:
            self._overdue = False
            self._expect_stragglers(now)
        for visit in self._in(_State.QUARANTINED):
            visit.state, visit.due = _State.SETTLING, max(now + SETTLE_SECONDS, visit.stragglers_until)

    def unreachable(self, reason: str, lasting: bool = False) -> None:
        message = f"The decode worker cannot pair with the prefill worker: {reason}."
        for visit in self._in(_State.UNSENT):
            self._effects.finish(visit.join.ticket, Failed("transfer_failed", message, lasting=lasting))
            self._release(visit)

    def hold(self, now: float) -> None:
        """A process that receives for this worker has not been running, so its last bytes have yet to land."""
        for visit in self._in(_State.SETTLING):
            visit.due = max(visit.due, now + SETTLE_SECONDS)

    def tick(self, now: float) -> None:
        self._notice_pause(now)
        if self._connected and self._silent(now):
            # Not `worker_lost`, which a router holds against the request: the host may be alive and well.
            failure = Failed("transfer_failed", "The prefill worker stopped answering during the KV transfer.")
            for visit in self._fail_joined(failure):
                self.abort(visit.join.ticket, now)
        for visit in self._in(_State.ABORTING, _State.SETTLING):
            if visit.due <= now:
                (self._quarantine if visit.state is _State.ABORTING else self._release)(visit)

    def _in(self, *states: _State) -> list[_Visit]:
        return [visit for visit in self._visits.values() if visit.state in states]

    def _silent(self, now: float) -> bool:
        return self._heard is not None and now - max(self._heard, self._woke) > SILENT_SECONDS

    def _notice_pause(self, now: float) -> None:
        """A frozen process reads nothing: the host's Pings and its last bytes may still be waiting in their sockets."""
        if self._ran is not None and now - self._ran > PAUSE_SECONDS:
            self._woke = now
            self.hold(now)
        self._ran = now

    def _hear(self, now: float) -> None:
        # Remembered, since a healed link delivers its old pings just before the close that proves a death.
        if self._heard is not None and now - self._heard > GAP_SECONDS:
            self._expect_stragglers(now)
        self._heard = now

    def _expect_stragglers(self, now: float) -> None:
        for visit in self._in(_State.JOINED, _State.ABORTING, _State.QUARANTINED):
            visit.stragglers_until = now + SETTLE_AFTER_GAP_SECONDS

    def _send_joins(self) -> None:
        for visit in self._in(_State.UNSENT):
            visit.state = _State.JOINED
            self._effects.send(visit.join)

    def _fail_joined(self, failure: Failed) -> list[_Visit]:
        joined = self._in(_State.JOINED)
        for visit in joined:
            self._effects.finish(visit.join.ticket, failure)
        return joined

    def _quarantine(self, visit: _Visit) -> None:
        visit.state = _State.QUARANTINED
        self._effects.quarantine(visit.join.ticket)

    def _release(self, visit: _Visit) -> None:
        del self._visits[visit.join.ticket]
        self._effects.release(visit.join.ticket)
