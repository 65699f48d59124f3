"""The plain torch back end: the oracle for the others, and the last resort."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from baton.engine.kv_cache.sizing import MASK_CELLS
from baton.kernels.device import upload
from baton.kernels.interface import Attention, AttentionMetadata, AttentionShape, Expert, Experts, Kernels, Norm
from baton.protocol.kv_cache_spec import UNSCALED, KVScales
from baton.quantization.fp8 import Fp8Weight, Weight, quantize_kv, stacked

_WIDENED_VALUES = 32 << 20  # at a time. Each takes 10 bytes meanwhile, which no pool has left room for.


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps).to(x.dtype)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """`x` is [T, heads, head_size], and `angles` holds each token's row of the rotary table."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def silu_and_mul(x: Tensor) -> Tensor:
    gates, ups = x.chunk(2, dim=-1)
    return functional.silu(gates) * ups


class TorchLinear:
    """A weight in FP8 is widened anew for each product."""

    def __init__(self, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._weight, self._bias, self._dtype = weight, bias, dtype

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        result = self._multiply(x)
        return result if addend is None else result.add_(addend)

    def rows(self, indices: Tensor) -> Tensor:
        if not isinstance(weight := self._weight, Fp8Weight):
            return weight[indices]
        return Fp8Weight(weight.values[indices], weight.scales[indices]).widened(self._dtype)

    def _multiply(self, x: Tensor) -> Tensor:
        if not isinstance(weight := self._weight, Fp8Weight):
            return functional.linear(x, weight, self._bias)
        rows = max(1, _WIDENED_VALUES // weight.shape[1])
        parts = map(Fp8Weight, weight.values.split(rows), weight.scales.split(rows))
        result = torch.cat([functional.linear(x, part.widened(self._dtype)) for part in parts], dim=-1)
        return result if self._bias is None else result.add_(self._bias)


@dataclass(frozen=True)
class GatedLinear:
    both: TorchLinear
    gate: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        return self.gate(self.both(x, addend))

    def rows(self, indices: Tensor) -> Tensor:
        return self.both.rows(indices)


class TorchLoRA:
    """Every row meets every slot, and a mask keeps its own. That wastes arithmetic, but has fixed shapes."""

    def __init__(self, downs: Tensor, ups: list[Tensor]) -> None:
        self._downs = downs  # [parts, slots, rank, inputs]
        self._ups = ups  # for each part, [outputs, slots, rank]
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
    def __init__(self, shape: AttentionShape, batch: AttentionMetadata, device: torch.device) -> None:
        self._shape = shape
        self._positions = upload(batch.positions, device).long()
        self._slots = upload(batch.slots, device).long()
        self._rows = list(pairwise(batch.query_starts.tolist()))
        self._tables = upload(batch.pages, device).long().split(batch.page_starts.diff().tolist())
        self._lengths = batch.kv_lengths.tolist()

    def store(
        self,
        qkv: Tensor,
        pages: Tensor,
        rotary: Tensor,
        head_norms: tuple[Norm, Norm] | None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        shape = self._shape
        by_head = qkv.unflatten(1, (-1, shape.head_size))
        queries, keys, values = by_head.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        if head_norms:
            queries, keys = rms_norm(queries, head_norms[0]), rms_norm(keys, head_norms[1])
        angles = rotary[self._positions]
        entries = [
            quantize_kv(x, scale, pages.dtype) for x, scale in zip((rotate(keys, angles), values), scales, strict=True)
        ]
        pages[self._slots // shape.page_size, :, :, self._slots % shape.page_size] = torch.stack(entries, dim=1)
        return rotate(queries, angles)

    def attend(self, queries: Tensor, pages: Tensor, window: int, scales: KVScales = UNSCALED) -> Tensor:
        outputs = []
        for (first, end), table, length in zip(self._rows, self._tables, self._lengths, strict=True):
            keys, values = pages[table].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, :length].to(queries.dtype)
            if scales != UNSCALED:
                keys, values = keys * scales[0], values * scales[1]
            columns, step = torch.arange(length, device=pages.device), max(1, MASK_CELLS // length)
            for rows in (slice(start, min(start + step, end)) for start in range(first, end, step)):
                positions = self._positions[rows, None]
                visible = (columns <= positions) & (columns > positions - (window or length))
                query = queries[None, rows].transpose(1, 2)
                output = functional.scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True)
                outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)


class TorchKernels:
    name = "torch"

    def __init__(self, device: torch.device, activation_dtype: torch.dtype) -> None:
        self.device = device
        self.activation_dtype = activation_dtype

    def linear(self, weight: Weight, bias: Tensor | None = None) -> TorchLinear:
        own = weight.copy_to(self.device) if isinstance(weight, Fp8Weight) else self._own(weight)
        return TorchLinear(own, None if bias is None else self._own(bias), self.activation_dtype)

    def gated_linear(self, gate: Weight, up: Weight, bias: Tensor | None = None) -> GatedLinear:
        return GatedLinear(self.linear(stacked([gate, up]), bias), silu_and_mul)

    def experts(self, experts: Iterable[Expert]) -> Experts:
        return LoopedExperts(self, experts)

    def low_rank(self, inputs: int, outputs: Sequence[int], slots: int, rank: int) -> TorchLoRA:
        downs = torch.zeros(len(outputs), slots, rank, inputs, dtype=self.activation_dtype, device=self.device)
        return TorchLoRA(downs, [downs.new_zeros(size, slots, rank) for size in outputs])

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            residual += update
        return rms_norm(residual, norm)

    def attention(self, shape: AttentionShape, batch: AttentionMetadata) -> Attention:
        return TorchAttention(shape, batch, self.device)

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.activation_dtype, copy=True)


# Experts as any back end can compute them: one after another, each with all of its rows.


class LoopedExperts:
    waits = True

    def __init__(self, kernels: Kernels, experts: Iterable[Expert]) -> None:
        self._blocks = [(kernels.gated_linear(gate, up), kernels.linear(down)) for gate, up, down in experts]

    def __call__(self, x: Tensor, ends: Tensor) -> Tensor:
        results = torch.empty_like(x)
        for (gated, down), (start, end) in zip(self._blocks, pairwise([0, *ends.tolist()]), strict=True):
            if start < end:
                results[start:end] = down(gated(x[start:end]))
        return results
