"""The hidden states of a step's draws. Nothing here waits for a GPU until they are read."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from baton.engine.device import mark
from baton.engine.plan import Segment

Hidden = Callable[[], dict[int, list[bytes]]]
"""Waits until they have reached the host, and gives them by sequence."""


def no_hidden() -> dict[int, list[bytes]]:
    return {}


def keep_hidden(segments: Sequence[Segment], states: Tensor) -> Hidden:
    """`states` begins with a row for each draw."""
    copies, start = {}, 0
    for segment in segments:
        end = start + segment.drafts + 1 if segment.draw else start
        if segment.hidden_states:
            copies[segment.sequence] = states[start:end].to("cpu", torch.float32, non_blocking=True, copy=True)
        start = end
    arrived = mark(states.device)

    def read() -> dict[int, list[bytes]]:
        arrived()
        return {number: [row.tobytes() for row in copy.numpy().astype("<f4")] for number, copy in copies.items()}

    return read
