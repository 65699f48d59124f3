"""Decides what each step computes. It holds no tensor, reads no clock and does no I/O.

Its three verbs are `admit`, `plan` and `complete`. One more step may be planned while one is in flight.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from baton.core.job import Job, Tokens
from baton.core.wire import Load
from baton.engine.pages import PagePool
from baton.engine.plan import StepPlan
from baton.engine.sequence import Sequence

GROWTH_TOKENS = 64
"""Admission leaves each running sequence room for this many more tokens, so that retraction is rare."""


@dataclass(frozen=True)
class Limits:
    page_size: int
    context_tokens: int  # no more than the pool holds
    batch_tokens: int
    requests: int

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class Scheduler:
    def __init__(self, pool: PagePool, limits: Limits, root_hash: bytes) -> None:
        self.pool = pool
        self.limits = limits
        self.retractions = 0
        self._root_hash = root_hash
        self._numbers = itertools.count()
        self._waiting: dict[int, Sequence] = {}  # next first
        self._running: dict[int, Sequence] = {}  # oldest first
        self._live: dict[int, Sequence] = {}  # those, and the ended ones that are still held
        self._prompt_tokens_computed = 0

    def load(self) -> Load:
        return Load(
            running=len(self._running),
            waiting=len(self._waiting),
            pages=self.pool.counts(),
            prompt_tokens_computed=self._prompt_tokens_computed,
            retractions=self.retractions,
        )

    def add(self, job: Job, generate: bool = True) -> Sequence:
        """Queue a job. Without `generate`, only the KV of all its tokens but the last is computed."""
        tokens = job.tokens()
        if generate:
            max_length = min(len(job.prompt) + job.max_tokens, self.limits.context_tokens)
        else:
            tokens.pop()
            max_length = len(tokens)
        sequence = Sequence(next(self._numbers), job, tokens, max_length)
        self._waiting[sequence.number] = self._live[sequence.number] = sequence
        return sequence

    def admit(self) -> Iterator[Sequence]:
        """Give whole prompts their pages, in order, until the next step is full. The caller may make each one wait."""
        candidates = [sequence for sequence in self._waiting.values() if not sequence.waits]
        if not candidates:
            return
        backlog = sum(sequence.ready_tokens for sequence in self._running.values())
        headroom = sum(map(self._growth, self._running.values()))
        for sequence in candidates:
            if backlog >= self.limits.batch_tokens or len(self._running) >= self.limits.requests:
                return
            headroom += self._growth(sequence)
            if not self._lease(sequence, headroom if self._running else 0):
                return
            self._running[sequence.number] = self._waiting.pop(sequence.number)
            sequence.admissions += 1
            yield sequence
            backlog += sequence.ready_tokens
            self._end_if_computed(sequence)

    def plan(self) -> StepPlan:
        """Streams come first, and chunks of prompts fill what is left of the step."""
        segments, budget = [], self.limits.batch_tokens
        for sequence in sorted(self._running.values(), key=lambda sequence: sequence.ready_tokens > 1):
            count = min(sequence.ready_tokens, budget)
            pages = self.limits.pages_for(sequence.planned + count)
            if count and self._make_room(sequence, pages):
                segments.append(sequence.advance(count, pages))
                budget -= count
        return StepPlan(segments)

    def complete(self, plan: StepPlan, drawn: list[list[int]]) -> list[tuple[str, Tokens]]:
        """Take in a finished step, and return the new tokens by job id."""
        events = []
        for segment, tokens in zip(plan.segments, drawn, strict=True):
            sequence, end = self._live[segment.sequence], segment.start + len(segment.tokens)
            self._prompt_tokens_computed += max(0, min(end, len(sequence.job.prompt)) - segment.start)
            sequence.draws_in_flight -= segment.draw is not None
            self.mark_computed(sequence, min(end, len(sequence.tokens)))
            if tokens and not sequence.ended:
                (token,) = tokens
                finish = sequence.accept(token)
                events.append((sequence.job.id, Tokens(tokens, finish)))
                if finish:
                    self.end(sequence)
            self._end_if_computed(sequence)
            self.drop_hold(sequence)
        return events

    def mark_computed(self, sequence: Sequence, length: int) -> None:
        """Positions [0, length) now hold their KV, from a step or from a peer."""
        sequence.computed, sequence.planned = length, max(length, sequence.planned)
        if length // self.limits.page_size > len(sequence.lease.path):
            self.pool.publish(sequence.lease, self._hashes(sequence, length))

    def end(self, sequence: Sequence) -> None:
        """Take no more steps. The pages go when the last hold does. Ending twice is harmless."""
        sequence.ended = True
        self._waiting.pop(sequence.number, None)
        self._running.pop(sequence.number, None)
        self._release_if_unheld(sequence)

    def drop_hold(self, sequence: Sequence) -> None:
        sequence.holds -= 1
        self._release_if_unheld(sequence)

    def _lease(self, sequence: Sequence, headroom: int) -> bool:
        # A draw needs the last token's logits, so the cache may not supply that token.
        hashes = self._hashes(sequence, len(sequence.tokens) - sequence.generates)
        lease = self.pool.lease(hashes, self.limits.pages_for(len(sequence.tokens)), headroom)
        if lease:
            sequence.lease = lease
            sequence.computed = sequence.planned = len(lease.path) * self.limits.page_size
        return lease is not None

    def _make_room(self, sequence: Sequence, pages: int) -> bool:
        """Grow a sequence, retracting the youngest ones if need be. That may reach the sequence itself."""
        while sequence.number in self._running:
            if self.pool.grow(sequence.lease, pages):
                return True
            victim = next((other for other in reversed(self._running.values()) if not other.holds), None)
            if victim is None:
                break
            self._retract(victim)
        return False

    def _retract(self, sequence: Sequence) -> None:
        """It keeps its tokens, and computes their KV again, less what the cache still has by then."""
        del self._running[sequence.number]
        self.pool.release(sequence.lease)
        sequence.computed = sequence.planned = 0
        self._waiting = {sequence.number: sequence} | self._waiting
        self.retractions += 1

    def _end_if_computed(self, sequence: Sequence) -> None:
        if sequence.computed == sequence.max_length:
            self.end(sequence)

    def _release_if_unheld(self, sequence: Sequence) -> None:
        if sequence.ended and not sequence.holds and sequence.number in self._live:
            del self._live[sequence.number]
            self.pool.release(sequence.lease)

    def _growth(self, sequence: Sequence) -> int:
        length = len(sequence.tokens)
        return self.limits.pages_for(min(length + GROWTH_TOKENS, sequence.max_length)) - self.limits.pages_for(length)

    def _hashes(self, sequence: Sequence, length: int) -> list[bytes]:
        return sequence.page_hashes(length, self._root_hash, self.limits.page_size)
