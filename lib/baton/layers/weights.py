"""From a checkpoint's tensors to a back end's layers, one at a time, and of each only what this rank needs."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from safetensors import safe_open
from torch import Tensor

from baton.kernels.interface import Kernels, Linear, Norm
from baton.layers.parallel import TensorParallelGroup
from baton.layers.sharding import ALL, WHOLE, Shard, SplitTable
from baton.layers.tensors import EMBEDDING, FP8_STORED, HEAD, STORED_DTYPES, find_kv_scale, has_blocks, scale_of
from baton.protocol.kv_cache_spec import KVScales
from baton.quantization.fp8 import BLOCK, FP8, Fp8Weight, Weight, stacked
from baton.store.weights.checkpoint import Checkpoint, StoredTensor
from baton.utils.errors import BatonError

_DTYPES = {FP8_STORED: FP8} | {stored: getattr(torch, name) for stored, name in STORED_DTYPES.items()}

Readers = dict[str, tuple[tuple[int, ...], Callable[[int], Tensor]]]
"""By a tensor's name in the checkpoint: the shape of this rank's part, and how to get its first rows from memory."""


class Weights:
    def __init__(self, tensors: dict[str, StoredTensor], kernels: Kernels, dtype: torch.dtype, norm_eps: float) -> None:
        self.kernels = kernels
        self.readers: Readers = {}
        self._tensors, self._dtype, self._norm_eps = tensors, dtype, norm_eps

    def linear(self, layers: Mapping[str, Shard]) -> Linear:
        """Several layers that read the same input become one, with their outputs side by side."""
        parts = [self.weight(*each) for each in layers.items()]
        return self._noted(self.kernels.linear(stacked(parts), self._bias(layers)), layers, parts)

    def gated_linear(self, gate_and_up: Mapping[str, Shard]) -> Linear:
        gate, up = parts = [self.weight(*each) for each in gate_and_up.items()]
        return self._noted(self.kernels.gated_linear(gate, up, self._bias(gate_and_up)), gate_and_up, parts)

    def norm(self, name: str) -> Norm:
        return Norm(self.tensor(f"{name}.weight"), self._norm_eps)

    def tensor(self, name: str) -> Tensor:
        """Whole, and as activations are."""
        stored = self._tensors[name]
        held = _read(stored).to(self._dtype).to(self.kernels.device, self.kernels.activation_dtype, copy=True)
        self.readers[stored.name] = stored.shape, lambda rows: held[:rows]
        return held

    def has(self, name: str) -> bool:
        return name in self._tensors

    def embedding_and_head(self, group: TensorParallelGroup) -> tuple[Linear, Linear]:
        """They are one object if their values are the same, whatever the config says and however they were saved."""
        embedding, head = self._tensors[EMBEDDING], self._tensors[HEAD]
        rows = slice((part := group.part(embedding.shape[0])).start, part.stop)

        def table(name: str) -> Linear:
            own = self.linear({name.removesuffix(".weight"): Shard(rows)})
            return SplitTable(own, embedding.shape[0], group) if group.size > 1 else own

        tied = embedding is head or _are_equal(embedding, head, rows)
        first = table(EMBEDDING)
        self.readers[head.name] = self.readers[embedding.name]
        return first, first if tied else table(HEAD)

    def weight(self, layer: str, cut: Shard = WHOLE) -> Weight:
        stored = self._tensors[name := f"{layer}.weight"]
        values = _read(stored, cut.outputs).flatten(1)[:, cut.inputs]
        if not (stored_scales := self._tensors.get(scale_of(name))):
            return values.to(self._dtype)
        outputs, scales = stored.shape[0], _read(stored_scales).float()
        if has_blocks(stored_scales, outputs):
            first, end, _ = cut.inputs.indices(stored.shape[1])
            scales = scales[:, first // BLOCK : -(-end // BLOCK)].repeat_interleave(BLOCK, 0)[:outputs]
        else:
            scales = scales.reshape(-1, 1).expand(outputs, 1)
        return Fp8Weight(values.contiguous(), scales[cut.outputs].contiguous())

    def _noted(self, linear: Linear, layers: Mapping[str, Shard], parts: list[Weight]) -> Linear:
        first = 0
        for name, part in zip(layers, parts, strict=True):
            read = partial(_rows_of, linear, self.kernels.device, first)
            self.readers[self._tensors[f"{name}.weight"].name] = tuple(part.shape), read
            first += part.shape[0]
        return linear

    def _bias(self, layers: Mapping[str, Shard]) -> Tensor | None:
        """Of a result that is summed over the ranks, only the first has it."""
        if any(f"{name}.bias" not in self._tensors or cut.inputs.start for name, cut in layers.items()):
            return None
        parts = [_read(self._tensors[f"{name}.bias"], cut.outputs) for name, cut in layers.items()]
        return torch.cat(parts).to(self._dtype)


def kv_scales(checkpoint: Checkpoint, layers: int) -> tuple[KVScales, ...]:
    """Those that a checkpoint was calibrated with, or else 1."""

    def scale(stored: StoredTensor | None) -> float:
        if not stored:
            return 1.0
        readable = stored.dtype in STORED_DTYPES and all(stored.shape)
        if not readable or not 0 < (largest := float(_read(stored).max())) < math.inf:
            raise BatonError(f"{stored.path}: {stored.name} must be a positive number")
        return largest

    keys, values = (map(scale, find_kv_scale(checkpoint, layers, kind)) for kind in "kv")
    return tuple(zip(keys, values, strict=True))


def _rows_of(linear: Linear, device: torch.device, first: int, count: int) -> Tensor:
    return linear.rows(torch.arange(first, first + count, device=device))


def _are_equal(one: StoredTensor, other: StoredTensor, rows: slice) -> bool:
    if one.digest:
        return one.digest == other.digest
    return one.dtype == other.dtype and torch.equal(_read(one, rows), _read(other, rows))


def _read(stored: StoredTensor, rows: slice = ALL) -> Tensor:
    """Each tensor has a mapping of its own, which goes with it. A shared one would keep the whole file resident."""
    if stored.fetch:
        dtype, (first, end, _) = _DTYPES[stored.dtype], rows.indices(stored.shape[0] if stored.shape else 1)
        row_bytes = math.prod(stored.shape[1:]) * dtype.itemsize
        return torch.frombuffer(stored.fetch(range(first * row_bytes, end * row_bytes)), dtype=dtype).view(
            -1, *stored.shape[1:]
        )
    with safe_open(stored.path, framework="pt") as file:
        tensor: Tensor = torch.atleast_1d(file.get_tensor(stored.name))
    return tensor[rows]
