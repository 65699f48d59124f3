"""The hidden states and pooled embeddings that a step returns. Nothing here waits for a GPU until they are read."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from baton.engine.executor.input_batch import BatchSegment
from baton.kernels.device import mark
from baton.layers.pooling import as_bytes, pool

HiddenStates = Callable[[], dict[int, list[bytes]]]
"""Waits until they have reached the host, and returns them by sequence. `dict` stands for none."""


def collect_hidden_states(
    segments: Sequence[BatchSegment], sampled: Tensor, pooled: Tensor, partial_embeddings: dict[int, Tensor]
) -> HiddenStates:
    """`sampled` has a row for each sampled token, and `pooled` has every row of the segments that pool.

    `partial_embeddings` carries each sequence's pooled vector from one chunk of its prompt to the next.
    """
    kept, start = {}, 0
    for segment in segments:
        end, number, params = start + segment.samples + segment.drafts, segment.sequence, segment.params
        if params.pooling:
            own, pooled = pooled.tensor_split([len(segment.tokens)])
            before = partial_embeddings.pop(number, None)
            vector = pool(params.pooling, own, segment.start, params.prompt_length, before if segment.start else None)
            if segment.samples:
                kept[number] = vector.view(1, -1)
            else:
                partial_embeddings[number] = vector
        elif params.hidden_states and segment.samples:
            kept[number] = sampled[start:end]
        start = end
    copies = {number: rows.to("cpu", torch.float32, non_blocking=True, copy=True) for number, rows in kept.items()}
    arrived = mark(sampled.device)

    def read() -> dict[int, list[bytes]]:
        arrived()
        return {number: as_bytes(copy) for number, copy in copies.items()}

    return read
