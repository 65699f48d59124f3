"""Checks and reads one stored tensor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.kernels.fp8 import FP8
from baton.protocol.kv_cache_spec import DType
from baton.quantization.readers import TensorReader
from baton.store.weights.checkpoint import StoredTensor
from baton.store.weights.open_files import OpenFiles
from baton.utils.errors import BatonError

FLOAT_DTYPES: dict[str, DType] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # as safetensors names them
DTYPES = {"F8_E4M3": FP8, "U8": torch.uint8, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64} | {
    stored: getattr(torch, name) for stored, name in FLOAT_DTYPES.items()
}
_ANY_DTYPE = DTYPES | {"BOOL": torch.bool, "I16": torch.int16, "F64": torch.float64}  # for buffers of transformers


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


@dataclass(frozen=True, kw_only=True)
class OpenTensor(StoredTensor):
    reader: TensorReader


def opened(tensors: Mapping[str, StoredTensor], reader: TensorReader) -> dict[str, StoredTensor]:
    """The same tensors, which `read_tensor` then reads with `reader`, and so to its device."""
    return {name: OpenTensor(**vars(stored), reader=reader) for name, stored in tensors.items()}


def read_tensor(stored: StoredTensor, rows: slice = slice(None)) -> Tensor:
    """Reads no more than a view's part, and of that only the span of `rows` unless it is transposed.

    For a tensor that is not `opened`, it opens the file anew and reads to the host.
    """
    if stored.transposed:
        return read_tensor(replace(stored, shape=stored.shape[::-1], transposed=False)).T[rows]
    reader = stored.reader if isinstance(stored, OpenTensor) else TensorReader(OpenFiles())
    if (dtype := _ANY_DTYPE.get(stored.dtype)) is None:
        raise BatonError(f"{stored.path}: {stored.name} is stored as {stored.dtype}, which Baton does not read")
    shape = stored.shape or (1,)
    wanted, row_bytes = range(shape[0])[rows], math.prod(shape[1:]) * dtype.itemsize
    first, count = (stored.index or 0) * shape[0] + wanted.start, wanted[-1] + 1 - wanted.start if wanted else 0
    span = reader.read(stored, first * row_bytes, count * row_bytes, dtype).view(count, *shape[1:])
    return span if wanted.step == 1 else span[:: wanted.step]
