"""The decode side of the room protocol, for one sender's address, as a state machine with no I/O and no clock.

A WRITE cannot be cancelled. So once a Join has been sent, its pages are released only by the sender's answer, or by
proof that the sender will write no more, followed by a wait for the bytes that it had sent. Silence proves nothing.

That wait is always long where NIXL takes TCP from the network, because a dead sender's kernel goes on retransmitting,
with no sign that it does. Shared memory and RDMA send nothing for a dead process, and the TCP transport is shut before
any proof is given here. So with those the wait is long only after a failed WRITE or a sign of delay.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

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
SILENT_SECONDS = 4.0  # then the sender's requests fail
PAUSE_SECONDS = 2 * PING_SECONDS  # a longer gap between ticks means that this thread was not running
SETTLE_SECONDS = 2.0  # for a dead sender's last bytes to land
SETTLE_AFTER_GAP_SECONDS = 120.0  # a dead process's kernel goes on retransmitting


class ReceiverCallbacks(NamedTuple):
    """What the engine is told of a join. Each takes the join's id first."""

    finish: Callable[[int, KVTransferred | Failed], None]  # It is committed or has failed. An aborted one is not told.
    quarantine: Callable[[int], None]  # Its pages may still be written to, for an unknown time.
    release: Callable[[int], None]  # The sender will not touch its pages again. This is always the last call.


class _State(Enum):
    UNSENT = auto()
    JOINED = auto()
    ABORTING = auto()  # until `due`
    QUARANTINED = auto()
    SETTLING = auto()  # until `due`


@dataclass
class _Transfer:
    join: Join
    state: _State = _State.UNSENT
    due: float = 0.0
    late_writes_until: float = 0.0


class KVReceiver:
    def __init__(self, send: Callable[[ReceiverMessage], None], engine: ReceiverCallbacks, retransmits: bool) -> None:
        """`retransmits` is as in Transport."""
        self._send, self._engine = send, engine
        self._retransmits = retransmits
        self._transfers: dict[int, _Transfer] = {}
        self._connected = False
        self._last_message: float | None = None
        self._overdue = False  # as of the last Ping
        self._last_tick: float | None = None
        self._resumed = 0.0  # after the last pause

    def __len__(self) -> int:
        return len(self._transfers)

    @property
    def needs_connection(self) -> bool:
        """Whether it has a Join to send, or must learn whether the sender is alive."""
        return bool(self._in_state(_State.UNSENT, _State.QUARANTINED))

    def join(self, join: Join, now: float) -> None:
        self._notice_pause(now)
        self._transfers[join.join_id] = _Transfer(join)
        if self._connected and self._silent(now):
            self.unreachable("it has stopped answering")
        elif self._connected:
            self._send_joins()

    def abort(self, join_id: int, now: float) -> None:
        transfer = self._transfers.get(join_id)
        if transfer and transfer.state is _State.UNSENT:
            self._release(transfer)
        elif transfer and transfer.state is _State.JOINED:
            transfer.state, transfer.due = _State.ABORTING, now + ACKNOWLEDGE_SECONDS
            self._send(Abort(join_id))

    def connected(self, now: float) -> None:
        # A WriteFailed may have been lost with the connection that broke.
        self._expect_late_writes(now)
        self.sender_gone(now)
        self._connected = True
        self._send_joins()

    def received(self, message: SenderMessage, now: float) -> None:
        self._note_message(now)
        if isinstance(message, Ping):
            self._overdue = message.overdue
        elif isinstance(message, WriteFailed):
            self._expect_late_writes(now)
        elif (transfer := self._transfers.get(message.join_id)) and transfer.state is not _State.SETTLING:
            if transfer.state is _State.JOINED:
                outcome = message.report if isinstance(message, Committed) else message.failure
                self._engine.finish(message.join_id, outcome)
            self._release(transfer)

    def disconnected(self) -> None:
        self._connected = False
        self._fail_joined(Failed("worker_lost", "The prefill worker was lost during the KV transfer."))
        for transfer in self._in_state(_State.JOINED, _State.ABORTING):
            self._quarantine(transfer)

    def sender_gone(self, now: float) -> None:
        """Proof that earlier connections start no more WRITEs: an orderly close, or a refused or answered reconnect."""
        self._note_message(now)
        if self._overdue or self._retransmits:
            self._overdue = False
            self._expect_late_writes(now)
        for transfer in self._in_state(_State.QUARANTINED):
            transfer.state, transfer.due = _State.SETTLING, max(now + SETTLE_SECONDS, transfer.late_writes_until)

    def unreachable(self, reason: str, lasting: bool = False) -> None:
        message = f"The decode worker cannot pair with the prefill worker: {reason}."
        for transfer in self._in_state(_State.UNSENT):
            self._engine.finish(transfer.join.join_id, Failed("transfer_failed", message, lasting=lasting))
            self._release(transfer)

    def extend_settling(self, now: float) -> None:
        """A process that receives for this worker has not been running, so its last bytes have yet to land."""
        for transfer in self._in_state(_State.SETTLING):
            transfer.due = max(transfer.due, now + SETTLE_SECONDS)

    def tick(self, now: float) -> None:
        self._notice_pause(now)
        if self._connected and self._silent(now):
            # Not `worker_lost`, which a router holds against the request: the sender may be alive and well.
            failure = Failed("transfer_failed", "The prefill worker stopped answering during the KV transfer.")
            for transfer in self._fail_joined(failure):
                self.abort(transfer.join.join_id, now)
        for transfer in self._in_state(_State.ABORTING, _State.SETTLING):
            if transfer.due <= now:
                (self._quarantine if transfer.state is _State.ABORTING else self._release)(transfer)

    def _in_state(self, *states: _State) -> list[_Transfer]:
        return [transfer for transfer in self._transfers.values() if transfer.state in states]

    def _silent(self, now: float) -> bool:
        return self._last_message is not None and now - max(self._last_message, self._resumed) > SILENT_SECONDS

    def _notice_pause(self, now: float) -> None:
        """A frozen process reads nothing, so the sender's Pings and last bytes may still be in their sockets."""
        if self._last_tick is not None and now - self._last_tick > PAUSE_SECONDS:
            self._resumed = now
            self.extend_settling(now)
        self._last_tick = now

    def _note_message(self, now: float) -> None:
        # A gap is recorded, since a healed link delivers its old Pings just before the close that proves a death.
        if self._last_message is not None and now - self._last_message > GAP_SECONDS:
            self._expect_late_writes(now)
        self._last_message = now

    def _expect_late_writes(self, now: float) -> None:
        for transfer in self._in_state(_State.JOINED, _State.ABORTING, _State.QUARANTINED):
            transfer.late_writes_until = now + SETTLE_AFTER_GAP_SECONDS

    def _send_joins(self) -> None:
        for transfer in self._in_state(_State.UNSENT):
            transfer.state = _State.JOINED
            self._send(transfer.join)

    def _fail_joined(self, failure: Failed) -> list[_Transfer]:
        joined = self._in_state(_State.JOINED)
        for transfer in joined:
            self._engine.finish(transfer.join.join_id, failure)
        return joined

    def _quarantine(self, transfer: _Transfer) -> None:
        transfer.state = _State.QUARANTINED
        self._engine.quarantine(transfer.join.join_id)

    def _release(self, transfer: _Transfer) -> None:
        del self._transfers[transfer.join.join_id]
        self._engine.release(transfer.join.join_id)
