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
    ends, gaps = [work[0]["ts"]], []
    for each in work:
        # With programmatic dependent launch, a kernel starts early and waits for the one before. That is not its time.
        start = max(each["ts"], ends[-1])
        gaps.append(start - ends[-1])
        ends.append(max(start, each["ts"] + each["dur"]))
        durations[each["name"]].append(ends[-1] - start)
    kernels = [Kernel(name, len(each) / steps, sum(each) / 1e6 / steps) for name, each in durations.items()]
    calls = [each["name"] for each in events if each.get("cat") in _HOST_CATEGORIES]
    launches = sum(any(kind in name for kind in _LAUNCHES) for name in calls)
    first = len(work) // steps  # The first step found the device drained, so the host was not yet ahead of it.
    idle_share = idle / (ends[-1] - ends[first]) if (idle := sum(gaps[first:])) else 0.0
    return Profile(sorted(kernels, key=lambda each: -each.seconds), launches / steps, idle_share)
