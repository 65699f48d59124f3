"""The transformer block of text encoders and vision towers: layer norms, biases, and attention in both directions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import Linear
from baton.layers.sharding import WHOLE
from baton.layers.tensors import Shapes
from baton.layers.weights import Weights
from baton.utils.errors import BatonError

Function = Callable[[Tensor], Tensor]

# Each may overwrite what it is given.
_TANH_GELU = partial(torch.ops.aten.gelu_, approximate="tanh")
_ACTIVATIONS: dict[str, Function] = {
    "gelu": torch.ops.aten.gelu_,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "quick_gelu": lambda x: x.mul_(torch.sigmoid(1.702 * x)),
    "relu": torch.relu_,
}


class BlockNames(NamedTuple):
    """As a family's checkpoints name a block's parts."""

    query: str
    key: str
    value: str
    output: str
    attention_norm: str
    up: str
    down: str
    feed_forward_norm: str

    def under(self, prefix: str) -> "BlockNames":
        return BlockNames(*(f"{prefix}.{name}" for name in self))

    def shapes(self, hidden: int, inner: int) -> Shapes:
        sizes = {self.up: (inner, hidden), self.down: (hidden, inner)} | dict.fromkeys(self[:4], (hidden, hidden))
        return with_biases(sizes | dict.fromkeys([self.attention_norm, self.feed_forward_norm], (hidden,)))


@dataclass(frozen=True, slots=True)
class Block:
    qkv: Linear
    output: Linear
    attention_norm: Function
    up: Linear
    activation: Function
    down: Linear
    feed_forward_norm: Function

    @classmethod
    def load(cls, weights: Weights, names: BlockNames, activation: Function, eps: float) -> "Block":
        qkv, output, up, down = (
            weights.linear(dict.fromkeys(parts, WHOLE))
            for parts in (names[:3], [names.output], [names.up], [names.down])
        )
        first, second = (layer_norm(weights, name, eps) for name in (names.attention_norm, names.feed_forward_norm))
        return cls(qkv, output, first, up, activation, down, second)

    def norms_after(self, x: Tensor, attend: Function) -> Tensor:
        x = self.attention_norm(self.output(attend(self.qkv(x)), x))
        return self.feed_forward_norm(self.down(self.activation(self.up(x)), x))

    def norms_before(self, x: Tensor, attend: Function) -> Tensor:
        x = self.output(attend(self.qkv(self.attention_norm(x))), x)
        return self.down(self.activation(self.up(self.feed_forward_norm(x))), x)


def attend(qkv: Tensor, heads: int, bias: Tensor | None = None) -> Tensor:
    """[batch, tokens, 3 * hidden] to [batch * tokens, hidden]."""
    queries, keys, values = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(queries, keys, values, bias).transpose(1, 2).flatten(2).flatten(0, 1)


def layer_norm(weights: Weights, name: str, eps: float) -> Function:
    weight, bias = weights.tensor(f"{name}.weight"), weights.tensor(f"{name}.bias")
    return partial(functional.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias, eps=eps)


def with_biases(layers: Shapes) -> Shapes:
    return {f"{name}.{part}": size for name, it in layers.items() for part, size in (("weight", it), ("bias", it[:1]))}


def activation_named(name: str) -> Function:
    if name not in _ACTIVATIONS:
        raise BatonError(f"The activation {name!r} is not supported. Baton has {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]
