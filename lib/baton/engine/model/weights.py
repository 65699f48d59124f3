"""From a checkpoint's tensors to a back end's layers, one at a time, and of each only what this rank needs."""

import math
from collections.abc import Mapping

import torch
from safetensors import safe_open
from torch import Tensor

from baton.core.errors import BatonError
from baton.core.layout import KVScales
from baton.engine.group import Group
from baton.engine.kernels.interface import Kernels, Linear, Norm, Product
from baton.engine.kernels.scaled import BLOCK, FP8, Scaled, Weight, stacked
from baton.engine.model.shards import ALL, WHOLE, Cut, SplitTable
from baton.engine.model.tensors import EMBEDDING, FP8_STORED, HEAD, STORED_DTYPES, has_blocks, scale_of
from baton.store.checkpoint import Checkpoint, StoredTensor

_DTYPES = {FP8_STORED: FP8} | {stored: getattr(torch, name) for stored, name in STORED_DTYPES.items()}


class Weights:
    def __init__(self, tensors: dict[str, StoredTensor], kernels: Kernels, dtype: torch.dtype, norm_eps: float) -> None:
        self.kernels = kernels
        self._tensors, self._dtype, self._norm_eps = tensors, dtype, norm_eps

    def linear(self, layers: Mapping[str, Cut]) -> Linear:
        """Several layers that read the same input become one, with their outputs side by side."""
        return self.kernels.linear(stacked([self.weight(*each) for each in layers.items()]), self._bias(layers))

    def gated_linear(self, gate_and_up: Mapping[str, Cut]) -> Product:
        gate, up = (self.weight(*each) for each in gate_and_up.items())
        return self.kernels.gated_linear(gate, up, self._bias(gate_and_up))

    def norm(self, name: str) -> Norm:
        weight = _read(self._tensors[f"{name}.weight"]).to(self._dtype)
        return Norm(weight.to(self.kernels.device, self.kernels.activation_dtype, copy=True), self._norm_eps)

    def embedding_and_head(self, group: Group) -> tuple[Linear, Linear]:
        """They are one object if their values are the same, whatever the config says and however they were saved."""
        embedding, head = self._tensors[EMBEDDING], self._tensors[HEAD]
        rows = slice((part := group.part(embedding.shape[0])).start, part.stop)

        def table(name: str) -> Linear:
            own = self.linear({name.removesuffix(".weight"): Cut(rows)})
            return SplitTable(own, embedding.shape[0], group) if group.size > 1 else own

        tied = embedding is head or _are_equal(embedding, head, rows)
        return (first := table(EMBEDDING)), first if tied else table(HEAD)

    def weight(self, layer: str, cut: Cut = WHOLE) -> Weight:
        stored = self._tensors[name := f"{layer}.weight"]
        values = _read(stored, cut.outputs)[:, cut.inputs]
        if not (stored_scales := self._tensors.get(scale_of(name))):
            return values.to(self._dtype)
        outputs, scales = stored.shape[0], _read(stored_scales).float()
        if has_blocks(stored_scales, outputs):
            first, end, _ = cut.inputs.indices(stored.shape[1])
            scales = scales[:, first // BLOCK : -(-end // BLOCK)].repeat_interleave(BLOCK, 0)[:outputs]
        else:
            scales = scales.reshape(-1, 1).expand(outputs, 1)
        return Scaled(values.contiguous(), scales[cut.outputs].contiguous())

    def _bias(self, layers: Mapping[str, Cut]) -> Tensor | None:
        """Of a result that is summed over the ranks, only the first has it."""
        if any(f"{name}.bias" not in self._tensors or cut.inputs.start for name, cut in layers.items()):
            return None
        return torch.cat([_read(self._tensors[f"{name}.bias"], cut.outputs) for name, cut in layers.items()]).to(
            self._dtype
        )


def kv_scales(checkpoint: Checkpoint, layers: int) -> tuple[KVScales, ...]:
    """Those that a checkpoint was calibrated with, as compressed-tensors saves them, or else 1."""

    def scale(layer: int, kind: str) -> float:
        if not (stored := checkpoint.tensors.get(f"model.layers.{layer}.self_attn.{kind}_scale")):
            return 1.0
        readable = stored.dtype in STORED_DTYPES and all(stored.shape)
        if not readable or not 0 < (largest := float(_read(stored).max())) < math.inf:
            raise BatonError(f"{stored.path}: {stored.name} must be a positive number")
        return largest

    return tuple((scale(layer, "k"), scale(layer, "v")) for layer in range(layers))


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
