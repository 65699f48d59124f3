"""The plain torch back end. It defines what every kernel computes, and runs where no faster back end does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.device import upload
from baton.kernels.fp8 import quantize
from baton.kernels.interface import (
    Activation,
    AttentionKernel,
    AttentionParams,
    AttentionShape,
    ClampedSwiGLU,
    LinearKernel,
    LoRAKernel,
    RMSNormParams,
    Routing,
)
from baton.kernels.metadata import AttentionMetadata
from baton.kernels.torch_moe import route
from baton.protocol.kv_cache_spec import UNSCALED, KVCacheSpec, KVScales

MASK_CELLS = 4 << 20  # the most queries times keys in one attention call


def rms_norm(x: Tensor, norm: RMSNormParams) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], norm.gain, norm.eps).to(x.dtype)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """`x` is [T, heads, head_size], and `angles` holds each token's row of the rotary table.

    A table that is narrower than a head rotates only the head's first dimensions.
    """
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second, rest = x.float().tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


def add_terms(result: Tensor, *terms: Tensor | None) -> Tensor:
    """Adds a linear layer's bias and addend to its result in place, where it has them."""
    for term in terms:
        if term is not None:
            result += term
    return result


def activate(activation: Activation, x: Tensor) -> Tensor:
    if activation == "relu2":
        return functional.relu(x).square()
    gates, ups = x.chunk(2, dim=-1)
    if isinstance(activation, ClampedSwiGLU):
        gates, ups = gates.clamp(max=activation.limit), ups.clamp(-activation.limit, activation.limit)
        return gates * torch.sigmoid(gates * activation.alpha) * (ups + 1)
    return (functional.silu(gates) if activation == "silu" else functional.gelu(gates, approximate="tanh")) * ups


@dataclass(frozen=True)
class TorchLinear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        return add_terms(functional.linear(x, self.weight, self.bias), addend)

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight[indices]


class Float32Linear(TorchLinear):
    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        return super().__call__(x.float(), addend)


@dataclass(frozen=True)
class ActivatedLinear:
    linear: LinearKernel
    activate: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        return self.activate(self.linear(x, addend))

    def rows(self, indices: Tensor) -> Tensor:
        return self.linear.rows(indices)


class TorchLoRA:
    """Multiplies every row by every slot, and masks all but its own. That wastes arithmetic, but has fixed shapes."""

    def __init__(self, downs: Tensor, ups: list[Tensor]) -> None:
        self._downs = downs  # [matrices, slots, rank, inputs]
        self._ups = ups  # for each matrix, [outputs, slots, rank]
        self._numbers = torch.arange(downs.shape[1], device=downs.device)

    def load(self, slot: int, pairs: Sequence[tuple[Tensor, Tensor] | None]) -> None:
        for downs, ups, pair in zip(self._downs, self._ups, pairs, strict=True):
            downs[slot], ups[:, slot] = 0, 0
            if pair:
                downs[slot, : len(pair[0])], ups[:, slot, : len(pair[0])] = pair

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        narrow = functional.linear(x, self._downs.flatten(0, 2)).unflatten(1, self._downs.shape[:3])
        own = narrow.masked_fill((slots[:, None] != self._numbers)[:, None, :, None], 0).flatten(2)
        return torch.cat([functional.linear(own[:, part], ups.flatten(1)) for part, ups in enumerate(self._ups)], dim=1)


