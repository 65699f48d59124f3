"""RMS norms and layer norm."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import RMSNormParams
from baton.layers.linear import QKVParallelLinear
from baton.layers.module import Module, Shapes
from baton.layers.parallel import TensorParallelGroup
from baton.layers.weights import WeightLoader


class RMSNorm(Module):
    def __init__(self, prefix: str, size: int, eps: float, plus_one: bool = False, update_scale: float = 1.0) -> None:
        """With `plus_one` it multiplies by 1 + weight, and not by the weight. `update_scale` multiplies each update."""
        self.prefix, self.size, self.eps, self.plus_one = prefix, size, eps, plus_one
        self.update_scale = update_scale

    def tensors(self) -> Shapes:
        return {f"{self.prefix}.weight": (self.size,)}

    def load(self, weights: WeightLoader) -> None:
        self._kernels = weights.kernels
        self.params = RMSNormParams(weights.tensor(f"{self.prefix}.weight"), self.eps, self.plus_one, self.update_scale)

    def __call__(self, x: Tensor, update: Tensor | None = None) -> Tensor:
        """With `update`, `x` is the residual stream: the update is first added to it in place, in the same kernel."""
        return self._kernels.add_norm(x, update, self.params)


class FullQKNorm(Module):
    """One RMS norm over all query heads together, and one over all key heads, as in OLMo 2 and MiniMax M2.

    A rank has only some of the heads, so the ranks average their mean squares. Every KV head has the same number of
    copies, so that is also right where there are more ranks than KV heads.
    """

    def __init__(self, prefix: str, qkv_proj: QKVParallelLinear, eps: float, tp: TensorParallelGroup) -> None:
        """It takes the output of `qkv_proj`. Its weights are `q_norm` and `k_norm`."""
        self.prefix, self.eps, self._tp = prefix, eps, tp
        queries, keys, _ = matrices = qkv_proj.matrices()
        self._parts = {f"{prefix}.q_norm.weight": queries, f"{prefix}.k_norm.weight": keys}
        self._widths = [each.shard_shape[0] for each in matrices]

    def tensors(self) -> Shapes:
        return {name: matrix.shape[:1] for name, matrix in self._parts.items()}

    def activations_per_token(self) -> int:
        return 3 * sum(self._widths)

    def load(self, weights: WeightLoader) -> None:
        self._kernels = weights.kernels
        self._gains = [weights.tensor(name)[matrix.rows] for name, matrix in self._parts.items()]

    def __call__(self, qkv: Tensor) -> Tensor:
        """It may overwrite `qkv`."""
        return self._kernels.unfused(self._normalize, sum(self._widths), qkv)

    def _normalize(self, qkv: Tensor) -> Tensor:
        *parts, _ = qkv.split(self._widths, dim=1)
        squares = torch.stack([each.float().square().mean(dim=1, keepdim=True) for each in parts])
        scales = (self._tp.all_reduce(squares) / self._tp.size + self.eps).rsqrt()
        for part, scale, gain in zip(parts, scales, self._gains, strict=True):
            part.copy_(part * scale * gain)
        return qkv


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
