"""The ranks of one worker, as its model sees them. They all make the same calls in the same order.

On GPUs each call is queued on the current stream, and none but `least` waits for it.
"""

import os
import socket
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

# A rank that is dead or stuck ends its worker by other means, and one may load for hours.
_PATIENCE = timedelta(days=1)


class TensorParallelGroup:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def meet(self, device: torch.device, meeting_place: socket.socket | int) -> None:
        """Rank 0 is given a listener on loopback, and the others its port. It returns when all have come."""
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, socket.if_indextoname(1))  # loopback, since neither asks who is calling
        if isinstance(meeting_place, int):
            store = TCPStore("127.0.0.1", meeting_place, self.size, timeout=_PATIENCE)
        else:
            port, listener = meeting_place.getsockname()[1], meeting_place.detach()
            store = TCPStore("127.0.0.1", port, self.size, True, _PATIENCE, master_listen_fd=listener)
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=_PATIENCE)

    def part(self, count: int) -> range:
        """This rank's share of so many things."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, x: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(x)
        return x

    def gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        distributed.all_gather(parts, x)
        return parts

    def first(self, x: Tensor) -> Tensor:
        """Every rank's `x` becomes that of rank 0."""
        if self.size > 1:
            distributed.broadcast(x, 0)
        return x

    def catch_up(self, device: torch.device) -> None:
        """What any rank does after this follows what every rank did before it."""
        if self.size > 1:
            self.sum(torch.zeros(1, device=device))

    def least(self, number: int, device: torch.device) -> int:
        return int(min(map(int, self.gather(torch.tensor([number], device=device))))) if self.size > 1 else number


SINGLE_RANK = TensorParallelGroup()
