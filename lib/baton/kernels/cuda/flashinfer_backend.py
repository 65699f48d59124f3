"""The GPU back end: FlashInfer's attention, fused and sampling kernels around torch's matrix products.

FlashInfer's kernels take strided heads, so queries, keys and values stay views of the one projection. They fill what
lies beyond a sequence's length with zeros or mask it, so stale bytes in a page reach no result.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from baton.engine.plan import Wait
from baton.engine.sampling.sampler import SortingFilters
from baton.kernels.cuda.gemm import GroupedExperts, KernelChecks, ScaledLinear, unscaled
from baton.kernels.device import mark, pinned, upload
from baton.kernels.interface import MAX_CUDA_GRAPH_BATCH, AttentionMetadata, AttentionShape, Expert, Experts, Norm
from baton.kernels.self_test import Mismatch
from baton.kernels.torch_backend import GatedLinear, TorchKernels, TorchLinear
from baton.protocol.kv_cache_spec import UNSCALED, KVScales
from baton.quantization.fp8 import FP8, Fp8Weight, Weight, quantize_kv, stacked
from baton.utils.errors import BatonError

_HEAD_SIZES = 64, 128, 256, 512
_LAYOUT = "HND"
_CHECKED_VOCABULARY = 4096  # under 2,048, top-p takes another kernel than real models do


@dataclass(frozen=True)
class _Indices:
    """What the kernels read of a batch: int32, on the device."""

    positions: Tensor  # [T]
    sequences: Tensor  # [T] that each token belongs to
    page_starts: Tensor  # [S + 1]
    pages: Tensor
    last_page_lengths: Tensor  # [S] from 1 to the page size


class _Attention:
    """One wrapper for each window, since the window is part of a wrapper's plan."""

    _indices: _Indices

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, make_wrapper: Callable[[], Any]) -> None:
        self._shape, self._dtype = shape, dtype
        self._wrappers = {window: make_wrapper() for window in shape.windows}
        self._plan_copied: Wait = lambda: None

    def store(
        self,
        qkv: Tensor,
        pages: Tensor,
        rotary: Tensor,
        head_norms: tuple[Norm, Norm] | None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        shape, indices = self._shape, self._indices
        queries: Tensor
        by_head = qkv.unflatten(1, (-1, shape.head_size))
        queries, keys, values = by_head.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        if head_norms:
            queries = flashinfer.rmsnorm(queries, head_norms[0].weight, head_norms[0].eps)
            keys = flashinfer.rmsnorm(keys, head_norms[1].weight, head_norms[1].eps)
        # `view` raises where `flatten` would copy, and so lose the rotation.
        rows = queries.view(len(qkv), -1), keys.view(len(qkv), -1)
        flashinfer.apply_rope_with_cos_sin_cache_inplace(indices.positions, *rows, shape.head_size, rotary)
        if shape.fp8:
            keys, values = quantize_kv(keys, scales[0], FP8), quantize_kv(values, scales[1], FP8)
        table = indices.pages, indices.page_starts, indices.last_page_lengths
        flashinfer.append_paged_kv_cache(keys, values, indices.sequences, indices.positions, pages, *table, _LAYOUT)
        return queries

    def attend(self, queries: Tensor, pages: Tensor, window: int, scales: KVScales = UNSCALED) -> Tensor:
        options = {"k_scale": scales[0], "v_scale": scales[1]} if self._shape.fp8 else {}
        output: Tensor = self._wrappers[window].run(queries, pages, **options)
        return output.flatten(1)

    def _plan(self, batch: AttentionMetadata, pages: Tensor, *query_starts: Tensor, **options: Any) -> None:
        """plan() waits for the GPU unless `pages` is already there and the other arrays are on the host."""
        shape, device = self._shape, pages.device
        table = pinned(batch.page_starts, device), pages, pinned(self._last_page_lengths(batch), device)
        sizes = shape.heads, shape.kv_heads, shape.head_size, shape.page_size
        options |= {"q_data_type": self._dtype, "seq_lens": pinned(batch.kv_lengths, device)}
        options["kv_data_type"] = FP8 if shape.fp8 else self._dtype
        # A wrapper writes every plan into one pinned buffer, which the GPU copies later. The last such copy was queued
        # ahead of the step that is running now, so this wait does not last for a step.
        self._plan_copied()
        for window, wrapper in self._wrappers.items():
            wrapper.plan(*query_starts, *table, *sizes, window_left=window - 1, **options)
        self._plan_copied = mark(device)

    def _last_page_lengths(self, batch: AttentionMetadata) -> Tensor:
        return (batch.kv_lengths - 1) % self._shape.page_size + 1

    def _upload(self, batch: AttentionMetadata, device: torch.device) -> _Indices:
        counts = batch.query_starts.diff().numpy()
        sequences = torch.from_numpy(np.arange(len(counts), dtype=np.int32).repeat(counts))
        arrays = batch.positions, sequences, batch.page_starts, batch.pages, self._last_page_lengths(batch)
        return _Indices(*(upload(array, device) for array in arrays))


class PrefillAttention(_Attention):
    """Any mix of prefill, extend and decode."""

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, workspace: Tensor) -> None:
        super().__init__(shape, dtype, lambda: flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, _LAYOUT))
        self._device = workspace.device

    def plan(self, batch: AttentionMetadata) -> None:
        self._indices = self._upload(batch, self._device)
        self._plan(batch, self._indices.pages, pinned(batch.query_starts, self._device), causal=True)


