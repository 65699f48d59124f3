"""Checks and reads one stored tensor."""

import math

import torch
from safetensors import safe_open
from torch import Tensor

from baton.kernels.fp8 import FP8
from baton.protocol.kv_cache_spec import DType
from baton.store.weights.checkpoint import StoredTensor
from baton.utils.errors import BatonError

FLOAT_DTYPES: dict[str, DType] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # as safetensors names them
_DTYPES = {"F8_E4M3": FP8} | {stored: getattr(torch, name) for stored, name in FLOAT_DTYPES.items()}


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
    """Each tensor gets its own mmap, which is freed with it. A shared one would keep the whole file resident."""
    if stored.fetch:
        dtype, (first, end, _) = _DTYPES[stored.dtype], rows.indices(stored.shape[0] if stored.shape else 1)
        row_bytes = math.prod(stored.shape[1:]) * dtype.itemsize
        content = stored.fetch(range(first * row_bytes, end * row_bytes))
        return torch.frombuffer(content, dtype=dtype).view(-1, *stored.shape[1:])
    with safe_open(stored.path, framework="pt") as file:
        tensor: Tensor = torch.atleast_1d(file.get_tensor(stored.name))
    return tensor[rows]
