"""Compares packed, chunked and paged execution with the model's own eager attention, in float32."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from baton.kernels.interface import AttentionShape
from baton.kernels.metadata import attention_metadata
from baton.kernels.torch_backend import TorchAttention
from baton.layers.attention import Attention, ForwardBatch, LayerCache
from baton.protocol.kv_cache_spec import UNSCALED

LENGTH = 6  # of each of two sequences, which have one page each
TOLERANCE = 1e-3  # of a row's error, relative to the spread of its logits
_CHUNKS = [(0, 3), (3, 4), (4, LENGTH)]

Forward = Callable[[Tensor, ForwardBatch], Tensor]


class SelfTest:
    """One sequence starts at position 0. The other ends at the last position, where nothing may change for either."""

    def __init__(self, model: Any, tokens: Tensor, context_tokens: int) -> None:
        """`tokens` is [2, LENGTH]. `model` still has its eager attention, and runs each sequence alone."""
        self._tokens, near = tokens, torch.arange(LENGTH, device=tokens.device)
        self._positions = torch.stack([near, near + max(context_tokens - LENGTH, 0)])
        far = model(input_ids=tokens[1:], position_ids=self._positions[1:], use_cache=False).logits[0]
        self._expected = torch.stack([_generated_logits(model, tokens[:1]), far])

    def error(self, forward: Forward, layers: Sequence[Attention]) -> float:
        """That of the worst row. `forward` gives the logits of a step's tokens."""
        first, device = layers[0], self._tokens.device
        shape = AttentionShape(first.heads, first.kv_heads, first.head_size, LENGTH)
        pool = torch.zeros(len(layers), 2, 2, first.kv_heads, LENGTH, first.head_size, device=device)
        caches, chunks = [LayerCache(0, pages, UNSCALED) for pages in pool], []
        for start, end in _CHUNKS:
            metadata = attention_metadata([start] * 2, [end - start] * 2, [[1], [0]], LENGTH)
            positions = self._positions[:, start:end].flatten()
            batch = ForwardBatch(caches, [TorchAttention(shape, metadata, device)], positions)
            chunks.append(forward(self._tokens[:, start:end].flatten(), batch).unflatten(0, (2, -1)))
        errors = (torch.cat(chunks, dim=1) - self._expected).std(-1)  # A shift of a whole row changes no probability.
        return float((errors / self._expected.std(-1).clamp(min=1e-6)).max())


def _generated_logits(model: Any, tokens: Tensor) -> Tensor:
    """A prefill and then a decode step, on the model's own cache and with the positions that it counts itself."""
    logits, cache = [], dict[str, Cache]()
    for chunk in tokens.split([LENGTH - 1, 1], dim=1):
        output = model(input_ids=chunk, use_cache=True, **cache)
        cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        logits.append(output.logits[0])
    return torch.cat(logits)
