"""The real scheduler and step loop, over a runner whose "KV" is the tokens themselves."""

import zlib

import numpy as np

from baton.engine.executor.input_batch import InputBatch, take_masks
from baton.engine.kv_cache.block_table import max_table_length
from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.loop import CallQueue, Engine
from baton.engine.plan import PENDING, StepResult
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.protocol.job import Job, LogprobEntry, Tokens
from baton_sim.workers.grammar import SimulatedGrammars, allowed_after

PAGE = 4
REPEATS = 250  # The answer to a prompt that starts with this token mostly repeats itself, so drafts are often right.


def next_token(tokens, choice):
    noise = zlib.crc32(bytes(tokens), choice)
    return tokens[-5] if tokens[0] == REPEATS and len(tokens) > 5 and noise % 61 > 1 else noise % 4


def allowed_token(tokens, choice, allowed):
    if isinstance(allowed, int):
        return allowed
    candidates = np.flatnonzero(np.unpackbits(np.frombuffer(allowed, np.uint8), bitorder="little"))
    return int(candidates[zlib.crc32(str(tokens).encode(), choice) % len(candidates)])


def score_of(tokens, top_logprobs):
    """Of the last token. It depends on all of them."""
    return LogprobEntry(-zlib.crc32(str(list(tokens)).encode()), [(0, 0.0)] * top_logprobs)


def answer(job, context=10**9, choice=0):
    tokens = job.tokens(choice)
    while len(tokens) < min(len(job.prompt) + job.max_tokens, context):
        allowed = allowed_after(tokens[len(job.prompt) :]) if job.grammar else None
        tokens.append(next_token(tokens, choice) if allowed is None else allowed_token(tokens, choice, allowed))
        if tokens[-1] in job.end_tokens:
            break
    return tokens[len(job.tokens(choice)) :]


