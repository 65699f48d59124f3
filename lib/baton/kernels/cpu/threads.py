"""How many threads the native kernels divide their work for."""

import ctypes

import torch

from baton.kernels.cpu import _native
from baton.utils.core_table import CoreShare

_most_threads = 0
_share: CoreShare | None = None  # It keeps the table mapped.


def thread_count() -> int:
    """With shared cores it is the most that can run. So work is divided, and sums are rounded, alike in every step."""
    return _most_threads or torch.get_num_threads()


def borrow_idle_cores(share: CoreShare, ranks: int) -> None:
    """From now on, this process's kernels also run on its part of the cores that other workers leave idle."""
    global _most_threads, _share
    _native.join_core_table(ctypes.addressof(ctypes.c_char.from_buffer(share.table)), share.index, ranks)
    _most_threads, _share = max(1, share.machine_cores // ranks), share
