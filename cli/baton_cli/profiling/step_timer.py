"""The process that loads a model as a worker does, and times it. It writes a WorkerProfile, or why there is none."""

import os
import platform
import random
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain, count, pairwise, repeat
from pathlib import Path
from typing import NoReturn

import msgspec
import torch
from tqdm import tqdm

from baton.config.hf_config import is_encoder
from baton.config.settings import WorkerSettings
from baton.engine.executor.kv_pool import allocate_memory
from baton.engine.executor.model_runner import ModelRunner
from baton.engine.loader import ModelLoader, open_model
from baton.engine.plan import SequenceParams, SequenceSegment, StateIndices, StepPlan, StepRunner
from baton.protocol.job import SamplingParams
from baton.protocol.kv_cache_spec import window_start
from baton.protocol.model_card import ModelCard
from baton.transfer.copy_ranges import KVPoolPair
from baton.transfer.descriptors import descriptors_of
from baton.transfer.transports.base import TransferError
from baton.utils.cgroups import cpu_limit
from baton.utils.errors import BatonError
from baton.utils.gc_tuning import ENGINE_GC_THRESHOLD, tune_gc
from baton.worker.core.transfer_setup import open_transport
from baton.worker.tensor_parallel.leader import RankLeader
from baton_sim.planner.fitting import ProbeLimits, StepShape, fit, probes
from baton_sim.planner.profile import RecurrentState, WorkerProfile

ROUNDS = 3  # Each round times every step, so that a passing slowdown of the machine affects all steps alike.
_MIN_SECONDS, _MAX_REPEATS = 0.1, 8  # of one step in one round
_WRITE_BYTES = 32 << 20
_MIN_CONTEXT_TOKENS = 64


