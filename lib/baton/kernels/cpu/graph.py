"""Records a forward pass as a CPU graph: runs of native kernel calls, with any unfused Python steps between them."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.cpu import _native
from baton.kernels.interface import MAX_CPU_GRAPH_TOKENS

Buffers = defaultdict[int, list[NDArray[np.float32]]]  # by the size of a row
Step = Callable[[Sequence[Any]], object]  # It takes the NativeAttention of each cache group.


class GraphRecorder:
    """While it is entered, the extension writes this thread's kernel calls down, and does not make them."""

    def __init__(self, buffers: Buffers) -> None:
        """A graph's results need addresses that last. Only one graph runs at a time, so all share `buffers`."""
        self.steps: list[Step] = []
        self._buffers = buffers
        self._unused: Buffers = defaultdict(list, {size: shared.copy() for size, shared in buffers.items()})

    def __enter__(self) -> "GraphRecorder":
        self._start_run(0)
        return self

    def __exit__(self, *_: object) -> None:
        self._run.record(False)

    def use_group(self, group: int) -> None:
        """The next call is attention in this cache group. A run is replayed with the metadata of only one."""
        if group != self._group:
            self._start_run(group)

    def add_python(self, step: Step) -> None:
        self.steps.append(step)
        self._start_run(self._group)

    def new_result(self, rows: int, size: int) -> Tensor:
        unused = self._unused[size]
        if not unused:
            self._buffers[size].append(torch.empty(MAX_CPU_GRAPH_TOKENS, size, dtype=torch.float32).numpy())
            unused.append(self._buffers[size][-1])
        buffer = unused.pop()
        # Once the model drops a result, the next can have its buffer, which is still in the processor's cache.
        borrowed = buffer[:rows].reshape(rows, size)
        weakref.finalize(borrowed, unused.append, buffer)
        return torch.from_numpy(borrowed)

    def _start_run(self, group: int) -> None:
        run = self._run = _native.Graph()
        self._group = group
        self.steps.append(lambda attention: run.play(attention[group].planned))
        run.record(True)
