"""Copies between the KV pool and chunks. On a GPU each thread has a stream of its own, and waits for no step."""

import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from baton.utils.errors import BatonError


class PoolChunkCopier:
    def __init__(self, pool: Tensor) -> None:
        self._local = threading.local()
        self.attach(pool)

    def attach(self, pool: Tensor) -> None:
        """The pool is empty while its memory is released."""
        # The last dimension is one head of one plane of a page, as 32-bit words.
        self._pool = pool.flatten(4).view(torch.int32) if len(pool) else pool

    def gather(self, pages: list[int], chunk: memoryview) -> None:
        if not len(pool := self._pool):
            return  # Its pages have been evicted, so the caller throws the chunk away.
        with self._own_stream():
            source = pool.index_select(1, self._indices(pages)).permute(0, 3, 1, 2, 4)
            torch.frombuffer(chunk, dtype=torch.int32).view(source.shape).copy_(source)

    def scatter(self, layer: int, blocks: list[tuple[memoryview, int, list[int]]]) -> None:
        planes, heads, words = self._pool.shape[2:]
        with self._own_stream():
            parts = []
            for block, skipped, pages in blocks:
                part = torch.frombuffer(block, dtype=torch.int32).to(self._pool.device, non_blocking=True)
                parts.append(part.view(heads, -1, planes, words).permute(1, 2, 0, 3)[skipped : skipped + len(pages)])
            targets = self._indices([page for _, _, pages in blocks for page in pages])
            self._pool[layer].index_copy_(0, targets, torch.cat(parts))

    def _indices(self, pages: list[int]) -> Tensor:
        return torch.tensor(pages, device=self._pool.device)

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        if not self._pool.is_cuda:
            yield
            return
        if not hasattr(self._local, "stream"):
            self._local.stream = torch.cuda.Stream(self._pool.device)
        with torch.cuda.stream(self._local.stream):
            yield
        self._local.stream.synchronize()


def host_memory(size: int, device: torch.device) -> memoryview:
    """Allocate the host tier. For a GPU it is pinned in place, since torch rounds pinned sizes up to a power of 2."""
    try:
        memory = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    except (OSError, OverflowError):
        raise BatonError(f"A host tier of {size >> 20} MiB does not fit: lower kvCache.hostSize") from None
    if device.type == "cuda":
        address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        if int(torch.cuda.cudart().cudaHostRegister(address, size, 0)):
            raise BatonError(f"A host tier of {size >> 20} MiB does not fit in pinned memory: lower kvCache.hostSize")
    return memory
