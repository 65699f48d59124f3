"""What this machine can do at best, and so the least time that a workload could take on it."""

import ctypes
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from baton.models.base import CausalLM
from baton.models.decoder import EMBEDDING
from baton.models.registry import build_model
from baton.protocol.kv_cache_spec import ELEMENT_BYTES
from baton.store.weights.checkpoint import read_checkpoint
from baton.utils.cgroups import cpu_limit
from baton.utils.errors import BatonError
from benchmarks.harness.compression import bfloat16_share
from benchmarks.reporting.report import processor

TRIAL_SECONDS = 0.4  # for each way of reading or computing
CPU_READ_BYTES, GPU_READ_BYTES = 512 << 20, 4 << 30  # far beyond the caches
_READ_STREAMS = 1, 2, 4, 8
_ROUNDS = 1 << 22
_GPU_MATRIX = 8192


@dataclass(frozen=True)
class Limits:
    name: str
    bytes_per_second: float
    flops_per_second: float
    bfloat16_share: float = 1  # of a bfloat16 weight's two bytes, which the kernels store and read


def measure_limits() -> Limits:
    """The GPU's if there is one, and otherwise those of all cores together."""
    return _gpu_limits() if torch.cuda.is_available() else _cpu_limits()


def _best_rate(work: Callable[[], float]) -> float:
    """`work` returns how much it did. Noise only ever slows it, so the best trial is the nearest to the limit."""
    rates, deadline = [0.0], time.perf_counter() + TRIAL_SECONDS
    while (start := time.perf_counter()) < deadline or len(rates) <= 2:
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)


def _gpu_limits() -> Limits:
    """Each trial launches ten kernels, which hides the cost of launching and waiting."""

    def rate(amount: int, launch: Callable[[], object]) -> float:
        def work() -> float:
            for _ in range(10):
                launch()
            torch.cuda.synchronize()
            return 10 * amount

        return _best_rate(work)

    def measure() -> Limits:
        memory = torch.ones(2, GPU_READ_BYTES // 8, device="cuda")
        matrix = torch.randn(_GPU_MATRIX, _GPU_MATRIX, dtype=torch.bfloat16, device="cuda")
        moved = max(rate(GPU_READ_BYTES, memory.sum), rate(GPU_READ_BYTES, lambda: memory[0].copy_(memory[1])))
        return Limits(torch.cuda.get_device_name(), moved, rate(2 * _GPU_MATRIX**3, lambda: matrix @ matrix.T))

    limits = measure()
    torch.cuda.empty_cache()  # a server sizes its KV pool from what is free
    return limits


def _cpu_limits() -> Limits:
    loops, cores = _compile_loops(), math.ceil(cpu_limit())
    parts = np.array_split(np.ones((CPU_READ_BYTES // 4096, 4096), np.uint8), cores)
    with ThreadPoolExecutor(cores) as threads:  # ctypes releases the GIL

        def rate(loop: Callable[..., float], calls: Sequence[tuple[int, ...]]) -> float:
            return _best_rate(lambda: sum(threads.map(lambda call: loop(*map(ctypes.c_long, call)), calls)))

        reads = ([(part.ctypes.data, part.nbytes, streams) for part in parts] for streams in _READ_STREAMS)
        read = max(rate(loops.read_memory, calls) for calls in reads)
        computed = max(rate(loop, [(_ROUNDS,)] * cores) for loop in (loops.multiply_floats, loops.multiply_pairs))
    return Limits(f"{processor()}, {cores} {'core' if cores == 1 else 'cores'}", read, computed, bfloat16_share())


def _compile_loops() -> ctypes.CDLL:
    """torch's own products fall short of the processor's limit, and of Baton's kernels."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), Path(folder, "loops.so")
        options = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        compiler = os.environ.get("CC", "cc")
        try:
            subprocess.run([compiler, *options, source, "-o", library], check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", error)
            raise BatonError(f"Measuring the processor needs a C compiler, and `{compiler}` failed: {cause}") from None
        loops = ctypes.CDLL(str(library))
    for loop in loops.read_memory, loops.multiply_floats, loops.multiply_pairs:
        loop.restype = ctypes.c_double
    return loops


class Work(NamedTuple):
    bytes: int
    flops: int


def least_work(
    model_folder: str | Path, requests: int, tokens_in: int, tokens_out: int, bfloat16_share: float = 1
) -> list[Work]:
    """The prefill of all the requests, which gives their first tokens, and then each of their joint decode steps."""
    checkpoint = read_checkpoint(Path(model_folder))
    model = build_model(checkpoint.config)
    dtype = model.find_weights(checkpoint).dtype
    share = bfloat16_share if dtype == "bfloat16" else 1
    return model_work(model, ELEMENT_BYTES[dtype], requests, tokens_in, tokens_out, share)


def model_work(
    model: CausalLM, element: int, requests: int, tokens_in: int, tokens_out: int, share: float = 1
) -> list[Work]:
    """As `least_work`, for a model without experts. KV takes `element` bytes a value, and weights `share` of that."""
    shapes = model.checkpoint_shapes()
    vocab_size, hidden_size = shapes.pop(EMBEDDING)  # A step reads all of the head, and next to none of the embedding.
    weights, layers = sum(map(math.prod, shapes.values())), model.attention_layers()
    layer_weights, windows = (weights - vocab_size * hidden_size) // len(layers), [it.params.window for it in layers]
    kv_values, query_values = 2 * layers[0].kv_heads * layers[0].head_size, layers[0].heads * layers[0].head_size

    def step(length: int) -> Work:
        """Of the last of `length` tokens."""
        seen = sum(min(length, window or length) for window in windows)
        flops = 2 * weights + 4 * query_values * seen
        return Work(element * (round(share * weights) + requests * kv_values * seen), requests * flops)

    # A prompt's other tokens need no logits, and of the last layer only their keys and values.
    earlier = np.arange(1, tokens_in)
    seen = sum(int(earlier.clip(max=window or tokens_in).sum()) for window in windows[:-1])
    used = (len(layers) - 1) * layer_weights + kv_values * hidden_size
    first, *rest = (step(tokens_in + generated) for generated in range(tokens_out))
    return [Work(first.bytes, first.flops + requests * (2 * used * len(earlier) + 4 * query_values * seen)), *rest]


def ideal_seconds(limits: Limits, model_folder: str | Path, requests: int, tokens_in: int, tokens_out: int) -> float:
    """Prefill, then each decode step: each takes as long as its bytes or its arithmetic, whichever is longer."""
    steps = least_work(model_folder, requests, tokens_in, tokens_out, limits.bfloat16_share)
    return sum(max(step.bytes / limits.bytes_per_second, step.flops / limits.flops_per_second) for step in steps)


def shares(
    limits: Limits,
    model_folder: str | Path,
    requests: int,
    tokens_in: int,
    tokens_out: int,
    first_token_seconds: float,
    total_seconds: float,
) -> dict[str, float]:
    """Fractions of the limits. `first_token_seconds` lasts until every one of the requests has its first token."""
    prefill, *decode = least_work(model_folder, requests, tokens_in, tokens_out, limits.bfloat16_share)
    read_seconds = sum(step.bytes for step in decode) / limits.bytes_per_second
    return {
        "decode_bandwidth": read_seconds / (total_seconds - first_token_seconds),
        "prefill_arithmetic": prefill.flops / limits.flops_per_second / first_token_seconds,
    }


if __name__ == "__main__":
    found = measure_limits()
    print(f"{found.name}: {found.bytes_per_second / 1e9:.1f} GB/s, {found.flops_per_second / 1e9:.0f} GFLOP/s")
