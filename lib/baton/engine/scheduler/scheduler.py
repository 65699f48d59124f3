"""Decides what each step computes. It holds no tensor, reads no clock and does no I/O.

The step loop calls `admit`, `plan` and `complete`. One more step may be planned while one is in flight.
Only the scheduler, with its Admission, changes a sequence's state.
Connectors, tiers and media call `wait`, `wake`, `hold` and the like.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.plan import SequenceSegment, StepPlan, StepResult
from baton.engine.scheduler.admission import Admission, GateFactory
from baton.engine.scheduler.sequence import MatcherInterface, Sequence, WaitReason
from baton.engine.scheduler.sequence_group import SendLogprobs, SequenceGroup, forked_tokens
from baton.engine.scheduler.state_snapshots import plan_states
from baton.engine.scheduler.step_builder import StepBuilder
from baton.engine.scheduler.waiting_queue import WaitingQueue
from baton.engine.spec_decode.draft_scheduler import DraftScheduler
from baton.engine.spec_decode.prompt_lookup import PromptLookup
from baton.protocol.block_hash import derive_root, salted_root
from baton.protocol.job import Admitted, Event, Failed, Job, LogprobEntry, Tokens
from baton.protocol.kv_cache_spec import state_snapshot_position
from baton.protocol.step_cost import StepCostModel
from baton.protocol.wire import EngineLoad
from baton.utils.fair_queue import TenantUsage


@dataclass(frozen=True)
class SchedulerConfig:
    page_size: int
    context_tokens: int  # One sequence of this length fits in the pool.
    batch_tokens: int
    requests: int
    speculative_tokens: int = 0

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class StructuredOutputInterface(Protocol):
    """Compiles grammars and computes their token masks, on other threads where that is slow."""

    def start(self, sequence: Sequence) -> None:
        """Begins to make a new sequence's matcher. The sequence waits until `take_finished` returns it."""

    def follow(self, sequence: Sequence, tokens: list[int]) -> bool:
        """Moves its matcher past its newest tokens. If this returns False, it waits for `take_finished` too."""

    def take_finished(self) -> list[tuple[Sequence, MatcherInterface | Failed]]: ...


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        limits: SchedulerConfig,
        root_hash: bytes,
        *,
        step_cost: StepCostModel | None = None,
        gates: Iterable[GateFactory] = (),
        structured_output: StructuredOutputInterface | None = None,
        drafts: DraftScheduler | None = None,
        on_cached: Callable[[Sequence, int], None] | None = None,
        on_retracted: Callable[[Sequence], None] | None = None,
    ) -> None:
        """`on_cached` gets a sequence with newly cached pages, and how many of its pages were cached before."""
        self.pool = pool
        self.limits = limits
        self.step_cost = step_cost or StepCostModel()
        self._structured_output = structured_output
        self._drafts = drafts or DraftScheduler()
        self._on_cached, self._on_retracted = on_cached, on_retracted
        self.retractions = 0
        self.events: list[tuple[str, Event]] = []  # by job id, until the loop takes them
        self.root_hash = root_hash
        self._numbers = itertools.count()
        self._waiting = WaitingQueue()
        self._running: dict[int, Sequence] = {}  # oldest first
        self._live: dict[int, Sequence] = {}  # running, waiting, and ended ones whose pages are still held
        self._demand = TenantUsage()  # of running and waiting sequences together
        self._finished: list[int] = []  # whose state the runner is to free
        self._loading: set[int] = set()  # that may run ahead of a tier's load
        self._awaiting_masks: list[SequenceSegment] = []  # of the latest plan, whose masks depend on the step before it
        sizes = limits.page_size, limits.batch_tokens
        self._admission = Admission(
            pool, *sizes, limits.requests, self._waiting, self._running, self._demand, gates, self.fail, self._retracted
        )
        self._builder = StepBuilder(
            pool, *sizes, self._running, self._demand, self._admission.grow_or_retract, self._drafts
        )
        self._prompt_tokens_computed = self._jumped = 0
        self._prompt_tokens_admitted = self._prefix_hit_tokens = self._steps = 0

    @property
    def idle(self) -> bool:
        """No sequence is left, and no peer may touch a page."""
        return not self._live and not self.pool.counts().quarantined

    def load(self) -> EngineLoad:
        running = self._running.values()
        uncomputed = [count for each in running if (count := len(each.tokens) - each.computed) > 1 and not each.remote]
        return EngineLoad(
            running=len(self._running),
            waiting=len(self._waiting),
            pages=self.pool.counts(),
            prompt_tokens_computed=self._prompt_tokens_computed,
            retractions=self.retractions,
            steps=self._steps,
            queued_tokens=sum(uncomputed) + self._waiting.tokens,
            step_cost=self.step_cost,
            speculated_tokens=self._drafts.drafted,
            speculated_tokens_accepted=self._drafts.accepted,
            jumped_tokens=self._jumped,
            prompt_tokens_admitted=self._prompt_tokens_admitted,
            prefix_hit_tokens=self._prefix_hit_tokens,
        )

    def add(
        self,
        job: Job,
        generate: bool = True,
        remote: bool = False,
        itl_target: float | None = None,
        send_logprobs: SendLogprobs | None = None,
    ) -> Sequence:
        """Queue a job, and return its leader. Without `generate`, it computes only the KV that is handed over."""
        number, (first, *others) = next(self._numbers), job.open_choices
        root = salted_root(self.root_hash, job.cache_salt, job.adapter)
        seq_group = SequenceGroup(
            number, root, self.limits.context_tokens, others if generate else [], generate, send_logprobs
        )
        if not self.pool.prefix_cache:
            seq_group.root_hash = derive_root(root, "job", str(number))
            seq_group.shared_tokens = len(job.prompt) if seq_group.unforked else 0
        if job.inputs:  # An embedding needs every position's hidden state, so no cache can help it.
            seq_group.shared_tokens = 0
        leader = self._new_sequence(number, job, seq_group, first)
        leader.remote, leader.itl_target = remote, itl_target
        leader.arrived_before_decoding = not any(each.seq_group.has_prompt for each in self._running.values())
        if not generate:
            leader.tokens = leader.tokens[: self.handover_length(leader)]
            leader.max_length, leader.lookup = len(leader.tokens), None
        self._waiting.add(leader, 0 if remote else len(leader.tokens))
        return leader

    def handover_length(self, sequence: Sequence) -> int:
        """For how many of its tokens prefill supplies the KV. With recurrent layers, up to the state's snapshot."""
        length = len(sequence.tokens)
        return state_snapshot_position(length, self.limits.page_size) if self.pool.states else length - 1

    def admit(self) -> Iterator[Sequence]:
        """Allocate pages for waiting sequences, in fair order, until the next step is full.

        It yields each job's leader at its first admission. The caller may then make the leader wait.
        """
        self.poll_grammars()
        for sequence in self._admission.admit():
            if sequence.admissions == 1 and sequence.seq_group.has_prompt:
                self._fork(sequence)
            elif sequence.admissions == 1:
                self._prompt_tokens_admitted += len(sequence.job.prompt)
                self._prefix_hit_tokens += min(sequence.computed, len(sequence.job.prompt))
                self.events.append((sequence.job.id, Admitted(cached_tokens=sequence.computed)))
                yield sequence
            if sequence.computed == sequence.max_length:
                self._stop(sequence)

    def plan(self) -> StepPlan:
        """A plan without segments is not launched, so finished sequences are listed in the next that has some."""
        sequences = self._admission.schedulable()
        plan = StepPlan(self._builder.build(sequences, self.step_cost))
        plan.drafts = self._drafts.plan(plan.segments, self._live)
        if guided := {each.number for each in sequences if each.matcher}:
            self._awaiting_masks = [
                it for it in plan.segments if it.sequence in guided and it.samples and not it.allowed
            ]
            plan.masks_pending = bool(self._awaiting_masks)
        if self._loading:
            plan.awaits_kv = any(each.sequence in self._loading for each in plan.segments)
        if self.pool.states:
            plan_states(
                self.pool.states, [(self._live[it.sequence], it) for it in plan.segments], self.limits.page_size
            )
        if self._finished and plan.segments:
            plan.finished, self._finished = self._finished, []
        return plan

    def complete(self, plan: StepPlan, result: StepResult) -> None:
        """Apply a step's results: append tokens, cache full pages, stop finished sequences and mask the next step."""
        self._steps += 1
        live, events, size = self._live, self.events, self.limits.page_size
        for number, reason in result.failures.items():
            self.fail(live[number], Failed("invalid_request", reason))
        detailed = result.logprobs.keys() | result.hidden.keys()
        for segment, tokens in zip(plan.segments, result.tokens, strict=True):
            sequence = live[segment.sequence]
            job, length = sequence.job, sequence.computed + 1
            # Nearly every segment only adds one token to an answer that goes on.
            if (
                len(tokens) == len(segment.tokens) == 1
                and len(job.prompt) < length < sequence.max_length - 1
                and not (sequence.ended or sequence.matcher or segment.state or segment.discarded)
                and tokens[0] not in job.end_tokens
                and segment.sequence not in detailed
            ):
                sequence.tokens.append(tokens[0])
                events.append((job.id, Tokens(tokens, None, sequence.choice)))
                sequence.samples_in_flight -= 1
                sequence.holds -= 1
                if length % size:
                    sequence.computed = length
                else:
                    self.mark_computed(sequence, length)
            else:
                self._complete_segment(sequence, segment, tokens, result)
        if result.times:
            self._drafts.record(plan, result.tokens, result.times)
        for segment in self._awaiting_masks:
            (sequence := live[segment.sequence]).mask_or_discard(segment)
            if segment.discarded and segment.state and self.pool.states and sequence.block_table.state:
                self.pool.states.revert(sequence.block_table.state, segment.state)
        self._awaiting_masks = []

    def mark_computed(self, sequence: Sequence, length: int) -> None:
        """Positions [0, length) now hold their KV, from a step, a peer or a tier."""
        size = self.limits.page_size
        filled_a_page = length - length % size > sequence.computed
        sequence.computed = length
        if length > sequence.planned:
            sequence.planned = length
        if filled_a_page:
            before = sequence.block_table.published
            self.pool.publish(sequence.block_table, sequence.borrow_hashes(length, size), length // size)
            if self._on_cached:
                self._on_cached(sequence, before)
        if not sequence.seq_group.has_prompt and not sequence.ended and length >= sequence.shared_prompt_length:
            self._share_prompt(sequence)

    def end(self, sequence: Sequence) -> None:
        """End every choice of its job. Pages are released when the last hold is dropped. Ending twice is harmless."""
        sequence.seq_group.unforked.clear()
        for number in list(sequence.seq_group.numbers.values()):
            self._stop(self._live[number])

    def fail(self, sequence: Sequence, failure: Failed) -> None:
        """End its job with this as the last event, unless the sequence has already ended."""
        if not sequence.ended:
            self.events.append((sequence.job.id, failure))
            self.end(sequence)

    def end_choice(self, leader: Sequence, choice: int) -> None:
        """End one choice of its job, if that is still open."""
        seq_group = leader.seq_group
        if not seq_group.answers:  # Prefill computes one prompt for all the choices.
            return
        others_remain = seq_group.give_up(choice)
        if not seq_group.has_prompt:
            if not others_remain:
                self.end(leader)
        elif choice in seq_group.numbers:
            sequence = self._live[seq_group.numbers[choice]]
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
        """Wake the sequences whose token masks are ready, and fail those whose grammar failed."""
        for sequence, outcome in self._structured_output.take_finished() if self._structured_output else ():
            if isinstance(outcome, Failed):
                self.fail(sequence, outcome)
            else:
                sequence.matcher = outcome
                self.wake(sequence, "grammar")

    def compute_locally(self, sequence: Sequence) -> None:
        """No peer will send this admitted sequence's KV after all."""
        sequence.remote = False

    def expect_remote_kv(self, sequence: Sequence) -> None:
        """A peer is to write its KV up to `handover_length`. Keep pages only for what that leaves to write."""
        size, end = self.limits.page_size, max(self.handover_length(sequence), sequence.computed)
        hashes = self._hashes(sequence, min(end, sequence.skippable_tokens))
        self.pool.prepare_to_receive(sequence.block_table, hashes, sequence.computed // size, end // size)

    def commit_remote_kv(self, sequence: Sequence, prompt_logprobs: list[LogprobEntry]) -> None:
        """A peer has written its KV up to `handover_length`, and its recurrent state there."""
        sequence.seq_group.prompt_logprobs = prompt_logprobs
        before, end = sequence.computed, self.handover_length(sequence)
        self.mark_computed(sequence, max(before, end))
        if self.pool.states and sequence.block_table.state and before < end:
            hashes = self._hashes(sequence, end) if end <= sequence.seq_group.shared_tokens else []
            self.pool.states.receive(sequence.block_table.state, end, hashes)
        sequence.remote = False

    def begin_load(self, sequence: Sequence, length: int) -> None:
        """A tier is to load its KV up to position `length`. Either `mark_computed` or `abandon_load` must follow."""
        self.pool.skip_to(sequence.block_table, length // self.limits.page_size)

    def abandon_load(self, sequence: Sequence) -> None:
        self.pool.rewind(sequence.block_table, sequence.computed // self.limits.page_size)

    def run_ahead(self, sequence: Sequence, length: int) -> None:
        """Let a step go on from position `length` while a tier still loads the KV before it. It cannot sample."""
        sequence.planned, sequence.loading = length, True
        self._loading.add(sequence.number)

    def end_run_ahead(self, sequence: Sequence, loaded: bool) -> None:
        sequence.loading = False
        self._loading.discard(sequence.number)
        if not loaded:
            sequence.planned = sequence.computed
            self._free_runner_state(sequence)  # since `abandon_load` rearranges its block table

    def hold(self, sequence: Sequence) -> None:
        """Keep its pages until `drop_hold`, even if it ends, because a transfer or a load may touch them."""
        sequence.holds += 1

    def drop_hold(self, sequence: Sequence) -> None:
        sequence.holds -= 1
        if sequence.ended:
            self._release_if_unheld(sequence)

    def _new_sequence(self, number: int, job: Job, seq_group: SequenceGroup, choice: int) -> Sequence:
        max_length = min(len(job.prompt) + job.max_tokens, self.limits.context_tokens)
        owner = job.tenant, job.request or seq_group.leader
        tokens = job.tokens(choice) if number == seq_group.leader else forked_tokens(job, choice)
        sequence = Sequence(number, job, seq_group, choice, tokens, max_length, owner)
        self._demand.add(owner)
        if job.grammar is not None and seq_group.answers and job.max_tokens:
            assert self._structured_output
            self.wait(sequence, "grammar")
            self._structured_output.start(sequence)
        elif self.limits.speculative_tokens and not job.processor:  # A processor must never see a rejected draft.
            sequence.lookup = PromptLookup(self.limits.speculative_tokens)
        self._live[number], seq_group.numbers[choice] = sequence, number
        return sequence

    def _complete_segment(
        self, sequence: Sequence, segment: SequenceSegment, tokens: list[int], result: StepResult
    ) -> None:
        # A segment that was launched behind a discarded one has read its bad KV, so it must not be cached either.
        if segment.discarded or (sequence.ended and segment.start - segment.unverified > sequence.computed):
            if self.pool.states and sequence.block_table.state:
                self.pool.states.abandon(sequence.block_table.state)
            self.drop_hold(sequence)
            return
        start, known = sequence.computed if segment.unverified else segment.start, len(segment.tokens) - segment.drafts
        end = start + known
        if start < len(sequence.job.prompt):
            self._prompt_tokens_computed += min(end, len(sequence.job.prompt)) - start
        if not sequence.seq_group.has_prompt and not sequence.ended:
            sequence.seq_group.prompt_logprobs += result.prompt_logprobs.get(sequence.number, [])
            # This comes first: it forks the other choices, and stops the leader if its own choice was cancelled.
            self.mark_computed(sequence, end)
        last = end == sequence.max_length
        sequence.samples_in_flight -= segment.samples + segment.drafts
        if sequence.ended:
            end = min(end, len(sequence.tokens))  # it may have been planned ahead of a token that it never got
        elif tokens:
            drafts = result.drafts.get(sequence.number) or segment.tokens[known:]
            event = sequence.accept(tokens, drafts, result)
            self.events.append((sequence.job.id, event))
            last, accepted = event.finish is not None, len(event.tokens) - 1
            end += accepted
            sequence.planned += accepted
            if sequence.matcher:
                self._jumped += accepted
                grammars = self._structured_output
                if grammars and not last and not grammars.follow(sequence, event.tokens):
                    self.wait(sequence, "grammar")
            elif drafts:
                self._drafts.verified(sequence, segment, len(drafts), accepted)
        self.mark_computed(sequence, end)
        if segment.state:
            self._complete_state(sequence)
        if last:
            self._stop(sequence)
        self.drop_hold(sequence)

    def _complete_state(self, sequence: Sequence) -> None:
        if self.pool.states and (table := sequence.block_table.state):
            hashes = partial(self._hashes, sequence)
            self.pool.states.complete(table, sequence.computed, len(sequence.job.prompt), hashes)

    def _share_prompt(self, leader: Sequence) -> None:
        self.events += [(leader.job.id, event) for event in leader.seq_group.take_prompt(leader.job, leader.choice)]
        self._fork(leader)
        if not leader.seq_group.leader_wanted:
            self._stop(leader)

    def _fork(self, sibling: Sequence) -> None:
        """Queue the next choice of its job, if there is one."""
        job, seq_group = sibling.job, sibling.seq_group
        if seq_group.unforked:
            fork = self._new_sequence(next(self._numbers), job, seq_group, seq_group.unforked.pop(0))
            fork.itl_target, fork.hashes = sibling.itl_target, self._hashes(sibling, len(job.prompt) - 1)
            self._waiting.add(fork, len(fork.tokens) - len(fork.hashes) * self.limits.page_size)

    def _stop(self, sequence: Sequence) -> None:
        if not sequence.ended:
            sequence.ended = True
            self._demand.add(sequence.owner, -1)
        self._waiting.discard(sequence)
        if self._running.pop(sequence.number, None):
            self._waiting.release_slot(sequence)
            self._free_runner_state(sequence)
        self._release_if_unheld(sequence)

    def _retracted(self, sequence: Sequence) -> None:
        self._free_runner_state(sequence)
        self.retractions += 1
        if self._on_retracted:
            self._on_retracted(sequence)

    def _free_runner_state(self, sequence: Sequence) -> None:
        """Its next segment, if it gets one, describes it anew."""
        self._drafts.release(sequence.number)
        if sequence.sent_pages:
            sequence.sent_pages = 0
            self._finished.append(sequence.number)

    def _release_if_unheld(self, sequence: Sequence) -> None:
        if not sequence.holds and sequence.number in self._live:
            del self._live[sequence.number], sequence.seq_group.numbers[sequence.choice]
            self.pool.release(sequence.block_table)
            if not self.pool.prefix_cache and not sequence.seq_group.numbers:
                self.pool.discard(self._hashes(sequence, len(sequence.job.prompt)))

    def _hashes(self, sequence: Sequence, length: int) -> list[bytes]:
        return sequence.block_hashes(length, self.limits.page_size)
