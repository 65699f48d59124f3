"""What the engine spends on a step apart from the model, and how that grows with the load.

The real engine, scheduler and page pool run over a stand-in runner. Each request that ends is replaced at once, and
the pool is full, so that steps admit, hash, evict and release as well as decode.
"""

import asyncio
import gc
import itertools
import random
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from baton.engine.executor.input_batch import InputBatch
from baton.engine.executor.kv_pool import step_metadata
from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.loop import MAX_COMMANDS_PER_STEP, Engine
from baton.engine.plan import LayerHooks, StepPlan, StepResult
from baton.engine.sampling.batch_sampler import BatchSampler
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.kernels.device import joined
from baton.kernels.torch_backend import TorchKernels
from baton.protocol.job import Event, Job, SamplingParams, Tokens
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.protocol.wire import RESERVED_DECODE_TOKENS, EngineLoad
from baton.utils.gc_tuning import ENGINE_GC_THRESHOLD, tune_gc
from benchmarks.reporting.results import Samples

PAGE_SIZE, TOKENS_OUT, STEPS = 16, 128, 32
_SPEC = KVCacheSpec(layers=1, kv_heads=1, head_size=64, page_size=PAGE_SIZE, dtype="bfloat16")


@dataclass(frozen=True)
class Case:
    running: int = 256
    tokens_in: int = 512
    prefixes: int = 256  # of 512 tokens, that the pool can cache beside the running requests
    waiting: int = 0
    fragmented: bool = False  # pages are evicted in no order
    sampling: SamplingParams | None = None  # If set, the real sampler runs too, and counts as part of the step.


USUAL = Case()
CASES = {
    "10x requests": replace(USUAL, running=10 * USUAL.running),
    "10x prompt length": replace(USUAL, tokens_in=10 * USUAL.tokens_in),
    "10x cached prefixes": replace(USUAL, prefixes=10 * USUAL.prefixes),
    "fragmented pool": replace(USUAL, fragmented=True),
    "fragmented pool, 10x cached prefixes": replace(USUAL, prefixes=10 * USUAL.prefixes, fragmented=True),
    "4,096 waiting": replace(USUAL, waiting=4096),
}
VOCAB_SIZE = 32_000
SAMPLERS = {
    "greedy": SamplingParams(temperature=0),
    "penalised": SamplingParams(temperature=0, repetition_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.5),
}


