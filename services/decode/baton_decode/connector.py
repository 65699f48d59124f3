"""The engine's side of joining rooms: reserve the pages that the cache lacks, and wait until they are committed."""

from collections.abc import Callable
from functools import partial

from msgspec import structs

from baton.engine.loop import Engine
from baton.engine.plan import StepPlan
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.job import Failed, KVTransferred, PrefilledLocally
from baton.protocol.wire import Dispatch
from baton.transfer.messages import Join, prompt_digest
from baton_decode.rooms import Address, Callbacks, Rooms

_KV = "kv"


class DecodeConnector:
    def __init__(self, engine: Engine, open_rooms: Callable[[Callbacks], Rooms] | None) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._jobs: dict[str, tuple[Sequence, Dispatch]] = {}  # with each one's leader
        self._visiting: dict[int, Sequence] = {}  # by ticket, which is the sequence's number
        self._quarantined: dict[int, list[int]] = {}  # likewise
        calls = (self._finish, self._quarantine, self._release)
        callbacks = Callbacks(*(partial(engine.call_soon, call) for call in calls))
        self._rooms = open_rooms(callbacks) if open_rooms else None

    def submit(self, dispatch: Dispatch) -> Sequence:
        sequence = self._scheduler.add(dispatch.job, remote=dispatch.bootstrap_room is not None)
        sequence.gap_seconds = dispatch.gap_seconds
        self._jobs[dispatch.job.id] = sequence, dispatch
        return sequence

    def end_choice(self, job_id: str, choice: int) -> None:
        if job_id in self._jobs:
            self._scheduler.end_choice(self._jobs[job_id][0], choice)

    def close(self, job_id: str) -> None:
        sequence, dispatch = self._jobs.pop(job_id)
        self._scheduler.end(sequence)
        if self._rooms and sequence.number in self._visiting:
            self._rooms.abort(_host_of(dispatch), sequence.number)

    def close_rooms(self, rooms: list[int], failure: Failed, wait_seconds: float) -> None:
        pass  # Only prefill hosts rooms.

    def admitted(self, sequence: Sequence) -> None:
        _, dispatch = self._jobs[sequence.job.id]
        if dispatch.bootstrap_room is None:
            return
        if len(sequence.tokens) - sequence.computed <= dispatch.keep_tokens:
            sequence.remote = False
            self._engine.emit(sequence.job.id, PrefilledLocally())
            return
        assert self._rooms
        sequence.waits.add(_KV)
        sequence.holds += 1
        self._visiting[sequence.number] = sequence
        # The last token stays behind: it runs here as an ordinary step, so that only decode ever samples.
        first_page, end_page = (
            len(sequence.block_table.path),
            self._scheduler.limits.pages_for(len(sequence.tokens) - 1),
        )
        join = Join(
            ticket=sequence.number,
            room=dispatch.bootstrap_room,
            prompt_digest=prompt_digest(sequence.job),
            first_page=first_page,
            pages=sequence.block_table.pages[first_page:end_page],
            wait_seconds=dispatch.wait_seconds,
        )
        self._rooms.join(_host_of(dispatch), join)

    def hooks(self, plan: StepPlan) -> None:
        return None

    def _finish(self, ticket: int, outcome: KVTransferred | Failed) -> None:
        sequence = self._visiting[ticket]
        if sequence.ended:
            return
        if isinstance(outcome, Failed):
            self._engine.emit(sequence.job.id, outcome)
            self._scheduler.end(sequence)
        else:
            self._engine.emit(sequence.job.id, structs.replace(outcome, scores=None))
            sequence.family.prompt_scores = outcome.scores or []
            self._scheduler.mark_computed(sequence, len(sequence.tokens) - 1)
            sequence.waits.remove(_KV)
            sequence.remote = False

    def _quarantine(self, ticket: int) -> None:
        sequence = self._visiting.pop(ticket)
        assert sequence.ended
        self._quarantined[ticket] = self._scheduler.pool.quarantine(sequence.block_table)
        self._scheduler.drop_hold(sequence)

    def _release(self, ticket: int) -> None:
        if ticket in self._quarantined:
            self._scheduler.pool.restore(self._quarantined.pop(ticket))
        else:
            self._scheduler.drop_hold(self._visiting.pop(ticket))


def _host_of(dispatch: Dispatch) -> Address:
    assert dispatch.bootstrap_host is not None and dispatch.bootstrap_port is not None
    return dispatch.bootstrap_host, dispatch.bootstrap_port
