"""The plain torch back end: the oracle for the others, and the last resort."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from baton.engine.device import upload
from baton.engine.kernels.interface import Attention, AttentionShape, Batch, Norm


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps).to(x.dtype)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """`x` is [T, heads, head_size], and `angles` holds each token's row of the rotary table."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class PlainLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._weight, self._bias)

    def rows(self, indices: Tensor) -> Tensor:
        return self._weight[indices]


class PlainAttention:
    def __init__(self, shape: AttentionShape, batch: Batch, device: torch.device) -> None:
        self._shape = shape
        self._positions = upload(batch.positions, device).long()
        self._slots = upload(batch.slots, device).long()
        self._rows = list(pairwise(batch.query_starts.tolist()))
        self._tables = upload(batch.pages, device).long().split(batch.page_starts.diff().tolist())
        self._lengths = batch.kv_lengths.tolist()

    def store(self, qkv: Tensor, pages: Tensor, rotary: Tensor, head_norms: tuple[Norm, Norm] | None) -> Tensor:
        shape = self._shape
        by_head = qkv.unflatten(1, (-1, shape.head_size))
        queries, keys, values = by_head.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        if head_norms:
            queries, keys = rms_norm(queries, head_norms[0]), rms_norm(keys, head_norms[1])
        angles = rotary[self._positions]
        entries = torch.stack([rotate(keys, angles), values], dim=1).to(pages.dtype)
        pages[self._slots // shape.page_size, :, :, self._slots % shape.page_size] = entries
        return rotate(queries, angles)

    def attend(self, queries: Tensor, pages: Tensor, window: int) -> Tensor:
        outputs = []
        for (first, end), table, length in zip(self._rows, self._tables, self._lengths, strict=True):
            keys, values = pages[table].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, :length].to(queries.dtype)
            distance = self._positions[first:end, None] - torch.arange(length, device=pages.device)
            visible = (distance >= 0) & (distance < (window or length))
            query = queries[None, first:end].transpose(1, 2)
            output = functional.scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True)
            outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)


class PlainKernels:
    name = "torch"

    def __init__(self, device: torch.device, activation_dtype: torch.dtype) -> None:
        self.device = device
        self.activation_dtype = activation_dtype

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> PlainLinear:
        return PlainLinear(self._own(weight), None if bias is None else self._own(bias))

    def gated_linear(self, gate: Tensor, up: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        both = self.linear(torch.cat([gate, up]), bias)

        def gated(x: Tensor) -> Tensor:
            gates, ups = both(x).chunk(2, dim=-1)
            return functional.silu(gates) * ups

        return gated

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            residual += update
        return rms_norm(residual, norm)

    def attention(self, shape: AttentionShape, batch: Batch) -> Attention:
        return PlainAttention(shape, batch, self.device)

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.activation_dtype, copy=True)
