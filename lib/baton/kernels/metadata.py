"""The index arrays that paged attention takes: positions, slot mapping and block tables."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.device import int32_array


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
    first, new, page_counts = int32_array(starts), int32_array(counts), int32_array(list(map(len, block_tables)))
    ends, query_starts, page_starts = first + new, _starts(new), _starts(page_counts)
    cut = ((ends + (page_size - 1)) // page_size - page_counts) * page_size
    has_cut = bool(np.count_nonzero(cut))
    # Kernels trust these arrays, so a wrong table would read or overwrite another sequence's KV.
    if new.min() < 1 or (has_cut and ((cut < 0) | (cut > (np.maximum(first - window + 1, 0) if window else 0))).any()):
        raise ValueError("Each segment needs a token, and exactly the pages that its positions lie in")

    tables = [each if isinstance(each, array) else array("i", each) for each in block_tables]  # as the runner's are
    pages, lengths = np.frombuffer(bytearray().join(tables), np.int32), ends - cut
    positions = np.arange(query_starts[-1], dtype=np.int32) + (lengths - query_starts[1:]).repeat(new)
    page_indices, offsets = np.divmod(positions, page_size)
    slots = pages.take(page_starts[:-1].repeat(new) + page_indices) * page_size + offsets
    arrays = [torch.from_numpy(each) for each in (positions, slots, query_starts, page_starts, pages, lengths)]
    arrays.append(torch.from_numpy(positions + cut.repeat(new)) if has_cut else arrays[0])
    return AttentionMetadata(*arrays)


def _starts(counts: NDArray[np.int32]) -> NDArray[np.int32]:
    starts = np.zeros(len(counts) + 1, np.int32)
    np.add.accumulate(counts, out=starts[1:])
    return starts
