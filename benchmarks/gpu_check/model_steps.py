"""Loads one model as a worker does, and times and profiles its steps."""

import statistics
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from msgspec import structs
from torch import Tensor

from baton.config.settings import WorkerSettings
from baton.engine.executor.model_runner import ModelRunner, RunnerCallbacks
from baton.engine.loader import ModelLoader
from baton.engine.lora.peft import LoRAWeights, lora_targets, read_adapter
from baton.layers.embedding import VocabParallelEmbedding
from baton.layers.moe import MoE, TopKRouter
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.utils.errors import BatonError
from baton.utils.gc_tuning import ENGINE_GC_THRESHOLD, tune_gc
from baton.utils.slow_paths import slow_paths
from benchmarks.gpu_check.catalog import CONTEXT_TOKENS, MODELS, Sizes, describe
from benchmarks.gpu_check.profiling import profile_steps
from benchmarks.gpu_check.records import Problem, Record, Startup, Step, step_key
from benchmarks.harness.hardware import model_work
from benchmarks.harness.shared_weights import shared_checkpoint
from benchmarks.harness.steady_steps import SteadySteps, Workload
from benchmarks.suites.adapters import random_adapter

_PAGE_SIZE = 16
_WARM_UP_STEPS, _TRIALS = 3, 3
_MAX_STEPS = _WARM_UP_STEPS + _TRIALS * _PAGE_SIZE + 1
_LONG_PROMPT_TOKENS = 2048


def stream_bytes(spec: KVCacheSpec, length: float) -> float:
    """The KV that one token reads, and the recurrent state that it reads and writes."""
    tokens = sum(min(length, window or length) for window in spec.windows or (0,) * spec.layers)
    return tokens * spec.layer_page_bytes / spec.page_size + (2 * spec.state.slot_bytes if spec.state else 0)


