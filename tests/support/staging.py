"""Checks of StagedMemory that hold on any device."""

import io

import numpy as np
import pytest
import torch

from baton.worker.core.kv_memory import StagedMemory

PIECE_BYTES = 4096
UNITS = [1, 12, 24, 1024, 3 * PIECE_BYTES]  # Every offset and length is a multiple of one of these.


def reader_of(content):
    stream = io.BytesIO(content)
    return lambda pieces: [stream.readinto(piece) for piece in pieces]


def check_read_and_fill(device, unit):
    rng = np.random.default_rng(unit)
    slots = max(40, 20_000 // unit)
    offsets, lengths = 4 * unit * rng.permutation(slots)[: slots // 2], unit * rng.integers(1, 5, slots // 2)
    content = rng.integers(1, 256, 4 * unit * slots + 3, np.uint8)
    chosen = np.concatenate([np.arange(start, start + length) for start, length in zip(offsets, lengths, strict=True)])
    with torch.inference_mode():
        source, target = torch.from_numpy(content).to(device), torch.zeros(len(content), dtype=torch.uint8).to(device)

    pieces = []
    StagedMemory(source, PIECE_BYTES).read(offsets, lengths, lambda some: pieces.extend(map(bytes, some)))
    assert b"".join(pieces) == content[chosen].tobytes()
    assert len(pieces) > 2 and {*map(len, pieces[:-1])} == {PIECE_BYTES}

    StagedMemory(target, 2 * PIECE_BYTES).fill(offsets, lengths, reader_of(b"".join(pieces)))
    expected = np.zeros_like(content)
    expected[chosen] = content[chosen]
    assert np.array_equal(target.cpu().numpy(), expected)


def check_a_broken_fill(device, before_last_copy=lambda memory: None):
    pool, values = torch.zeros(4 * PIECE_BYTES, dtype=torch.uint8).to(device), iter([1, 2, 3])
    memory = StagedMemory(pool, PIECE_BYTES)
    memory.fill(np.array([0]), np.array([len(pool)]), reader_of(bytes(len(pool))))  # loads the kernels

    def receive(pieces):
        (piece,) = pieces
        piece[:] = bytes([value := next(values)] * len(piece))
        if value == 3:
            raise EOFError
        if value == 2:
            before_last_copy(memory)

    with pytest.raises(EOFError):
        memory.fill(np.array([0]), np.array([len(pool)]), receive)
    assert pool.cpu().tolist() == [1] * PIECE_BYTES + [2] * PIECE_BYTES + [0] * 2 * PIECE_BYTES
