"""The index arrays of paged attention."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from baton.kernels.metadata import attention_metadata

SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 20)), min_size=1)


@given(SPANS, st.sampled_from([1, 4, 16]), st.sampled_from([0, 1, 5, 17]))
def test_index_arrays_follow_their_definitions(spans, size, window):
    whole = [[100 * n + 99 - page for page in range(-(-sum(span) // size))] for n, span in enumerate(spans)]
    cuts = [max(0, start - window + 1) // size if window else 0 for start, _ in spans]
    tables = [table[cut:] for table, cut in zip(whole, cuts, strict=True)]
    batch = attention_metadata(*zip(*spans, strict=True), tables, size, window)
    assert all(array.dtype == torch.int32 and array.is_contiguous() for array in vars(batch).values())
    for n, (start, count) in enumerate(spans):
        rows, table = slice(*batch.query_starts[n : n + 2]), slice(*batch.page_starts[n : n + 2])
        positions = range(start, start + count)
        assert batch.sequence_positions[rows].tolist() == list(positions)
        assert batch.positions[rows].tolist() == [at - cuts[n] * size for at in positions]
        assert batch.slots[rows].tolist() == [whole[n][at // size] * size + at % size for at in positions]
        assert batch.pages[table].tolist() == tables[n]
        assert batch.kv_lengths[n] == positions.stop - cuts[n] * size


@pytest.mark.parametrize(
    ("start", "count", "pages", "window"),
    [(0, 5, [0], 0), (0, 4, [0, 1], 0), (0, 0, [], 0), (8, 1, [1, 2], 0), (8, 1, [2], 2), (8, 1, [1, 2], 6)],
)
def test_a_segment_with_the_wrong_pages_never_reaches_a_kernel(start, count, pages, window):
    with pytest.raises(ValueError, match="exactly the pages"):
        attention_metadata([start], [count], [pages], 4, window)
