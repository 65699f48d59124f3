"""Talking to a GPU without waiting for it. On the CPU each of these does nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from baton.engine.plan import Wait


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that `device` can read in its own time. torch reuses the memory only after such reads have finished."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return pinned(tensor, device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], list[Any]]:
    """Start a copy to the host. The result waits for that, and not for work launched later."""
    copy = tensor.to("cpu", non_blocking=True)
    arrived = mark(tensor.device)

    def result() -> list[Any]:
        arrived()
        return copy.tolist()

    return result


def mark(device: torch.device) -> Wait:
    """The result waits for all that has been launched so far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)  # so that a waiting thread sleeps
    event.record()
    return event.synchronize
