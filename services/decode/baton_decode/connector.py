"""Decode's KV connector: it joins a job's room with the pages that the cache lacks, and waits for the commit."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from msgspec import structs

from baton.engine.kv_cache.page_pool import QuarantinedBlocks
from baton.engine.loop import CallQueue
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.job import Failed, KVTransferred, PrefilledLocally
from baton.protocol.wire import JobDispatch
from baton.transfer.messages import Join, prompt_digest
from baton.transfer.receiver import ReceiverCallbacks
from baton.worker.core.connector import KVConnector, PeerConnections

Address = tuple[str, int]


class BootstrapClientInterface(PeerConnections, Protocol):
    """The BootstrapClient, or the simulator's. It has a KVReceiver for each prefill worker's address."""

    def join(self, address: Address, join: Join) -> None: ...

    def abort(self, address: Address, join_id: int) -> None: ...


class DecodeConnector(KVConnector):
    def __init__(
        self,
        scheduler: Scheduler,
        inbox: CallQueue,
        open_rooms: Callable[[ReceiverCallbacks], BootstrapClientInterface] | None = None,
    ) -> None:
        """A worker outside a pool has no rooms, and prefills every prompt itself."""
        self._scheduler = scheduler
        self._receiving: dict[int, Sequence] = {}  # by join id, which is the sequence's number
        self._quarantined: dict[int, QuarantinedBlocks] = {}  # likewise
        calls = (partial(inbox.call_soon, call) for call in (self._finish, self._quarantine, self._release))
        self.rooms: BootstrapClientInterface | None = open_rooms(ReceiverCallbacks(*calls)) if open_rooms else None

    def add_request(self, dispatch: JobDispatch) -> Sequence:
        remote = dispatch.bootstrap_room is not None
        return self._scheduler.add(dispatch.job, remote=remote, itl_target=dispatch.itl_target)

    def update_state_after_alloc(self, sequence: Sequence, dispatch: JobDispatch) -> None:
        if dispatch.bootstrap_room is None:
            return
        if len(sequence.tokens) - sequence.computed <= dispatch.max_local_tokens:
            self._scheduler.compute_locally(sequence)
            self._scheduler.emit(sequence, PrefilledLocally())
            return
        assert self.rooms
        self._scheduler.wait(sequence, "remote_kv")
        self._scheduler.hold(sequence)
        self._receiving[sequence.number] = sequence
        # The last token is not transferred. It runs here as an ordinary step, so that prefill need not sample.
        self._scheduler.expect_remote_kv(sequence)
        groups, state = sequence.block_table.groups, sequence.block_table.state
        end_page = self._scheduler.limits.pages_for(end := self._scheduler.handover_length(sequence))
        join = Join(
            join_id=sequence.number,
            room=dispatch.bootstrap_room,
            prompt_digest=prompt_digest(sequence.job),
            first_pages=[min(group.cached_end, end_page) for group in groups],
            pages=[page for group in groups for page in group.between(group.cached_end, end_page)],
            state_slot=state.own if state and sequence.computed < end else None,
            wait_seconds=dispatch.wait_seconds,
        )
        self.rooms.join(_bootstrap_address(dispatch), join)

    def request_finished(self, sequence: Sequence, dispatch: JobDispatch) -> None:
        if self.rooms and sequence.number in self._receiving:
            self.rooms.abort(_bootstrap_address(dispatch), sequence.number)

    # The receiver's callbacks: `_finish` unless the join was aborted, perhaps `_quarantine`, and last `_release`.

    def _finish(self, join_id: int, outcome: KVTransferred | Failed) -> None:
        sequence = self._receiving[join_id]
        if isinstance(outcome, Failed):
            self._scheduler.fail(sequence, outcome)
        elif not sequence.ended:
            self._scheduler.emit(sequence, structs.replace(outcome, scores=None))
            self._scheduler.commit_remote_kv(sequence, outcome.scores or [])
            self._scheduler.wake(sequence, "remote_kv")

    def _quarantine(self, join_id: int) -> None:
        sequence = self._receiving.pop(join_id)
        assert sequence.ended
        self._quarantined[join_id] = self._scheduler.pool.quarantine(sequence.block_table)
        self._scheduler.drop_hold(sequence)

    def _release(self, join_id: int) -> None:
        if join_id in self._quarantined:
            self._scheduler.pool.restore(self._quarantined.pop(join_id))
        else:
            self._scheduler.drop_hold(self._receiving.pop(join_id))


def _bootstrap_address(dispatch: JobDispatch) -> Address:
    assert dispatch.bootstrap_host is not None and dispatch.bootstrap_port is not None
    return dispatch.bootstrap_host, dispatch.bootstrap_port
