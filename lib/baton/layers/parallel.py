"""The tensor-parallel ranks of one worker, as its model sees them. All make the same calls in the same order.

On GPUs each collective is queued on the current stream, and only `min` waits for it.
"""

import os
import socket
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from baton.kernels.cuda.symmetric_memory import SymmetricMemory
from baton.layers.all_reduce import FastAllReduce, open_fast_all_reduce
from baton.utils.errors import BatonError

# Health checks detect dead and stuck ranks, and loading may take hours, so this time-out is long.
_TIMEOUT = timedelta(days=1)


class TensorParallelGroup:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.fast_all_reduce: FastAllReduce | None = None

    def connect(self, device: torch.device, rendezvous: socket.socket | int) -> None:
        """Rank 0 is given a listener on loopback, and the others its port. It returns when all have connected."""
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, socket.if_indextoname(1))  # loopback, since neither authenticates a peer
        if isinstance(rendezvous, int):
            store = TCPStore("127.0.0.1", rendezvous, self.size, timeout=_TIMEOUT)
        else:
            port, listener = rendezvous.getsockname()[1], rendezvous.detach()
            store = TCPStore("127.0.0.1", port, self.size, True, _TIMEOUT, master_listen_fd=listener)
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=_TIMEOUT)
        self._store = store

    def enable_fast_all_reduce(self, device: torch.device) -> None:
        """Where the GPUs allow it. The ranks must have just finished a collective, so that none is late."""
        memory = SymmetricMemory(device)
        self.fast_all_reduce = open_fast_all_reduce(memory, self._store, self.rank, self.size, self.all_reduce)

    def shard(self, count: int, name: str, width: int = 1) -> slice:
        """This rank's equal share of `count` items, each `width` wide. `name` is their key in config.json."""
        if count % self.size:
            raise self.size_error(f"does not divide {name} ({count})")
        share = count // self.size * width
        return slice(self.rank * share, (self.rank + 1) * share)

    def size_error(self, reason: str) -> BatonError:
        return BatonError(f"tensorParallel is {self.size}, which {reason}")

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks. `x` may be overwritten."""
        if self.fast_all_reduce and (total := self.fast_all_reduce(x)) is not None:
            return total
        if self.size > 1:
            distributed.all_reduce(x)
        return x

    def all_gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        distributed.all_gather(parts, x)
        return parts

    def broadcast(self, x: Tensor) -> Tensor:
        """Every rank's `x` becomes that of rank 0."""
        if self.size > 1:
            distributed.broadcast(x, 0)
        return x

    def barrier(self, device: torch.device) -> None:
        """What any rank launches after this runs after what every rank launched before it."""
        if self.size > 1:
            self.all_reduce(torch.zeros(1, device=device))

    def min(self, number: int, device: torch.device) -> int:
        return min(map(int, self.all_gather(torch.tensor([number], device=device)))) if self.size > 1 else number


SINGLE_RANK = TensorParallelGroup()