class Simulation:
    """The engine's runner and clients."""

    def __init__(self, case: Case) -> None:
        self._prompt = list(range(case.tokens_in))
        self._numbers = itertools.count()
        self._batch = InputBatch(PAGE_SIZE)
        self._sampling, self._sampler = case.sampling or SamplingParams(), None
        if case.sampling:
            self._sampler = BatchSampler(TorchKernels(torch.device("cpu"), torch.float32), case.running, VOCAB_SIZE)
        self.finished = 0
        self.runner_seconds = self.batch_seconds = 0.0

        context = case.tokens_in + TOKENS_OUT
        limits = SchedulerConfig(PAGE_SIZE, context, batch_tokens=case.running * case.tokens_in, requests=case.running)
        pages = case.running * limits.pages_for(context + RESERVED_DECODE_TOKENS) + case.prefixes * limits.pages_for(
            512
        )
        pool = _full_pool(pages, 1 if case.fragmented else limits.pages_for(512))
        self.engine = Engine(Scheduler(pool, limits, b""), self, self._publish)
        for number in range(case.running):
            self._submit(2 + number % (TOKENS_OUT - 1))  # so that about as many end in every step
        for _ in range(case.waiting):
            self._submit(TOKENS_OUT)
        for _ in range(-(-(case.running + case.waiting) // MAX_COMMANDS_PER_STEP)):  # so that no timed step adds them
            self.engine.step()

    def milliseconds(self, steps: int) -> tuple[float, float]:
        """The mean processor time of a step without its runner, and of building its Batch."""
        self.runner_seconds = self.batch_seconds = 0.0
        start = time.thread_time()
        for _ in range(steps):
            self.engine.step()
        return 1000 * (time.thread_time() - start - self.runner_seconds) / steps, 1000 * self.batch_seconds / steps

    def launch(self, plan: StepPlan, hooks: LayerHooks | None = None) -> Callable[[], StepResult]:
        start = time.thread_time()
        segments = self._batch.update(plan)
        step_metadata(segments, _SPEC)
        self.batch_seconds += time.thread_time() - start
        sampled = [[7] if segment.samples else [] for segment in plan.segments]
        logits = torch.randn(sum(map(len, sampled)), VOCAB_SIZE) if self._sampler else None
        self.runner_seconds += time.thread_time() - start
        if self._sampler and logits is not None:
            self._sampler.update(plan)
            tokens = iter(self._sampler.sample(segments, joined(each.tokens for each in segments), logits)[0].tolist())
            sampled = [[next(tokens) for _ in each] for each in sampled]
        return lambda: StepResult(sampled)

    def _publish(self, events: list[tuple[str, Event]], load: EngineLoad) -> None:
        for _, event in events:
            if isinstance(event, Tokens) and event.finish:
                self.finished += 1
                self._submit(TOKENS_OUT)

    def _submit(self, tokens_out: int) -> None:
        number = next(self._numbers)
        job = Job(
            id=str(number),
            fingerprint="",
            prompt=[number, *self._prompt[1:]],
            max_tokens=tokens_out,
            sampling=self._sampling,
        )
        self.engine.inbox.call_soon(self._add, job)

    def _add(self, job: Job) -> None:
        self.engine.scheduler.add(job)


def _full_pool(pages: int, run: int) -> PagePool:
    """All its pages are cached, in runs that were last used in a random order."""
    pool, rng = PagePool(pages), random.Random(0)
    tables = [pool.allocate([], min(run, pages - start)) for start in range(0, pages, run)]
    rng.shuffle(tables)
    for table in tables:
        assert table
        pool.publish(table, [rng.randbytes(16) for _ in range(table.length)])
        pool.release(table)
    return pool


def _held_bytes(case: Case) -> int:
    """Of the engine and its jobs."""
    gc.collect()
    tracemalloc.start()
    try:
        simulation = Simulation(case)
        simulation.milliseconds(1)
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def _milliseconds(case: Case) -> tuple[float, float]:
    simulation = Simulation(case)
    gc.collect()  # or the garbage of the last case would count against this one
    thresholds = gc.get_threshold()
    tune_gc(ENGINE_GC_THRESHOLD)
    try:
        return simulation.milliseconds(STEPS)
    finally:
        gc.unfreeze()
        gc.set_threshold(*thresholds)


async def measure(repeats: int) -> Samples:
    """A ratio is to the usual case."""
    samples: Samples = defaultdict(list)
    name = f"scheduling {USUAL.running} requests"
    for _ in range(repeats):
        step, batch = _milliseconds(USUAL)
        samples[name, "step_ms"].append(step)
        samples[name, "batch_ms"].append(batch)
        for label, case in CASES.items():
            samples[f"scheduling, {label}", "time_ratio"].append(_milliseconds(case)[0] / step)
        for label, sampling in SAMPLERS.items():
            step, _ = _milliseconds(replace(USUAL, tokens_in=4000, sampling=sampling))
            samples[f"scheduling and sampling {USUAL.running} {label} requests of 4,000 tokens", "step_ms"].append(step)
    held = _held_bytes(USUAL)
    samples[name, "memory_mb"] = [held / 1e6]
    for label, case in CASES.items():
        if not case.fragmented:  # which changes only the order of the same pages
            samples[f"scheduling, {label}", "memory_ratio"] = [_held_bytes(case) / held]
    return dict(samples)


if __name__ == "__main__":
    for (workload, figure), values in asyncio.run(measure(3)).items():
        print(f"{workload}: {figure}", *(f"{value:.2f}" for value in values))
