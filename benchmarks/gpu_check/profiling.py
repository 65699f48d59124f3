"""Where a step's time goes, from torch.profiler's trace."""

import json
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from baton.utils.errors import BatonError
from benchmarks.gpu_check.records import Kernel, Profile

GPU_CATEGORIES = "kernel", "gpu_memcpy", "gpu_memset"
_CPU_CATEGORIES = ("cpu_op",)  # for a dry run
_HOST_CATEGORIES, _LAUNCHES = ("cuda_runtime", "cuda_driver"), ("Launch", "Memcpy", "Memset")


def profile_steps(advance: Callable[[int], object], steps: int, on_gpu: bool) -> Profile:
    """The device is drained before and after, so that the trace has exactly the steps that were launched in it."""
    drain = torch.cuda.synchronize if on_gpu else lambda: None
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # It is about profiles of several cycles.
    drain()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        advance(steps)
        drain()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"]
    return summarize(events, steps, GPU_CATEGORIES if on_gpu else _CPU_CATEGORIES)


def summarize(events: list[dict[str, Any]], steps: int, categories: tuple[str, ...]) -> Profile:
    """`events` are those of a Chrome trace, whose times are in microseconds."""
    work = sorted((each for each in events if each.get("cat") in categories), key=lambda each: each["ts"])
    if not work:
        raise BatonError("torch.profiler recorded no kernel. It needs CUPTI, and the permission to use it.")
    durations: dict[str, list[float]] = defaultdict(list)
    for each in work:
        durations[each["name"]].append(each["dur"])
    kernels = [Kernel(name, len(each) / steps, sum(each) / 1e6 / steps) for name, each in durations.items()]
    calls = [each["name"] for each in events if each.get("cat") in _HOST_CATEGORIES]
    launches = sum(any(kind in name for kind in _LAUNCHES) for name in calls)
    # The first step found the device drained, so the host was not yet ahead of it.
    idle_share = _idle_share(work[max(len(work) // steps - 1, 0) :])
    return Profile(sorted(kernels, key=lambda each: -each.seconds), launches / steps, idle_share)


def _idle_share(work: list[dict[str, Any]]) -> float:
    """From the end of the first event on."""
    start = end = work[0]["ts"] + work[0]["dur"]
    idle = 0.0
    for each in work[1:]:
        idle += max(0, each["ts"] - end)
        end = max(end, each["ts"] + each["dur"])
    return idle / (end - start) if idle else 0.0
