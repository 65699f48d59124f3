import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.protocol.kv_cache_spec import MAX_GROUPS, KVCacheSpec, group_layers


def every(period, layers):
    """Windows by layer, where one layer in each period has full attention."""
    return tuple(0 if (layer + 1) % period == 0 else 1024 for layer in range(layers))


@pytest.mark.parametrize(
    ("windows", "sizes"),
    [
        pytest.param((0,) * 32, [32], id="llama"),
        pytest.param((4096,) * 32, [32], id="mistral"),
        pytest.param(every(2, 26), [13, 13], id="alternating"),
        pytest.param(every(6, 48), [8] * 6, id="gemma 3 12b"),
        pytest.param(every(6, 62), [10, 11, 11, 11, 11, 8], id="gemma 3 27b"),
        pytest.param((0,) * 27 + (1024,), [9, 9, 9, 1], id="one sliding layer"),
        pytest.param(every(28, 28), [1, 4, 4, 4, 4, 4, 4, 3], id="one full layer"),
    ],
)
def test_group_sizes(windows, sizes):
    assert [len(group.layers) for group in group_layers(windows)] == sizes


@given(st.lists(st.sampled_from([0, 8, 8, 8, 64]), min_size=1, max_size=100))
def test_each_layer_is_in_one_group_with_its_window(windows):
    groups = group_layers(tuple(windows))
    assert sorted((layer, group.window) for group in groups for layer in group.layers) == list(enumerate(windows))
    assert len(groups) <= MAX_GROUPS and groups[0].window == min(windows)


@pytest.mark.parametrize(("window", "pages"), [(0, 0), (1, 1), (16, 1), (17, 1), (18, 2), (1024, 64)])
def test_a_window_in_pages_covers_the_first_token_of_a_page(window, pages):
    spec = KVCacheSpec(layers=1, kv_heads=1, head_size=8, page_size=16, dtype="float32", windows=(window,))
    assert spec.window_pages == (pages,)
