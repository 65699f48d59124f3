"""The decoder-only transformer that Llama, Mistral, Mixtral and Qwen share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor

from baton.kernels.interface import Attention, Kernels, Linear, Norm, Product
from baton.layers.moe import MoE
from baton.layers.parallel import SINGLE_RANK, TensorParallelGroup
from baton.layers.rotary import rotary_table
from baton.layers.sharding import WHOLE, Shard, cuts
from baton.layers.tensors import find_tensors
from baton.layers.weights import Readers, Weights
from baton.models.config import ModelConfig, parse_config
from baton.models.vision_tower import VisionTower, load_tower
from baton.protocol.kv_cache_spec import UNSCALED, KVScales
from baton.store.weights.checkpoint import Checkpoint

# The checkpoint's linear layers that make each of ours.
QKV = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
OUTPUT = ("self_attn.o_proj",)
GATED = "mlp.gate_proj", "mlp.up_proj"
DOWN = ("mlp.down_proj",)


@dataclass(frozen=True, slots=True)
class FeedForward:
    gated: Product
    down: Product

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.gated(x))


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Product
    head_norms: tuple[Norm, Norm] | None
    window: int
    kv_scales: KVScales
    output: Product
    feed_forward_norm: Norm
    feed_forward: FeedForward | MoE


@dataclass(frozen=True)
class Decoder:
    config: ModelConfig
    kernels: Kernels
    rotary: Tensor
    embedding: Linear
    layers: list[Layer]
    final_norm: Norm
    head: Linear
    group: TensorParallelGroup = SINGLE_RANK
    tower: VisionTower | None = None  # only on the first rank
    readers: Readers = field(default_factory=dict)

    def hollow(self) -> "Decoder":
        """It holds no weight, and so cannot run."""
        nothing = cast(Linear, None)
        return replace(self, embedding=nothing, layers=[], head=nothing, tower=None, readers={})

    @property
    def recordable(self) -> bool:
        """Whether it computes only through its back end."""
        return self.group.size == 1 and not self.config.mixture

    @property
    def capturable(self) -> bool:
        """Whether a step never waits for the device."""
        return not any(isinstance(each.feed_forward, MoE) and each.feed_forward.experts.waits for each in self.layers)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding.rows(tokens)

    def forward(self, embeddings: Tensor, attention: Attention, pool: Tensor) -> Tensor:
        """The logits of every row."""
        return self.head(self.states(embeddings, attention, pool, None))

    def states(
        self,
        embeddings: Tensor,
        attention: Attention,
        pool: Tensor,
        wanted: Tensor | None,
        before_layer: Callable[[int], None] | None = None,
        after_layer: Callable[[int], None] | None = None,
    ) -> Tensor:
        """Write every row's KV to the pool, and return what `head` takes of the `wanted` rows, or of all if None.

        `embeddings` is overwritten.
        """
        add_norm, total, last = self.kernels.add_norm, self.group.sum, len(self.layers) - 1
        residual, update = embeddings, None
        for index, (layer, pages) in enumerate(zip(self.layers, pool.unbind(), strict=True)):
            qkv = layer.qkv(add_norm(residual, update, layer.attention_norm))
            if before_layer:
                before_layer(index)
            queries = attention.store(qkv, pages, self.rotary, layer.head_norms, layer.kv_scales)
            if after_layer:
                after_layer(index)
            # Past the last layer's KV, a row matters only for its own logits.
            if index == last and wanted is not None and not len(wanted):
                return residual[:0]
            attended = attention.attend(queries, pages, layer.window, layer.kv_scales)
            if index == last and wanted is not None:
                attended, residual = attended.index_select(0, wanted), residual.index_select(0, wanted)
            update = total(
                layer.feed_forward(add_norm(residual, total(layer.output(attended)), layer.feed_forward_norm))
            )
        return add_norm(residual, update, self.final_norm)


def load_decoder(
    checkpoint: Checkpoint,
    kernels: Kernels,
    dtype: torch.dtype,
    context_tokens: int,
    group: TensorParallelGroup = SINGLE_RANK,
    kv_scales: Sequence[KVScales] = (),
) -> Decoder:
    """This rank's part of it. The decoder takes positions below `context_tokens`."""
    config = parse_config(checkpoint.config)
    weights = Weights(find_tensors(checkpoint, config), kernels, dtype, config.norm_eps)
    # The largest come first, while there is most room for their passing copies.
    embedding, head = weights.embedding_and_head(group)
    rotary = rotary_table(config.rotary, config.head_size, context_tokens).to(kernels.device)
    scales = kv_scales or [UNSCALED] * config.layers
    layers = [_load_layer(weights, config, group, index, scales[index]) for index in range(config.layers)]
    final_norm = weights.norm("model.norm")
    tower = None if group.rank else load_tower(checkpoint, config, kernels, dtype, weights.readers)
    return Decoder(config, kernels, rotary, embedding, layers, final_norm, head, group, tower, weights.readers)


def _load_layer(
    weights: Weights, config: ModelConfig, group: TensorParallelGroup, index: int, kv_scales: KVScales
) -> Layer:
    layer, cut_of = f"model.layers.{index}", cuts(config, group)

    def parts(names: Sequence[str]) -> dict[str, Shard]:
        return {f"{layer}.{name}": cut_of[name] for name in names}

    feed_forward: FeedForward | MoE
    if (mixture := config.mixture) and index in mixture.layers:
        block, own, (gate, up, down) = f"{layer}.{mixture.block}", group.part(mixture.experts), mixture.projections
        names, read = (f"{block}.experts.{expert}." for expert in own), weights.weight
        experts = weights.kernels.experts((read(each + gate), read(each + up), read(each + down)) for each in names)
        feed_forward = MoE(mixture, weights.linear({f"{block}.gate": WHOLE}), experts, own)
    else:
        feed_forward = FeedForward(weights.gated_linear(parts(GATED)), weights.linear(parts(DOWN)))
    attn = f"{layer}.self_attn"
    return Layer(
        attention_norm=weights.norm(f"{layer}.input_layernorm"),
        qkv=weights.linear(parts(QKV)),
        head_norms=(weights.norm(f"{attn}.q_norm"), weights.norm(f"{attn}.k_norm")) if config.head_norms else None,
        window=config.windows[index],
        kv_scales=kv_scales,
        output=weights.linear(parts(OUTPUT)),
        feed_forward_norm=weights.norm(f"{layer}.post_attention_layernorm"),
        feed_forward=feed_forward,
    )
