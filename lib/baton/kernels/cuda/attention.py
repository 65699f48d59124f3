"""Paged attention on a GPU. A step's segments are divided by their length, whatever else is in the step.

Those of up to MAX_DECODE_TOKENS take Triton's decode tiles. Longer ones take FlashInfer, or Triton's prefill tiles in
a CUDA graph and for shapes that FlashInfer lacks. A step's attention metadata is uploaded in one copy.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cuda.attention_plan import ITEM_FIELDS, Ints, work_items
from baton.kernels.cuda.flashinfer_prefill import FlashInferPrefill
from baton.kernels.cuda.triton_kernels.attention import SplitKVResults, TokenIndices, attend, merge, tilings
from baton.kernels.cuda.triton_kernels.attention_store import store
from baton.kernels.device import pinned_empty
from baton.kernels.interface import MAX_DECODE_TOKENS, AttentionParams, AttentionShape, RMSNormParams
from baton.kernels.metadata import AttentionMetadata
from baton.protocol.kv_cache_spec import UNSCALED, KVScales

_ALIGNMENT = 4  # int32s. Triton compiles a kernel again for an argument that is not aligned to 16 bytes.
_NO_ITEMS: Ints = np.empty((0, ITEM_FIELDS), np.int32)


class _Layout(NamedTuple):
    """Where a step's arrays lie in one buffer: the TokenIndices, each tiling's items, and the block tables."""

    tokens: int
    items: Sequence[int]
    parts: int
    bounds: Sequence[int]  # where each array starts

    @classmethod
    def of(cls, tokens: int, items: Sequence[int], parts: int) -> "_Layout":
        sizes = [tokens] * len(TokenIndices._fields) + [count * ITEM_FIELDS for count in items]
        return cls(tokens, items, parts, [*accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)])


class CudaAttention:
    def __init__(
        self, shape: AttentionShape, device: torch.device, num_sms: int, flashinfer: FlashInferPrefill | None = None
    ) -> None:
        self._shape, self._device, self._num_sms, self._flashinfer = shape, device, num_sms, flashinfer
        self._tilings, self._group = tilings(shape, num_sms), shape.heads // shape.kv_heads
        self._uses_flashinfer = False
        self._fixed_buffer: Tensor | None = None

    @classmethod
    def for_graphs(
        cls, shape: AttentionShape, device: torch.device, num_sms: int, sizes: Sequence[int], max_pages: int
    ) -> list["CudaAttention"]:
        """As `SupportsCudaGraphs.fixed_attention`. They share one buffer."""
        kernels = [cls(shape, device, num_sms) for _ in sizes]
        largest = [kernel._max_layout(tokens) for kernel, tokens in zip(kernels, sizes, strict=True)]
        buffer = torch.zeros(max(each.bounds[-1] for each in largest) + max_pages, dtype=torch.int32, device=device)
        for kernel, each in zip(kernels, largest, strict=True):
            kernel._fixed_buffer = buffer
            kernel._use(buffer, each)
        return kernels

    @property
    def sequence_positions(self) -> Tensor:
        return self._indices.sequence_positions

    def plan(self, metadata: AttentionMetadata | None) -> None:
        if metadata is None:
            nothing = np.empty(0, np.int32)
            return self._upload([nothing] * len(TokenIndices._fields), [_NO_ITEMS] * 2, nothing, 0)
        query_starts, page_starts = metadata.query_starts.numpy(), metadata.page_starts.numpy()[:-1]
        counts, tokens = query_starts[1:] - query_starts[:-1], int(query_starts[-1])
        long = np.flatnonzero(counts > MAX_DECODE_TOKENS)
        flashinfer = self._flashinfer if len(long) else None
        self._uses_flashinfer = bool(flashinfer and flashinfer.fits(tokens, len(counts), self._num_sms))
        short = np.flatnonzero(counts <= MAX_DECODE_TOKENS) if len(long) else slice(None)
        items, splits = [], np.ones_like(counts)
        for tiling, own in zip(self._tilings, (short, long[:0] if self._uses_flashinfer else long), strict=True):
            items.append(_NO_ITEMS)
            if len(own_counts := counts[own]):
                arrays = query_starts[:-1][own], own_counts, page_starts[own], metadata.kv_lengths.numpy()[own]
                items[-1], splits[own] = work_items(tiling, self._group, *arrays)

        sequences = np.arange(len(counts)).repeat(counts)
        splits = splits[sequences]
        part_ends = (splits * (splits > 1)).cumsum()
        positions = metadata.positions.numpy(), metadata.sequence_positions.numpy()
        by_token = *positions, sequences, page_starts[sequences], splits, part_ends - splits
        self._upload(by_token, items, metadata.pages.numpy(), int(part_ends[-1]))
        if flashinfer and self._uses_flashinfer:
            flashinfer.plan(metadata, self._block_tables, int(long[0]), int(long[-1]) + 1)

    def rewind(self, rejected: Tensor) -> None:
        indices, tokens = self._indices, self._planned_tokens
        shifts = rejected.index_select(0, indices.sequences[:tokens])
        indices.positions[:tokens].sub_(shifts)
        indices.sequence_positions[:tokens].sub_(shifts)

    def store(
        self,
        qkv: Tensor,
        pages: Tensor,
        rotary: Tensor | None = None,
        qk_norms: tuple[RMSNormParams, RMSNormParams] | None = None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        return store(self._shape, qkv, pages, self._indices, self._block_tables, rotary, qk_norms, scales)

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        params: AttentionParams,
        scales: KVScales = UNSCALED,
        sinks: Tensor | None = None,
    ) -> Tensor:
        shape, indices, part_count = self._shape, self._indices, self._layout.parts
        result = queries.new_empty(len(queries), shape.heads, params.value_size or shape.head_size)
        inputs = queries, pages, params, scales, sinks
        # FlashInfer runs first. It ignores `rewind`, so Triton must overwrite the short segments in its range.
        if self._flashinfer and self._uses_flashinfer:
            self._flashinfer.attend(*inputs, result)
        if any(self._layout.items):
            lse = queries.new_empty(max(part_count, 1), shape.heads, dtype=torch.float32)
            parts = SplitKVResults(lse.new_empty(*lse.shape, result.shape[2]), lse)
            for tiling, items in zip(self._tilings, self._items, strict=True):
                if len(items):
                    attend(shape, tiling, items, indices, self._block_tables, *inputs, result, parts)
            if part_count or self._fixed_buffer is not None:
                merge(indices, parts, result)
        return result.flatten(1)

    def _max_layout(self, tokens: int) -> _Layout:
        """The largest layout that a step of up to this many tokens can need."""
        (decode, prefill), long = self._tilings, tokens // (MAX_DECODE_TOKENS + 1)
        items = decode.max_items(tokens, tokens, self._group), long and prefill.max_items(tokens, long, self._group)
        return _Layout.of(tokens, items, decode.max_parts(self._group) + (long and prefill.max_parts(self._group)))

    def _upload(self, by_token: Sequence[np.ndarray], items: Sequence[Ints], block_tables: Ints, parts: int) -> None:
        fixed, tokens = self._fixed_buffer, len(by_token[0])
        sizes = _Layout.of(tokens, [len(each) for each in items], parts) if fixed is None else self._layout
        *starts, end = sizes.bounds
        # The kernels trust these arrays.
        assert tokens <= sizes.tokens and parts <= sizes.parts
        assert all(len(each) <= most for each, most in zip(items, sizes.items, strict=True))
        staged = pinned_empty(end + len(block_tables), torch.int32, self._device)
        array, tables = staged.numpy(), starts[TokenIndices._fields.index("table_starts")]
        array[:end], array[end:], array[tables : tables + sizes.tokens] = 0, block_tables, -1
        for start, values in zip(starts, [*by_token, *items], strict=True):
            array[start : start + values.size] = values.reshape(-1)
        self._planned_tokens = tokens
        if fixed is None:
            self._use(staged.to(self._device, non_blocking=True), sizes)
        else:
            fixed[: len(staged)].copy_(staged, non_blocking=True)

    def _use(self, buffer: Tensor, sizes: _Layout) -> None:
        *starts, end = sizes.bounds
        fields = len(TokenIndices._fields)
        self._layout, self._block_tables = sizes, buffer[end:]
        self._indices = TokenIndices._make(buffer[start : start + sizes.tokens] for start in starts[:fields])
        self._items = [
            buffer[start : start + count * ITEM_FIELDS]
            for start, count in zip(starts[fields:], sizes.items, strict=True)
        ]