class StepTimer:
    def __init__(self, runner: ModelRunner, steps: StepRunner, vocabulary: int) -> None:
        self._runner, self._steps, self._vocabulary = runner, steps, vocabulary
        self._random = random.Random(0)

    def fill(self, tokens: int, chunk: int) -> None:
        """Write to the KV pool first: untouched memory is too quick to read on a CPU, and may hold NaN on a GPU."""
        runner, kv_spec = self._runner, self._runner.kv_spec
        runner.memory[runner.pool.nbytes :].zero_()  # any recurrent states
        if not runner.pool.is_cuda:
            runner.pool[:, : kv_spec.pool_pages(tokens)].view(torch.uint8).zero_()
            return
        pages, length = count(), max(1, chunk // kv_spec.page_size) * kv_spec.page_size
        for _ in range(0, tokens, length):
            self._steps.launch(StepPlan([self._segment(0, 0, length, pages)]))()

    def time(self, probe: StepShape) -> list[float]:
        """On a GPU each step is launched before the last has ended, as in the engine."""
        first, overlap = self._plan(probe), self._runner.pool.is_cuda
        again = StepPlan([msgspec.structs.replace(each, pages=(), params=None) for each in first.segments])
        plans = chain([first], repeat(again))  # The runner keeps the block tables, as it does for the engine.
        pending = self._steps.launch(next(plans)) if overlap else None
        ends = [] if overlap else [time.perf_counter()]
        while len(ends) < 2 or (len(ends) <= _MAX_REPEATS and ends[-1] - ends[0] < _MIN_SECONDS):
            launched = self._steps.launch(next(plans))
            (pending or launched)()
            pending = launched if overlap else None
            ends.append(time.perf_counter())
        if pending:
            pending()
        return [end - began for began, end in pairwise(ends)]

    def _plan(self, probe: StepShape) -> StepPlan:
        shapes = [(probe.context, 1, True)] * probe.streams + [(*chunk, False) for chunk in probe.chunks]
        pages = count()
        segments = [
            self._segment(number, start, length, pages, samples)
            for number, (start, length, samples) in enumerate(shapes)
        ]
        return StepPlan(segments)

    def _segment(
        self, number: int, start: int, length: int, pages: Iterator[int], samples: bool = False
    ) -> SequenceSegment:
        runner, kv_spec = self._runner, self._runner.kv_spec
        index, end = start // kv_spec.page_size, kv_spec.pages_for(start + length)
        tables = [
            [next(pages) % runner.pages for _ in range(window_start(window, index), end)]
            for window in kv_spec.window_pages
        ]
        params = SequenceParams(SamplingParams(seed=number))
        # The tokens vary, since an MoE layer reads only the experts that they are routed to.
        tokens = self._random.choices(range(self._vocabulary), k=length)
        slot = number % (runner.state_slots or 1)
        state = StateIndices(slot if start else None, [(length - 1, slot)]) if runner.state_slots else None
        return SequenceSegment(number, start, tokens, tables, samples, params=params, state=state)


def _profile(settings: WorkerSettings, card: ModelCard, runner: ModelRunner, steps: StepRunner) -> WorkerProfile:
    kv_spec, on_gpu = runner.kv_spec, runner.pool.is_cuda
    if card.context_tokens < _MIN_CONTEXT_TOKENS or "generate" not in card.tasks:
        raise BatonError(f"it must write answers, and have a context of {_MIN_CONTEXT_TOKENS} tokens or more")
    cores = settings.threads or int(cpu_limit())
    if not on_gpu and cores > max(cpu_limit(), settings.tensor_parallel):
        raise BatonError(f"it would have {cores} cores, and this machine has {cpu_limit():g}")
    timer, kv_tokens = StepTimer(runner, steps, card.vocab_size), kv_spec.pool_tokens(runner.pages)
    context_tokens, windows = min(card.context_tokens, kv_tokens), tuple(group.window for group in kv_spec.groups)
    requests = min(settings.max_requests, runner.state_slots or settings.max_requests)
    limits = ProbeLimits.of(on_gpu, context_tokens, kv_tokens, runner.max_batch_tokens, requests)
    with tqdm(desc="Measuring a worker", total=ROUNDS + 1, unit="round", leave=False, disable=None) as bar:
        timer.fill(limits.tokens, min(runner.max_batch_tokens, context_tokens - 1))
        chosen = probes(limits, lambda probe: min(timer.time(probe)))
        rounds = []
        for _ in range(ROUNDS):
            bar.update()
            rounds.append({probe: timer.time(probe) for probe in chosen})
    write_seconds, write_rate = _time_writes(settings, runner)
    return WorkerProfile(
        hardware=f"{torch.cuda.get_device_name() if on_gpu else platform.machine()}, {runner.kernels.name}",
        gpus=settings.tensor_parallel if on_gpu else 0,
        cores=cores,
        kv_tokens=kv_tokens,
        context_tokens=card.context_tokens,
        batch_tokens=runner.max_batch_tokens,
        page_size=settings.page_size,
        kv_bytes_per_token=kv_spec.layers * kv_spec.layer_page_bytes // kv_spec.page_size,
        sliding_windows=windows if any(windows) else msgspec.UNSET,
        recurrent_state=RecurrentState(runner.state_slots, state.slot_bytes)
        if (state := kv_spec.state)
        else msgspec.UNSET,
        write_seconds=round(write_seconds, 6),
        write_bytes_per_second=round(write_rate),
        **fit(limits, rounds, windows)._asdict(),
    )


def _time_writes(settings: WorkerSettings, runner: ModelRunner) -> tuple[float, float]:
    """Between two small pools of this process, over the pool's transport: a WRITE's fixed time, and its rate."""
    kv_spec = runner.kv_spec.of_rank(0)
    pages, page = max(2, _WRITE_BYTES // kv_spec.page_bytes), kv_spec.layer_page_bytes
    source, target = (
        open_transport(settings, allocate_memory(pages * kv_spec.page_bytes, runner.pool.device).zero_(), receives)
        for receives in (False, True)
    )
    writer = source.connect("127.0.0.1", target.endpoint())

    def timed(layers: int, count: int) -> float:
        spans = KVPoolPair(page, pages, pages).spans(range(layers), range(count), range(count))
        began = time.perf_counter()
        writer.write(descriptors_of(spans))
        return time.perf_counter() - began

    small, large = (
        statistics.median(timed(*size) for _ in range(7)) for size in [(1, 1), (kv_spec.pool_layers, pages)]
    )
    return small, pages * kv_spec.page_bytes / large


def _answer(found: WorkerProfile | BatonError | TransferError) -> NoReturn:
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(found if isinstance(found, WorkerProfile) else str(found)))
    os._exit(0)  # Other ranks and the transports' threads end with it.


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        settings, ranks = WorkerSettings.load(), RankLeader()
        if is_encoder((checkpoint := open_model(settings)).config):
            raise BatonError("the model writes no answers, so its pool has nothing to split")
        card, runner = ModelLoader(settings, checkpoint).start(partial(ranks.start, settings, None, _answer))
        tune_gc(ENGINE_GC_THRESHOLD)
        _answer(_profile(settings, card, runner, ranks.lead(runner)))
    except (BatonError, TransferError) as error:
        _answer(error)


if __name__ == "__main__":
    main()
