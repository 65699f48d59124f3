"""From a stored tensor's bytes to a tensor, on the host or on a GPU. Any number of threads may read at once."""

import mmap
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import is_dataclass
from typing import TypeVar

import torch
from torch import Tensor

from baton.kernels.device import mark
from baton.store.weights.checkpoint import StoredTensor
from baton.store.weights.open_files import OpenFiles

MIN_MAPPED_BYTES = 256 << 10  # Less is faster to copy than to map.
STAGING_BUFFERS, STAGING_BYTES = 16, 8 << 20  # pinned, and the size of each
_CHUNK_THREADS = 8

T = TypeVar("T")


class TensorReader:
    """Reads to the host. A large tensor is mapped, so it takes only the page cache, which the system can reclaim."""

    def __init__(self, files: OpenFiles) -> None:
        self._files, self._lock = files, threading.Lock()
        self.bytes_read = 0

    def read(self, stored: StoredTensor, start: int, size: int, dtype: torch.dtype) -> Tensor:
        """`size` bytes of it, as one dimension."""
        with self._lock:
            self.bytes_read += size
        content = self._read(stored, start, size) if size else self._empty(0)
        # The format does not promise alignment.
        return (content.clone() if content.data_ptr() % dtype.itemsize else content).view(dtype)

    def run(self, function: Callable[[], T]) -> T:
        """Calls a function that reads, or that computes with what was read."""
        return function()

    def hand_over(self, value: T) -> T:
        """Makes a result of `run` safe to use on the caller's CUDA stream."""
        return value

    def close(self) -> None:
        """Ends its threads. The files stay open."""

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def _read(self, stored: StoredTensor, start: int, size: int) -> Tensor:
        if stored.fetch:
            return torch.frombuffer(stored.fetch(range(start, start + size)), dtype=torch.uint8)
        if size >= MIN_MAPPED_BYTES:
            mapped = torch.frombuffer(self._files.map(stored, start, size), dtype=torch.uint8)
            mapped.numpy()[:: mmap.PAGESIZE].max()  # so that this thread waits for the disk, and not a later one
            return mapped
        result = self._empty(size)
        self._files.read_into(stored, start, result.numpy().data)
        return result


class StagedReader(TensorReader):
    """Reads to a device, through pinned buffers. The chunks of a large tensor are read on several threads.

    It works on a stream of its own. torch's allocator keeps each stream's memory apart, so the temporary tensors leave
    no gaps between the weights, and all their memory is free again for the KV pool.
    """

    def __init__(self, files: OpenFiles, device: torch.device) -> None:
        super().__init__(files)
        on_gpu = device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if on_gpu else None
        self._device = self._stream.device if self._stream else device  # A new thread's default would be GPU 0.
        self._threads = ThreadPoolExecutor(_CHUNK_THREADS, "weight-chunks")
        # Each buffer, and what waits until the device has read it.
        self._buffers: queue.SimpleQueue[tuple[Tensor, Callable[[], None]]] = queue.SimpleQueue()
        for buffer in torch.empty(STAGING_BUFFERS, STAGING_BYTES, dtype=torch.uint8, pin_memory=on_gpu):
            self._buffers.put((buffer, lambda: None))

    def run(self, function: Callable[[], T]) -> T:
        if not self._stream:
            return function()
        torch.cuda.set_device(self._device)  # Otherwise changing the stream would create a context on GPU 0.
        with torch.cuda.stream(self._stream):
            return function()

    def hand_over(self, value: T) -> T:
        if self._stream:
            (current := torch.cuda.current_stream(self._device)).wait_stream(self._stream)
            for each in tensors_in(value):
                if each.is_cuda:
                    each.record_stream(current)
        return value

    def close(self) -> None:
        self._threads.shutdown()

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _read(self, stored: StoredTensor, start: int, size: int) -> Tensor:
        result = self._empty(size)
        if size <= STAGING_BYTES:
            self._copy(stored, start, result)
            return result

        def copy_chunk(first: int) -> None:
            self.run(lambda: self._copy(stored, start + first, result[first : first + STAGING_BYTES]))

        wait(chunks := [self._threads.submit(copy_chunk, first) for first in range(0, size, STAGING_BYTES)])
        for each in chunks:
            each.result()
        return result

    def _copy(self, stored: StoredTensor, start: int, target: Tensor) -> None:
        buffer, wait_until_free = self._buffers.get()
        try:
            wait_until_free()
            self._files.read_into(stored, start, (used := buffer[: len(target)]).numpy().data)
            target.copy_(used, non_blocking=True)
            wait_until_free = mark(self._device)
        finally:
            self._buffers.put((buffer, wait_until_free))


def tensors_in(value: object) -> list[Tensor]:
    """The tensors in a dataclass or a sequence, at any depth."""
    if isinstance(value, Tensor):
        return [value]
    parts = vars(value).values() if is_dataclass(value) else value if isinstance(value, list | tuple) else ()
    return [each for part in parts for each in tensors_in(part)]
