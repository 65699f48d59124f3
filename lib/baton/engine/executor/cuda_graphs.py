"""Decode steps as CUDA graphs: one launch in place of hundreds. A batch is padded to the next captured size."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.engine.executor.batch import make_batch
from baton.engine.plan import Segment
from baton.kernels.interface import MAX_CUDA_GRAPH_BATCH, AttentionShape, FixedAttention, SupportsCudaGraphs
from baton.models.llama import Decoder

_SIZES = 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, MAX_CUDA_GRAPH_BATCH


@dataclass(frozen=True)
class _Graph:
    size: int
    attention: FixedAttention
    captured: torch.cuda.CUDAGraph
    logits: Tensor


class CudaGraphs:
    """Padding writes its KV to the pool's last page, which no sequence may use."""

    @torch.inference_mode()
    def __init__(
        self, model: Decoder, kernels: SupportsCudaGraphs, shape: AttentionShape, pool: Tensor, most: int
    ) -> None:
        self._model, self._pool, self._page_size = model, pool, shape.page_size
        self._padding = Segment(sequence=-1, start=0, tokens=[0], pages=[pool.shape[1] - 1])
        sizes = sorted({min(size, most) for size in _SIZES}, reverse=True)
        self._tokens = torch.zeros(sizes[0], dtype=torch.int64, device=pool.device)
        max_pages = min(-(-model.config.context_tokens // shape.page_size), pool.shape[1])
        attentions = kernels.fixed_attention(shape, sizes, max_pages)
        memory = torch.cuda.graph_pool_handle()  # the largest goes first, and the others reuse its memory
        self._graphs = [self._capture(size, each, memory) for size, each in zip(sizes, attentions, strict=True)]

    def covers(self, segments: Sequence[Segment]) -> bool:
        return len(segments) <= self._graphs[0].size and all(len(segment.tokens) == 1 for segment in segments)

    def replay(self, segments: Sequence[Segment], tokens: Tensor, wanted: Tensor) -> Tensor:
        """The logits of the wanted rows."""
        graph = next(graph for graph in reversed(self._graphs) if graph.size >= len(segments))
        graph.attention.plan(make_batch([*segments, *[self._padding] * (graph.size - len(segments))], self._page_size))
        self._tokens[: len(segments)] = tokens
        graph.captured.replay()
        return graph.logits[wanted]

    def _capture(self, size: int, attention: FixedAttention, memory: "torch.cuda._POOL_HANDLE") -> _Graph:
        def forward() -> Tensor:
            return self._model.forward(self._model.embed(self._tokens[:size]), attention, self._pool)

        attention.plan(make_batch([self._padding] * size, self._page_size))
        forward()  # compiles and loads kernels, which a capture may not do
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured, pool=memory, capture_error_mode="thread_local"):  # other threads go on copying
            logits = forward()
        return _Graph(size, attention, captured, logits)
