"""The GPU back end: FlashInfer's attention, fused and sampling kernels around torch's matrix products.

FlashInfer's kernels take strided heads, so queries, keys and values stay views of the one projection. They fill what
lies beyond a sequence's length with zeros or mask it, so stale bytes in a page reach no result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.cuda.gemm import Fp8Linear, GroupedExperts, KernelChecks
from baton.kernels.device import mark, pinned, upload
from baton.kernels.fp8 import FP8, dequantize, quantize
from baton.kernels.interface import (
    MAX_CUDA_GRAPH_BATCH,
    Activation,
    AttentionParams,
    AttentionShape,
    Expert,
    ExpertsKernel,
    LinearKernel,
    RMSNormParams,
)
from baton.kernels.metadata import AttentionMetadata
from baton.kernels.sampling import SortingFilters
from baton.kernels.self_test import KernelMismatchError
from baton.kernels.torch_backend import ActivatedLinear, TorchKernels
from baton.kernels.torch_moe import LoopedExperts
from baton.protocol.kv_cache_spec import UNSCALED, KVScales
from baton.utils.errors import BatonError

_HEAD_SIZES = 64, 128, 256, 512
_LAYOUT = "HND"
_CHECKED_VOCABULARY = 4096  # under 2,048, top-p takes another kernel than real models do


@dataclass(frozen=True)
class _Indices:
    """What the kernels read of a batch: int32, on the device."""

    positions: Tensor  # [T]
    sequence_positions: Tensor  # [T]
    sequences: Tensor  # [T] that each token belongs to
    page_starts: Tensor  # [S + 1]
    pages: Tensor
    last_page_lengths: Tensor  # [S] from 1 to the page size


class _Attention(ABC):
    """One wrapper for each AttentionParams, since those are part of a wrapper's plan."""

    _indices: _Indices

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, workspace: Tensor, **options: Any) -> None:
        self._shape, self._dtype, self._device = shape, dtype, workspace.device
        self._wrappers = {params: self._new_wrapper(workspace, **options) for params in shape.params}
        self._plan_copied: Callable[[], None] = lambda: None

    def store(
        self,
        qkv: Tensor,
        pages: Tensor,
        rotary: Tensor | None = None,
        qk_norms: tuple[RMSNormParams, RMSNormParams] | None = None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        shape, indices = self._shape, self._indices
        queries: Tensor
        by_head = qkv.unflatten(1, (-1, shape.head_size))
        queries, keys, values = by_head.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        if qk_norms:
            queries, keys = _rms_norm(queries, qk_norms[0]), _rms_norm(keys, qk_norms[1])
        if rotary is not None:
            # `view` raises where `flatten` would copy, and so lose the rotation.
            rows = queries.view(len(qkv), -1), keys.view(len(qkv), -1)
            flashinfer.apply_rope_with_cos_sin_cache_inplace(indices.sequence_positions, *rows, shape.head_size, rotary)
        if shape.fp8:
            keys, values = quantize(keys, scales[0]), quantize(values, scales[1])
        table = indices.pages, indices.page_starts, indices.last_page_lengths
        flashinfer.append_paged_kv_cache(keys, values, indices.sequences, indices.positions, pages, *table, _LAYOUT)
        return queries

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        params: AttentionParams,
        scales: KVScales = UNSCALED,
        sinks: Tensor | None = None,
    ) -> Tensor:
        options = {"k_scale": scales[0], "v_scale": scales[1]} if self._shape.fp8 else {}
        output: Tensor = self._wrappers[params].run(queries, pages, **options)
        return output.flatten(1)

    @abstractmethod
    def _new_wrapper(self, workspace: Tensor, **options: Any) -> Any: ...

    def _plan(self, metadata: AttentionMetadata, pages: Tensor, *query_starts: Tensor, **options: Any) -> None:
        """plan() waits for the GPU unless `pages` is already there and the other arrays are on the host."""
        shape, device = self._shape, self._device
        table = pinned(metadata.page_starts, device), pages, pinned(self._last_page_lengths(metadata), device)
        sizes = shape.heads, shape.kv_heads, shape.head_size, shape.page_size
        options |= {"q_data_type": self._dtype, "seq_lens": pinned(metadata.kv_lengths, device)}
        options["kv_data_type"] = FP8 if shape.fp8 else self._dtype
        # A wrapper writes every plan into one pinned buffer, which the GPU copies later. The last such copy was queued
        # ahead of the step that is running now, so this wait does not last for a step.
        self._plan_copied()
        for params, wrapper in self._wrappers.items():
            scores = {"sm_scale": params.scale, "logits_soft_cap": params.soft_cap or None}
            wrapper.plan(*query_starts, *table, *sizes, window_left=params.window - 1, **scores, **options)
        self._plan_copied = mark(device)

    def _last_page_lengths(self, metadata: AttentionMetadata) -> Tensor:
        return (metadata.kv_lengths - 1) % self._shape.page_size + 1

    def _upload(self, metadata: AttentionMetadata) -> _Indices:
        counts = metadata.query_starts.diff().numpy()
        sequences = torch.from_numpy(np.arange(len(counts), dtype=np.int32).repeat(counts))
        table = metadata.page_starts, metadata.pages, self._last_page_lengths(metadata)
        arrays = metadata.positions, metadata.sequence_positions, sequences, *table
        return _Indices(*(upload(array, self._device) for array in arrays))


