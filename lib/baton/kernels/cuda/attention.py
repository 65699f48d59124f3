"""Paged attention on a GPU: FlashInfer's kernels for the shapes that it is built for, and Triton's for the others.

The kernels take strided heads, so queries, keys and values stay views of the one projection. They fill what lies
beyond a sequence's length with zeros or mask it, so stale bytes in a page reach no result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import flashinfer
import numpy as np
import torch
from torch import Tensor

from baton.kernels.cuda.triton_kernels import attention as triton_attention
from baton.kernels.cuda.triton_kernels.attention import PagedIndices
from baton.kernels.device import mark, pinned, upload
from baton.kernels.fp8 import FP8, quantize
from baton.kernels.interface import MAX_CUDA_GRAPH_BATCH, AttentionParams, AttentionShape, RMSNormParams
from baton.kernels.metadata import AttentionMetadata
from baton.protocol.kv_cache_spec import UNSCALED, KVScales

_HEAD_SIZES = 64, 128, 256, 512
_LATENT, _LATENT_ROPE = 512, 64  # the only sizes that FlashInfer builds its own MLA kernels for
_MLA_WORK_ITEMS = 16384  # Its MLA planner has space for this many, and does not check.
_LAYOUT = "HND"


class AttentionResources(NamedTuple):
    """What all the attention of a worker shares."""

    dtype: torch.dtype
    workspace: Tensor
    num_sms: int


class CudaAttention(ABC):
    """With `graph_buffers`, it plans one token of each of that many sequences into those buffers, for a CUDA graph."""

    _indices: PagedIndices

    def __init__(
        self,
        shape: AttentionShape,
        resources: AttentionResources,
        decode: bool,
        graph_buffers: PagedIndices | None = None,
    ) -> None:
        self._shape, self._resources, self._decode, self._graph_buffers = shape, resources, decode, graph_buffers
        self._device = resources.workspace.device
        self._plan_copied: Callable[[], None] = lambda: None

    def plan(self, metadata: AttentionMetadata) -> None:
        pages = upload(metadata.pages, self._device)
        if self._graph_buffers:
            self._indices = self._graph_buffers
            self._fill(self._graph_buffers.positions, metadata.positions)
            self._fill(self._graph_buffers.sequence_positions, metadata.sequence_positions)
        else:
            counts = metadata.query_starts.diff().numpy()
            sequences = torch.from_numpy(np.arange(len(counts), dtype=np.int32).repeat(counts))
            arrays = metadata.positions, metadata.sequence_positions, sequences, metadata.page_starts
            last = upload(self._last_page_lengths(metadata), self._device)
            self._indices = PagedIndices._make([*(upload(array, self._device) for array in arrays), pages, last])
        # A wrapper writes every plan into one pinned buffer, which the GPU copies later. The last such copy was queued
        # ahead of the step that is running now, so this wait does not last for a step.
        self._plan_copied()
        self._plan(metadata, pages)
        self._plan_copied = mark(self._device)

    def store(
        self,
        qkv: Tensor,
        pages: Tensor,
        rotary: Tensor | None = None,
        qk_norms: tuple[RMSNormParams, RMSNormParams] | None = None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        shape, indices = self._shape, self._indices
        by_head = qkv.unflatten(1, (-1, shape.head_size))
        queries, keys, *rest = torch.split(by_head, [shape.heads, *[shape.kv_heads] * shape.planes], dim=1)
        values = rest[0] if rest else None
        if qk_norms:
            queries, keys = rms_norm(queries, qk_norms[0]), rms_norm(keys, qk_norms[1])
        # FlashInfer rotates a vector of dimensions at a time, and each half of the rotated part must hold whole ones.
        vector = max(8, shape.head_size // 32)
        if (
            values is None
            or shape.head_size not in _HEAD_SIZES
            or (rotary is not None and rotary.shape[1] % (2 * vector))
        ):
            triton_attention.store(queries, keys, values, pages, indices, rotary, scales)
            return queries
        if rotary is not None:
            # `view` raises where `flatten` would copy, and so lose the rotation.
            rows = queries.view(len(qkv), -1), keys.view(len(qkv), -1)
            flashinfer.apply_rope_with_cos_sin_cache_inplace(indices.sequence_positions, *rows, shape.head_size, rotary)
        if shape.fp8:
            keys, values = quantize(keys, scales[0]), quantize(values, scales[1])
        table = indices.pages, indices.page_starts, indices.last_page_lengths
        flashinfer.append_paged_kv_cache(keys, values, indices.sequences, indices.positions, pages, *table, _LAYOUT)
        return queries

    @abstractmethod
    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        params: AttentionParams,
        scales: KVScales = UNSCALED,
        sinks: Tensor | None = None,
    ) -> Tensor: ...

    @abstractmethod
    def _plan(self, metadata: AttentionMetadata, pages: Tensor) -> None:
        """It also fills the fixed block tables, if any.

        A wrapper's plan() waits for the GPU unless `pages` is already there and the other arrays are on the host.
        """

    def _last_page_lengths(self, metadata: AttentionMetadata) -> Tensor:
        return (metadata.kv_lengths - 1) % self._shape.page_size + 1

    def _fill(self, buffer: Tensor, array: Tensor) -> None:
        buffer.copy_(pinned(array, self._device), non_blocking=True)


class FlashInferAttention(CudaAttention):
    """Keys and values. It has one wrapper for each AttentionParams, since those are part of a wrapper's plan."""

    def __init__(
        self,
        shape: AttentionShape,
        resources: AttentionResources,
        decode: bool,
        graph_buffers: PagedIndices | None = None,
    ) -> None:
        super().__init__(shape, resources, decode, graph_buffers)
        kind, options = flashinfer.BatchPrefillWithPagedKVCacheWrapper, dict[str, Any]()
        if decode:
            # The other decode kernel is built only for some of the larger groups, and is meant for small groups.
            kind = flashinfer.BatchDecodeWithPagedKVCacheWrapper
            options["use_tensor_cores"] = shape.heads // shape.kv_heads > 3
        if graph_buffers:
            options |= {
                "use_cuda_graph": True,
                "paged_kv_indptr_buffer": graph_buffers.page_starts,
                "paged_kv_indices_buffer": graph_buffers.pages,
                "paged_kv_last_page_len_buffer": graph_buffers.last_page_lengths,
            }
        self._wrappers = {params: kind(resources.workspace, _LAYOUT, **options) for params in shape.params}

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        params: AttentionParams,
        scales: KVScales = UNSCALED,
        sinks: Tensor | None = None,
    ) -> Tensor:
        options = {"k_scale": scales[0], "v_scale": scales[1]} if self._shape.fp8 else {}
        if sinks is None:
            output: Tensor = self._wrappers[params].run(queries, pages, **options)
            return output.flatten(1)
        # run() takes `sinks`, but the kernels that these wrappers choose ignore them.
        output, lse = self._wrappers[params].run(queries, pages, return_lse=True, **options)
        return triton_attention.merge_attn_states(output[:, :, None], lse, sinks).flatten(1)

    def _plan(self, metadata: AttentionMetadata, pages: Tensor) -> None:
        shape, device, dtype = self._shape, self._device, self._resources.dtype
        arrays = [pinned(metadata.page_starts, device), pages, pinned(self._last_page_lengths(metadata), device)]
        sizes = shape.heads, shape.kv_heads, shape.head_size, shape.page_size
        options: dict[str, Any] = {"q_data_type": dtype, "kv_data_type": FP8 if shape.fp8 else dtype}
        options["seq_lens"] = pinned(metadata.kv_lengths, device)
        if not self._decode:
            arrays, options["causal"] = [pinned(metadata.query_starts, device), *arrays], True
        for params, wrapper in self._wrappers.items():
            scores = {"sm_scale": params.scale, "logits_soft_cap": params.soft_cap or None}
            wrapper.plan(*arrays, *sizes, window_left=params.window - 1, **scores, **options)


