"""Prefill's KV connector: it computes a prompt once decode has joined its room, and sends each layer as it finishes.

A job that comes without a room is answered here, as a decode worker would answer it.
"""

from abc import abstractmethod
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from baton.engine.loop import CallQueue
from baton.engine.plan import LayerHooks, StepPlan, Wait
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.job import Failed, KVTransferred, LogprobEntry
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.protocol.wire import JobDispatch
from baton.transfer.messages import prompt_digest
from baton.transfer.sender import KVSender, KVSource, PageRange, SenderCallbacks, SendRequest, StateSource
from baton.worker.core.connector import KVConnector, PeerConnections


class BootstrapServerBase(PeerConnections):
    """Passes the engine thread's calls to a KVSender on the room loop. Subclasses add real or simulated I/O."""

    def __init__(self, sender: KVSender, call_soon: Callable[..., object], now: Callable[[], float]) -> None:
        self._sender, self._call_soon, self._now = sender, call_soon, now

    def offer(self, offer: SendRequest, wait_seconds: float) -> None:
        self._call_soon(self._sender.offer, offer, self._now() + wait_seconds)

    def withdraw(self, offer_id: int) -> None:
        self._call_soon(self._sender.withdraw, offer_id)

    def reject(self, rooms: list[int], failure: Failed, wait_seconds: float) -> None:
        self._call_soon(self._sender.reject, rooms, failure, self._now() + wait_seconds)

    def send_logprobs(self, offer_id: int, logprobs: list[LogprobEntry]) -> None:
        self._call_soon(self._sender.send_logprobs, offer_id, logprobs)

    @abstractmethod
    def send_layers(self, layers: range, final: abc.Sequence[KVSource], written: Wait | None = None) -> None:
        """Returns at once. If `written` is given, the pages are read only after it has returned."""


@dataclass
class _Transfer:
    sequence: Sequence
    next_pages: list[int] = field(default_factory=list)  # by cache group, the first that is yet to be sent
    closed: bool = False  # The job was closed, so its outcome is not reported.


class PrefillConnector(KVConnector):
    def __init__(
        self,
        scheduler: Scheduler,
        inbox: CallQueue,
        kv_spec: KVCacheSpec,
        open_rooms: Callable[[SenderCallbacks], BootstrapServerBase],
    ) -> None:
        self._scheduler = scheduler
        self._inbox = inbox
        self._kv_spec = kv_spec
        self._group_of_layer = [group for group, _ in kv_spec.places]
        self._transfers: dict[int, _Transfer] = {}  # by offer id, which is the sequence's number
        calls = (self._start, self._finish, self._quarantine, self._release)
        callbacks = SenderCallbacks(*(partial(self._inbox.call_soon, call) for call in calls))
        self.rooms: BootstrapServerBase = open_rooms(callbacks)

    def add_request(self, dispatch: JobDispatch) -> Sequence:
        if dispatch.bootstrap_room is None:
            return self._scheduler.add(dispatch.job, itl_target=dispatch.itl_target)
        sequence = self._scheduler.add(dispatch.job, generate=False, send_logprobs=self.rooms.send_logprobs)
        # Prefill takes pages only after decode has, so the two cannot deadlock over pages.
        self._scheduler.wait(sequence, "join")
        self._scheduler.hold(sequence)
        self._transfers[sequence.number] = _Transfer(sequence)
        tokens, has_logprobs = len(sequence.tokens), bool(sequence.prompt_logprob_rows)
        offer = SendRequest(sequence.number, dispatch.bootstrap_room, prompt_digest(dispatch.job), tokens, has_logprobs)
        self.rooms.offer(offer, dispatch.wait_seconds)
        return sequence

    def update_state_after_alloc(self, sequence: Sequence, dispatch: JobDispatch) -> None:
        if dispatch.bootstrap_room is None:
            return
        if cached := self._final_pages(sequence.number, sequence.computed):
            self.rooms.send_layers(range(self._kv_spec.layers), cached)
        if self._kv_spec.state and (state := self._final_state(sequence.number, sequence.computed)):
            self.rooms.send_layers(range(self._kv_spec.state.layers), [state])

    def layer_hooks(self, plan: StepPlan) -> LayerHooks | None:
        sent = [segment for segment in plan.segments if segment.sequence in self._transfers]
        if not sent:  # A step without hooks can be replayed from a graph.
            return None
        by_group: list[list[PageRange]] = [[] for _ in self._kv_spec.groups]
        ends = [(segment.sequence, segment.start + len(segment.tokens)) for segment in sent]
        for number, end in ends:
            for pages in self._final_pages(number, end):
                by_group[pages.group].append(pages)
        states = [state for number, end in ends if (state := self._final_state(number, end))]
        return _SendEachLayer(self.rooms, [by_group[group] for group in self._group_of_layer], states)

    def request_finished(self, sequence: Sequence, dispatch: JobDispatch) -> None:
        if transfer := self._transfers.get(sequence.number):
            transfer.closed = True
            self.rooms.withdraw(sequence.number)

    def reject_rooms(self, rooms: list[int], failure: Failed, wait_seconds: float) -> None:
        self.rooms.reject(rooms, failure, wait_seconds)

    def _final_pages(self, number: int, length: int) -> list[PageRange]:
        """The pages that become final once `length` tokens are computed. A partial page is final only at the end."""
        transfer = self._transfers[number]
        sequence, firsts = transfer.sequence, transfer.next_pages
        end = sequence.block_table.length if length == len(sequence.tokens) else length // self._kv_spec.page_size
        transfer.next_pages = [max(first, end) for first in firsts]
        return [
            PageRange(number, group, first, table.between(first, end))
            for group, (first, table) in enumerate(zip(firsts, sequence.block_table.groups, strict=True))
            if first < end
        ]

    def _final_state(self, number: int, length: int) -> StateSource | None:
        """The slot that has the recurrent state to hand over once `length` tokens are computed, if those are all."""
        sequence = self._transfers[number].sequence
        if (state := sequence.block_table.state) and state.source is not None and length == len(sequence.tokens):
            return StateSource(number, state.source)
        return None

    # The sender's callbacks, in order: `_start` if decode lacks pages, `_finish`, perhaps `_quarantine`, `_release`.

    def _start(self, number: int, first_pages: list[int]) -> None:
        transfer = self._transfers[number]
        transfer.next_pages = first_pages
        self._scheduler.wake(transfer.sequence, "join")

    def _finish(self, number: int, outcome: KVTransferred | Failed) -> None:
        transfer = self._transfers[number]
        sequence = transfer.sequence
        refused = sequence.ended and not sequence.admissions  # by the scheduler, which has reported why
        self._scheduler.end(sequence)
        if not transfer.closed and not refused:
            self._scheduler.emit(sequence, outcome)

    def _quarantine(self, number: int) -> None:
        self._scheduler.pool.pin(self._transfers[number].sequence.block_table)

    def _release(self, number: int) -> None:
        self._scheduler.drop_hold(self._transfers.pop(number).sequence)


@dataclass
class _SendEachLayer(LayerHooks):
    rooms: BootstrapServerBase
    pages: list[list[PageRange]]  # by layer
    states: list[StateSource]

    def after_layer(self, layer: int, written: Wait) -> None:
        self.rooms.send_layers(range(layer, layer + 1), self.pages[layer], written)

    def after_state(self, layer: int, written: Wait) -> None:
        if self.states:
            self.rooms.send_layers(range(layer, layer + 1), self.states, written)
