"""Checks and reads one stored tensor."""

import math
from dataclasses import replace

import torch
from safetensors import safe_open
from torch import Tensor

from baton.kernels.fp8 import FP8
from baton.protocol.kv_cache_spec import DType
from baton.store.weights.checkpoint import StoredTensor
from baton.utils.errors import BatonError

FLOAT_DTYPES: dict[str, DType] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # as safetensors names them
DTYPES = {"F8_E4M3": FP8, "U8": torch.uint8, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64} | {
    stored: getattr(torch, name) for stored, name in FLOAT_DTYPES.items()
}


def require_floats(stored: StoredTensor, shape: tuple[int, ...]) -> None:
    if stored.dtype not in FLOAT_DTYPES:
        raise BatonError(
            f"{stored.path}: {stored.name} is stored as {stored.dtype}. Baton reads {', '.join(FLOAT_DTYPES)}, "
            "and quantized linear layers where config.json has a quantization_config."
        )
    require_shape(stored, shape)


def require_shape(stored: StoredTensor, shape: tuple[int, ...]) -> None:
    if stored.shape != shape:
        raise BatonError(
            f"{stored.path}: {stored.name} has shape {list(stored.shape)}, but config.json calls for {list(shape)}"
        )


def read_tensor(stored: StoredTensor, rows: slice = slice(None)) -> Tensor:
    """Reads no more than a view's part, and of that only the span of `rows` unless it is transposed."""
    if stored.transposed:
        return read_tensor(replace(stored, shape=stored.shape[::-1], transposed=False)).T[rows]
    shape = stored.shape or (1,)
    if stored.fetch:
        dtype, wanted = DTYPES[stored.dtype], range(shape[0])[rows]
        if not (row_bytes := math.prod(shape[1:]) * dtype.itemsize) or not wanted:
            return torch.empty(len(wanted), *shape[1:], dtype=dtype)
        before = (stored.index or 0) * shape[0]
        content = stored.fetch(range((before + wanted[0]) * row_bytes, (before + wanted[-1] + 1) * row_bytes))
        return torch.frombuffer(content, dtype=dtype).view(-1, *shape[1:])[:: wanted.step]
    # Each tensor gets its own mmap, which is freed with it. A shared one would keep the whole file resident.
    with safe_open(stored.path, framework="pt") as file:
        tensor: Tensor = file.get_tensor(stored.name)
    return (tensor if stored.index is None else tensor[stored.index]).view(shape)[rows]
