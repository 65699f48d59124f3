"""One rank's KV cache tensor, and the attention metadata of a step."""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from baton.engine.plan import SequenceSegment
from baton.kernels.device import upload
from baton.kernels.interface import SupportsCudaGraphs
from baton.kernels.metadata import AttentionMetadata, attention_metadata
from baton.layers.attention import ForwardBatch, LayerCache
from baton.models.base import CausalLM
from baton.protocol.kv_cache_spec import UNSCALED, KVCacheSpec
from baton.utils.errors import BatonError


class KVPool:
    def __init__(self, model: CausalLM, spec: KVCacheSpec, pages: int) -> None:
        """`spec` is that of all ranks together. With CUDA graphs there is one more page, which padding writes to."""
        self.spec, self.shapes, self._kernels = spec, model.group_shapes(spec), model.kernels
        self._pages = pages + isinstance(model.kernels, SupportsCudaGraphs)
        self._own = spec.of_rank(model.tp.rank)
        self.allocate()

    def allocate(self) -> None:
        self.tensor, caches = allocate_pool(self._own, self._pages, self._kernels.device), {}
        for group, (layers, _) in enumerate(self.spec.groups):
            for layer, pages in zip(layers, self.tensor, strict=False):
                scales = self.spec.scales[layer] if self.spec.scales else UNSCALED
                caches[layer] = LayerCache(group, pages, (scales[0], scales[self.spec.planes - 1]))
        self.caches = [caches[layer] for layer in range(self.spec.layers)]

    def free(self) -> None:
        self.tensor, self.caches = self.tensor.new_empty(0), []

    def forward_batch(self, segments: Sequence[SequenceSegment]) -> ForwardBatch:
        """Plans the attention of each cache group."""
        metadata = step_metadata(segments, self.spec)
        attention = [self._kernels.attention(self.shapes[group], each, group) for group, each in enumerate(metadata)]
        return ForwardBatch(self.caches, attention, upload(metadata[0].sequence_positions, self._kernels.device))


def step_metadata(segments: Sequence[SequenceSegment], spec: KVCacheSpec) -> list[AttentionMetadata]:
    """For each cache group. The segments must have whole block tables, as those of an InputBatch do."""
    starts, counts = [each.start for each in segments], [len(each.tokens) for each in segments]
    tables = zip(*[each.pages for each in segments], strict=True)
    return [
        attention_metadata(starts, counts, own, spec.page_size, group.window)
        for group, own in zip(spec.groups, tables, strict=True)
    ]


def allocate_pool(spec: KVCacheSpec, pages: int, device: torch.device) -> Tensor:
    shape = spec.pool_layers, pages, spec.planes, spec.kv_heads, spec.page_size, spec.head_size
    dtype, size = getattr(torch, spec.dtype), pages * spec.page_bytes
    try:
        if device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=device)
        # A private anonymous mapping is page-aligned, and takes memory only where it has been written.
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # Only Linux has it. It takes a fifth off decode attention.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=dtype).view(shape)
    except (OSError, OverflowError, torch.OutOfMemoryError):
        raise BatonError(f"A KV pool of {size >> 20} MiB does not fit on {device}: lower kvCacheTokens") from None
