"""Which numbers of ranks a model can be split among."""

import pytest

from baton.layers.parallel import TensorParallelGroup
from baton.models.registry import build_model
from baton.utils.errors import BatonError


@pytest.mark.parametrize(
    ("config", "size", "named"),
    [
        ({"num_attention_heads": 12, "num_key_value_heads": 6}, 4, r"neither divides num_key_value_heads \(6\)"),
        ({"intermediate_size": 102}, 4, r"does not divide intermediate_size \(102\)"),
        ({"model_type": "mixtral"}, 16, r"does not divide the number of experts \(8\)"),
    ],
)
def test_a_size_is_refused_by_name(config, size, named):
    with pytest.raises(BatonError, match=f"tensorParallel is {size}, which {named}"):
        build_model({"model_type": "llama", "head_dim": 64} | config, TensorParallelGroup(0, size))
    build_model({"model_type": "llama", "head_dim": 64} | config, TensorParallelGroup(0, 2))


def test_the_reserve_for_activations_shrinks_with_the_shards():
    config = {"model_type": "llama", "num_hidden_layers": 1}
    whole, quarter = (build_model(config, TensorParallelGroup(0, size)).peak_activations_per_token() for size in (1, 4))
    assert whole == 4 * 4096 + 2 * 3 * 4096 + 4 * 11008
    assert quarter == 4 * 4096 + (whole - 4 * 4096) // 4
