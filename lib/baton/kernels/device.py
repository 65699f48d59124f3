"""Copies between the host and a GPU that do not wait for the GPU. On a CPU they copy nothing."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def joined(lists: Iterable[Iterable[int]]) -> Tensor:
    """The lists end to end, as int64 on the host. numpy reads them several times faster than torch does."""
    return torch.from_numpy(np.fromiter(chain.from_iterable(lists), np.int64))


def int32_array(values: Sequence[int]) -> NDArray[np.int32]:
    """`np.fromiter` reads a list faster than `np.array` does."""
    return np.fromiter(values, np.int32, len(values))


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that `device` can read in its own time. torch reuses the memory only after such reads have finished."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def pinned_empty(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialized host tensor, which is pinned if `device` is a GPU."""
    return torch.empty(size, dtype=dtype, pin_memory=device.type == "cuda")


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


def mark(device: torch.device) -> Callable[[], None]:
    """The result waits for all that has been launched so far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)  # so that a waiting thread sleeps
    event.record()
    return event.synchronize