class DecodeAttention(_Attention):
    """One token of each sequence."""

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, workspace: Tensor) -> None:
        super().__init__(shape, dtype, lambda: _decode_wrapper(shape, workspace))
        self._device = workspace.device

    def plan(self, batch: AttentionMetadata) -> None:
        self._indices = self._upload(batch, self._device)
        self._plan(batch, self._indices.pages)


class FixedDecodeAttention(_Attention):
    """One token of each of `size` sequences, planned into buffers that never move."""

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, workspace: Tensor, size: int, pages: Tensor) -> None:
        sequences = torch.arange(size, dtype=torch.int32, device=pages.device)
        self._indices = _Indices(
            pages.new_zeros(size), sequences, pages.new_zeros(size + 1), pages, pages.new_zeros(size)
        )
        filled_by_plan = {
            "paged_kv_indptr_buffer": self._indices.page_starts,
            "paged_kv_indices_buffer": self._indices.pages,
            "paged_kv_last_page_len_buffer": self._indices.last_page_lengths,
        }
        super().__init__(shape, dtype, lambda: _decode_wrapper(shape, workspace, use_cuda_graph=True, **filled_by_plan))

    def plan(self, batch: AttentionMetadata) -> None:
        device = self._indices.pages.device
        self._indices.positions.copy_(pinned(batch.positions, device), non_blocking=True)
        self._plan(batch, upload(batch.pages, device))


