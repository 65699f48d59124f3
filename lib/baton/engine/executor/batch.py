"""From a step's segments to the index arrays that every back end takes."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.plan import Segment
from baton.kernels.interface import AttentionMetadata


def joined(lists: Iterable[Iterable[int]]) -> Tensor:
    """The lists end to end, as int64. numpy reads them several times faster than torch does."""
    return torch.from_numpy(np.fromiter(chain.from_iterable(lists), np.int64))


def make_batch(segments: Sequence[Segment], page_size: int) -> AttentionMetadata:
    counts = np.array([len(segment.tokens) for segment in segments])
    page_counts = np.array([len(segment.pages) for segment in segments])
    lengths = np.array([segment.start for segment in segments]) + counts
    # Kernels trust these arrays, so a wrong table would read or overwrite another sequence's KV.
    if (counts < 1).any() or (page_counts != -(-lengths // page_size)).any():
        raise ValueError("Each segment needs a token, and exactly the pages that its positions lie in")

    query_starts, page_starts = _starts(counts), _starts(page_counts)
    pages = np.fromiter(chain.from_iterable(segment.pages for segment in segments), np.int32, page_starts[-1])
    positions = np.arange(query_starts[-1]) + (lengths - query_starts[1:]).repeat(counts)
    slots = pages[page_starts[:-1].repeat(counts) + positions // page_size] * page_size + positions % page_size
    arrays = positions, slots, query_starts, page_starts, pages, lengths
    return AttentionMetadata(*(torch.from_numpy(array.astype(np.int32, copy=False)) for array in arrays))


def _starts(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([[0], counts.cumsum()])
