"""FlashInfer's attention, for the long segments of a step that no CUDA graph holds.

Its kernels fill what lies beyond a sequence's length with zeros or mask it, so stale bytes in a page reach no result.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import flashinfer
import torch
from torch import Tensor

from baton.kernels.device import mark, pinned
from baton.kernels.fp8 import FP8
from baton.kernels.interface import AttentionParams, AttentionShape
from baton.kernels.metadata import AttentionMetadata
from baton.protocol.kv_cache_spec import KVScales

HEAD_SIZES = 64, 128, 256
_LATENT, _LATENT_ROPE = 512, 64  # the only sizes that FlashInfer builds its own MLA kernels for
_MLA_WORK_ITEMS = 16384  # Its MLA planner has space for this many, and does not check.


class FlashInferPrefill(ABC):
    """It has one wrapper for each AttentionParams, since those are part of a wrapper's plan."""

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, workspace: Tensor) -> None:
        self._shape, self._dtype, self._device = shape, dtype, workspace.device
        self._wrappers = {params: self._wrapper(workspace) for params in shape.params}
        self._plan_copied: Callable[[], None] = lambda: None

    def fits(self, tokens: int, sequences: int, num_sms: int) -> bool:
        return True

    def plan(self, metadata: AttentionMetadata, block_tables: Tensor, first: int, end: int) -> None:
        """For the sequences [first, end). `block_tables` is `metadata.pages`, on the device."""
        query_starts, page_starts = metadata.query_starts[first : end + 1], metadata.page_starts[first : end + 1]
        self._rows = slice(int(query_starts[0]), int(query_starts[-1]))
        # A wrapper writes every plan into one pinned buffer, which the GPU copies later. The last such copy was queued
        # ahead of the step that is running now, so this wait does not last for a step.
        self._plan_copied()
        # A wrapper waits for the GPU unless the block tables are already there and the other arrays are on the host.
        arrays = query_starts - query_starts[0], page_starts, metadata.kv_lengths[first:end]
        query_starts, page_starts, kv_lengths = (pinned(each, self._device) for each in arrays)
        self._plan(query_starts, page_starts, block_tables, kv_lengths)
        self._plan_copied = mark(self._device)

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        params: AttentionParams,
        scales: KVScales,
        sinks: Tensor | None,
        result: Tensor,
    ) -> None:
        """Writes the planned sequences' rows of `result`."""
        self._attend(self._wrappers[params], queries[self._rows], pages, scales, sinks, result[self._rows])

    @abstractmethod
    def _wrapper(self, workspace: Tensor) -> Any: ...

    @abstractmethod
    def _plan(self, query_starts: Tensor, page_starts: Tensor, block_tables: Tensor, kv_lengths: Tensor) -> None: ...

    @abstractmethod
    def _attend(
        self, wrapper: Any, queries: Tensor, pages: Tensor, scales: KVScales, sinks: Tensor | None, result: Tensor
    ) -> None: ...


class PagedPrefill(FlashInferPrefill):
    """For a cache of keys and values. On Hopper, FlashInfer uses FlashAttention-3."""

    def _wrapper(self, workspace: Tensor) -> Any:
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")

    def _plan(self, query_starts: Tensor, page_starts: Tensor, block_tables: Tensor, kv_lengths: Tensor) -> None:
        shape = self._shape
        last_page_lengths = pinned((kv_lengths - 1) % shape.page_size + 1, self._device)
        for params, wrapper in self._wrappers.items():
            wrapper.plan(
                query_starts,
                page_starts,
                block_tables,
                last_page_lengths,
                shape.heads,
                shape.kv_heads,
                shape.head_size,
                shape.page_size,
                causal=True,
                window_left=params.window - 1,
                sm_scale=params.scale,
                logits_soft_cap=params.soft_cap or None,
                q_data_type=self._dtype,
                kv_data_type=FP8 if shape.fp8 else self._dtype,
                seq_lens=kv_lengths,
            )

    def _attend(
        self, wrapper: Any, queries: Tensor, pages: Tensor, scales: KVScales, sinks: Tensor | None, result: Tensor
    ) -> None:
        options = {"k_scale": scales[0], "v_scale": scales[1]} if self._shape.fp8 else {}
        if sinks is None:
            wrapper.run(queries, pages, out=result, **options)
            return
        # run() takes `sinks`, but the kernels that this wrapper chooses ignore them. Its log-sum-exp is in base 2.
        _, lse = wrapper.run(queries, pages, out=result, return_lse=True, **options)
        result.mul_(lse.mul_(math.log(2)).sub_(sinks).sigmoid_()[:, :, None])


class LatentPrefill(FlashInferPrefill):
    """MLA's latent cache. The wrapper takes the latent and the rotated key apart, and each may be strided."""

    def fits(self, tokens: int, sequences: int, num_sms: int) -> bool:
        # A work item is 128 rows, of a token and a head each, or what a sequence leaves over, or a split of the KV.
        return tokens * self._shape.heads // 128 + 2 * sequences + num_sms <= _MLA_WORK_ITEMS

    def _wrapper(self, workspace: Tensor) -> Any:
        return flashinfer.BatchMLAPagedAttentionWrapper(workspace)

    def _plan(self, query_starts: Tensor, page_starts: Tensor, block_tables: Tensor, kv_lengths: Tensor) -> None:
        shape, arrays = self._shape, (query_starts, page_starts, block_tables, kv_lengths)
        sizes = shape.heads, _LATENT, _LATENT_ROPE, shape.page_size
        for params, wrapper in self._wrappers.items():
            wrapper.plan(*arrays, *sizes, True, params.scale or shape.head_size**-0.5, self._dtype, self._dtype)

    def _attend(
        self, wrapper: Any, queries: Tensor, pages: Tensor, scales: KVScales, sinks: Tensor | None, result: Tensor
    ) -> None:
        parts = [_LATENT, _LATENT_ROPE]
        wrapper.run(*queries.split(parts, dim=2), *pages[:, 0, 0].split(parts, dim=2), out=result)


def prefill_class(shape: AttentionShape) -> type[FlashInferPrefill] | None:
    """The class for this shape, or None if FlashInfer has no kernel for it."""
    if shape.planes == 2:
        return PagedPrefill if shape.head_size in HEAD_SIZES else None
    plain = all(each == AttentionParams(scale=each.scale, value_size=_LATENT) for each in shape.params)
    # FlashInfer reads a latent in FP8 only on some cards.
    fits = plain and not shape.fp8 and (shape.kv_heads, shape.head_size) == (1, _LATENT + _LATENT_ROPE)
    return LatentPrefill if fits else None


def workspace_bytes(shape: AttentionShape, num_sms: int) -> int:
    """Space for the partial results of attention split along KV. The 128 MiB that FlashInfer suggests can be too few.

    Its planner reserves, for each head and each row of each tile of queries, one float32 output and its weight. Its
    MLA planner reserves 128 rows for each SM, in 16 bits.
    """
    kind, spare = prefill_class(shape), 1 << 20
    if kind is PagedPrefill:
        return spare + shape.heads * (2 * num_sms // shape.kv_heads * 128) * (shape.head_size + 1) * 4
    return spare + (128 * num_sms * (2 * _LATENT + 4) if kind else 0)
