"""The decoder-only transformer that Llama, Mistral and Qwen share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.engine.kernels.interface import Attention, Kernels, Linear, Norm
from baton.engine.model.config import ModelConfig, parse_config
from baton.engine.model.rotary import rotary_table
from baton.engine.model.tensors import find_tensors
from baton.engine.model.weights import Weights
from baton.store.checkpoint import Checkpoint


@dataclass(frozen=True, slots=True)
class FeedForward:
    gated: Callable[[Tensor], Tensor]
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.gated(x))


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    head_norms: tuple[Norm, Norm] | None
    window: int
    output: Linear
    feed_forward_norm: Norm
    feed_forward: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Decoder:
    config: ModelConfig
    kernels: Kernels
    rotary: Tensor
    embedding: Linear
    layers: list[Layer]
    final_norm: Norm
    head: Linear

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

        `embeddings` is overwritten. Nothing here waits for the device, so a CUDA graph can capture it.
        """
        add_norm, last = self.kernels.add_norm, len(self.layers) - 1
        residual, update = embeddings, None
        for index, (layer, pages) in enumerate(zip(self.layers, pool.unbind(), strict=True)):
            qkv = layer.qkv(add_norm(residual, update, layer.attention_norm))
            if before_layer:
                before_layer(index)
            queries = attention.store(qkv, pages, self.rotary, layer.head_norms)
            if after_layer:
                after_layer(index)
            # Past the last layer's KV, a row matters only for its own logits.
            if index == last and wanted is not None and not len(wanted):
                return residual[:0]
            attended = attention.attend(queries, pages, layer.window)
            if index == last and wanted is not None:
                attended, residual = attended.index_select(0, wanted), residual.index_select(0, wanted)
            update = layer.feed_forward(add_norm(residual, layer.output(attended), layer.feed_forward_norm))
        return add_norm(residual, update, self.final_norm)


def load_decoder(checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype, context_tokens: int) -> Decoder:
    """The decoder takes positions below `context_tokens`."""
    config = parse_config(checkpoint.config)
    weights = Weights(find_tensors(checkpoint, config), kernels, dtype, config.norm_eps)
    # The largest come first, while there is most room for their passing copies.
    embedding, head = weights.embedding_and_head()
    rotary = rotary_table(config.rotary, config.head_size, context_tokens).to(kernels.device)
    layers = [_load_layer(weights, config, index) for index in range(config.layers)]
    return Decoder(config, kernels, rotary, embedding, layers, weights.norm("model.norm"), head)


def _load_layer(weights: Weights, config: ModelConfig, index: int) -> Layer:
    layer = f"model.layers.{index}"
    attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"
    return Layer(
        attention_norm=weights.norm(f"{layer}.input_layernorm"),
        qkv=weights.linear(f"{attn}.q_proj", f"{attn}.k_proj", f"{attn}.v_proj"),
        head_norms=(weights.norm(f"{attn}.q_norm"), weights.norm(f"{attn}.k_norm")) if config.head_norms else None,
        window=config.windows[index],
        output=weights.linear(f"{attn}.o_proj"),
        feed_forward_norm=weights.norm(f"{layer}.post_attention_layernorm"),
        feed_forward=FeedForward(
            weights.gated_linear(f"{mlp}.gate_proj", f"{mlp}.up_proj"), weights.linear(f"{mlp}.down_proj")
        ),
    )
