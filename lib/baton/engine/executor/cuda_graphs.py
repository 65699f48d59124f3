"""Small steps as CUDA graphs: one launch in place of hundreds. A step is padded to the next captured number of tokens.

A graph holds the embedding and the layers, for any mix of decode, drafts and prompt chunks. The LM head runs after it,
on only the rows that are sampled.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.engine.executor.kv_pool import KVPool, step_metadata
from baton.engine.plan import SequenceSegment
from baton.kernels.interface import MAX_CUDA_GRAPH_TOKENS, MAX_DECODE_TOKENS, FixedAttentionKernel, SupportsCudaGraphs
from baton.kernels.recurrent import TorchRecurrent
from baton.layers.moe import MoE
from baton.models.base import CausalLM

_SIZES = 1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256, 320, 384, 448, MAX_CUDA_GRAPH_TOKENS
# The limit for a step's prompt chunks. Above it, FlashInfer's faster attention saves more time than the graph.
_MAX_QUERY_KEY_PAIRS = 1 << 20


@dataclass(frozen=True)
class _Graph:
    size: int
    attention: Sequence[FixedAttentionKernel]  # by cache group
    captured: torch.cuda.CUDAGraph
    hidden_states: Tensor


def can_capture(model: CausalLM, pool: KVPool) -> bool:
    """Whether its steps never wait for the device."""
    if pool.recurrent and isinstance(pool.recurrent.kernel, TorchRecurrent):
        return False
    return not any(isinstance(each, MoE) and each.experts.synchronizes for each in model.modules())


class CudaGraphs:
    @torch.inference_mode()
    def __init__(self, model: CausalLM, kernels: SupportsCudaGraphs, pool: KVPool, max_batch: int) -> None:
        """A step may have up to `max_batch` sequences."""
        self._model, self._pool, self._max_batch = model, pool, max_batch
        sizes = sorted({min(size, pool.max_tokens) for size in _SIZES}, reverse=True)
        self._tokens = torch.zeros(sizes[0], dtype=torch.int64, device=pool.tensor.device)
        pages = min(pool.spec.pages_for(model.context_tokens), pool.tensor.shape[1]) * min(max_batch, sizes[0])
        by_group = [kernels.fixed_attention(shape, sizes, pages) for shape in pool.shapes]
        memory = torch.cuda.graph_pool_handle()  # The largest goes first, and the others reuse its memory.
        self._graphs = [self._capture(size, each, memory) for size, *each in zip(sizes, *by_group, strict=True)][::-1]

    def covers(self, segments: Sequence[SequenceSegment]) -> bool:
        tokens = sum([len(each.tokens) for each in segments])
        if len(segments) > self._max_batch or tokens > self._graphs[-1].size:
            return False
        chunks = segments if tokens - len(segments) >= MAX_DECODE_TOKENS else ()
        pairs = (count * (each.start + count) for each in chunks if (count := len(each.tokens)) > MAX_DECODE_TOKENS)
        return sum(pairs) <= _MAX_QUERY_KEY_PAIRS

    def replay(
        self, segments: Sequence[SequenceSegment], tokens: Tensor, output_rows: Tensor, rejected: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the logits of `output_rows`, which ascend, and until the next replay every row's hidden state.

        `rejected` is as in `KVPool.forward_batch`.
        """
        count = len(tokens)
        graph = next(graph for graph in self._graphs if graph.size >= count)
        self._pool.plan_states(segments, graph.size - count)
        for kernel, metadata in zip(graph.attention, step_metadata(segments, self._pool.spec), strict=True):
            kernel.plan(metadata)
            if rejected is not None:
                kernel.rewind(rejected)
        self._tokens[:count] = tokens
        if count < graph.size:  # Identical padding tokens are routed to the same few experts.
            self._tokens[count : graph.size] = 0
        graph.captured.replay()
        states = graph.hidden_states[:count]
        wanted = states if len(output_rows) == count else states.index_select(0, output_rows)
        return self._model.lm_head(wanted) if len(wanted) else wanted, states

    def _capture(
        self, size: int, attention: Sequence[FixedAttentionKernel], memory: "torch.cuda._POOL_HANDLE"
    ) -> _Graph:
        def forward() -> Tensor:
            batch = self._pool.batch_of(attention, attention[0].sequence_positions)
            return self._model(self._model.embed_tokens(self._tokens[:size]), batch)

        # All rows are padding, so running sequences keep their KV and their states.
        self._pool.plan_states([], size)
        for kernel in attention:
            kernel.plan(None)
        self._model.lm_head(forward())  # This compiles and loads kernels, which a capture may not do.
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured, pool=memory, capture_error_mode="thread_local"):  # Other threads go on copying.
            hidden_states = forward()
        return _Graph(size, attention, captured, hidden_states)
