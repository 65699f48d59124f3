"""The engine's side of hosting rooms: compute a prompt once somebody has joined, and hand over each layer's pages."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from baton.engine.loop import Engine
from baton.engine.plan import LayerHooks, StepPlan, Wait
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.job import Failed, KVTransferred
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.protocol.wire import Dispatch
from baton.transfer.messages import prompt_digest
from baton.transfer.sender import Offer
from baton_prefill.rooms import Callbacks, Pages, Rooms

_JOIN = "join"


@dataclass
class _Handover:
    sequence: Sequence
    next_page: int = 0  # the first that decode lacks and no step has been asked for
    pinned: set[int] = field(default_factory=set)


class PrefillConnector:
    def __init__(self, engine: Engine, layout: KVCacheSpec, open_rooms: Callable[[Callbacks], Rooms]) -> None:
        self._engine = engine
        self._layout = layout
        self._handovers: dict[int, _Handover] = {}  # by sequence number, until the room releases its pages
        self._numbers: dict[str, int] = {}  # by job id
        calls = (self._start, self._finish, self._quarantine, self._release)
        self._rooms = open_rooms(Callbacks(*(partial(engine.call_soon, call) for call in calls)))

    def submit(self, dispatch: Dispatch) -> Sequence:
        assert dispatch.bootstrap_room is not None
        job = dispatch.job
        sequence = self._engine.scheduler.add(job, generate=False)
        # It takes no pages until decode has its own, so nobody holds pages while waiting for pages.
        sequence.waits.add(_JOIN)
        sequence.holds += 1
        self._handovers[sequence.number] = _Handover(sequence)
        self._numbers[job.id] = sequence.number
        pages = self._layout.pages_for(len(sequence.tokens))
        if scored := bool(sequence.rows_to_score):
            sequence.family.send_scores = partial(self._rooms.score, sequence.number)
        offer = Offer(sequence.number, dispatch.bootstrap_room, prompt_digest(job), pages, scored)
        self._rooms.offer(offer, dispatch.wait_seconds)
        return sequence

    def end_choice(self, job_id: str, choice: int) -> None:
        pass  # Only decode knows of choices.

    def close(self, job_id: str) -> None:
        if handover := self._handovers.get(number := self._numbers.pop(job_id)):
            self._engine.scheduler.end(handover.sequence)
            self._rooms.withdraw(number)

    def close_rooms(self, rooms: list[int], failure: Failed, wait_seconds: float) -> None:
        self._rooms.close(rooms, failure, wait_seconds)

    def admitted(self, sequence: Sequence) -> None:
        if cached := self._final_pages(sequence.number, sequence.computed):
            self._rooms.produce(range(self._layout.layers), [cached])

    def hooks(self, plan: StepPlan) -> LayerHooks | None:
        final = (self._final_pages(segment.sequence, segment.start + len(segment.tokens)) for segment in plan.segments)
        return _SendEachLayer(self._rooms, [pages for pages in final if pages])

    def _final_pages(self, number: int, length: int) -> Pages | None:
        """The pages that are newly final once `length` tokens are computed. A partial one is only at the very end."""
        handover = self._handovers[number]
        sequence, first = handover.sequence, handover.next_page
        end = len(sequence.block_table.pages) if length == len(sequence.tokens) else length // self._layout.page_size
        if end <= first:
            return None
        handover.next_page = end
        return Pages(number, first, sequence.block_table.pages[first:end])

    def _start(self, number: int, first_page: int) -> None:
        handover = self._handovers[number]
        handover.next_page = first_page
        handover.sequence.waits.remove(_JOIN)

    def _finish(self, number: int, outcome: KVTransferred | Failed) -> None:
        sequence = self._handovers[number].sequence
        refused = sequence.ended and not sequence.admissions  # by the scheduler, which has said so
        self._engine.scheduler.end(sequence)
        if self._numbers.get(sequence.job.id) == number and not refused:
            self._engine.emit(sequence.job.id, outcome)

    def _quarantine(self, number: int) -> None:
        handover = self._handovers[number]
        handover.pinned = self._engine.scheduler.pool.pin(handover.sequence.block_table)

    def _release(self, number: int) -> None:
        handover = self._handovers.pop(number)
        if handover.pinned:
            self._engine.scheduler.pool.unpin(handover.pinned)
        self._engine.scheduler.drop_hold(handover.sequence)


@dataclass
class _SendEachLayer:
    rooms: Rooms
    pages: list[Pages]

    def before_layer(self, layer: int) -> None:
        pass

    def after_layer(self, layer: int, written: Wait) -> None:
        self.rooms.produce(range(layer, layer + 1), self.pages, written)