class ModelSteps:
    """The constructor does what needs no device."""

    def __init__(self, name: str, workloads: list[str], sizes: Sizes, scratch: Path, timed: bool) -> None:
        self._name, self._on_gpu, self._timed = name, not sizes.dry_run, timed
        self._workloads = {each: sizes.workload(each) for each in workloads}
        checkpoint = shared_checkpoint(scratch / name, sizes.config(name), MODELS[name].weight_format)
        self._checkpoint = replace(checkpoint, quantization=MODELS[name].quantization)
        self._settings = WorkerSettings.load(
            model=str(scratch / name),
            kernels="flashinfer" if self._on_gpu else "native",
            page_size=_PAGE_SIZE,
            kv_cache_tokens=max(self._pool_tokens(each) for each in self._workloads.values()),
            max_batch_tokens=None if self._on_gpu else sizes.workload("prefill-8192").prompt_tokens,
        )
        self._loader = ModelLoader(self._settings, self._checkpoint)
        self._adapters = self._random_adapters(scratch / name / "adapter")

    def __call__(self) -> Iterator[Record]:
        yield from self._drop_what_does_not_fit()
        if not self._workloads:
            return
        self._dense_bytes, self._expert_bytes = self._weight_bytes()
        self._flops = {name: self._prefill_flops(each) for name, each in self._workloads.items()}
        self._runner, startup = self._load()
        yield (startup := structs.replace(startup, slow_paths=list(slow_paths().values())))
        tune_gc(ENGINE_GC_THRESHOLD)
        steps = []
        for name in self._workloads:
            try:
                steps.append(self._time(name))
                yield steps[-1]
            except Exception:  # A kernel may raise anything.
                yield Problem(step_key(self._name, name), traceback.format_exc())
        for step in steps if self._timed else ():  # These come last, since CUPTI goes on slowing launches.
            try:
                yield self._profile(step)
            except Exception:
                yield Problem(step_key(self._name, step.workload), traceback.format_exc())
        if len(slow_paths()) > len(startup.slow_paths):
            yield structs.replace(startup, slow_paths=list(slow_paths().values()))

    def _random_adapters(self, folder: Path) -> dict[str, LoRAWeights]:
        """They have equal values, and each takes a slot of its own."""
        if not (names := {name for each in self._workloads.values() for name in each.adapters}):
            return {}
        targets = lora_targets(self._loader.unloaded)
        adapter = read_adapter(random_adapter(folder, targets, 0), targets, torch.bfloat16, [])
        return {name: replace(adapter, digest=name) for name in names}

    def _pool_tokens(self, workload: Workload) -> int:
        return workload.pool_tokens(_MAX_STEPS, _PAGE_SIZE)

    def _drop_what_does_not_fit(self) -> Iterator[Problem]:
        """Drops the workloads whose KV does not fit the GPU, the largest first."""
        for name in sorted(self._workloads, key=lambda each: -self._pool_tokens(self._workloads[each])):
            if (tokens := self._pool_tokens(self._workloads[name])) != self._settings.kv_cache_tokens:
                self._settings = self._settings.model_copy(update={"kv_cache_tokens": tokens})
                self._loader = ModelLoader(self._settings, self._checkpoint)
            try:
                self._loader.pool_pages(*self._loader.expected_budget())
                return
            except BatonError as error:
                del self._workloads[name]
                yield Problem(step_key(self._name, name), str(error), failed=False)

    def _weight_bytes(self) -> tuple[int, int]:
        """The bytes of all matrices but the embedding and the experts, and of one expert in every layer."""
        weights, dense, expert = self._loader.weights, 0, 0
        for module in self._loader.unloaded.modules():
            matrices = module.matrices()
            size = sum(weights.formats[it.name].memory_bytes(weights.tensors, it, torch.bfloat16) for it in matrices)
            if isinstance(module, MoE):
                expert += size // module.router.experts
            elif not isinstance(module, VocabParallelEmbedding):
                dense += size
        return dense, expert

    def _prefill_flops(self, workload: Workload) -> int:
        if self._expert_bytes or not workload.prompt_tokens:
            return 0
        return model_work(self._loader.unloaded, 2, 1, workload.prompt_tokens, 1)[0].flops

    def _load(self) -> tuple[ModelRunner, Startup]:
        model, times = self._loader.unloaded, [self._now()]
        size, load_weights = self._loader.weights.memory_bytes(torch.bfloat16), model.load_weights

        def timed(*arguments: Any, **options: Any) -> object:
            times.append(self._now())
            loaded = load_weights(*arguments, **options)
            times.append(self._now())
            return loaded

        with mock.patch.object(model, "load_weights", timed):
            runner = self._loader.load(None, RunnerCallbacks(self._adapters.__getitem__))
        startup = Startup(self._name, size, times[1] - times[0], times[2] - times[1], self._now() - times[2])
        with torch.inference_mode():
            for layer in runner.pool:  # A card draws less power on zeros, and then runs faster.
                layer.normal_()
            runner.memory[runner.pool.nbytes :].view(torch.float32).normal_()  # any recurrent states
        return runner, startup

    def _now(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def _time(self, name: str) -> Step:
        """The median of several trials. A trial of short steps spans one page, so it has its share of allocations."""
        workload = self._workloads[name]
        count = 3 if workload.prompt_tokens >= _LONG_PROMPT_TOKENS or not (self._timed and self._on_gpu) else _PAGE_SIZE
        with SteadySteps(self._runner, workload, CONTEXT_TOKENS) as steps:
            first = _WARM_UP_STEPS * steps.advance(_WARM_UP_STEPS)
            steps.kv_tokens = 0
            seconds = statistics.median(steps.advance(count) for _ in range(_TRIALS))
            length = steps.kv_tokens / (_TRIALS * count * (workload.streams or 1))
        with torch.inference_mode():
            if not self._runner.pool[-1, : self._runner.pages].sum(dtype=torch.float32).isfinite():
                raise BatonError("The last layer's KV is not finite, so the steps did not compute on real numbers")
        touched = self._experts_touched(workload) if self._expert_bytes and workload.streams else None
        weight_bytes = self._dense_bytes + (touched or 0) * self._expert_bytes
        kv_bytes = workload.streams * stream_bytes(self._runner.kv_spec, length)
        work = weight_bytes, kv_bytes, self._flops[name], touched, workload.prompt_tokens
        return Step(self._name, name, describe(workload), seconds, first, *work)

    def _experts_touched(self, workload: Workload) -> float:
        """The mean number of experts that a layer uses in a step. It runs the workload again without graphs."""
        chosen, route = [], TopKRouter.__call__

        def recording(router: TopKRouter, x: Tensor) -> tuple[Tensor, Tensor]:
            weights, ids = route(router, x)
            chosen.append(ids.clone())
            return weights, ids

        with (
            mock.patch.object(TopKRouter, "__call__", recording),
            SteadySteps(self._runner, replace(workload, hidden_states=True), CONTEXT_TOKENS) as steps,
        ):
            steps.advance(_WARM_UP_STEPS)
        # A hybrid model's first step also computes the end of each prompt.
        return statistics.mean(len(set(ids.flatten().tolist())) for ids in chosen if len(ids) == workload.streams)

    def _profile(self, step: Step) -> Step:
        workload = self._workloads[step.workload]
        count = 2 if workload.prompt_tokens >= _LONG_PROMPT_TOKENS else 4
        with SteadySteps(self._runner, workload, CONTEXT_TOKENS) as steps:
            steps.advance(2)
            return structs.replace(step, profile=profile_steps(steps.advance, count, self._on_gpu))
