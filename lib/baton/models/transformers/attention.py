"""Baton's side of the attention interface of transformers, and the trace that finds each layer's settings."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from baton.layers.attention import Attention, ForwardBatch
from baton.layers.parallel import SINGLE_RANK
from baton.utils.errors import BatonError

# Names of attention implementations. transformers makes no mask for PAGED, since it has no mask function.
PAGED, TRACED = "baton_paged", "baton_traced"
TRACED_TOKENS = 2
_KNOWN_TENSORS = "s_aux", "position_ids", "cache_position"  # s_aux is the attention sinks


class PagedAttention:
    """Gives the n-th attention call of a forward pass to the n-th of `layers`."""

    def __init__(self, model: nn.Module, layers: list[Attention]) -> None:
        self._layers, self._calls = layers, 0
        self._batch: ForwardBatch | None = None
        # Not every model passes keyword arguments down to its attention, so its modules carry this object.
        for module in model.modules():
            vars(module)["paged_attention"] = self

    def run(self, decoder: nn.Module, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        """The hidden states of all of a step's tokens, which go through the decoder as one row."""
        self._batch, self._calls = replace(batch, output_rows=None), 0
        try:
            output = decoder(input_ids=tokens[None], position_ids=batch.positions[None].long(), use_cache=False)
        finally:
            self._batch = None
        assert self._calls == len(self._layers), "The model has skipped an attention layer"
        states: Tensor = output.last_hidden_state[0]
        return states

    def attend(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size]. Values narrower than keys are padded."""
        assert self._batch
        layer, value_size = self._layers[self._calls], value.shape[-1]
        self._calls += 1
        if value_size < layer.head_size:
            value = functional.pad(value, (0, layer.head_size - value_size))
        qkv = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1).flatten(1)
        output = layer(qkv.to(value.dtype), self._batch, sinks=sinks)
        return output.view(1, -1, layer.heads, layer.head_size)[..., :value_size].contiguous()


def use_attention(model: nn.Module, implementation: str) -> None:
    for module in model.modules():
        if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            config._attn_implementation = implementation  # type: ignore[union-attr]


def trace_layers(model: nn.Module, context_tokens: int) -> tuple[list[Attention], str, int]:
    """Run a forward pass. Return a layer for each attention call, the decoder's name, and the number of logits."""
    layers: list[Attention] = []
    decoders: list[str] = []

    def declare(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]) -> None:
        (batch, heads, tokens, size), kv_heads = query.shape, key.shape[1]
        if (batch, tokens, key.shape[2]) != (1, TRACED_TOKENS, TRACED_TOKENS):
            raise BatonError("its attention does not have one query and one key for each token")
        if value.shape[1] != kv_heads or value.shape[3] > size:
            raise BatonError("its attention has more values than keys")
        if extra := [name for name, each in options.items() if torch.is_tensor(each) and name not in _KNOWN_TENSORS]:
            raise BatonError(f"its attention takes {extra[0]}")
        if not (visible := getattr(mask, "mask_function", None)):
            raise BatonError("its attention is not causal" if mask is None else "it makes its own attention mask")
        layer = Attention(
            len(layers),
            heads,
            kv_heads,
            size,
            SINGLE_RANK,
            scale=None if (scale := options.get("scaling")) is None else float(scale),
            window=_window(visible, context_tokens),
            soft_cap=float(options.get("softcap") or 0),
            sinks=options.get("s_aux") is not None,
        )
        layers.append(layer)

    def note_output(name: str, module: nn.Module, inputs: object, output: object) -> None:
        if name and hasattr(output, "last_hidden_state"):
            decoders.append(name)

    for name, module in model.named_modules():
        vars(module)["declare_attention"] = declare
        module.register_forward_hook(partial(note_output, name))
    use_attention(model, TRACED)
    logits = model(input_ids=torch.zeros(1, TRACED_TOKENS, dtype=torch.int64), use_cache=False).logits
    if not layers or not decoders:
        raise BatonError("it does not use the attention interface of transformers")
    return layers, decoders[-1], logits.shape[-1]


def _window(mask_function: Callable[..., Tensor], context_tokens: int) -> int:
    """The mask's sliding window, or 0. It is read from the rows of a few positions, up to the model's last."""
    zero, keys = torch.tensor(0), torch.arange(context_tokens)
    queries = torch.tensor([0, context_tokens // 2, context_tokens - 2, context_tokens - 1])[:, None]
    visible = mask_function(zero, zero, queries, keys).expand(len(queries), -1)
    if (visible & (keys > queries)).any():
        raise BatonError("its attention is not causal")
    window = int(visible[-1].sum())
    if not visible.equal((keys <= queries) & (keys > queries - window)):
        raise BatonError("its attention mask is neither causal nor a sliding window")
    return window % context_tokens


def _paged(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    return module.paged_attention.attend(query, key, value, options.get("s_aux")), None


def _traced(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    module.declare_attention(query, key, value, attention_mask, options)
    return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None


def _traced_mask(q_length: int, kv_length: int, mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
    """A mask that carries its definition. Whatever the model computes from it does not."""
    mask = torch.zeros(1, 1, q_length, kv_length)
    vars(mask)["mask_function"] = mask_function
    return mask


AttentionInterface.register(PAGED, _paged)
AttentionInterface.register(TRACED, _traced)
AttentionMaskInterface.register(TRACED, _traced_mask)
