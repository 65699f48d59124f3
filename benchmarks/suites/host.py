"""The suite `host`: what the host does in a GPU's decode step. It needs no card, but it needs the tests' packages."""

import gc
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from baton.config.settings import WorkerSettings
from baton.engine.executor.model_runner import ModelRunner
from baton.engine.lora.peft import lora_targets
from baton.kernels import device
from baton.models.registry import build_model
from baton.store.weights.checkpoint import read_checkpoint
from baton.utils.errors import BatonError
from baton.utils.gc_tuning import ENGINE_GC_THRESHOLD, tune_gc
from baton.utils.slow_paths import slow_paths
from benchmarks.harness.absent_gpu import Counts, absent_gpu, load_runner, replacing
from benchmarks.harness.random_model import LLAMA_3_8B
from benchmarks.harness.shared_weights import shared_checkpoint
from benchmarks.harness.steady_steps import PENALISED, SteadySteps, Workload
from benchmarks.harness.step_counts import StepCounts, count_step
from benchmarks.reporting.results import Samples, progress
from benchmarks.suites.adapters import random_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.step_cases import ARCHITECTURE_CASES, FORMAT_CASES, TRANSFORMERS_CASES

NOTE = "Launches and graph replays do nothing, so the driver's own time is not counted."
DECODE = Workload(256, 4000, sampling=PENALISED)
EXPERTS, ADAPTERS = (8, 128), (1, 8)

# Llama-8B's heads and vocabulary. The host's time does not depend on the layers, which are inside the graph.
_NARROW_LLAMA = LLAMA_3_8B | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 128, "num_hidden_layers": 1}
_WARM_UP_STEPS, _STEPS, _PAGE_SIZE = 8, 64, 16


class _RunnerClock:
    """Sums the time spent in a runner's launches, and in taking their results."""

    def __init__(self, runner: ModelRunner) -> None:
        self.seconds, launch = 0.0, self._timed(runner.launch)
        runner.launch = lambda *arguments: self._timed(launch(*arguments))  # type: ignore[method-assign]

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: object) -> object:
            start = time.thread_time()
            result = function(*arguments)
            self.seconds += time.thread_time() - start
            return result

        return timed


def host_milliseconds(folder: Path, workload: Workload, repeats: int) -> Iterator[tuple[float, float]]:
    """The mean processor time of a step, and the runner's part of that."""
    checkpoint, counts, download = shared_checkpoint(folder, _NARROW_LLAMA), Counts(), device.download
    tokens = workload.pool_tokens(_WARM_UP_STEPS + _STEPS + 1, _PAGE_SIZE)
    settings = WorkerSettings.load(model=str(folder), kv_cache_tokens=tokens, max_batch_tokens=512, threads=1)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(gc.set_threshold, *gc.get_threshold())
        stack.callback(gc.unfreeze)
        stack.enter_context(absent_gpu(counts))
        stack.enter_context(replacing(download, lambda unwritten: download(unwritten.zero_())))
        runner = load_runner(settings, checkpoint, torch.device("cpu"))
        logits = torch.empty(workload.streams, runner.model.vocab_size, dtype=runner.dtype)

        def head(states: Tensor) -> Tensor:
            return logits[: len(states)]

        stack.enter_context(mock.patch.object(runner.model.lm_head, "kernel", head))
        clock = _RunnerClock(runner)
        tune_gc(ENGINE_GC_THRESHOLD)
        for _ in range(repeats):
            with SteadySteps(runner, workload, runner.model.context_tokens) as steps:
                steps.advance(_WARM_UP_STEPS)
                clock.seconds = 0
                counts.clear()
                times = 1000 * steps.advance(_STEPS, time.thread_time), 1000 * clock.seconds / _STEPS
                if counts.launches["graph"] != _STEPS or slow_paths():
                    raise BatonError(f"The timed steps took a slow path: {slow_paths() or 'no graph'}")
            yield times


def count_with_experts(folder: Path, experts: int) -> StepCounts:
    sizes = {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    return count_step(tiny_checkpoint(folder, "qwen3_moe", **sizes))


def count_with_adapters(folder: Path, adapters: int) -> StepCounts:
    """All are in use in the step."""
    targets = lora_targets(build_model(read_checkpoint(tiny_checkpoint(folder, num_hidden_layers=2)).config))
    return count_step(folder, [random_adapter(folder / f"adapter-{seed}", targets, seed) for seed in range(adapters)])


def _syncs(cases: dict[str, Any], folder: Path) -> dict[str, float]:
    found = {}
    for number, (name, make) in enumerate(cases.items()):
        checkpoint, settings = make(folder / str(number))
        found[name] = float(count_step(checkpoint, **settings).syncs.total())
    return found


async def measure(repeats: int) -> Samples:
    samples: Samples = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for step, runner in host_milliseconds(scratch / "timed", DECODE, repeats):
            for figure, value in ("step_ms", step), ("scheduler_ms", step - runner), ("runner_ms", runner):
                samples["256 sampled, penalised streams of 4,000 tokens", figure].append(value)
        progress("Counting syncs and launches")
        groups = {"architectures": ARCHITECTURE_CASES, "formats": FORMAT_CASES, "transformers": TRANSFORMERS_CASES}
        for group, cases in groups.items():
            syncs = _syncs(cases, scratch / group)
            samples[group, "cases"], samples[group, "syncs"] = [len(syncs)], [sum(syncs.values())]
            samples |= {(f"{group}: {case}", "syncs"): [count] for case, count in syncs.items() if count}
        for what, count, sizes in ("experts", count_with_experts, EXPERTS), ("adapters", count_with_adapters, ADAPTERS):
            for size in sizes:
                counts = count(scratch / f"{what}-{size}", size)
                samples[f"{what}: {size}", "launches"] = [counts.launches.total()]
                samples[f"{what}: {size}", "kernels"] = [counts.kernels.total()]
    return dict(samples)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for step, runner in host_milliseconds(Path(scratch), DECODE, 9):
            print(f"{step:.2f} ms: {step - runner:.2f} in the scheduler and the loop, and {runner:.2f} in the runner")