class PrefillAttention(_Attention):
    """Any mix of prefill, extend and decode."""

    def plan(self, metadata: AttentionMetadata) -> None:
        self._indices = self._upload(metadata)
        self._plan(metadata, self._indices.pages, pinned(metadata.query_starts, self._device), causal=True)

    def _new_wrapper(self, workspace: Tensor, **options: Any) -> Any:
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, _LAYOUT, **options)


class DecodeAttention(_Attention):
    """One token of each sequence."""

    def plan(self, metadata: AttentionMetadata) -> None:
        self._indices = self._upload(metadata)
        self._plan(metadata, self._indices.pages)

    def _new_wrapper(self, workspace: Tensor, **options: Any) -> Any:
        # The other decode kernel is built only for some of the larger groups, and is the one meant for small groups.
        options["use_tensor_cores"] = self._shape.heads // self._shape.kv_heads > 3
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, _LAYOUT, **options)


class FixedDecodeAttention(DecodeAttention):
    """One token of each of `size` sequences, planned into buffers that never move."""

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, workspace: Tensor, size: int, pages: Tensor) -> None:
        positions, sequence_positions, last_page_lengths = (pages.new_zeros(size) for _ in range(3))
        sequences, page_starts = torch.arange(size, dtype=torch.int32, device=pages.device), pages.new_zeros(size + 1)
        self._indices = _Indices(positions, sequence_positions, sequences, page_starts, pages, last_page_lengths)
        filled_by_plan = {
            "paged_kv_indptr_buffer": page_starts,
            "paged_kv_indices_buffer": pages,
            "paged_kv_last_page_len_buffer": last_page_lengths,
        }
        super().__init__(shape, dtype, workspace, use_cuda_graph=True, **filled_by_plan)

    def plan(self, metadata: AttentionMetadata) -> None:
        self._indices.positions.copy_(pinned(metadata.positions, self._device), non_blocking=True)
        self._indices.sequence_positions.copy_(pinned(metadata.sequence_positions, self._device), non_blocking=True)
        self._plan(metadata, upload(metadata.pages, self._device))


