"""Counts the launches and the host syncs of a decode step on the GPU back end, without a card."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from baton.config.settings import WorkerSettings
from baton.engine.executor import cuda_graphs
from baton.engine.executor.model_runner import RunnerCallbacks
from baton.engine.loader import open_model
from baton.engine.lora.peft import LoRAWeights, read_adapter
from benchmarks.harness.absent_gpu import META, Counts, absent_gpu, counting, load_runner
from benchmarks.harness.steady_steps import PENALISED, SteadySteps, Workload

STREAMS, _CONTEXT_TOKENS = 8, 64
_WARM_UP_STEPS = 3


class StepCounts(NamedTuple):
    launches: Counter[str]
    kernels: Counter[str]
    syncs: Counter[str]


def count_step(folder: Path, adapters: Sequence[Path] = (), **settings: Any) -> StepCounts:
    """Counts a step of sampled, penalised streams, spread over the adapters. `settings` are a worker's."""
    limits = {"max_context_tokens": _CONTEXT_TOKENS, "kv_cache_tokens": 2048, "max_batch_tokens": 256}
    limits |= {"max_requests": 2 * STREAMS, "max_adapters": max(len(adapters), 1)}
    parsed = WorkerSettings.load(
        model=str(folder), dtype="bfloat16", threads=torch.get_num_threads(), **limits | settings
    )
    counts, listed = Counts(), dict[str, LoRAWeights]()
    with (
        absent_gpu(counts),
        counting(counts),
        mock.patch.object(cuda_graphs, "_SIZES", (STREAMS,)),  # Capturing all takes long.
    ):
        runner = load_runner(parsed, open_model(parsed), META, RunnerCallbacks(listed.__getitem__))
        for each in adapters:
            adapter = read_adapter(each, runner.adapters.targets, runner.dtype, [])
            listed[adapter.digest] = adapter
        workload = Workload(STREAMS, 20, sampling=PENALISED, adapters=tuple(listed))
        steps = SteadySteps(runner, workload, _CONTEXT_TOKENS)
        steps.advance(_WARM_UP_STEPS)
        counts.clear()
        counts.step += 1
        steps.advance(1)
    return StepCounts(counts.launches, counts.kernels, counts.syncs)