class FlashInferLatentAttention(CudaAttention):
    """MLA's latent cache. The wrapper takes the latent and the rotated key apart, and each may be strided."""

    def __init__(
        self,
        shape: AttentionShape,
        resources: AttentionResources,
        decode: bool,
        graph_buffers: PagedIndices | None = None,
    ) -> None:
        super().__init__(shape, resources, decode, graph_buffers)
        options: dict[str, Any] = {}
        if graph_buffers:
            options = {
                "use_cuda_graph": True,
                "qo_indptr": torch.zeros_like(graph_buffers.page_starts),
                "kv_indptr": graph_buffers.page_starts,
                "kv_indices": graph_buffers.pages,
                "kv_len_arr": torch.zeros_like(graph_buffers.positions),
            }
        wrapper = flashinfer.BatchMLAPagedAttentionWrapper
        self._wrappers = {params: wrapper(resources.workspace, **options) for params in shape.params}

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        params: AttentionParams,
        scales: KVScales = UNSCALED,
        sinks: Tensor | None = None,
    ) -> Tensor:
        parts = [_LATENT, _LATENT_ROPE]
        output: Tensor = self._wrappers[params].run(*queries.split(parts, dim=2), *pages[:, 0, 0].split(parts, dim=2))
        return output.flatten(1)

    def _plan(self, metadata: AttentionMetadata, pages: Tensor) -> None:
        shape, device, dtype = self._shape, self._device, self._resources.dtype
        starts = pinned(metadata.query_starts, device), pinned(metadata.page_starts, device)
        arrays = *starts, pages, pinned(metadata.kv_lengths, device)
        sizes = shape.heads, _LATENT, _LATENT_ROPE, shape.page_size
        for params, wrapper in self._wrappers.items():
            wrapper.plan(*arrays, *sizes, not self._decode, params.scale or shape.head_size**-0.5, dtype, dtype)


