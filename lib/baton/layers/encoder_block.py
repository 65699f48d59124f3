"""The transformer block of text encoders and vision towers: layer norms, biases, and attention in both directions."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from baton.layers.linear import FusedLinear, Linear
from baton.layers.module import Module
from baton.layers.norm import LayerNorm
from baton.quantization.base import WeightShard
from baton.utils.errors import BatonError

Function = Callable[[Tensor], Tensor]

# Each may overwrite its input.
_TANH_GELU = partial(torch.ops.aten.gelu_, approximate="tanh")
_ACTIVATIONS: dict[str, Function] = {
    "gelu": torch.ops.aten.gelu_,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "quick_gelu": lambda x: x.mul_(torch.sigmoid(1.702 * x)),
    "relu": torch.relu_,
}


class BlockNames(NamedTuple):
    """What an architecture's checkpoints call the parts of a block."""

    query: str
    key: str
    value: str
    output: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str


class EncoderBlock(Module):
    def __init__(self, prefix: str, names: BlockNames, hidden: int, inner: int, activation: str, eps: float) -> None:
        names = BlockNames(*(f"{prefix}.{name}" for name in names))
        self.qkv = FusedLinear([WeightShard(name, (hidden, hidden)) for name in names[:3]], bias=True)
        self.output = Linear(names.output, hidden, hidden, bias=True)
        self.attention_norm = LayerNorm(names.attention_norm, hidden, eps)
        self.up, self.activation = Linear(names.up, hidden, inner, bias=True), activation_named(activation)
        self.down = Linear(names.down, inner, hidden, bias=True)
        self.mlp_norm = LayerNorm(names.mlp_norm, hidden, eps)

    def post_norm(self, x: Tensor, attend: Function) -> Tensor:
        x = self.attention_norm(self.output.kernel(attend(self.qkv(x)), addend=x))
        return self.mlp_norm(self.down.kernel(self.activation(self.up(x)), addend=x))

    def pre_norm(self, x: Tensor, attend: Function) -> Tensor:
        x = self.output.kernel(attend(self.qkv(self.attention_norm(x))), addend=x)
        return self.down.kernel(self.activation(self.up(self.mlp_norm(x))), addend=x)


def attend(qkv: Tensor, heads: int, bias: Tensor | None = None) -> Tensor:
    """[batch, tokens, 3 * hidden] to [batch * tokens, hidden]."""
    queries, keys, values = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(queries, keys, values, bias).transpose(1, 2).flatten(2).flatten(0, 1)


def activation_named(name: str) -> Function:
    if name not in _ACTIVATIONS:
        raise BatonError(f"The activation {name!r} is not supported. Baton has {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]
