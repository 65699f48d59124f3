"""The real scheduler and step loop, over a runner whose "KV" is the tokens themselves."""

import zlib

import numpy as np

from baton.engine.kv_cache.block_table import longest_length
from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.loop import Engine, Inbox
from baton.engine.plan import PENDING, StepResult
from baton.engine.scheduler.scheduler import Limits, Scheduler
from baton.protocol.job import Job, LogprobEntry, Tokens

PAGE = 4


def next_token(tokens, choice):
    return zlib.crc32(bytes(tokens), choice) % 4


def allowed_token(tokens, choice, allowed):
    if isinstance(allowed, int):
        return allowed
    candidates = np.flatnonzero(np.unpackbits(np.frombuffer(allowed, np.uint8), bitorder="little"))
    return int(candidates[zlib.crc32(str(tokens).encode(), choice) % len(candidates)])


def score_of(tokens, alternatives):
    """Of the last token. It depends on all of them."""
    return LogprobEntry(-zlib.crc32(str(list(tokens)).encode()), [(0, 0.0)] * alternatives)


def answer(job, context=10**9, choice=0):
    tokens = job.tokens(choice)
    while len(tokens) < min(len(job.prompt) + job.max_tokens, context):
        tokens.append(next_token(tokens, choice))
        if tokens[-1] in job.end_tokens:
            break
    return tokens[len(job.tokens(choice)) :]


class TokenRunner:
    """A step runs only when its result is asked for, as late as a GPU might, so that a page reused early shows."""

    def __init__(self, windows=(0,)):
        self.plans = []
        self._windows = windows  # of each cache group, in pages
        self._slots = {}
        self._drawn = {}

    def launch(self, plan, hooks=None):
        self.plans.append(plan)
        return lambda: self._run(plan)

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

    def _run(self, plan):
        drawn, scores, prompt_scores = {}, {}, {}
        for segment in plan.segments:
            tokens = self._drawn[segment.sequence] if segment.tokens == [PENDING] else segment.tokens
            end = segment.start + len(tokens)
            tables = enumerate((segment.pages, *segment.more_pages))
            context, *others = [self._compute(segment, tokens, group, pages) for group, pages in tables]
            assert others == [context] * (len(self._windows) - 1)
            prompt_scores[segment.sequence] = [
                score_of([*context[: segment.start + row + 1], token], segment.alternatives or 0)
                for row, token in segment.scored
            ]
            drawn[segment.sequence] = []
            for length, draw in enumerate(segment.draws(), end - segment.drafts):
                assert not draw.sampling.penalised or draw.prompt + draw.answer == context[:length]
                if segment.allowed:
                    token = allowed_token(context[:length], draw.choice, segment.allowed[len(drawn[segment.sequence])])
                else:
                    token = next_token(context[:length], draw.choice)
                drawn[segment.sequence].append(token)
                if segment.alternatives is not None:
                    score = score_of([*context[:length], token], segment.alternatives)
                    scores.setdefault(segment.sequence, []).append(score)
        self._drawn = drawn
        return StepResult(list(drawn.values()), scores, prompt_scores)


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
        **timing,
    ):
        """`grammars` takes the inbox, and makes the scheduler's StructuredOutputManager."""
        self.inbox, self.runner, self.events = Inbox(), TokenRunner(windows), []
        step_pages = -(-batch // PAGE)
        pool = PagePool(pages, prefix_cache, windows=windows, step_pages=step_pages)
        limits = Limits(PAGE, longest_length(windows, pages, step_pages, 1 << 16) * PAGE, batch, requests, drafts)
        self.scheduler = Scheduler(pool, limits, b"", structured_output=grammars and grammars(self.inbox))
        self.engine = Engine(self.scheduler, self.runner, self.publish, overlap, self.inbox, **timing)
        self._jobs = 0

    def publish(self, events, load):
        self.events.extend(events)

    def add(self, prompt, max_tokens, generate=True, remote=False, **fields):
        self._jobs += 1
        job = Job(id=str(self._jobs), fingerprint="", prompt=prompt, max_tokens=max_tokens, **fields)
        return self.scheduler.add(job, generate, remote)

    def step(self):
        return self.engine.step()

    def finish(self):
        assert any(not self.step() for _ in range(10_000)), "the engine never went idle"

    def of(self, sequence, kind):
        return [event for job_id, event in self.events if job_id == sequence.job.id and isinstance(event, kind)]

    def tokens(self, sequence, choice=0):
        return [token for event in self.of(sequence, Tokens) if event.choice == choice for token in event.tokens]

    def last_step(self):
        return [(segment.sequence, len(segment.tokens)) for segment in self.runner.plans[-1].segments]
