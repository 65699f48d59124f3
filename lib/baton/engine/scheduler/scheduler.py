"""Decides what each step computes. It holds no tensor, reads no clock and does no I/O.

Its three verbs are `admit`, `plan` and `complete`. One more step may be planned while one is in flight.
Only the scheduler changes a sequence's state. Connectors, tiers and media call `wait`, `wake`, `hold` and the like.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.plan import Segment, StepPlan, StepResult
from baton.engine.sampling.prompt_lookup import PromptLookup
from baton.engine.scheduler.fairness import PromptBacklog, reorder_prefills, victim_for_page, victims_for
from baton.engine.scheduler.inflight_prefixes import InFlightPrefixes
from baton.engine.scheduler.sequence import Matcher, Sequence, WaitReason, growth_pages
from baton.engine.scheduler.sequence_group import SendScores, SequenceGroup, forked_tokens
from baton.engine.scheduler.waiting_queue import AdmissionGate, WaitingQueue
from baton.protocol.block_hash import derive_root, salted_root
from baton.protocol.job import Admitted, Event, Failed, Job, LogprobEntry
from baton.protocol.step_cost import ChunkBudget, StepCostModel
from baton.protocol.wire import EngineLoad
from baton.utils.fair_queue import TenantUsage

MAX_DRAFTS_PER_STEP = 64  # each takes a row of logits
UNDISTURBED_EVERY = 8  # steps. Only a step without prompts shows what the streams alone cost by now.


@dataclass(frozen=True)
class Limits:
    page_size: int
    context_tokens: int  # no more than the pool holds
    batch_tokens: int
    requests: int
    speculative_tokens: int = 0

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class MatcherSource(Protocol):
    """Compiles grammars and computes their token masks, on other threads where that is slow."""

    def start(self, sequence: Sequence) -> None:
        """Begins to make a new sequence's matcher. The sequence waits until `take_finished` returns it."""

    def follow(self, sequence: Sequence, tokens: list[int]) -> bool:
        """Moves its matcher past its newest tokens. If this returns False, it waits for `take_finished` too."""

    def take_finished(self) -> list[tuple[Sequence, Matcher | Failed]]: ...


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        limits: Limits,
        root_hash: bytes,
        *,
        step_cost: StepCostModel | None = None,
        gates: Iterable[Callable[[Iterable[Sequence]], AdmissionGate]] = (),
        structured_output: MatcherSource | None = None,
        on_cached: Callable[[Sequence, int], None] | None = None,
        on_retracted: Callable[[Sequence], None] | None = None,
    ) -> None:
        """`on_cached` gets a sequence with newly cached pages, and how many of its pages were cached before."""
        self.pool = pool
        self.limits = limits
        self.step_cost = step_cost or StepCostModel()
        self._gates = [partial(InFlightPrefixes, pool, limits.page_size), *gates]
        self._structured_output = structured_output
        self._on_cached, self._on_retracted = on_cached, on_retracted
        self.retractions = 0
        self.events: list[tuple[str, Event]] = []  # by job id, until the loop takes them
        self.root_hash = root_hash
        self._paced_steps = itertools.count(1)
        self._contested_steps = itertools.count(1)
        self._numbers = itertools.count()
        self._waiting = WaitingQueue()
        self._running: dict[int, Sequence] = {}  # oldest first
        self._live: dict[int, Sequence] = {}  # those, and the ended ones that are still held
        self._demand = TenantUsage()  # of running and waiting sequences together
        self._victims: dict[Sequence, None] = {}  # to be retracted, once no step in flight holds them
        self._prompt_tokens_computed = self._drafts = self._right_drafts = self._jumped = 0
        self._prompt_tokens_admitted = self._prefix_hit_tokens = self._steps = 0

    @property
    def idle(self) -> bool:
        """No sequence is left, and no peer may touch a page."""
        return not self._live and not self.pool.counts().quarantined

    def load(self) -> EngineLoad:
        running = self._running.values()
        unread = [count for each in running if (count := len(each.tokens) - each.computed) > 1 and not each.remote]
        return EngineLoad(
            running=len(self._running),
            waiting=len(self._waiting),
            pages=self.pool.counts(),
            prompt_tokens_computed=self._prompt_tokens_computed,
            retractions=self.retractions,
            steps=self._steps,
            queued_tokens=sum(unread) + self._waiting.tokens,
            step_cost=self.step_cost,
            speculated_tokens=self._drafts,
            speculated_tokens_accepted=self._right_drafts,
            jumped_tokens=self._jumped,
            prompt_tokens_admitted=self._prompt_tokens_admitted,
            prefix_hit_tokens=self._prefix_hit_tokens,
        )

    def add(
        self,
        job: Job,
        generate: bool = True,
        remote: bool = False,
        gap_seconds: float | None = None,
        send_scores: SendScores | None = None,
    ) -> Sequence:
        """Queue a job, and return its leader. Without `generate`, all but the last token get their KV, and no more."""
        number, (first, *others) = next(self._numbers), job.open_choices
        root = salted_root(self.root_hash, job.cache_salt, job.adapter)
        family = SequenceGroup(
            number, root, self.limits.context_tokens, others if generate else [], generate, send_scores
        )
        if not self.pool.prefix_cache:
            family.root_hash = derive_root(root, "job", str(number))
            family.shared_tokens = len(job.prompt) if family.unforked else 0
        if job.inputs:  # An embedding needs every position's hidden state, so no cache can help it.
            family.shared_tokens = 0
        leader = self._new_sequence(number, job, family, first)
        leader.remote, leader.gap_seconds = remote, gap_seconds
        if not generate:
            leader.tokens.pop()
            leader.max_length, leader.lookup = len(leader.tokens), None
        self._waiting.add(leader, 0 if remote else len(leader.tokens))
        return leader

    def admit(self) -> Iterator[Sequence]:
        """Give whole prompts their pages, in fair order, until the next step is full.

        It yields each job's leader, the first time only. The caller may make that wait.
        """
        self.poll_grammars()
        waiting, running = self._waiting, self._running.values()
        waiting.unpark()
        if not waiting or (len(running) >= self.limits.requests and not waiting.may_preempt()):
            return
        backlog = PromptBacklog(running, self._demand, self.limits.batch_tokens)
        headroom = growth_pages(running, self.limits.page_size)
        gates = [make(running) for make in self._gates]
        held_back: set[Sequence] = set()
        while sequence := self._lease_next(backlog, headroom, gates, held_back):
            headroom += growth_pages([sequence], self.limits.page_size)
            waiting.take_slot(sequence)
            self._running[sequence.number] = sequence
            sequence.admissions += 1
            if sequence.admissions == 1 and sequence.family.has_prompt:
                self._fork(sequence)
            elif sequence.admissions == 1:
                self._prompt_tokens_admitted += len(sequence.job.prompt)
                self._prefix_hit_tokens += min(sequence.computed, len(sequence.job.prompt))
                self.events.append((sequence.job.id, Admitted(cached_tokens=sequence.computed)))
                yield sequence
            backlog.add(sequence)
            if sequence.computed == sequence.max_length:
                self._stop(sequence)
            for gate in gates:
                gate.add(sequence)

    def plan(self) -> StepPlan:
        """Streams come first, and chunks of prompts fill what they leave of the step's tokens and time."""
        ready = [(sequence, sequence.ready_tokens) for sequence in self._running.values()]
        if self._victims:
            ready = [entry for entry in ready if entry[0] not in self._victims]
            self._retract_victims()
        streams = [sequence for sequence, count in ready if count == 1][: self.limits.batch_tokens]
        segments = []

        spare = min(self.limits.batch_tokens - len(streams), MAX_DRAFTS_PER_STEP)
        for sequence in streams:
            drafts = sequence.guess()[:spare] if sequence.lookup or sequence.matcher else []
            if segment := self._advance(sequence, 1, drafts):
                segments.append(segment)
                spare -= segment.drafts
            elif sequence.number in self._running:
                return StepPlan(segments)  # The one to retract is in flight, and must not be planned again.

        budget = self.limits.batch_tokens - sum([len(segment.tokens) for segment in segments])
        gaps = {sequence.gap_seconds for sequence in streams if sequence.gap_seconds is not None}
        if gaps and not next(self._paced_steps) % UNDISTURBED_EVERY:
            return StepPlan(segments)
        chunks = ChunkBudget(self.step_cost, gaps)
        prompts = [entry for entry in ready if entry[1] > 1]
        if len(prompts) > 1 and next(self._contested_steps) % 2:  # The other steps go by age, so all are read.
            prompts = reorder_prefills(prompts, self._demand)
        for sequence, count in prompts:
            count = budget and chunks.take(sequence.planned, min(count, budget))
            if count and (segment := self._advance(sequence, count, [])):
                segments.append(segment)
                budget -= len(segment.tokens)
        return StepPlan(segments)

    def complete(self, plan: StepPlan, result: StepResult) -> None:
        """Take in a finished step."""
        self._steps += 1
        for number, reason in result.failures.items():
            self.fail(self._live[number], Failed("invalid_request", reason))
        for segment, tokens in zip(plan.segments, result.tokens, strict=True):
            sequence, known = self._live[segment.sequence], len(segment.tokens) - segment.drafts
            if segment.void:
                self.drop_hold(sequence)
                continue
            end = segment.start + known
            if segment.start < len(sequence.job.prompt):
                self._prompt_tokens_computed += min(end, len(sequence.job.prompt)) - segment.start
            if not sequence.family.has_prompt and not sequence.ended:
                sequence.family.prompt_scores += result.prompt_scores.get(sequence.number, [])
                self.mark_computed(sequence, end)  # first, since it may end a leader that only the others needed
            last = end == sequence.max_length
            if tokens:
                sequence.samples_in_flight -= 1
            if sequence.ended:
                end = min(end, len(sequence.tokens))  # it may have been planned ahead of a token that it never got
            elif tokens:
                event = sequence.accept(tokens, segment.tokens[known:], result)
                self.events.append((sequence.job.id, event))
                last = event.finish is not None
                end += len(event.tokens) - 1
                if sequence.matcher:
                    self._jumped += len(event.tokens) - 1
                    if (
                        self._structured_output
                        and not last
                        and not self._structured_output.follow(sequence, event.tokens)
                    ):
                        self.wait(sequence, "grammar")
                elif segment.drafts:
                    self._drafts += segment.drafts
                    self._right_drafts += len(event.tokens) - 1
            self.mark_computed(sequence, end)
            if last:
                self._stop(sequence)
            self.drop_hold(sequence)

    def mark_computed(self, sequence: Sequence, length: int) -> None:
        """Positions [0, length) now hold their KV, from a step, a peer or a tier."""
        filled_a_page = length - length % self.limits.page_size > sequence.computed
        sequence.computed = length
        if length > sequence.planned:
            sequence.planned = length
        if filled_a_page:
            before = len(sequence.block_table.path)
            self.pool.publish(sequence.block_table, self._hashes(sequence, length))
            if self._on_cached:
                self._on_cached(sequence, before)
        if not sequence.family.has_prompt and not sequence.ended and length >= len(sequence.job.prompt) - 1:
            self._share_prompt(sequence)

    def end(self, sequence: Sequence) -> None:
        """End every choice of its job. The pages go when the last hold does. Ending twice is harmless."""
        sequence.family.unforked.clear()
        for number in list(sequence.family.numbers.values()):
            self._stop(self._live[number])

    def fail(self, sequence: Sequence, failure: Failed) -> None:
        """End its job with this as the last event, unless the sequence has already ended."""
        if not sequence.ended:
            self.events.append((sequence.job.id, failure))
            self.end(sequence)

    def end_choice(self, leader: Sequence, choice: int) -> None:
        """End one choice of its job, if that is still open."""
        family = leader.family
        if not family.answers:  # Prefill computes one prompt for all the choices.
            return
        others_remain = family.give_up(choice)
        if not family.has_prompt:
            if not others_remain:
                self.end(leader)
        elif choice in family.numbers:
            sequence = self._live[family.numbers[choice]]
            if not sequence.admissions:
                self._fork(sequence)  # the next takes its place in the queue
            self._stop(sequence)

    def emit(self, sequence: Sequence, event: Event) -> None:
        self.events.append((sequence.job.id, event))

    def withdraw_event(self, sequence: Sequence, event: Event) -> None:
        """Take back an event that the loop has not published yet."""
        self.events.remove((sequence.job.id, event))

    def wait(self, sequence: Sequence, reason: WaitReason) -> None:
        """Neither admit nor step the sequence until `wake` is called with the same reason."""
        sequence.waits.add(reason)

    def wake(self, sequence: Sequence, reason: WaitReason) -> None:
        sequence.waits.discard(reason)

    def poll_grammars(self) -> None:
        """Wake the sequences whose token masks are ready, and fail those whose grammar has."""
        for sequence, outcome in self._structured_output.take_finished() if self._structured_output else ():
            if isinstance(outcome, Failed):
                self.fail(sequence, outcome)
            else:
                sequence.matcher = outcome
                self.wake(sequence, "grammar")

    def compute_locally(self, sequence: Sequence) -> None:
        """No peer will send this admitted sequence's KV after all."""
        sequence.remote = False

    def commit_remote_kv(self, sequence: Sequence, prompt_scores: list[LogprobEntry]) -> None:
        """A peer has written the KV of all its tokens but the last."""
        sequence.family.prompt_scores = prompt_scores
        self.mark_computed(sequence, len(sequence.tokens) - 1)
        sequence.remote = False

    def run_ahead(self, sequence: Sequence, length: int) -> None:
        """Let a step go on from position `length` while a tier still loads the KV before it. It cannot sample."""
        sequence.planned, sequence.unproven = length, True

    def end_run_ahead(self, sequence: Sequence, loaded: bool) -> None:
        sequence.unproven = False
        if not loaded:
            sequence.planned = sequence.computed

    def hold(self, sequence: Sequence) -> None:
        """Keep its pages until `drop_hold`, even if it ends, because a transfer or a load may touch them."""
        sequence.holds += 1

    def drop_hold(self, sequence: Sequence) -> None:
        sequence.holds -= 1
        if sequence.ended:
            self._release_if_unheld(sequence)

    def _new_sequence(self, number: int, job: Job, family: SequenceGroup, choice: int) -> Sequence:
        max_length = min(len(job.prompt) + job.max_tokens, self.limits.context_tokens)
        owner = job.tenant, job.request or family.leader
        tokens = job.tokens(choice) if number == family.leader else forked_tokens(job, choice)
        sequence = Sequence(number, job, family, choice, tokens, max_length, owner)
        self._demand.add(owner)
        if job.grammar is not None and family.answers and job.max_tokens:
            assert self._structured_output
            self.wait(sequence, "grammar")
            self._structured_output.start(sequence)
        elif self.limits.speculative_tokens and not job.processor:  # which must never see a wrong guess
            sequence.lookup = PromptLookup(self.limits.speculative_tokens)
        self._live[number], family.numbers[choice] = sequence, number
        return sequence

    def _share_prompt(self, leader: Sequence) -> None:
        self.events += [(leader.job.id, event) for event in leader.family.take_prompt(leader.job, leader.choice)]
        self._fork(leader)
        if not leader.family.leader_wanted:
            self._stop(leader)

    def _fork(self, sibling: Sequence) -> None:
        """Queue the next choice of its job, if there is one."""
        job, family = sibling.job, sibling.family
        if family.unforked:
            fork = self._new_sequence(next(self._numbers), job, family, family.unforked.pop(0))
            fork.gap_seconds, fork.hashes = sibling.gap_seconds, self._hashes(sibling, len(job.prompt) - 1)
            self._waiting.add(fork, len(fork.tokens) - len(fork.hashes) * self.limits.page_size)

    def _stop(self, sequence: Sequence) -> None:
        if not sequence.ended:
            sequence.ended = True
            self._demand.add(sequence.owner, -1)
        self._waiting.discard(sequence)
        if self._running.pop(sequence.number, None):
            self._waiting.release_slot(sequence)
        self._release_if_unheld(sequence)

    def _lease_next(
        self, backlog: PromptBacklog, headroom: int, gates: list[AdmissionGate], held_back: set[Sequence]
    ) -> Sequence | None:
        """Once a sequence lacks a slot or pages, those of later tenants get in only by preempting."""
        blocked = False
        for sequences in self._waiting.by_tenant():
            backlogged = False
            for sequence in sequences:
                if not sequence.remote and (backlogged := backlogged or backlog.is_full_for(sequence)):
                    if not self._waiting.remote:
                        break
                elif sequence in held_back or any(gate.holds_back(sequence) for gate in gates):
                    held_back.add(sequence)
                elif (pages := self.limits.pages_for(len(sequence.tokens))) > (usable := self.pool.usable):
                    # A quarantine may never end, and another worker may have room.
                    message = f"The request needs {pages} KV pages, and a quarantine leaves this worker {usable}."
                    self.fail(sequence, Failed("unavailable", message))
                else:
                    growth = growth_pages([sequence], self.limits.page_size)
                    spare = headroom + growth if self._running else 0
                    if (not blocked and self._lease(sequence, spare)) or self._preempt_for(sequence, growth):
                        return sequence
                    blocked = True
                    break
        return None

    def _preempt_for(self, sequence: Sequence, growth: int) -> bool:
        """Get its pages by preempting owners that hold more slots. No pages are reserved for their growth."""
        if self._victims or not (victims := victims_for(sequence, self._running.values(), self._waiting.slots)):
            return False
        cached = sum(map(self.pool.has, self._hashes(sequence, sequence.skippable_tokens)))
        missing = self.limits.pages_for(len(sequence.tokens)) + growth - cached - self.pool.available
        if missing > sum(len(victim.block_table.pages) for victim in victims):
            return False
        for victim in victims:
            if self._victims and missing <= 0:
                return False
            if not self._victims and self._lease(sequence, growth):
                return True
            missing -= len(victim.block_table.pages)
            self._retract(victim)
        return self._lease(sequence, growth)

    def _lease(self, sequence: Sequence, headroom: int) -> bool:
        if len(self._running) >= self.limits.requests:
            return False
        hashes = self._hashes(sequence, sequence.skippable_tokens)
        block_table = self.pool.allocate(hashes, self.limits.pages_for(len(sequence.tokens)), headroom)
        if block_table:
            sequence.block_table = block_table
            sequence.computed = sequence.planned = len(block_table.path) * self.limits.page_size
        return block_table is not None

    def _advance(self, sequence: Sequence, count: int, drafts: list[int]) -> Segment | None:
        pages = -(-(sequence.planned + count) // self.limits.page_size)
        if pages > len(sequence.block_table.pages) and not self._make_room(sequence, pages):
            return None
        # A guess is worth a free page, but not a retraction.
        if drafts and self.pool.grow(
            sequence.block_table, more := self.limits.pages_for(sequence.planned + 1 + len(drafts))
        ):
            return sequence.advance(count, drafts, more)
        return sequence.advance(count, [], pages)

    def _make_room(self, sequence: Sequence, pages: int) -> bool:
        """Grow a sequence, retracting others if need be. That may reach the sequence itself."""
        while sequence.number in self._running:
            if self.pool.grow(sequence.block_table, pages):
                return True
            if self._victims:
                break
            self._retract(victim_for_page(self._running.values(), self._waiting.slots))
        return False

    def _retract_victims(self) -> None:
        victims, self._victims = self._victims, {}
        for victim in victims:
            if not victim.ended and not victim.waits:
                self._retract(victim)

    def _retract(self, sequence: Sequence) -> None:
        """It keeps its tokens, and computes their KV again, less what the cache still has by then."""
        if sequence.holds:
            self._victims[sequence] = None
            return
        del self._running[sequence.number]
        self._waiting.release_slot(sequence)
        self.pool.release(sequence.block_table)
        sequence.computed = sequence.planned = 0
        self._waiting.add(sequence, len(sequence.tokens))
        self.retractions += 1
        if self._on_retracted:
            self._on_retracted(sequence)

    def _release_if_unheld(self, sequence: Sequence) -> None:
        if not sequence.holds and sequence.number in self._live:
            del self._live[sequence.number], sequence.family.numbers[sequence.choice]
            self.pool.release(sequence.block_table)
            if not self.pool.prefix_cache and not sequence.family.numbers:
                self.pool.forget(self._hashes(sequence, len(sequence.job.prompt)))

    def _hashes(self, sequence: Sequence, length: int) -> list[bytes]:
        return sequence.block_hashes(length, self.limits.page_size)
