"""A KV pool as the bytes that a transport moves.

NIXL takes only the address. A socket cannot reach a GPU's memory, so for TCP a WRITE is staged in pieces: one kernel
gathers a piece's ranges on the device, and one copy takes it to pinned memory. There are two pinned buffers, so one
piece is copied while the one before it is on the socket. Receiving is the reverse. All of this runs on a side stream,
and never waits for a step.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from baton.transfer.descriptors import Int64Array
from baton.transfer.transports.base import MAX_PIECES, UsePieces

PIECE_BYTES = 8 << 20  # a power of two
MAX_PIECE_ROWS = 1 << 16


class TensorRegion:
    def __init__(self, tensor: Tensor) -> None:
        self._bytes = tensor.view(-1).view(torch.uint8)
        self.address, self.size = tensor.data_ptr(), len(self._bytes)
        self.gpu: int | None = tensor.device.index


class HostMemory(TensorRegion):
    def __init__(self, pool: Tensor) -> None:
        super().__init__(pool)
        self._view = self._bytes.numpy().data

    def read(self, offsets: Int64Array, lengths: Int64Array, send: UsePieces) -> None:
        ranges = zip(offsets.tolist(), lengths.tolist(), strict=True)
        while pieces := [self._view[start : start + length] for start, length in islice(ranges, MAX_PIECES)]:
            send(pieces)

    def fill(self, offsets: Int64Array, lengths: Int64Array, receive: UsePieces) -> None:
        self.read(offsets, lengths, receive)


class _Buffer:
    """Holds one piece, and the numbers of its rows in the pool."""

    def __init__(self, piece_bytes: int, device: torch.device, pinned: bool = False) -> None:
        self.bytes = torch.empty(piece_bytes, dtype=torch.uint8, device=device, pin_memory=pinned)
        self.rows = torch.empty(MAX_PIECE_ROWS, dtype=torch.int64, device=device, pin_memory=pinned)


class _HostBuffer(_Buffer):
    def __init__(self, piece_bytes: int, pinned: bool) -> None:
        super().__init__(piece_bytes, torch.device("cpu"), pinned)
        self.view, self.row_numbers = self.bytes.numpy().data, self.rows.numpy()
        self.copied = torch.cuda.Event() if pinned else None

    def wait(self) -> None:
        """Waits until the device has finished with this buffer."""
        if self.copied:
            self.copied.synchronize()


class StagedMemory(TensorRegion):
    """It holds one buffer on the device, and two on the host for each WRITE that has ever run at the same time.

    A connection has one WRITE at a time. They share no host buffer, so a frozen peer holds up no other.
    """

    def __init__(self, pool: Tensor, piece_bytes: int = PIECE_BYTES) -> None:
        super().__init__(pool)
        self._piece_bytes = piece_bytes
        self._stream = torch.cuda.Stream(pool.device, priority=-1) if pool.is_cuda else None
        self._on_device = _Buffer(piece_bytes, pool.device)
        self._launch_lock = threading.Lock()  # The stream then orders the uses of the buffer on the device.
        self._idle: list[list[_HostBuffer]] = []
        if self._stream:  # Work that is still queued may use the memory that the buffer was given.
            self._stream.wait_stream(torch.cuda.current_stream(pool.device))

    def read(self, offsets: Int64Array, lengths: Int64Array, send: UsePieces) -> None:
        def send_piece(buffer: _HostBuffer, size: int) -> None:
            buffer.wait()
            send([buffer.view[:size]])

        with self._host_buffers() as buffers:
            (table, row_bytes), previous = self._table(offsets, lengths), None
            for rows, buffer in zip(self._pieces(offsets, lengths, row_bytes), cycle(buffers), strict=False):
                size = len(rows) * row_bytes
                with self._staging(table, rows, buffer) as (index, staged):
                    torch.index_select(table, 0, index, out=staged)
                    buffer.bytes[:size].copy_(self._on_device.bytes[:size], non_blocking=True)
                if previous:
                    send_piece(*previous)
                previous = buffer, size
            if previous:
                send_piece(*previous)

    def fill(self, offsets: Int64Array, lengths: Int64Array, receive: UsePieces) -> None:
        with self._host_buffers() as buffers:
            table, row_bytes = self._table(offsets, lengths)
            for rows, buffer in zip(self._pieces(offsets, lengths, row_bytes), cycle(buffers), strict=False):
                size = len(rows) * row_bytes
                buffer.wait()
                receive([buffer.view[:size]])
                with self._staging(table, rows, buffer) as (index, staged):
                    self._on_device.bytes[:size].copy_(buffer.bytes[:size], non_blocking=True)
                    table.index_copy_(0, index, staged)

    def _table(self, offsets: Int64Array, lengths: Int64Array) -> tuple[Tensor, int]:
        """Views the pool as rows, and returns their size: the largest power of two that divides every range."""
        row_bytes = math.gcd(int(np.bitwise_or.reduce(offsets | lengths)), self._piece_bytes)
        whole = self._bytes[: self.size - self.size % row_bytes].view(-1, row_bytes)
        return whole if row_bytes % 8 else whole.view(torch.int64), row_bytes

    def _pieces(self, offsets: Int64Array, lengths: Int64Array, row_bytes: int) -> Iterator[Int64Array]:
        """Yields the row numbers of each piece."""
        ends = np.cumsum(lengths // row_bytes)
        shifts = (offsets + lengths) // row_bytes - ends
        total, most = int(ends[-1]), min(MAX_PIECE_ROWS, self._piece_bytes // row_bytes)
        for first in range(0, total, most):
            positions = np.arange(first, min(first + most, total))
            yield positions + shifts[np.searchsorted(ends, positions, side="right")]

    @contextmanager
    def _staging(self, table: Tensor, rows: Int64Array, buffer: _HostBuffer) -> Iterator[tuple[Tensor, Tensor]]:
        """Gives `rows` on the device, and the device's buffer in the shape of as many rows of `table`."""
        count, shared = len(rows), self._on_device
        buffer.row_numbers[:count] = rows
        staged = shared.bytes.view(table.dtype)[: count * table.shape[1]].view(count, -1)
        with self._launch_lock:
            try:
                yield shared.rows[:count].copy_(buffer.rows[:count], non_blocking=True), staged
            finally:
                if buffer.copied:
                    buffer.copied.record(self._stream)

    @contextmanager
    def _host_buffers(self) -> Iterator[list[_HostBuffer]]:
        """Selects the side stream. However the block ends, its copies have ended too when this returns."""
        if self._stream:  # A new thread would otherwise make a context on the first GPU.
            torch.cuda.set_device(self._bytes.device)
        try:
            buffers = self._idle.pop()
        except IndexError:
            buffers = [_HostBuffer(self._piece_bytes, self._bytes.is_cuda) for _ in range(2)]
        try:
            # A pool that was made in inference mode can be written only in that mode, which each thread sets anew.
            with torch.inference_mode(), torch.cuda.stream(self._stream):
                yield buffers
        finally:
            for buffer in buffers:
                buffer.wait()
            self._idle.append(buffers)


def memory_of(pool: Tensor) -> HostMemory | StagedMemory:
    return StagedMemory(pool) if pool.is_cuda else HostMemory(pool)
