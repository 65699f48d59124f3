"""From a checkpoint's tensors to a back end's layers, one at a time."""

from collections.abc import Callable

import torch
from safetensors import safe_open
from torch import Tensor

from baton.engine.kernels.interface import Kernels, Linear, Norm
from baton.engine.model.tensors import EMBEDDING, HEAD, STORED_DTYPES
from baton.store.checkpoint import StoredTensor


class Weights:
    def __init__(self, tensors: dict[str, StoredTensor], kernels: Kernels, dtype: torch.dtype, norm_eps: float) -> None:
        self._tensors, self._kernels, self._dtype, self._norm_eps = tensors, kernels, dtype, norm_eps

    def linear(self, *names: str) -> Linear:
        """Several layers that read the same input become one, with their outputs side by side."""
        weights = [self._read(f"{name}.weight") for name in names]
        return self._kernels.linear(torch.cat(weights) if len(names) > 1 else weights[0], self._bias(*names))

    def gated_linear(self, gate: str, up: str) -> Callable[[Tensor], Tensor]:
        bias = self._bias(gate, up)
        return self._kernels.gated_linear(self._read(f"{gate}.weight"), self._read(f"{up}.weight"), bias)

    def norm(self, name: str) -> Norm:
        weight = self._read(f"{name}.weight").to(self._kernels.device, self._kernels.activation_dtype, copy=True)
        return Norm(weight, self._norm_eps)

    def embedding_and_head(self) -> tuple[Linear, Linear]:
        """They are one object if their values are the same, whatever the config says and however they were saved."""
        embedding, head = self._tensors[EMBEDDING], self._tensors[HEAD]
        tied = embedding is head or _are_equal(embedding, head)
        first = self._kernels.linear(self._read(EMBEDDING))
        return first, first if tied else self._kernels.linear(self._read(HEAD))

    def _bias(self, *names: str) -> Tensor | None:
        if f"{names[0]}.bias" not in self._tensors:
            return None
        return torch.cat([self._read(f"{name}.bias") for name in names])

    def _read(self, name: str) -> Tensor:
        return _mapped(self._tensors[name]).to(self._dtype)


def _are_equal(one: StoredTensor, other: StoredTensor) -> bool:
    if one.digest:
        return one.digest == other.digest
    return one.dtype == other.dtype and torch.equal(_mapped(one), _mapped(other))


def _mapped(stored: StoredTensor) -> Tensor:
    """Each tensor has a mapping of its own, which goes with it. A shared one would keep the whole file resident."""
    if stored.fetch:
        return torch.frombuffer(stored.fetch(), dtype=getattr(torch, STORED_DTYPES[stored.dtype])).view(stored.shape)
    with safe_open(stored.path, framework="pt") as file:
        tensor: Tensor = file.get_tensor(stored.name)
    return tensor
