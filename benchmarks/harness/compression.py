"""How much smaller the CPU kernels store bfloat16 weights, for figures that count the bytes of weights."""

import functools
import os

import torch

from baton.kernels.cpu.backend import NativeKernels


@functools.cache
def bfloat16_share() -> float:
    """Stored bytes over a checkpoint's bytes, for normally distributed weights. Trained ones take about 1% more."""
    if torch.cuda.is_available():
        return 1
    weight = torch.randn(256, 2048, generator=torch.Generator().manual_seed(0)).bfloat16()
    kernels = NativeKernels(torch.bfloat16, os.environ.get("BATON_CPU_LEVEL", "auto"))
    return kernels.linear(weight).packed.nbytes / weight.nbytes
