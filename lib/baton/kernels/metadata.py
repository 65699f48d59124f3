"""The index arrays that paged attention takes: positions, slot mapping and block tables."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class AttentionMetadata:
    """Where a step's T tokens, of S sequences, lie in one cache group. Every array is int32 and on the host.

    A block table may lack the first pages of its sequence, once they have left the window. Only `sequence_positions`
    counts those.
    """

    positions: Tensor  # [T] from the start of the block table
    slots: Tensor  # [T] page * page_size + offset: where the token's KV goes
    query_starts: Tensor  # [S + 1] Sequence s has tokens [query_starts[s], query_starts[s + 1]).
    page_starts: Tensor  # [S + 1] likewise, into `pages`
    pages: Tensor  # the block tables, end to end
    kv_lengths: Tensor  # [S] counting this step's tokens, which are the last of them
    sequence_positions: Tensor  # [T] from the start of the sequence. It is `positions` itself if no page is missing.


def attention_metadata(
    starts: Sequence[int], counts: Sequence[int], block_tables: Sequence[Sequence[int]], page_size: int, window: int = 0
) -> AttentionMetadata:
    """Sequence s computes `counts[s]` tokens from position `starts[s]`. Its table ends at the last one's page."""
    first, new, page_counts = np.array(starts), np.array(counts), np.array([len(table) for table in block_tables])
    cut = (-(-(first + new) // page_size) - page_counts) * page_size
    # Kernels trust these arrays, so a wrong table would read or overwrite another sequence's KV.
    if (new < 1).any() or ((cut < 0) | (cut > (np.maximum(first - window + 1, 0) if window else 0))).any():
        raise ValueError("Each segment needs a token, and exactly the pages that its positions lie in")

    lengths, query_starts, page_starts = first + new - cut, _starts(new), _starts(page_counts)
    joined = array("i")
    for table in block_tables:
        joined.extend(table)  # a memcpy for the runner's tables, which are arrays too
    pages = np.frombuffer(joined, np.int32)
    positions = np.arange(query_starts[-1]) + (lengths - query_starts[1:]).repeat(new)
    slots = pages[page_starts[:-1].repeat(new) + positions // page_size] * page_size + positions % page_size
    arrays = [_int32(each) for each in (positions, slots, query_starts, page_starts, pages, lengths)]
    arrays.append(_int32(positions + cut.repeat(new)) if window and cut.any() else arrays[0])
    return AttentionMetadata(*arrays)


def _starts(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([[0], counts.cumsum()])


def _int32(values: NDArray[np.int32 | np.int64]) -> Tensor:
    return torch.from_numpy(values.astype(np.int32, copy=False))
