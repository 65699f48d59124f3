"""Runs one kind of step over and over, through the real scheduler and engine, with overlap as on a GPU."""

import itertools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import structs

from baton.engine.executor.model_runner import ModelRunner
from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.loop import Engine
from baton.engine.plan import StepPlan
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.engine.scheduler.sequence import Sequence
from baton.engine.scheduler.sequence_group import TokenList
from baton.engine.spec_decode.prompt_lookup import PromptLookup
from baton.protocol.job import Event, Failed, Job, SamplingParams
from baton.protocol.wire import RESERVED_DECODE_TOKENS, EngineLoad
from baton.utils.errors import BatonError

GREEDY = SamplingParams(temperature=0)
SAMPLED = SamplingParams(temperature=0.8, top_k=50, top_p=0.9)
PENALISED = structs.replace(SAMPLED, repetition_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.5)


@dataclass(frozen=True)
class Workload:
    """Each step decodes a token for every stream, and prefills one new prompt if `prompt_tokens` is set."""

    streams: int = 0
    context_tokens: int = 0  # of each stream, at its first step
    prompt_tokens: int = 0
    sampling: SamplingParams = GREEDY
    hidden_states: bool = False  # Steps that return them use no graph.
    adapters: tuple[str, ...] = ()  # that the streams take in turn
    drafts: int = 0  # of each stream in every step. Nearly all are rejected.

    def pool_tokens(self, steps: int, page_size: int) -> int:
        """Enough KV for this many steps without a retraction. Two prompts are in flight, and one is admitted."""
        margin = RESERVED_DECODE_TOKENS + page_size
        return self.streams * (self.context_tokens + steps + margin) + 3 * (self.prompt_tokens + margin)


class _RepeatingLookup(PromptLookup):
    """Always proposes the prompt's first tokens."""

    def propose(self, tokens: TokenList, in_flight: object = None) -> list[int]:
        return tokens[: self._max_drafts]


class SteadySteps(Engine[Scheduler]):
    """Streams start as on a decode worker whose peer has just sent their KV. They read whatever the pool holds.

    Use it as a context manager, which leaves the runner free for another.
    """

    def __init__(self, runner: ModelRunner, workload: Workload, context_tokens: int) -> None:
        spec, requests = runner.kv_spec, workload.streams + 3
        limits = SchedulerConfig(spec.page_size, context_tokens, runner.max_batch_tokens, requests)
        step_pages = spec.pages_for(runner.max_batch_tokens)
        pool = PagePool(runner.pages, True, None, spec.window_pages, step_pages, runner.state_slots)
        super().__init__(Scheduler(pool, limits, b""), runner, self._on_events, overlap=True)
        self.kv_tokens = 0  # that the streams of the completed steps have attended to
        self._workload, self._vocab_size, self._completed = workload, runner.model.vocab_size, 0
        self._ids, self._random = itertools.count(), random.Random(0)
        self._prompt = self._random.choices(range(self._vocab_size), k=workload.prompt_tokens)
        self._adds_prompts, self._prompt_waits, self._checks = bool(workload.prompt_tokens), False, True
        self._streams = [self._add_stream(seed) for seed in range(workload.streams)]

    def __enter__(self) -> "SteadySteps":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            return
        self._adds_prompts = self._checks = False
        for stream in self._streams:
            self.scheduler.end(stream)
        while self.step():
            pass
        self._runner.launch(StepPlan([], range(next(self._ids))))

    def advance(self, steps: int, clock: Callable[[], float] = time.perf_counter) -> float:
        """Completes this many steps and leaves one in flight. Returns the mean seconds of one."""
        start, end = clock(), self._completed + steps
        while self._completed < end:
            if self._adds_prompts and not self._prompt_waits:
                self._add_prompt()
            if not self.step():
                raise BatonError(f"The scheduler found no work for {self._workload}")
        return (clock() - start) / steps

    def on_admitted(self, sequence: Sequence) -> None:
        if sequence.remote:
            self.scheduler.expect_remote_kv(sequence)
            self.scheduler.commit_remote_kv(sequence, [])
        else:
            self._prompt_waits = False

    def on_completed(self, plan: StepPlan) -> None:
        """A step of another shape would make the figure wrong."""
        self._completed += 1
        streams, prompt, segments = self._workload.streams, self._workload.prompt_tokens, plan.segments
        if not self._checks:
            return
        whole = len(segments) == streams + bool(prompt) and (not prompt or len(segments[-1].tokens) == prompt)
        if not whole or (streams and segments[streams - 1].drafts != self._workload.drafts):
            raise BatonError(f"A step of {self._workload} had segments of {[len(it.tokens) for it in segments]} tokens")
        self.kv_tokens += streams * (segments[0].start + 1)

    def _on_events(self, events: list[tuple[str, Event]], load: EngineLoad) -> None:
        if events and isinstance(last := events[-1][1], Failed):
            raise BatonError(f"A request of {self._workload} failed: {last}")

    def _add_stream(self, seed: int) -> Sequence:
        workload = self._workload
        job = Job(
            id=str(next(self._ids)),
            fingerprint="",
            prompt=self._random.choices(range(self._vocab_size), k=workload.context_tokens),
            max_tokens=self.scheduler.limits.context_tokens - workload.context_tokens,
            sampling=structs.replace(workload.sampling, seed=seed),
            hidden_states=workload.hidden_states,
            adapter=workload.adapters[seed % len(workload.adapters)] if workload.adapters else "",
        )
        stream = self.scheduler.add(job, remote=True)
        stream.lookup = _RepeatingLookup(workload.drafts) if workload.drafts else None
        return stream

    def _add_prompt(self) -> None:
        """Its salt keeps it from the prefix cache."""
        name, self._prompt_waits = str(next(self._ids)), True
        job = Job(id=name, fingerprint="", prompt=self._prompt, max_tokens=1, sampling=GREEDY, cache_salt=name)
        self.scheduler.add(job)
