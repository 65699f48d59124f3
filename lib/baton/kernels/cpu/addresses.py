"""The extension takes bare addresses, so every tensor is checked on the way. It checks the indices itself."""

import torch
from torch import Tensor


def address(name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    """0 stands for None."""
    if tensor is None:
        return 0
    if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous {dtype} tensor of shape {tuple(shape)} on the CPU, not {tensor.dtype} "
            f"of shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
        )
    return tensor.data_ptr()