class TorchAttention:
    def __init__(self, shape: AttentionShape, metadata: AttentionMetadata, device: torch.device) -> None:
        self._shape = shape
        self._positions = upload(metadata.positions, device).long()
        self._sequence_positions = upload(metadata.sequence_positions, device).long()
        self._slots = upload(metadata.slots, device).long()
        self._rows = list(pairwise(metadata.query_starts.tolist()))
        self._tables = upload(metadata.pages, device).long().split(metadata.page_starts.diff().tolist())
        self._lengths = metadata.kv_lengths.tolist()

    def store(
        self,
        qkv: Tensor,
        pages: Tensor,
        rotary: Tensor | None = None,
        qk_norms: tuple[RMSNormParams, RMSNormParams] | None = None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        shape, by_head = self._shape, qkv.unflatten(1, (-1, self._shape.head_size))
        queries, keys, *values = torch.split(by_head, [shape.heads, *[shape.kv_heads] * shape.planes], dim=1)
        if qk_norms:
            queries, keys = rms_norm(queries, qk_norms[0]), rms_norm(keys, qk_norms[1])
        if rotary is not None:
            angles = rotary[self._sequence_positions]
            queries, keys = rotate(queries, angles), rotate(keys, angles)
        entries = [quantize(x, scale, pages.dtype) for x, scale in zip((keys, *values), scales, strict=False)]
        pages[self._slots // shape.page_size, :, :, self._slots % shape.page_size] = torch.stack(entries, dim=1)
        return queries

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        params: AttentionParams,
        scales: KVScales = UNSCALED,
        sinks: Tensor | None = None,
    ) -> Tensor:
        outputs = []
        # Soft caps and sinks need the scores of every head in memory, and not only the mask.
        cells = MASK_CELLS // self._shape.heads if params.soft_cap or params.sinks else MASK_CELLS
        for (first, end), table, length in zip(self._rows, self._tables, self._lengths, strict=True):
            planes = pages[table].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, :length].to(queries.dtype)
            keys, values = planes[0], planes[-1]
            if scales != UNSCALED:
                keys, values = keys * scales[0], values * scales[1]
            columns, step = torch.arange(length, device=pages.device), max(1, cells // length)
            for rows in (slice(start, min(start + step, end)) for start in range(first, end, step)):
                positions = self._positions[rows, None]
                visible = (columns <= positions) & (columns > positions - (params.window or length))
                output = _attention(queries[None, rows].transpose(1, 2), keys, values, visible, params, sinks)
                outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, params: AttentionParams, sinks: Tensor | None) -> Tensor:
    """Each is [1, heads, tokens, head_size]."""
    if not params.soft_cap and sinks is None:
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=params.scale, enable_gqa=True)
    by_kv_head = k.shape[1], -1
    scores = (q.unflatten(1, by_kv_head) @ k[:, :, None].mT).flatten(1, 2).float()
    scores *= params.scale or q.shape[-1] ** -0.5
    if params.soft_cap:
        scores = torch.tanh(scores / params.soft_cap) * params.soft_cap
    scores.masked_fill_(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(-1)[..., : k.shape[2]].to(v.dtype)
    return torch.matmul(weights.unflatten(1, by_kv_head), v[:, :, None]).flatten(1, 2)


class TorchKernels:
    name = "torch"

    def __init__(self, device: torch.device, activation_dtype: torch.dtype) -> None:
        self.device = device
        self.activation_dtype = activation_dtype

    def linear(self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None) -> LinearKernel:
        linear = TorchLinear(self._own(weight), None if bias is None else self._own(bias))
        return self._activated(linear, len(weight), activation) if activation else linear

    def float32_linear(self, weight: Tensor, bias: Tensor | None = None) -> LinearKernel:
        own_bias = None if bias is None else bias.to(self.device, copy=True)
        return Float32Linear(weight.to(self.device, copy=True), own_bias)

    def route(self, logits: Tensor, routing: Routing, correction_bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return route(logits, routing, correction_bias)

    def add_gated(self, x: Tensor, update: Tensor, gate: Tensor | None = None) -> Tensor:
        return x.add_(update if gate is None else update * gate.sigmoid())

    def mul_sigmoid(self, x: Tensor, gate: Tensor) -> Tensor:
        return x.mul_(gate.sigmoid())

    def lora(self, inputs: int, outputs: Sequence[int], slots: int, rank: int) -> LoRAKernel:
        downs = torch.zeros(len(outputs), slots, rank, inputs, dtype=self.activation_dtype, device=self.device)
        return TorchLoRA(downs, [downs.new_zeros(size, slots, rank) for size in outputs])

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: RMSNormParams) -> Tensor:
        if update is not None:
            residual.add_(update, alpha=norm.update_scale)
        return rms_norm(residual, norm)

    def attention(self, shape: AttentionShape, metadata: AttentionMetadata, group: int = 0) -> AttentionKernel:
        return TorchAttention(shape, metadata, self.device)

    def unfused(self, function: Callable[..., Tensor], outputs: int, x: Tensor, *others: Tensor) -> Tensor:
        return function(x, *others)

    def _activated(self, linear: LinearKernel, outputs: int, activation: Activation) -> ActivatedLinear:
        return ActivatedLinear(linear, partial(activate, activation))

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.activation_dtype, copy=True)


def plain_attention_bytes(spec: KVCacheSpec, context_tokens: int) -> int:
    """The working memory of attention here: three float32 copies of one layer of a sequence's KV, and the masks."""
    return 3 * 4 * spec.planes * spec.kv_heads * spec.head_size * context_tokens + 8 * MASK_CELLS
