"""Where the native kernels put their results."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.interface import MAX_CPU_GRAPH_TOKENS

_CPU = torch.device("cpu")


class ActivationBuffers:
    """Usually in new tensors. A recording needs addresses that last, so it borrows buffers that all tapes share."""

    def __init__(self) -> None:
        self._buffers: dict[int, list[NDArray[np.float32]]] = defaultdict(list)  # by the size of a row
        self._unused: dict[int, list[NDArray[np.float32]]] | None = None  # in this recording

    @contextmanager
    def lasting(self) -> Iterator[None]:
        self._unused = defaultdict(list, {size: buffers.copy() for size, buffers in self._buffers.items()})
        try:
            yield
        finally:
            self._unused = None

    def new(self, rows: int, size: int) -> Tensor:
        if self._unused is None:
            return torch.empty(rows, size, dtype=torch.float32, device=_CPU)
        unused = self._unused[size]
        if not unused:
            self._buffers[size].append(
                torch.empty(MAX_CPU_GRAPH_TOKENS, size, dtype=torch.float32, device=_CPU).numpy()
            )
            unused.append(self._buffers[size][-1])
        buffer = unused.pop()
        # Once the model lets go of a result, the next can have its buffer, which is still in the processor's cache.
        borrowed = buffer[:rows].reshape(rows, size)
        weakref.finalize(borrowed, unused.append, buffer)
        return torch.from_numpy(borrowed)
