"""The hidden states of a step's draws, and its embeddings. Nothing here waits for a GPU until they are read."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from baton.engine.plan import Segment
from baton.kernels.device import mark
from baton.layers.pooling import as_bytes, pool

Hidden = Callable[[], dict[int, list[bytes]]]
"""Waits until they have reached the host, and gives them by sequence."""


def no_hidden() -> dict[int, list[bytes]]:
    return {}


def keep_hidden(segments: Sequence[Segment], drawn: Tensor, pooled: Tensor, unfinished: dict[int, Tensor]) -> Hidden:
    """`drawn` has a row for each draw, and `pooled` every row of the segments that pool.

    `unfinished` carries those segments' results from one chunk to the next, by sequence.
    """
    kept, start = {}, 0
    for segment in segments:
        end, number = start + segment.drafts + 1 if segment.draw else start, segment.sequence
        if segment.pooling:
            own, pooled = pooled.tensor_split([len(segment.tokens)])
            before = unfinished.pop(number, None)
            vector = pool(segment.pooling, own, segment.start, segment.pooled_tokens, before if segment.start else None)
            if segment.draw:
                kept[number] = vector.view(1, -1)
            else:
                unfinished[number] = vector
        elif segment.hidden_states:
            kept[number] = drawn[start:end]
        start = end
    copies = {number: rows.to("cpu", torch.float32, non_blocking=True, copy=True) for number, rows in kept.items()}
    arrived = mark(drawn.device)

    def read() -> dict[int, list[bytes]]:
        arrived()
        return {number: as_bytes(copy) for number, copy in copies.items()}

    return read
