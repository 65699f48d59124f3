"""Moves sequences between waiting and running: it gives them pages in fair order, and retracts them for others."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.scheduler.fairness import PromptBacklog, victim_for_page, victims_for
from baton.engine.scheduler.inflight_prefixes import InFlightPrefixes
from baton.engine.scheduler.sequence import Sequence, growth_pages
from baton.engine.scheduler.waiting_queue import AdmissionGate, WaitingQueue
from baton.protocol.job import Failed
from baton.utils.fair_queue import TenantUsage

GateFactory = Callable[[Iterable[Sequence]], AdmissionGate]


class Admission:
    def __init__(
        self,
        pool: PagePool,
        page_size: int,
        batch_tokens: int,
        requests: int,
        waiting: WaitingQueue,
        running: dict[int, Sequence],
        demand: TenantUsage,
        gates: Iterable[GateFactory],
        fail: Callable[[Sequence, Failed], None],
        on_retracted: Callable[[Sequence], None],
    ) -> None:
        """`waiting`, `running` and `demand` are the scheduler's."""
        self._pool, self._page_size, self._batch_tokens, self._requests = pool, page_size, batch_tokens, requests
        self._waiting, self._running, self._demand = waiting, running, demand
        self._gates: list[GateFactory] = [partial(InFlightPrefixes, pool, page_size), *gates]
        self._fail, self._on_retracted = fail, on_retracted
        self._victims: dict[Sequence, None] = {}  # to be retracted, once no step in flight holds them

    def admit(self) -> Iterator[Sequence]:
        """Yields each sequence that now runs, until the next step is full. The caller may make it wait, or stop it."""
        waiting, running = self._waiting, self._running.values()
        waiting.unpark()
        if not waiting or (len(running) >= self._requests and not waiting.may_preempt()):
            return
        backlog = PromptBacklog(running, self._demand, self._batch_tokens)
        headroom = growth_pages(running, self._page_size)
        gates = [make(running) for make in self._gates]
        held_back: set[Sequence] = set()
        while sequence := self._admit_next(backlog, headroom, gates, held_back):
            headroom += growth_pages([sequence], self._page_size)
            waiting.take_slot(sequence)
            self._running[sequence.number] = sequence
            sequence.admissions += 1
            yield sequence
            backlog.add(sequence)
            for gate in gates:
                gate.add(sequence)

    def schedulable(self) -> list[Sequence]:
        """The running sequences, without those that are to be retracted. It retracts those that no step holds now."""
        if not self._victims:
            return list(self._running.values())
        victims, self._victims = self._victims, {}
        sequences = [each for each in self._running.values() if each not in victims]
        for victim in victims:
            if not victim.ended and not victim.waits:
                self._retract(victim)
        return sequences

    def grow_or_retract(self, sequence: Sequence, pages: int) -> bool:
        """Grow a sequence's block table, retracting sequences until it fits. That may include itself."""
        while sequence.number in self._running:
            if self._pool.grow(sequence.block_table, pages):
                return True
            if self._victims:
                break
            self._retract(victim_for_page(self._running.values(), self._waiting.slots))
        return False

    def _admit_next(
        self, backlog: PromptBacklog, headroom: int, gates: list[AdmissionGate], held_back: set[Sequence]
    ) -> Sequence | None:
        """Admit the next sequence that fits. Once one lacks a slot or pages, later tenants must preempt to get in."""
        blocked = False
        for sequences in self._waiting.by_tenant():
            backlogged = False
            for sequence in sequences:
                if not sequence.remote and (backlogged := backlogged or backlog.is_full_for(sequence)):
                    if not self._waiting.remote:
                        break
                elif sequence in held_back or any(gate.holds_back(sequence) for gate in gates):
                    held_back.add(sequence)
                elif (pages := self._pool.pages_needed(self._length(sequence))) > self._pool.max_allocatable_pages:
                    # A quarantine may never end, and another worker may have enough pages. A remote sequence counts
                    # as a local one, which may need more: its forks are local, and so is it after a retraction.
                    usable = self._pool.usable
                    message = f"The request needs {pages} KV pages, and a quarantine leaves this worker {usable}."
                    message = message if pages > usable else "Every recurrent state slot of this worker is quarantined."
                    self._fail(sequence, Failed("unavailable", message))
                else:
                    growth = growth_pages([sequence], self._page_size)
                    spare = headroom + growth if self._running else 0
                    if (not blocked and self._allocate(sequence, spare)) or self._preempt_for(sequence, growth):
                        return sequence
                    blocked = True
                    break
        return None

    def _preempt_for(self, sequence: Sequence, growth: int) -> bool:
        """Get its pages by preempting owners that hold more slots. No pages are reserved for their growth."""
        if self._victims or not (victims := victims_for(sequence, self._running.values(), self._waiting.slots)):
            return False
        cached = self._pool.longest_hit(self._cacheable(sequence))
        missing = (
            self._pool.pages_needed(self._length(sequence) - cached, growth, sequence.remote) - self._pool.available
        )
        if missing > sum(victim.block_table.page_count for victim in victims):
            return False
        for victim in victims:
            if self._victims and missing <= 0:
                return False
            if not self._victims and self._allocate(sequence, growth):
                return True
            missing -= victim.block_table.page_count
            self._retract(victim)
        return self._allocate(sequence, growth)

    def _allocate(self, sequence: Sequence, headroom: int) -> bool:
        if len(self._running) >= self._requests:
            return False
        hashes = self._cacheable(sequence)
        block_table = self._pool.allocate(hashes, self._length(sequence), headroom, sequence.remote)
        if block_table:
            sequence.block_table = block_table
            sequence.computed = sequence.planned = block_table.published * self._page_size
        return block_table is not None

    def _retract(self, sequence: Sequence) -> None:
        """Release its pages and queue it again. It keeps its tokens, and recomputes what the cache then lacks."""
        if sequence.holds:
            self._victims[sequence] = None
            return
        del self._running[sequence.number]
        self._waiting.release_slot(sequence)
        self._pool.release(sequence.block_table)
        sequence.computed = sequence.planned = 0
        self._waiting.add(sequence, len(sequence.tokens))
        self._on_retracted(sequence)

    def _length(self, sequence: Sequence) -> int:
        """The length of a block table for all its tokens."""
        return -(-len(sequence.tokens) // self._page_size)

    def _cacheable(self, sequence: Sequence) -> list[bytes]:
        """The block hashes of the pages that a cache may supply."""
        return sequence.block_hashes(sequence.skippable_tokens, self._page_size)