class TritonAttention(CudaAttention):
    _tiles: Tensor | None = None

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        params: AttentionParams,
        scales: KVScales = UNSCALED,
        sinks: Tensor | None = None,
    ) -> Tensor:
        assert self._tiles is not None
        plan = self._indices, self._tiles, self._decode, self._resources.num_sms
        return triton_attention.attend(self._shape, queries, pages, *plan, params, scales, sinks).flatten(1)

    def _plan(self, metadata: AttentionMetadata, pages: Tensor) -> None:
        if self._tiles is None or not self._graph_buffers:
            tiles = triton_attention.query_tiles(self._shape, metadata.query_starts, self._decode)
            self._tiles = upload(tiles, self._device)
        if self._graph_buffers:
            self._graph_buffers.pages[: len(pages)] = pages
            self._fill(self._graph_buffers.page_starts, metadata.page_starts)
            self._fill(self._graph_buffers.last_page_lengths, self._last_page_lengths(metadata))


def attention_kind(shape: AttentionShape, tokens: int, sequences: int, num_sms: int) -> type[CudaAttention]:
    """For a step of this size."""
    if shape.planes == 2:
        return FlashInferAttention if shape.head_size in _HEAD_SIZES else TritonAttention
    plain = all(each == AttentionParams(scale=each.scale, value_size=_LATENT) for each in shape.params)
    # FlashInfer reads a latent in FP8 only on some cards.
    fits = plain and not shape.fp8 and (shape.kv_heads, shape.head_size) == (1, _LATENT + _LATENT_ROPE)
    # A work item is 128 rows, of a token and a head each, or what a sequence leaves over, or a split of the KV.
    work_items = tokens * shape.heads // 128 + 2 * sequences + num_sms
    return FlashInferLatentAttention if fits and work_items <= _MLA_WORK_ITEMS else TritonAttention


def fixed_indices(size: int, pages: Tensor) -> PagedIndices:
    """Buffers for one token of each of `size` sequences. Those of different sizes may share `pages`."""
    positions, sequence_positions, last_page_lengths = (pages.new_zeros(size) for _ in range(3))
    sequences, page_starts = torch.arange(size, dtype=torch.int32, device=pages.device), pages.new_zeros(size + 1)
    return PagedIndices(positions, sequence_positions, sequences, page_starts, pages, last_page_lengths)


def rms_norm(x: Tensor, norm: RMSNormParams) -> Tensor:
    if norm.plus_one:  # This kernel takes only rows, and not strided heads.
        normed: Tensor = flashinfer.gemma_rmsnorm(x.reshape(-1, x.shape[-1]), norm.weight, norm.eps).view(x.shape)
    else:
        normed = flashinfer.rmsnorm(x, norm.weight, norm.eps)
    return normed


def workspace_bytes(shape: AttentionShape, num_sms: int) -> int:
    """Space for the partial results of attention split along KV. The 128 MiB that FlashInfer suggests can be too few.

    Its planner reserves, for each head and each row of each tile of queries, one float32 output and its weight. Its
    MLA planner reserves 128 rows for each processor, in 16 bits.
    """
    kind, spare = attention_kind(shape, 1, 1, num_sms), 1 << 20
    if kind is not FlashInferAttention:
        return spare + (128 * num_sms * (2 * _LATENT + 4) if kind is FlashInferLatentAttention else 0)
    group = shape.heads // shape.kv_heads
    prefill_rows = 2 * num_sms // shape.kv_heads * 128
    replayed_rows = MAX_CUDA_GRAPH_BATCH * (16 if group <= 16 and shape.head_size <= 128 else max(64, 2 * group))
    return spare + shape.heads * max(prefill_rows, replayed_rows) * (shape.head_size + 1) * 4
