"""RMS norm and layer norm."""

from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import RMSNormParams
from baton.layers.module import Module, Shapes
from baton.layers.weights import WeightLoader


class RMSNorm(Module):
    def __init__(self, prefix: str, size: int, eps: float, plus_one: bool = False) -> None:
        """With `plus_one` it multiplies by 1 + weight, and not by the weight."""
        self.prefix, self.size, self.eps, self.plus_one = prefix, size, eps, plus_one

    def tensors(self) -> Shapes:
        return {f"{self.prefix}.weight": (self.size,)}

    def load(self, weights: WeightLoader) -> None:
        self._kernels = weights.kernels
        self.params = RMSNormParams(weights.tensor(f"{self.prefix}.weight"), self.eps, self.plus_one)

    def __call__(self, x: Tensor, update: Tensor | None = None) -> Tensor:
        """With `update`, `x` is the residual stream: the update is first added to it in place, in the same kernel."""
        return self._kernels.add_norm(x, update, self.params)


class LayerNorm(Module):
    def __init__(self, prefix: str, size: int, eps: float) -> None:
        self.prefix, self.size, self.eps = prefix, size, eps

    def tensors(self) -> Shapes:
        return {f"{self.prefix}.{part}": (self.size,) for part in ("weight", "bias")}

    def load(self, weights: WeightLoader) -> None:
        self._kernels, (self._weight, self._bias) = weights.kernels, map(weights.tensor, self.tensors())

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.unfused(self._normalize, self.size, x)

    def _normalize(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, (self.size,), self._weight, self._bias, self.eps)