class FlashInferKernels(TorchKernels):
    name = "flashinfer"

    def __init__(self, device: torch.device, dtype: torch.dtype, shape: AttentionShape) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise BatonError(f"FlashInfer computes in bfloat16 or float16, not {str(dtype).removeprefix('torch.')}")
        if shape.head_size not in _HEAD_SIZES:
            raise BatonError(f"FlashInfer takes the head sizes {_HEAD_SIZES}, not {shape.head_size}")
        if shape.planes != 2 or any(params.sinks for params in shape.params):
            raise BatonError("Baton runs FlashInfer on keys and values, not on a latent cache or with attention sinks")
        super().__init__(device, dtype)
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._workspace = torch.zeros(workspace_bytes(shape, processors), dtype=torch.uint8, device=device)
        self._attention: dict[tuple[AttentionShape, int, bool], PrefillAttention | DecodeAttention] = {}
        self._checks = KernelChecks(device, dtype)
        self._check_filters()

    def fp8_linear(
        self, values: Tensor, scales: Tensor, bias: Tensor | None, activation: Activation | None
    ) -> LinearKernel | None:
        values, scales = values.to(self.device, copy=True), scales.to(self.device, copy=True)
        bias = None if bias is None else self._own(bias)
        fused = Fp8Linear(values, scales, bias, self.activation_dtype)
        what = f"FP8 layers of {list(values.shape)} with scales of {list(scales.shape)}"

        def reference(x: Tensor) -> Tensor:
            return functional.linear(x, dequantize(values, scales, x.dtype), bias)

        if not self._checks.passes(what, values.shape[1], fused, reference):
            return None
        return self._activated(fused, len(values), activation) if activation else fused

    def fused_experts(self, experts: Iterable[Expert], own: range, activation: Activation) -> ExpertsKernel | None:
        """Only in bfloat16 does torch's grouped GEMM leave the rows' counts on the device."""
        if self.activation_dtype != torch.bfloat16 or activation != "silu":
            return None
        plain = []
        for up, down, up_bias, _ in experts:
            if not isinstance(up, Tensor) or not isinstance(down, Tensor) or up_bias is not None:
                return None
            plain.append((up, down))
        fused, (hidden, inner) = GroupedExperts(plain, own, self.device), plain[0][1].shape

        def in_turn(kernel: ExpertsKernel, x: Tensor) -> Tensor:
            chosen = torch.arange(len(x), device=x.device)[:, None] % len(own) + own.start
            return kernel(x, torch.ones_like(chosen, dtype=torch.float32), chosen)

        def reference(x: Tensor) -> Tensor:
            kernels = [(self.linear(up, None, "silu"), self.linear(down)) for up, down in plain]
            return in_turn(LoopedExperts(self, kernels, own), x)

        passes = self._checks.passes(f"Experts of {[inner, hidden]}", hidden, partial(in_turn, fused), reference)
        return fused if passes else None

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: RMSNormParams) -> Tensor:
        if update is None:
            return _rms_norm(residual, norm)
        fused = flashinfer.gemma_fused_add_rmsnorm if norm.plus_one else flashinfer.fused_add_rmsnorm
        fused(update, residual, norm.weight, norm.eps)
        return update

    def attention(
        self, shape: AttentionShape, metadata: AttentionMetadata, group: int = 0
    ) -> PrefillAttention | DecodeAttention:
        decode = len(metadata.positions) == len(metadata.kv_lengths)
        if not (attention := self._attention.get(key := (shape, group, decode))):
            kind = DecodeAttention if decode else PrefillAttention
            attention = self._attention[key] = kind(shape, self.activation_dtype, self._workspace)
        attention.plan(metadata)
        return attention

    def fixed_attention(
        self, shape: AttentionShape, sizes: Sequence[int], max_pages: int
    ) -> list[FixedDecodeAttention]:
        pages = torch.zeros(max(sizes) * max_pages, dtype=torch.int32, device=self.device)
        return [FixedDecodeAttention(shape, self.activation_dtype, self._workspace, size, pages) for size in sizes]

    def top_k(self, scores: Tensor, top_ks: list[int]) -> Tensor:
        on_device = upload(torch.tensor(top_ks, dtype=torch.int32), scores.device)
        kept: Tensor = flashinfer.top_k_mask_logits(scores, on_device)
        return kept

    def top_p(self, scores: Tensor, top_ps: list[float]) -> Tensor:
        # By default its sums depend on the order in which threads run, and a seeded answer could change between runs.
        on_device = upload(torch.tensor(top_ps, dtype=torch.float32), scores.device)
        kept = flashinfer.top_p_renorm_probs(scores.softmax(dim=1), on_device, is_deterministic=True)
        return scores.masked_fill(kept == 0, -torch.inf)

    def _activated(self, linear: LinearKernel, outputs: int, activation: Activation) -> ActivatedLinear:
        # The kernels load 16 aligned bytes at a time from each half.
        if outputs % 16 or activation not in ("silu", "gelu_tanh"):
            return super()._activated(linear, outputs, activation)
        fused = flashinfer.silu_and_mul if activation == "silu" else flashinfer.gelu_tanh_and_mul
        return ActivatedLinear(linear, fused)

    def _check_filters(self) -> None:
        """This also compiles them, which would otherwise stop every stream for minutes at the first filtered sample."""
        generator = torch.Generator().manual_seed(0)
        scores = torch.stack([torch.randperm(_CHECKED_VOCABULARY, generator=generator) for _ in range(2)]) / -100
        for name, settings in ("top_k", [1, 50]), ("top_p", [0.5, 0.9]):
            actual = getattr(self, name)(scores.to(self.device), settings)
            if not actual.cpu().equal(getattr(SortingFilters(), name)(scores, settings)):
                raise KernelMismatchError(f"{name} keeps other tokens than plain torch does")


def _rms_norm(x: Tensor, norm: RMSNormParams) -> Tensor:
    if norm.plus_one:  # This kernel takes only rows, and not strided heads.
        normed: Tensor = flashinfer.gemma_rmsnorm(x.reshape(-1, x.shape[-1]), norm.weight, norm.eps).view(x.shape)
    else:
        normed = flashinfer.rmsnorm(x, norm.weight, norm.eps)
    return normed


def workspace_bytes(shape: AttentionShape, processors: int) -> int:
    """Space for the partial results of attention split along KV. The 128 MiB that FlashInfer suggests can be too few.

    Its planner reserves, for each head and each row of each tile of queries, one float32 output and its weight.
    """
    group = shape.heads // shape.kv_heads
    prefill_rows = 2 * processors // shape.kv_heads * 128
    replayed_rows = MAX_CUDA_GRAPH_BATCH * (16 if group <= 16 and shape.head_size <= 128 else max(64, 2 * group))
    return shape.heads * max(prefill_rows, replayed_rows) * (shape.head_size + 1) * 4 + (1 << 20)