class TokenRunner:
    """A step runs only when its result is asked for, as late as a GPU might, so that a page reused early shows."""

    def __init__(self, windows=(0,)):
        self.plans = []
        self.idle_launches = 0  # of steps with none in flight before them, for which a GPU would have waited
        self._in_flight = 0
        self._windows = windows  # of each cache group, in pages
        self._slots = {}
        self._states = {}  # by slot, the tokens that a recurrent state stands for
        self._kept = {}  # by sequence: its last step's last token, and how many draft tokens that step rejected
        self._histories = {}  # as a sampler counts them: from the first segment, then from its own samples
        self.batch = InputBatch(PAGE, [window * PAGE + 1 if window else 0 for window in windows])

    def launch(self, plan, hooks=None):
        self.plans.append(plan)
        self.idle_launches += not self._in_flight
        self._in_flight += 1
        segments = self.batch.update(plan)
        return lambda: self._run(plan, segments)

    def _compute(self, segment, tokens, group, pages):
        """Read and write one group's pages, and return all the sequence's tokens."""
        start, end, window = segment.start, segment.start + len(tokens), self._windows[group]
        first = -(-end // PAGE) - len(pages)
        assert first == (max(0, start // PAGE - window) if window else 0)
        slots = {at: (pages[at // PAGE - first], at % PAGE) for at in range(first * PAGE, end)}
        # Like KV, a slot's content depends on all that came before it.
        context = self._slots[slots[start - 1]][1] if start else []
        for position, token in enumerate(tokens, start):
            self._slots[slots[position]] = group, (context := [*context, token])
        assert all(self._slots[slot] == (group, context[: position + 1]) for position, slot in slots.items())
        return context

    def _resolve(self, segment):
        """A segment at its true position, and its tokens."""
        if segment.tokens[0] != PENDING:
            assert not segment.unverified
            return segment, segment.tokens
        token, rejected = self._kept[segment.sequence]
        assert rejected <= segment.unverified and (not segment.unverified or len(segment.tokens) <= 32)
        return self.batch.corrected(segment, rejected), [token, *segment.tokens[1:]]

    def _run(self, plan, segments):
        self._in_flight -= 1
        for segment in plan.segments:
            if segment.history:
                self._histories[segment.sequence] = segment.history[0] + segment.history[1]
        if plan.masks_pending:
            take_masks(plan, segments)
        sampled, logprobs, prompt_logprobs, kept = {}, {}, {}, {}
        for segment, tokens in map(self._resolve, segments):
            end, params = segment.start + len(tokens), segment.params
            context, *others = [self._compute(segment, tokens, *table) for table in enumerate(segment.pages)]
            assert others == [context] * (len(self._windows) - 1)
            if state := segment.state:
                assert ([] if state.source is None else self._states[state.source]) == context[: segment.start]
                self._states |= {slot: context[: segment.start + row + 1] for row, slot in state.targets}
            prompt_logprobs[segment.sequence] = [
                score_of([*context[: segment.start + row + 1], token], params.top_logprobs or 0)
                for row, token in segment.prompt_logprobs
            ]
            own = sampled[segment.sequence] = []
            for length in range(end - segment.drafts, end + segment.samples):
                if segment.allowed:
                    own.append(allowed_token(context[:length], params.choice, segment.allowed[len(own)]))
                else:
                    own.append(next_token(context[:length], params.choice))
                if params.top_logprobs is not None:
                    entry = score_of([*context[:length], own[-1]], params.top_logprobs)
                    logprobs.setdefault(segment.sequence, []).append(entry)
            if own:
                known = end - segment.drafts
                accepted = next((at for at, draft in enumerate(context[known:]) if draft != own[at]), segment.drafts)
                kept[segment.sequence] = own[accepted], segment.drafts - accepted
                if params.sampling.has_penalties:
                    assert self._histories[segment.sequence] == context[:known]
                    self._histories[segment.sequence] = context[:known] + own[: accepted + 1]
        self._kept = kept
        return StepResult(list(sampled.values()), logprobs, prompt_logprobs)


class Bench:
    def __init__(
        self,
        pages=64,
        batch=16,
        requests=8,
        overlap=False,
        prefix_cache=True,
        drafts=0,
        grammars=None,
        windows=(0,),
        state_slots=0,
        changed=None,
        **timing,
    ):
        """`grammars` takes the inbox, and makes the scheduler's StructuredOutputManager in place of a simulated one."""
        self.inbox, self.runner, self.events = CallQueue(), TokenRunner(windows), []
        step_pages = -(-batch // PAGE)
        pool = PagePool(pages, prefix_cache, changed, windows, step_pages, state_slots)
        limits = SchedulerConfig(
            PAGE, max_table_length(windows, pages, step_pages, 1 << 16) * PAGE, batch, requests, drafts
        )
        grammars = grammars(self.inbox) if grammars else SimulatedGrammars(self.inbox.call_soon)
        self.scheduler = Scheduler(pool, limits, b"", structured_output=grammars)
        self.engine = Engine(self.scheduler, self.runner, self.publish, overlap, self.inbox, **timing)
        self._jobs = 0

    def publish(self, events, load):
        self.events.extend(events)

    def add(self, prompt, max_tokens, generate=True, remote=False, **fields):
        self._jobs += 1
        job = Job(id=str(self._jobs), fingerprint="", prompt=prompt, max_tokens=max_tokens, **fields)
        return self.scheduler.add(job, generate, remote)

    def step(self):
        busy = self.engine.step()
        assert len(self.runner.batch) <= self.scheduler.limits.requests
        return busy

    def finish(self):
        assert any(not self.step() for _ in range(10_000)), "the engine never went idle"

    def of(self, sequence, kind):
        return [event for job_id, event in self.events if job_id == sequence.job.id and isinstance(event, kind)]

    def tokens(self, sequence, choice=0):
        return [token for event in self.of(sequence, Tokens) if event.choice == choice for token in event.tokens]

    def last_step(self):
        return [(segment.sequence, len(segment.tokens)) for segment in self.runner.plans[-1].segments]