class FlashInferKernels(TorchKernels):
    name = "flashinfer"

    def __init__(self, device: torch.device, dtype: torch.dtype, shape: AttentionShape) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise BatonError(f"FlashInfer computes in bfloat16 or float16, not {str(dtype).removeprefix('torch.')}")
        if shape.head_size not in _HEAD_SIZES:
            raise BatonError(f"FlashInfer takes the head sizes {_HEAD_SIZES}, not {shape.head_size}")
        super().__init__(device, dtype)
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._workspace = torch.zeros(workspace_bytes(shape, processors), dtype=torch.uint8, device=device)
        self._shape: AttentionShape | None = None  # that `_prefill` and `_decode` were made for
        self._trials = KernelChecks(device, dtype)
        self._check_filters()

    def linear(self, weight: Weight, bias: Tensor | None = None) -> TorchLinear:
        if not isinstance(weight, Fp8Weight):
            return super().linear(weight, bias)
        parts = weight.copy_to(self.device), None if bias is None else self._own(bias), self.activation_dtype
        fast, sure = ScaledLinear(*parts), TorchLinear(*parts)
        what = f"FP8 layers of {list(weight.shape)} with scales of {list(weight.scales.shape)}"
        return fast if self._trials.passes(what, weight.shape[1], fast, sure) else sure

    def gated_linear(self, gate: Weight, up: Weight, bias: Tensor | None = None) -> GatedLinear:
        if gate.shape[0] % 8:  # the kernel loads 16 aligned bytes at a time from each half
            return super().gated_linear(gate, up, bias)
        return GatedLinear(self.linear(stacked([gate, up]), bias), lambda x: flashinfer.silu_and_mul(x))

    def experts(self, experts: Iterable[Expert]) -> Experts:
        """Only in bfloat16 does torch's grouped product leave the rows' counts on the device."""
        listed, looped = list(experts), super().experts
        if self.activation_dtype != torch.bfloat16 or not (plain := unscaled(listed)):
            return looped(listed)
        fast, shape = GroupedExperts(plain, self.device), list(plain[0][0].shape)

        def in_runs(block: Experts, x: Tensor) -> Tensor:
            return block(x, torch.linspace(0, len(x), len(plain) + 1, device=x.device)[1:].int())

        tried = partial(in_runs, fast), lambda x: in_runs(looped(listed), x)
        return fast if self._trials.passes(f"Experts of {shape}", shape[1], *tried) else looped(listed)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is None:
            normed: Tensor = flashinfer.rmsnorm(residual, norm.weight, norm.eps)
            return normed
        flashinfer.fused_add_rmsnorm(update, residual, norm.weight, norm.eps)
        return update

    def attention(self, shape: AttentionShape, batch: AttentionMetadata) -> PrefillAttention | DecodeAttention:
        if shape != self._shape:
            self._prefill = PrefillAttention(shape, self.activation_dtype, self._workspace)
            self._decode = DecodeAttention(shape, self.activation_dtype, self._workspace)
            self._shape = shape
        attention = self._decode if len(batch.positions) == len(batch.kv_lengths) else self._prefill
        attention.plan(batch)
        return attention

    def fixed_attention(
        self, shape: AttentionShape, sizes: Sequence[int], max_pages: int
    ) -> list[FixedDecodeAttention]:
        pages = torch.zeros(max(sizes) * max_pages, dtype=torch.int32, device=self.device)
        return [FixedDecodeAttention(shape, self.activation_dtype, self._workspace, size, pages) for size in sizes]

    def top_k(self, scores: Tensor, counts: list[int]) -> Tensor:
        on_device = upload(torch.tensor(counts, dtype=torch.int32), scores.device)
        kept: Tensor = flashinfer.top_k_mask_logits(scores, on_device)
        return kept

    def top_p(self, scores: Tensor, shares: list[float]) -> Tensor:
        # By default its sums depend on the order in which threads run, and a seeded answer could change between runs.
        on_device = upload(torch.tensor(shares, dtype=torch.float32), scores.device)
        kept = flashinfer.top_p_renorm_probs(scores.softmax(dim=1), on_device, is_deterministic=True)
        return scores.masked_fill(kept == 0, -torch.inf)

    def _check_filters(self) -> None:
        """This also compiles them, which would otherwise stop every stream for minutes at the first filtered draw."""
        generator = torch.Generator().manual_seed(0)
        scores = torch.stack([torch.randperm(_CHECKED_VOCABULARY, generator=generator) for _ in range(2)]) / -100
        for name, settings in ("top_k", [1, 50]), ("top_p", [0.5, 0.9]):
            actual = getattr(self, name)(scores.to(self.device), settings)
            if not actual.cpu().equal(getattr(SortingFilters(), name)(scores, settings)):
                raise Mismatch(f"{name} keeps other tokens than plain torch does")


def workspace_bytes(shape: AttentionShape, processors: int) -> int:
    """Room for the partial results of attention split along KV. The 128 MiB that FlashInfer suggests can be too few.

    Its planner reserves, for each head and each row of each tile of queries, one float32 output and its weight.
    """
    group = shape.heads // shape.kv_heads
    prefill_rows = 2 * processors // shape.kv_heads * 128
    replayed_rows = MAX_CUDA_GRAPH_BATCH * (16 if group <= 16 and shape.head_size <= 128 else max(64, 2 * group))
    return shape.heads * max(prefill_rows, replayed_rows) * (shape.head_size + 1) * 4 + (1 << 20)


def _decode_wrapper(shape: AttentionShape, workspace: Tensor, **options: Any) -> Any:
    # The other decode kernel is built only for some of the larger groups, and is the one meant for small groups.
    tensor_cores = shape.heads // shape.kv_heads > 3
    return flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, _LAYOUT, use_tensor_cores=tensor_cores, **options)
