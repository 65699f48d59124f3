"""Programmatic dependent launch (PDL), on sm_90 and later: a kernel starts while the one before it still runs.

A kernel that is launched with `launch_pdl` must call `wait_for_inputs` on every path, before it reads or writes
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
def wait_for_inputs(LET_NEXT_START: tl.constexpr = True) -> None:
    """Waits for the previous kernel and its writes. The next kernel may start once every program has got here."""
    if cuda_capability_geq(9):
        gdc_wait()
        if LET_NEXT_START:
            gdc_launch_dependents()
