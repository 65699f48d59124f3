"""Programmatic dependent launch (PDL), on sm_90 and later: a kernel starts while the one before it still runs.

A kernel that is launched with `launch_pdl` must call `wait_for_previous` on every path, before it reads or writes
anything but weights and the step's plan.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


@cache
def has_pdl(device: torch.device) -> bool:
    """The value for a launch's `launch_pdl`."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def wait_for_inputs() -> None:
    """For a kernel that has nothing to do in between."""
    wait_for_previous()
    let_next_start()


@triton.jit
def wait_for_previous() -> None:
    """Until the kernel before has ended, and its writes can be seen."""
    if cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def let_next_start() -> None:
    """Once every program has called this, a kernel with `launch_pdl` may start. Any kernel may call it."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor, size: tl.tensor) -> None:
    """Starts to bring `size` bytes from each address into L2. Both are multiples of 16."""
    if cuda_capability_geq(9):
        instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(instruction, "=r,l,r", [addresses.to(tl.int64), size], tl.int32, False, 1)
