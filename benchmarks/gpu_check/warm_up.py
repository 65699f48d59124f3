"""Compiles all kernels in parallel, before anything is timed."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from baton.kernels.cuda.prebuild import FlashInferModule, prebuild
from baton.models.registry import build_model
from benchmarks.gpu_check.catalog import Sizes, workloads_of
from benchmarks.gpu_check.jobs import Job, plan_jobs
from benchmarks.gpu_check.processes import GpuProperties, JobProcess
from benchmarks.gpu_check.records import Problem, Record
from benchmarks.reporting.results import progress

_LAYERS = 2
_MODEL_BYTES = 9 << 30  # for a model of that many layers, with its KV pool, activations and CUDA context
_OF_CORE_TESTS = (
    FlashInferModule(torch.float16, 64),
    FlashInferModule(torch.bfloat16, 64),
    FlashInferModule(torch.bfloat16, 128),
)


def flashinfer_modules(parts: list[str], models: list[str]) -> list[FlashInferModule]:
    configs = [Sizes().config(each) for each in models if workloads_of(each, parts)]
    layers = [layer for each in configs for layer in build_model(each).attention_layers()]
    needed = [FlashInferModule(torch.bfloat16, each.head_size, bool(each.params.window)) for each in layers]
    return list(dict.fromkeys([*needed, *(_OF_CORE_TESTS if "tests" in parts else ())]))


def warm_up(parts: list[str], models: list[str], gpu: GpuProperties | None, timeout: float) -> tuple[float, float]:
    """Returns the seconds for FlashInfer's modules, and for Triton's kernels.

    A failure here is only printed. What is missing is then compiled as its model loads, or fails there again.
    """
    start = time.monotonic()
    if gpu and (modules := flashinfer_modules(parts, models)):
        _run_together([Job("FlashInfer", partial(partial, _prebuild, gpu.capability, modules), [])], timeout)
    built, at_once = time.monotonic(), gpu.free_bytes // _MODEL_BYTES if gpu else 2
    with tempfile.TemporaryDirectory() as scratch:
        jobs = plan_jobs(parts, models, Sizes(not gpu, _LAYERS), Path(scratch), timed=False)
        for first in range(0, len(jobs), at_once) if min(at_once, len(jobs)) > 1 else ():
            _run_together(jobs[first : first + at_once], timeout)
    return built - start, time.monotonic() - built


def _prebuild(capability: str, modules: list[FlashInferModule]) -> Iterator[Record]:
    prebuild(capability, modules)
    yield from ()


def _run_together(jobs: list[Job], timeout: float) -> None:
    progress(f"Compiling for {', '.join(each.name for each in jobs)}")
    with ExitStack() as stack:
        processes = [stack.enter_context(JobProcess(each)) for each in jobs]
        for process in processes:
            process.start()
        for process in processes:
            for record in process.records(timeout):
                if isinstance(record, Problem):
                    progress(f"The warm-up of {record.subject} did not finish: {record.message}")
