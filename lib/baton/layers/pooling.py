"""From the states of a text's tokens to one vector, in the ways of sentence-transformers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.protocol.job import PoolingMode


def pool(modes: Sequence[PoolingMode], states: Tensor, start: int, total: int, before: Tensor | None = None) -> Tensor:
    """[modes, hidden]. `states` begin at position `start` of `total`. `before` is the result of earlier chunks."""
    earlier = [None] * len(modes) if before is None else before.unbind()
    return torch.stack([_pool(mode, states.float(), start, total, it) for mode, it in zip(modes, earlier, strict=True)])


def _pool(mode: PoolingMode, states: Tensor, start: int, total: int, before: Tensor | None) -> Tensor:
    match mode:
        case "cls":
            return states[0] if before is None else before
        case "lasttoken":
            return states[-1]
        case "max":
            return states.amax(0) if before is None else states.amax(0).maximum(before)
        case "weightedmean":
            positions = torch.arange(start + 1, start + len(states) + 1, dtype=states.dtype, device=states.device)
            part = positions @ states / (total * (total + 1) / 2)
        case _:
            part = states.sum(0) / (total if mode == "mean" else total**0.5)
    return part if before is None else part + before


def as_bytes(rows: Tensor) -> list[bytes]:
    return [row.tobytes() for row in rows.numpy().astype("<f4")]
