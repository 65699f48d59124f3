"""How a model is split among ranks: attention by heads, a feed-forward block by its width, a mixture by experts."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import Linear
from baton.layers.parallel import TensorParallelGroup
from baton.layers.tensors import has_blocks, linear_shapes, scale_of
from baton.models.config import ModelConfig
from baton.protocol.kv_cache_spec import can_share, heads_of
from baton.quantization.fp8 import BLOCK
from baton.store.weights.checkpoint import StoredTensor
from baton.utils.errors import BatonError

ALL = slice(None)


class Shard(NamedTuple):
    """A rank's part of a weight. With only some of the inputs, its result is to be summed with the other ranks'."""

    outputs: slice = ALL
    inputs: slice = ALL


WHOLE = Shard()


def cuts(config: ModelConfig, group: TensorParallelGroup) -> dict[str, Shard]:
    """By the name of a linear layer within its layer."""
    queries, keys = (heads_of(count, group.rank, group.size) for count in (config.heads, config.kv_heads))
    query, key = (slice(each.start * config.head_size, each.stop * config.head_size) for each in (queries, keys))
    inner = slice((part := group.part(config.feed_forward_size)).start, part.stop)
    return {
        "self_attn.q_proj": Shard(query),
        "self_attn.k_proj": Shard(key),
        "self_attn.v_proj": Shard(key),
        "self_attn.o_proj": Shard(inputs=query),
        "mlp.gate_proj": Shard(inner),
        "mlp.up_proj": Shard(inner),
        "mlp.down_proj": Shard(inputs=inner),
    }


def check_split(config: ModelConfig, tensors: dict[str, StoredTensor], size: int) -> None:
    def refuse(reason: str) -> BatonError:
        return BatonError(f"tensorParallel is {size}, which {reason}")

    mixture = config.mixture
    counts = {"num_attention_heads": config.heads, "the number of experts": mixture.experts if mixture else 0}
    if not mixture or len(mixture.layers) < config.layers:
        counts["intermediate_size"] = config.feed_forward_size
    for name, count in counts.items():
        if count % size:
            raise refuse(f"does not divide {name} ({count})")
    if not can_share(config.kv_heads, size):
        raise refuse(f"neither divides num_key_value_heads ({config.kv_heads}) nor is a multiple of it")
    if config.vocab_size < size:
        raise refuse(f"is more than vocab_size ({config.vocab_size})")
    second = cuts(config, TensorParallelGroup(1, size))
    for index in range(config.layers if size > 1 else 0):
        for name, (outputs, _, _) in linear_shapes(config, index).items():
            scales, start = tensors.get(scale_of(f"model.layers.{index}.{name}.weight")), second[name].inputs.start
            if scales and has_blocks(scales, outputs) and start and start % BLOCK:
                raise refuse(f"would give each rank {start} inputs of {name}, and its FP8 blocks have {BLOCK}")


class SplitTable:
    """An embedding or an output head, of which each rank has some of the rows."""

    def __init__(self, own: Linear, rows: int, group: TensorParallelGroup) -> None:
        self._own, self._group, self._rows = own, group, group.part(rows)
        self._widths = [len(TensorParallelGroup(rank, group.size).part(rows)) for rank in range(group.size)]

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        assert addend is None
        parts = self._group.gather(functional.pad(self._own(x), (0, max(self._widths) - len(self._rows))))
        return torch.cat([part[:, :width] for part, width in zip(parts, self._widths, strict=True)], dim=1)

    def rows(self, indices: Tensor) -> Tensor:
        local = indices - self._rows.start
        nearest = local.clamp(0, len(self._rows) - 1)
        return self._group.sum(self._own.rows(nearest).masked_fill_((local != nearest)[:, None], 0))
