"""Programmatic dependent launch (PDL), from sm_90 on: a kernel starts while the one before it still runs.

That hides the launch, which is most of a small kernel's time. A kernel that is launched so must call
`wait_for_inputs` in every program, before it writes anything and before it reads what the last kernel wrote. Weights,
and what was written before the last kernel, may be read earlier.
"""

from functools import cache

import torch
import triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


@cache
def has_pdl(device: torch.device) -> bool:
    """The value for a launch's `launch_pdl`."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def wait_for_inputs() -> None:
    """It lets the next kernel start only after the wait. So that one, too, overlaps no kernel but the one before it."""
    if cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()
