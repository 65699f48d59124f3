"""Staging's pieces, on host memory. tests/gpu/test_transfer_on_gpu.py runs the same checks with a stream."""

import numpy as np
import pytest
import torch

from baton.worker.core.kv_memory import MAX_PIECE_ROWS, StagedMemory
from tests.support.staging import UNITS, check_a_broken_fill, check_read_and_fill


@pytest.mark.parametrize("unit", UNITS)
def test_staged_ranges_cross_in_order_and_touch_nothing_else(unit):
    check_read_and_fill("cpu", unit)


def test_a_fill_that_breaks_has_stored_its_whole_pieces_and_nothing_else():
    check_a_broken_fill("cpu")


def test_a_piece_of_unaligned_ranges_is_bounded_by_its_rows():
    sizes, memory = [], StagedMemory(torch.zeros(3 * MAX_PIECE_ROWS, dtype=torch.uint8))
    memory.read(np.array([1]), np.array([2 * MAX_PIECE_ROWS + 5]), lambda pieces: sizes.extend(map(len, pieces)))
    assert sizes == [MAX_PIECE_ROWS, MAX_PIECE_ROWS, 5]


def test_a_write_that_is_blocked_does_not_share_its_buffers_and_idle_ones_are_reused():
    memory, buffers = StagedMemory(torch.arange(4, dtype=torch.uint8).repeat_interleave(64), 64), set()

    def read(row, meanwhile=lambda: None):
        def send(pieces):
            meanwhile()
            assert pieces == [bytes([row] * 64)]
            buffers.add(np.asarray(pieces[0]).ctypes.data)

        memory.read(np.array([64 * row]), np.array([64]), send)

    for _ in range(3):
        read(1, meanwhile=lambda: read(2))
    assert len(buffers) == 2
