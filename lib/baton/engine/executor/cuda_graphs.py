"""Decode steps as CUDA graphs: one launch in place of hundreds. A batch is padded to the next captured size."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.engine.executor.kv_pool import KVPool, step_metadata
from baton.engine.plan import SequenceSegment
from baton.kernels.device import pinned
from baton.kernels.interface import MAX_CUDA_GRAPH_BATCH, FixedAttentionKernel, SupportsCudaGraphs
from baton.kernels.recurrent import TorchRecurrent
from baton.layers.moe import MoE
from baton.models.base import CausalLM

_SIZES = 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, MAX_CUDA_GRAPH_BATCH


@dataclass(frozen=True)
class _Graph:
    size: int
    attention: Sequence[FixedAttentionKernel]  # by cache group
    captured: torch.cuda.CUDAGraph
    logits: Tensor


def can_capture(model: CausalLM, pool: KVPool) -> bool:
    """Whether its steps never wait for the device."""
    if pool.recurrent and isinstance(pool.recurrent.kernel, TorchRecurrent):
        return False
    return not any(isinstance(each, MoE) and each.experts.synchronizes for each in model.modules())


class CudaGraphs:
    """Padding writes its KV to the pool's last page, which no sequence may use."""

    @torch.inference_mode()
    def __init__(self, model: CausalLM, kernels: SupportsCudaGraphs, pool: KVPool, max_batch: int) -> None:
        self._model, self._pool, pages, device = model, pool, pool.tensor.shape[1], pool.tensor.device
        self._padding = SequenceSegment(-1, 0, [0], [[pages - 1]] * len(pool.shapes))
        sizes = sorted({min(size, max_batch) for size in _SIZES}, reverse=True)
        self._tokens = torch.zeros(sizes[0], dtype=torch.int64, device=device)
        self._positions = torch.zeros(sizes[0], dtype=torch.int32, device=device)
        max_pages = min(pool.spec.pages_for(model.context_tokens), pages)
        by_group = [kernels.fixed_attention(shape, sizes, max_pages) for shape in pool.shapes]
        memory = torch.cuda.graph_pool_handle()  # The largest goes first, and the others reuse its memory.
        self._graphs = [self._capture(size, each, memory) for size, *each in zip(sizes, *by_group, strict=True)]

    def covers(self, segments: Sequence[SequenceSegment]) -> bool:
        return len(segments) <= self._graphs[0].size and all(len(segment.tokens) == 1 for segment in segments)

    def replay(self, segments: Sequence[SequenceSegment], tokens: Tensor, output_rows: Tensor) -> Tensor:
        graph = next(graph for graph in reversed(self._graphs) if graph.size >= len(segments))
        self._plan(segments, graph.size, graph.attention)
        self._tokens[: len(segments)] = tokens
        graph.captured.replay()
        return graph.logits[output_rows]

    def _plan(self, segments: Sequence[SequenceSegment], size: int, attention: Sequence[FixedAttentionKernel]) -> None:
        padded = [*segments, *[self._padding] * (size - len(segments))]
        self._pool.plan_states(padded)
        metadata = step_metadata(padded, self._pool.spec)
        for kernel, each in zip(attention, metadata, strict=True):
            kernel.plan(each)
        self._positions[:size].copy_(pinned(metadata[0].sequence_positions, self._positions.device), non_blocking=True)

    def _capture(
        self, size: int, attention: Sequence[FixedAttentionKernel], memory: "torch.cuda._POOL_HANDLE"
    ) -> _Graph:
        def forward() -> Tensor:
            batch = self._pool.batch_of(attention, self._positions[:size])
            return self._model.lm_head(self._model(self._model.embed_tokens(self._tokens[:size]), batch))

        self._plan([], size, attention)
        forward()  # This compiles and loads kernels, which a capture may not do.
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured, pool=memory, capture_error_mode="thread_local"):  # Other threads go on copying.
            logits = forward()
        return _Graph(size, attention, captured, logits)
