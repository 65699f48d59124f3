"""Causal attention over the paged KV cache. A model's attention layers are also what declares its cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from baton.kernels.interface import AttentionKernel, AttentionParams
from baton.kernels.recurrent import RecurrentKernel
from baton.layers.module import Module
from baton.layers.norm import RMSNorm
from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import RotaryEmbedding
from baton.protocol.kv_cache_spec import KVScales


class LayerCache(NamedTuple):
    """Where one attention layer keeps its KV."""

    group: int
    pages: Tensor  # one layer of the pool
    scales: KVScales


class StateCache(NamedTuple):
    """Where a model's recurrent layers keep their states."""

    kernel: RecurrentKernel
    states: Tensor  # [layers, slots, groups, size]


@dataclass(slots=True)
class ForwardBatch:
    """What a forward pass needs beside its embeddings."""

    caches: Sequence[LayerCache]  # by layer
    attention: Sequence[AttentionKernel]  # by cache group
    positions: Tensor  # of each token in its sequence, on the device
    output_rows: Tensor | None = None  # whose hidden states are needed, or None for all
    lora_slots: Tensor | None = None  # the LoRA slot of each token
    before_layer: Callable[[int], None] | None = None  # called before a layer writes its KV
    after_layer: Callable[[int], None] | None = None  # called after that write, and before the layer reads the cache
    recurrent: StateCache | None = None
    after_state: Callable[[int], None] | None = None  # called after a recurrent layer has written its state


class Attention(Module):
    """Writes a step's keys and values to the cache, and attends to it. The head counts are those of all ranks."""

    def __init__(
        self,
        layer: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        tp: TensorParallelGroup,
        *,
        scale: float | None = None,
        window: int = 0,
        soft_cap: float = 0.0,
        sinks: bool = False,
        planes: int = 2,
        value_size: int = 0,
    ) -> None:
        """See AttentionParams for the options, and KVCacheSpec for `planes`."""
        self.prefix, self.layer = f"the attention of layer {layer}", layer
        self.heads, self.kv_heads, self.head_size, self.planes = heads, kv_heads, head_size, planes
        self.params = AttentionParams(window, scale, soft_cap, sinks, value_size)
        self._outputs = heads // tp.size * head_size

    def __call__(
        self,
        qkv: Tensor,
        batch: ForwardBatch,
        rotary: RotaryEmbedding | None = None,
        qk_norms: tuple[RMSNorm, RMSNorm] | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`qkv` has this rank's query, key and value heads. `qk_norms` and then `rotary` are fused into the write.

        The last layer returns only `batch.output_rows`: once its KV is written, the other rows affect nothing.
        """
        group, pages, scales = batch.caches[self.layer]
        kernel, rows = batch.attention[group], batch.output_rows if self.layer == len(batch.caches) - 1 else None
        if batch.before_layer:
            batch.before_layer(self.layer)
        norms = (qk_norms[0].params, qk_norms[1].params) if qk_norms else None
        queries = kernel.store(qkv, pages, rotary.table if rotary else None, norms, scales)
        if batch.after_layer:
            batch.after_layer(self.layer)
        if rows is None:
            return kernel.attend(queries, pages, self.params, scales, sinks)
        if not len(rows):
            return qkv.new_empty(0, self._outputs)
        if batch.lora_slots is not None:
            batch.lora_slots[: len(rows)] = batch.lora_slots.index_select(0, rows)
        return kernel.attend(queries, pages, self.params, scales, sinks).index_select(0, rows)
