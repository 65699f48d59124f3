"""torch's symmetric memory: a buffer on each GPU that the other ranks' kernels read and write over NVLink.

Its all-reduce kernels wait for each other on the device, with no time limit, and a CUDA graph can hold them.
"""

import time
from typing import Any, Literal, cast

import torch
from torch import Tensor, distributed

Algorithm = Literal["one_shot", "two_shot", "multimem"]


class SymmetricMemory:
    """For the default process group, in which rank n has GPU n."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def nvlinks(self) -> list[list[int]]:
        """How many NVLinks join each two GPUs, directly or through switches."""
        bindings: Any = torch._C
        found = bindings._distributed_c10d._detect_dma_connectivity(bindings._autograd.DeviceType.CUDA, "nvlink")
        return list(found.matrix)

    def allocate(self, values: int, dtype: torch.dtype) -> None:
        from torch.distributed import _symmetric_memory  # Here, a failure to import it is a fault like any other.

        self._buffer = _symmetric_memory.empty(values, dtype=dtype, device=self.device)
        torch.cuda.synchronize(self.device)  # Its signals are zeroed before a peer can set them.

    def connect(self) -> bool:
        """Maps the buffers of the other ranks, which call it too. Returns whether the switch can multicast."""
        from torch.distributed import _symmetric_memory

        group = distributed.group.WORLD
        assert group
        self._group_name = group.group_name
        self._handle = _symmetric_memory.rendezvous(self._buffer, self._group_name)
        return bool(self._handle.multicast_ptr)

    def all_reduce(self, x: Tensor, algorithm: Algorithm) -> Tensor:
        """A new tensor, with the same bits on every rank."""
        shared = self._buffer[: x.numel()].view(x.shape).copy_(x)
        ops: Any = torch.ops.symm_mem
        if algorithm == "one_shot":
            return cast(Tensor, ops.one_shot_all_reduce(shared, "sum", self._group_name))
        in_place = ops.multimem_all_reduce_ if algorithm == "multimem" else ops.two_shot_all_reduce_
        in_place(shared, "sum", self._group_name)
        return shared.clone()

    def finishes_within(self, seconds: float) -> bool:
        """Waits for what has been launched."""
        stream, deadline = torch.cuda.current_stream(self.device), time.monotonic() + seconds
        while not (finished := stream.query()) and time.monotonic() < deadline:
            time.sleep(0.001)
        return finished
