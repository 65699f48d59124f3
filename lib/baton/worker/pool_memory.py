"""The engine's KV pool, as the bytes that a transport reads and writes."""

from collections.abc import Callable

import torch


class HostMemory:
    gpu: int | None = None

    def __init__(self, pool: torch.Tensor) -> None:
        self._bytes = pool.view(-1).view(torch.uint8).numpy().data
        self.address = pool.data_ptr()
        self.size = len(self._bytes)

    def read(self, offset: int, length: int) -> memoryview:
        return self._bytes[offset : offset + length]

    def fill(self, offset: int, length: int, receive: Callable[[memoryview], None]) -> None:
        receive(self.read(offset, length))


class GpuMemory:
    """NIXL takes the address. TCP stages through the host, on a stream of its own, so as not to wait for the step."""

    def __init__(self, pool: torch.Tensor) -> None:
        self._bytes = pool.view(-1).view(torch.uint8)
        self._stream = torch.cuda.Stream(pool.device)
        self.address = pool.data_ptr()
        self.size = len(self._bytes)
        self.gpu: int | None = pool.device.index

    def read(self, offset: int, length: int) -> memoryview:
        with torch.cuda.stream(self._stream):
            return self._bytes[offset : offset + length].cpu().numpy().data

    def fill(self, offset: int, length: int, receive: Callable[[memoryview], None]) -> None:
        torch.cuda.set_device(self._bytes.device)  # of this thread, which would otherwise make a context on the first
        staged = torch.empty(length, dtype=torch.uint8)
        receive(staged.numpy().data)
        with torch.cuda.stream(self._stream):
            self._bytes[offset : offset + length].copy_(staged)
        self._stream.synchronize()


def memory_of(pool: torch.Tensor) -> HostMemory | GpuMemory:
    return GpuMemory(pool) if pool.is_cuda else HostMemory(pool)
