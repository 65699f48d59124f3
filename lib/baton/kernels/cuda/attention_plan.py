"""Divides a step's attention into work items for the Triton kernel. It runs on the host, once for all layers.

The query heads that share a KV head are the rows of a tile, token after token, so that they read the KV once. A work
item is one tile and one split of its sequence's KV. Long sequences get more splits, so the items take equal times.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

ITEM_FIELDS = 5  # first row, end row, start of the block table, split, splits
_MAX_SPLITS = 256


class Tiling(NamedTuple):
    """How the kernel computes one kind of segment: those of a few tokens, or longer ones."""

    rows: int  # in a tile
    keys: int  # that a program takes at a time
    warps: int
    stages: int
    items: int  # the number of work items that occupies every SM
    min_split_keys: int
    max_registers: int | None = None  # for each thread

    def max_items(self, tokens: int, sequences: int, group: int) -> int:
        return min(tokens * -(-group // self.rows), tokens * group // self.rows + sequences) + self.items

    def max_parts(self, group: int) -> int:
        """The most (token, split) pairs of sequences that are split. Rounding adds at most a third to the items."""
        return -(-4 * self.items // 3) * self.rows // group


def work_items(
    tiling: Tiling, group: int, query_starts: Ints, counts: Ints, page_starts: Ints, kv_lengths: Ints
) -> tuple[Ints, Ints]:
    """Returns the items as [items, ITEM_FIELDS], and each sequence's number of splits."""
    rows = counts * group
    tiles = (rows + (tiling.rows - 1)) // tiling.rows
    split_keys = max(tiling.min_split_keys, -(-int(np.dot(tiles, kv_lengths.astype(np.int64))) // tiling.items))
    splits = np.minimum(np.maximum((kv_lengths + split_keys // 2) // split_keys, 1), _MAX_SPLITS)
    first_rows, each = query_starts * group, tiles * splits
    items = np.empty((len(counts), ITEM_FIELDS), np.int32)
    items[:, 0], items[:, 1], items[:, 2], items[:, 3], items[:, 4] = (
        first_rows,
        first_rows + rows,
        page_starts,
        0,
        splits,
    )
    if (total := int(each.sum())) > len(items):
        items = items.repeat(each, axis=0)
        tile, items[:, 3] = np.divmod(np.arange(total) - (each.cumsum() - each).repeat(each), items[:, 4])
        items[:, 0] += tile * tiling.rows
        items[:, 1] = np.minimum(items[:, 1], items[:, 0] + tiling.rows)
    # The longest items start first, so that few SMs are idle near the end.
    return items.take((-(kv_lengths // splits)).repeat(each).argsort(kind="stable"), axis=0), splits
